//! `batch`: each record is a run request, and each result is its reply.

use std::collections::BTreeMap;

use super::pipeline::{PendingResult, Tally};
use super::reader::Record;
use super::{request, results};
use crate::client::{Error, ReconnectingClient};
use crate::object::Object;
use crate::protocol::{ErrorCode, ErrorReply, Status};

/// The reply to a batch's record number `position`, counted from 1.
pub fn pending_result(
    client: ReconnectingClient,
    position: u64,
    Record { place, object }: Record,
) -> PendingResult {
    // An unreadable line is never final, so its key need not tell one from another.
    let text = object.as_ref().map_or("", Object::text);
    let key = results::key(&["batch", text]);
    let bytes = text.len();
    let work = async move {
        let reply = match &object {
            Ok(object) if object.raw("id").is_none() => Object::new().with("id", position),
            Ok(object) => Object::new().with_raw("id", request::id(object).unwrap_or("null")),
            Err(_) => Object::new().with("id", ()),
        };
        let outcome = match object.and_then(|object| request::parse(&object)) {
            Ok(request) => client.run_raw(&request).await,
            Err(error) => Err(error.into()),
        };
        match outcome {
            Ok(result) => Ok(reply.with("result", result)),
            Err(Error::Reply(error)) => {
                let error = ErrorReply::new(error.code, format_args!("{place}: {error}"));
                Ok(reply.with("error", error).with("line", place.line))
            }
            Err(error) => Err(error),
        }
    };
    PendingResult {
        place,
        key,
        other_key: None,
        bytes,
        joins_last: false,
        request_bytes: 0,
        work: Box::pin(work),
    }
}

/// A batch's replies by status or error code.
#[derive(Default)]
pub struct Summary {
    pub counts: BTreeMap<String, u64>,
    pub errors: u64,
    pub an_error: Option<String>,
}

impl Tally for Summary {
    fn is_final(reply: &Object) -> bool {
        reply.raw("result").is_some()
    }

    fn count(&mut self, reply: &Object) {
        let name = match reply.raw("result") {
            Some(result) => Status::of_json(result).to_string(),
            None => {
                let error = reply.get::<ErrorReply>("error").ok().flatten();
                self.errors += 1;
                self.an_error = self.an_error.take().or(error.as_ref().map(ToString::to_string));
                error.map_or(ErrorCode::Unknown, |error| error.code).to_string()
            }
        };
        *self.counts.entry(name).or_default() += 1;
    }

    fn brief(&self) -> String {
        format!("{} ok", self.counts.get("ok").unwrap_or(&0))
    }
}
