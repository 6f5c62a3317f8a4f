//! From a frame's bytes to an operation, or to an error that names what is wrong.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::protocol::{ErrorCode, ErrorReply, Limits, MAX_TOOL_BYTES};
use crate::server::ops::request::{MAX_CASES, Op, SessionWork, SnapshotWork, Work};

const MAX_FIELDS: usize = 64;
const MAX_ID_BYTES: usize = 1024;
/// For any field but those that carry data. Many tiny items take far more memory parsed than written.
const MAX_PLAIN_FIELD_BYTES: usize = 4 << 20;
const DATA_FIELDS: [&str; 10] =
    ["row", "samples", "code", "stdin", "files", "cases", "data", "tests", "checker", "interactor"];

/// The request's id (null if it could not be read) and what it asks.
pub fn decode(body: &[u8]) -> (Value, Result<Op, ErrorReply>) {
    let Fields(mut fields) = match serde_json::from_slice(body) {
        Ok(fields) => fields,
        Err(error) => {
            return (sniff_id(body), Err(invalid(format_args!("the frame is not one JSON object: {error}"))));
        }
    };
    let mut take = |name| fields.iter().position(|(key, _)| key == name).map(|index| fields.remove(index).1);
    let id = take("id");
    let op = take("op");
    match id.map(read_id) {
        Some(None) => (
            Value::Null,
            Err(invalid(format_args!("id must be a number or a string of at most {MAX_ID_BYTES} bytes"))),
        ),
        id => (id.flatten().unwrap_or_default(), read_op(op, &fields)),
    }
}

fn read_id(raw: &RawValue) -> Option<Value> {
    let id: Value = (raw.get().len() <= MAX_ID_BYTES).then(|| serde_json::from_str(raw.get()).ok())??;
    (id.is_number() || id.is_string()).then_some(id)
}

/// The id of a frame that cannot be parsed whole, if it comes first.
pub fn sniff_id(start: &[u8]) -> Value {
    let value = || {
        let rest = [&b"{"[..], b"\"id\"", b":"]
            .iter()
            .try_fold(start, |rest, token| rest.trim_ascii_start().strip_prefix(*token))?;
        let rest = &rest[..rest.len().min(2 * MAX_ID_BYTES)];
        read_id(serde_json::Deserializer::from_slice(rest).into_iter().next()?.ok()?)
    };
    value().unwrap_or_default()
}

fn read_op(op: Option<&RawValue>, fields: &[(String, &RawValue)]) -> Result<Op, ErrorReply> {
    for (name, value) in fields {
        check_size(name, value.get())?;
        if name == "limits" {
            check_limit_names(value.get())?;
        }
    }
    let op: String = op
        .and_then(|op| serde_json::from_str(op.get()).ok())
        .ok_or_else(|| invalid("op must be a string, such as \"run\""))?;
    Ok(match op.as_str() {
        "run" => Op::Work(Work::Run(parse(fields)?)),
        "audit" => Op::Work(Work::Audit(parse(fields)?)),
        "grade" => Op::Work(Work::Grade(parse(fields)?)),
        "card" => Op::Work(Work::Card(parse(fields)?)),
        "info" => Op::Work(Work::Info(parse(fields)?)),
        "reload" => Op::Work(Work::Reload(parse(fields)?)),
        "cancel" => Op::Cancel(parse(fields)?),
        "stdin" => Op::Stdin(parse(fields)?),
        "session_open" => Op::Work(Work::SessionOpen(parse(fields)?)),
        "session_close" => Op::Work(Work::SessionClose(parse(fields)?)),
        "session_list" => Op::Work(Work::SessionList(parse(fields)?)),
        "session_update" => Op::Work(Work::SessionUpdate(parse(fields)?)),
        "session_pause" => Op::Work(Work::SessionPause(parse(fields)?)),
        "session_resume" => Op::Work(Work::SessionResume(parse(fields)?)),
        "session_fork" => Op::Work(Work::SessionFork(parse(fields)?)),
        "session_snapshot" => Op::Work(Work::Snapshots(SnapshotWork::Save(parse(fields)?))),
        "snapshot_pull" => Op::Work(Work::Snapshots(SnapshotWork::Pull(parse(fields)?))),
        "snapshot_load" => Op::Work(Work::Snapshots(SnapshotWork::Load(parse(fields)?))),
        "snapshot_copy" => Op::Work(Work::Snapshots(SnapshotWork::Copy(parse(fields)?))),
        "snapshot_list" => Op::Work(Work::Snapshots(SnapshotWork::List(parse(fields)?))),
        "snapshot_update" => Op::Work(Work::Snapshots(SnapshotWork::Update(parse(fields)?))),
        "snapshot_remove" => Op::Work(Work::Snapshots(SnapshotWork::Remove(parse(fields)?))),
        "snapshot_export" => Op::Work(Work::Snapshots(SnapshotWork::Export(parse(fields)?))),
        "act_for" => Op::ActFor(parse(fields)?),
        "tool_result" => Op::ToolResult(parse(fields)?),
        "test_set_open" => Op::Work(Work::TestSetOpen(parse(fields)?)),
        "test_set_write" => Op::Work(Work::TestSetWrite(parse(fields)?)),
        "test_set_finish" => Op::Work(Work::TestSetFinish(parse(fields)?)),
        "test_set_remove" => Op::Work(Work::TestSetRemove(parse(fields)?)),
        other => Op::Work(Work::InSession(read_session_work(other, fields)?)),
    })
}

