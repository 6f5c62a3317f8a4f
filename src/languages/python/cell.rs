//! What the server and `notebook.py` hand each other.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::warm;
use crate::ipc::layout::{SUPPORT, WORKSPACE};
use crate::protocol::{Exception, RunRequest, Shown};

/// Room for the outcome, and for the 16 MiB that `display.py` lets a cell show.
pub const MAX_REPORT_BYTES: u64 = 20 << 20;
const MAX_SHOWN: usize = 1000;
/// A parsed value takes many times the memory of its text.
const MAX_JSON_VALUES: usize = 1_000_000;
/// Well within what clients' parsers take.
const MAX_JSON_DEPTH: usize = 64;

/// The script that a session's Python runs.
pub fn notebook() -> String {
    format!("{SUPPORT}/python/notebook.py")
}

/// What makes a warm worker the session's Python.
pub fn warm_orders(env: &BTreeMap<String, String>, stack_bytes: Option<u64>) -> Vec<u8> {
    let start = RunRequest { env: env.clone(), ..RunRequest::default() };
    warm::orders(&start, false, stack_bytes, None)
}

/// A Python that has run no cell yet first goes to `start_in`.
pub fn encode(request: &RunRequest, start_in: Option<&str>) -> Vec<u8> {
    let RunRequest { code, args, env, cwd, tools, .. } = request;
    let cwd = cwd.as_ref().map(|cwd| Path::new(WORKSPACE).join(cwd));
    json!({ "code": code, "args": args, "env": env, "cwd": cwd, "tools": tools, "start_in": start_in })
        .to_string()
        .into()
}

#[derive(Deserialize)]
pub struct Report {
    pub exit_code: u8,
    pub value: Option<String>,
    pub exception: Option<Exception>,
    #[serde(skip)]
    pub display: Vec<Shown>,
    /// Says that some of the display was left out.
    #[serde(skip)]
    pub warning: Option<String>,
}

impl Report {
    /// The first line is the outcome, and each other a thing that the cell showed. A cell that has spoilt its
    /// outcome has failed.
    pub fn read(text: &[u8]) -> Self {
        let mut lines = text.split(|byte| *byte == b'\n');
        let Ok(mut report) = serde_json::from_slice::<Self>(lines.next().unwrap_or_default()) else {
            return Self { exit_code: 1, value: None, exception: None, display: Vec::new(), warning: None };
        };
        let mut values_left = MAX_JSON_VALUES;
        let mut left_out = false;
        // The value comes last. Without it, clients would take the thing before for it.
        let last = report.value.as_ref().and_then(|_| lines.next_back());
        for line in lines.by_ref().take(MAX_SHOWN - usize::from(last.is_some())).chain(last) {
            let forms: Option<BTreeMap<String, &RawValue>> = serde_json::from_slice(line).ok();
            let read = |(mime, json): (&String, &&RawValue)| {
                Some((mime.clone(), read_form(json.get(), &mut values_left)?))
            };
            let shown: Shown = forms.iter().flatten().filter_map(read).collect();
            left_out |= forms.is_none_or(|forms| forms.len() > shown.len());
            report.display.extend(Some(shown).filter(|shown| !shown.is_empty()));
        }
        report.warning = (left_out || lines.next().is_some()).then(|| {
            format!(
                "some of the display was left out: a cell can show {MAX_SHOWN} things, \
                 with {MAX_JSON_VALUES} JSON values nested {MAX_JSON_DEPTH} deep"
            )
        });
        report
    }
}

/// A thing that is too large in one form is still shown in its others.
fn read_form(json: &str, values_left: &mut usize) -> Option<Value> {
    // Each value but the first follows one of these signs. Those inside nested text make this an overestimate.
    let signs = || json.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    *values_left = values_left.checked_sub(if json.starts_with('"') { 0 } else { 1 + signs() })?;
    serde_json::from_str(json).ok().filter(|data| depth(data) <= MAX_JSON_DEPTH)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
