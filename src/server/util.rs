//! Small helpers for all of the server.

use std::sync::LazyLock;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::hash;
use crate::protocol::{ErrorCode, ErrorReply};
pub use crate::sys::lock::lock;

/// Does `work`, which costs as much as copying `bytes`. If that is much, other requests go on meanwhile.
pub fn heavy<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > 512 << 10 { tokio::task::block_in_place(work) } else { work() }
}

/// Reading source text costs about this many times as much as copying it.
pub const SCAN_COST: usize = 64;

/// Makes an error of ours from one that says why we cannot do `what`.
pub fn cannot<E: std::fmt::Display>(what: &'static str) -> impl Fn(E) -> ErrorReply {
    move |error| ErrorReply::internal(format_args!("cannot {what}: {error}"))
}

pub fn stopping() -> ErrorReply {
    let error = ErrorReply::new(ErrorCode::Busy, "the daemon is stopping; connect again and retry");
    ErrorReply { errno: Some("ESHUTDOWN".into()), ..error }
}

/// A name that nobody can guess.
pub fn random_id() -> Result<String, ErrorReply> {
    Ok(hash::random().map_err(cannot("make an id"))?[..32].into())
}

/// Since 1970. It goes on evenly when the host's clock is set.
pub fn now_ms() -> u64 {
    static START: LazyLock<(Duration, Instant)> =
        LazyLock::new(|| (UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
    (START.0 + START.1.elapsed()).as_millis() as u64
}

/// So many hexadecimal digits of a text's hash.
pub fn digest(text: &str, digits: usize) -> String {
    hash::hash(text)[..digits].into()
}

pub fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}
