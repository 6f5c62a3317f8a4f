//! The results of a request's cases. They come in any order, and together may hold what one run at the ceiling could.

use std::collections::BTreeMap;

use crate::protocol::{RunResult, Status};
use crate::server::engine::program::Program;

pub struct Scoreboard {
    /// No case from this one on is wanted.
    end: usize,
    stop_on_failure: bool,
    taken: usize,
    /// Those before the first that is still running.
    results: Vec<RunResult>,
    /// Those after it, and the text that they hold.
    early: BTreeMap<usize, RunResult>,
    early_room: Allowance,
    room: Allowance,
}

#[derive(Clone, Copy)]
struct Allowance {
    text_bytes: u64,
    file_bytes: u64,
    files: usize,
}

impl Scoreboard {
    pub fn new(program: &Program, cases: usize) -> Self {
        let config = &program.engine.config;
        let caps = program.plan.collect(config);
        let room = Allowance {
            text_bytes: 2 * config.ceilings().output_bytes,
            file_bytes: caps.max_bytes,
            files: caps.max_files,
        };
        let stop_on_failure = program.plan.request.stop_on_failure;
        Self {
            end: cases,
            stop_on_failure,
            taken: 0,
            results: Vec::new(),
            early: BTreeMap::new(),
            early_room: room,
            room,
        }
    }

    pub fn untaken(&self) -> usize {
        self.end.saturating_sub(self.taken)
    }

    pub fn finished(&self) -> usize {
        self.results.len() + self.early.len()
    }

    /// The next case to run.
    pub fn take(&mut self) -> Option<usize> {
        (self.taken < self.end).then(|| {
            self.taken += 1;
            self.taken - 1
        })
    }

    pub fn record(&mut self, index: usize, mut result: RunResult) {
        if result.status == Status::Cancelled || (result.status != Status::Ok && self.stop_on_failure) {
            self.end = self.end.min(index + 1);
        }
        if result.limits_hit.iter().any(|limit| limit == "total_ms") {
            self.end = self.end.min(self.taken);
        }
        // What does not fit beside the others that wait would not fit in the end either.
        if index > self.results.len() {
            self.early_room.fit(&mut result);
        }
        self.early.insert(index, result);
        while let Some(mut next) = self.early.remove(&self.results.len()).filter(|_| !self.is_complete()) {
            self.room.fit(&mut next);
            self.results.push(next);
        }
        if self.early.is_empty() {
            self.early_room = self.room;
        }
    }

    pub fn is_complete(&self) -> bool {
        self.results.len() >= self.end
    }

    pub fn into_results(self) -> Vec<RunResult> {
        self.results
    }
}

impl Allowance {
    /// Takes out of `result` what there is no room for.
    fn fit(&mut self, result: &mut RunResult) {
        let mut fits = |length: usize| {
            self.text_bytes.checked_sub(length as u64).map(|left| self.text_bytes = left).is_some()
        };
        let returned_fits = result.returned.as_ref().is_none_or(|data| fits(data.json().len()));
        let streams = [
            (&mut result.stdout, &mut result.stdout_base64, &mut result.stdout_truncated),
            (&mut result.stderr, &mut result.stderr_base64, &mut result.stderr_truncated),
        ];
        for (text, exact, truncated) in streams {
            if !fits(text.len()) {
                (*text, *exact, *truncated) = (String::new(), None, true);
            }
        }
        result.value.take_if(|value| !fits(value.len()));
        result
            .exception
            .take_if(|error| !fits(error.name.len() + error.message.len() + error.traceback.len()));
        let files = result.artifacts.len();
        result.artifacts.retain(|file| {
            let left = self.file_bytes.checked_sub(file.size).zip(self.files.checked_sub(1));
            left.map(|left| (self.file_bytes, self.files) = left).is_some()
        });
        if result.artifacts.len() < files {
            result.warnings =
                vec!["files were left out: earlier cases have used up the result's room".into()];
        }
        result.warnings.truncate(2);
        if !returned_fits {
            result.returned = None;
            result.warnings = vec![
                "the function's value was left out: earlier cases have used up the result's room".into(),
            ];
        }
    }
}
