//! A fork has none of its code mapped yet. Init goes through a job's first steps while it waits, so that the job need
//! not wait for those page faults.

use std::hint::black_box;

use super::collect::Snapshot;
use super::launch;
use crate::ipc::init::{Ended, FromInit, ToInit};

const JOB: &str = r#"{"Run": {
    "bundles": [[{"path": "a", "size": 0, "executable": false}]], "warm": false, "paired": false, "keep": "No",
    "launch": {"Exec": {"argv": ["/a"], "env": ["A=a"], "cwd": "/"}}, "collect": {"max_files": 0, "max_bytes": 0},
    "proxy": false, "time": {"wall": {"secs": 1, "nanos": 0}, "summed": false}, "captured": [1]
}}"#;

/// It changes nothing.
pub fn rehearse() {
    if let Ok(ToInit::Run(job)) = serde_json::from_slice(JOB.as_bytes()) {
        let _ = black_box(launch::find(job.launch.exec()));
    }
    black_box((Snapshot::take(), serde_json::to_vec(&FromInit::Ended(Ended::default())).ok()));
}

#[cfg(test)]
#[test]
fn the_job_is_one_that_init_would_take() {
    assert!(matches!(serde_json::from_str(JOB).unwrap(), ToInit::Run(_)));
}
