//! Judging a program: against many cases, through a checker or an interactor, or under `tests`. The answers never
//! enter the program's jail.

mod assertions;
mod case_judge;
mod cases;
mod referee;
mod request;
mod scoreboard;
mod shards;

pub use assertions::{Bench, Tested, run_tests};
pub use cases::Cases;
pub use request::{check, check_absent, check_cases};
pub use shards::run_cases;
