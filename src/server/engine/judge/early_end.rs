//! Why a request ends before its program has run.

use crate::protocol::{ErrorCode, ErrorReply, RunResult, Status};

#[derive(Clone, Debug)]
pub enum EarlyEnd {
    /// It is judged all the same: it was cancelled or refused, or did not compile.
    Verdict(Box<RunResult>),
    Error(ErrorReply),
}

impl EarlyEnd {
    pub fn cancelled() -> Self {
        let message = Some(CANCELLED.into());
        Self::Verdict(RunResult { status: Status::Cancelled, message, ..RunResult::default() }.into())
    }

    pub fn into_reply(self) -> Result<RunResult, ErrorReply> {
        match self {
            Self::Verdict(result) => Ok(*result),
            Self::Error(error) => Err(error),
        }
    }

    /// For an operation that gives no verdict.
    pub fn into_error(self) -> ErrorReply {
        self.into_reply().err().unwrap_or_else(|| {
            ErrorReply::new(ErrorCode::Busy, "the request was cancelled before its turn came")
        })
    }
}

pub const CANCELLED: &str = "The run was cancelled.";

impl From<ErrorReply> for EarlyEnd {
    fn from(error: ErrorReply) -> Self {
        Self::Error(error)
    }
}
