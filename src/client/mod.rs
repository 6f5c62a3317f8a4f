//! The asynchronous client. The front ends use what is exported here, and nothing more.

mod calls;
mod connection;
mod endpoint;
mod error;
mod files;
#[cfg(feature = "cli")]
mod gateway;
mod grade;
mod interpreter;
mod port;
mod process;
mod reconnect;
mod run;
mod session;
mod snapshots;
mod test_set;
mod transfer;

pub use calls::Client;
pub use endpoint::{Endpoint, GatewayAddress};
pub use error::Error;
pub use port::Port;
pub use process::Process;
pub use reconnect::{Connected, ReconnectingClient};
pub use run::{PendingAudit, Run, RunEvent, Stdin};
pub use session::Session;
pub use transfer::{Download, Upload};
