//! `eval --check`: tries every problem, and lists those that cannot be used.

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::problems::{MOST_RECORD_BYTES, Row, Selection};
use crate::client::{Error, ReconnectingClient};
use crate::front::records::input::Input;
use crate::front::records::reader::Record;
use crate::protocol::{GradeOptions, GradeRequest};

#[derive(Default, Serialize)]
pub struct Findings {
    pub problems: u64,
    pub unusable: Vec<Unusable>,
}

#[derive(Serialize)]
pub struct Unusable {
    /// Its file and line.
    place: String,
    task_id: Option<String>,
    cause: String,
}

impl std::fmt::Display for Findings {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        for Unusable { place, task_id, cause } in &self.unusable {
            let id = task_id.as_ref().map(|id| format!(" ({id})")).unwrap_or_default();
            writeln!(f, "{place}{id}: {}", cause.lines().next().unwrap_or_default())?;
        }
        write!(f, "{} of {} problems can be used", self.problems - self.unusable.len() as u64, self.problems)
    }
}

pub async fn check(
    client: &ReconnectingClient,
    inputs: &[Input],
    selection: &Selection,
    options: GradeOptions,
) -> Result<Findings> {
    let request = GradeRequest { options, ..GradeRequest::default() };
    let at_once = 2 * client.connected().await?.info.load.slots.max(1) as usize;
    let mut findings = Findings::default();
    for input in inputs {
        let records = input.records_up_to(MOST_RECORD_BYTES)?.zip(0..);
        let before = findings.problems;
        let try_one = async |(record, position): (Result<Record>, u64)| {
            let Record { place, object } = record?;
            let mut task_id = None;
            let place = format!("{}, {place}", input.name);
            let row = object.map_err(|error| error.message).and_then(|record| {
                let row = Row::recognise(&record, position, selection)?;
                task_id = Some(row.id);
                Ok(selection
                    .admits(&record)?
                    .then(|| Row::plain(&record))
                    .transpose()?
                    .map(|it| it.text().to_owned()))
            });
            let cause = match row {
                Ok(None) => return anyhow::Ok(None),
                Ok(Some(row)) => {
                    let row = &row;
                    let request = &request;
                    match client.retry(|client| async move { client.grade_row(row, request).await }).await {
                        Ok(_) => None,
                        Err(Error::Reply(error)) => Some(error.message),
                        Err(error) => return Err(error.into()),
                    }
                }
                Err(cause) => Some(cause),
            };
            Ok(Some(cause.map(|cause| Unusable { place, task_id, cause })))
        };
        let mut tried = stream::iter(records).map(try_one).buffered(at_once);
        while let Some(found) = tried.try_next().await? {
            findings.problems += u64::from(found.is_some());
            findings.unusable.extend(found.flatten());
        }
        ensure!(findings.problems > before, "{} has no problems in it, or none within the dates", input.name);
    }
    Ok(findings)
}