fn read_session_work(op: &str, fields: &[(String, &RawValue)]) -> Result<SessionWork, ErrorReply> {
    Ok(match op {
        "session_changes" => SessionWork::Changes(parse(fields)?),
        "file_write" => SessionWork::FileWrite(parse(fields)?),
        "file_read" => SessionWork::FileRead(parse(fields)?),
        "file_stat" => SessionWork::FileStat(parse(fields)?),
        "file_list" => SessionWork::FileList(parse(fields)?),
        "file_move" => SessionWork::FileMove(parse(fields)?),
        "file_link" => SessionWork::FileLink(parse(fields)?),
        "file_remove" => SessionWork::FileRemove(parse(fields)?),
        "folder_make" => SessionWork::FolderMake(parse(fields)?),
        "archive_read" => SessionWork::ArchiveRead(parse(fields)?),
        "archive_write" => SessionWork::ArchiveWrite(parse(fields)?),
        "interpreter_open" => SessionWork::InterpreterOpen(parse(fields)?),
        "interpreter_list" => SessionWork::InterpreterList(parse(fields)?),
        "interpreter_restart" => SessionWork::InterpreterRestart(parse(fields)?),
        "interpreter_close" => SessionWork::InterpreterClose(parse(fields)?),
        "process_start" => SessionWork::ProcessStart(parse(fields)?),
        "process_list" => SessionWork::ProcessList(parse(fields)?),
        "process_read" => SessionWork::ProcessRead(parse(fields)?),
        "process_write" => SessionWork::ProcessWrite(parse(fields)?),
        "process_signal" => SessionWork::ProcessSignal(parse(fields)?),
        "process_resize" => SessionWork::ProcessResize(parse(fields)?),
        "process_wait" => SessionWork::ProcessWait(parse(fields)?),
        "port_connect" => SessionWork::PortConnect(parse(fields)?),
        _ => return Err(invalid(format_args!("unknown op {op:?}"))),
    })
}

fn check_size(name: &str, json: &str) -> Result<(), ErrorReply> {
    let too_large = |message: String| Err(ErrorReply::new(ErrorCode::TooLarge, message));
    let most = match name {
        "target" => MAX_ID_BYTES,
        "value" => MAX_TOOL_BYTES,
        _ => MAX_PLAIN_FIELD_BYTES,
    };
    if json.len() > most && !DATA_FIELDS.contains(&name) {
        return too_large(format!("{name:.64} is over {most} bytes"));
    }
    if ["cases", "samples"].contains(&name)
        && serde_json::from_str::<Vec<IgnoredAny>>(json).is_ok_and(|cases| cases.len() > MAX_CASES)
    {
        return too_large(format!("a request may have at most {MAX_CASES} {name}"));
    }
    Ok(())
}

/// [`Limits`] itself passes over unknown names, for the sake of clients that read newer replies.
fn check_limit_names(json: &str) -> Result<(), ErrorReply> {
    let known = Limits::NAMES;
    let given: BTreeMap<String, IgnoredAny> =
        serde_json::from_str(json).map_err(|_| invalid("limits must be an object"))?;
    match given.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(invalid(format_args!("unknown limit {name:?}; there are: {}", known.join(", ")))),
        None => Ok(()),
    }
}

fn parse<T: DeserializeOwned>(fields: &[(String, &RawValue)]) -> Result<T, ErrorReply> {
    let map = MapDeserializer::<_, serde_json::Error>::new(
        fields.iter().map(|(name, value)| (name.as_str(), *value)),
    );
    serde_path_to_error::deserialize(map).map_err(|error| {
        // A position within one field's value would mislead.
        let text = error.to_string();
        invalid(text.rsplit_once(" at line ").map_or(text.as_str(), |(message, _)| message))
    })
}

/// An error that may quote the request, cut so that it does not quote megabytes.
fn invalid(message: impl fmt::Display) -> ErrorReply {
    ErrorReply::invalid(format_args!("{:.600}", message.to_string()))
}

/// An object's fields with their values unparsed. A null counts as absent.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            if self.0.len() == MAX_FIELDS {
                return Err(de::Error::custom("too many fields"));
            }
            if value.get() != "null" {
                self.0.push((name, value));
            }
        }
        Ok(self)
    }
}
