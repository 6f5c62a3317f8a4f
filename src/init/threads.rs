//! What the jail's threads have been doing, from the jail's own `/proc`. How the host mounts its own does not matter.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::{Schedstat, Stat};

/// The kernel's totals for each thread at the last survey.
#[derive(Default)]
pub struct Threads(HashMap<u32, Totals>);

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub computed: Duration,
    /// For a core. A wait is counted only once it is over.
    pub waited: Duration,
}

#[derive(Default)]
pub struct Survey {
    /// Of all threads that live now, since the last survey.
    pub since: Totals,
    /// Whether one has a core or waits for one.
    pub runnable: bool,
    pub waits_for_disk: bool,
}

impl Threads {
    pub fn survey(&mut self) -> Survey {
        let mut survey = Survey::default();
        let before = std::mem::take(&mut self.0);
        let processes = numbered("/proc".as_ref()).filter(|(pid, _)| *pid != 1);
        for (id, folder) in processes.flat_map(|(_, process)| numbered(&process.join("task"))) {
            if !survey.runnable {
                let state = Stat::from_file(folder.join("stat")).map(|stat| stat.state);
                survey.runnable = matches!(state, Ok('R'));
                survey.waits_for_disk |= matches!(state, Ok('D'));
            }
            // The thread may have ended, or the kernel may not keep these figures.
            let Ok(figures) = Schedstat::from_file(folder.join("schedstat")) else { continue };
            let now = Totals {
                computed: Duration::from_nanos(figures.sum_exec_runtime),
                waited: Duration::from_nanos(figures.run_delay),
            };
            let then = before.get(&id).copied().unwrap_or_default();
            survey.since.computed += now.computed.saturating_sub(then.computed);
            survey.since.waited += now.waited.saturating_sub(then.waited);
            self.0.insert(id, now);
        }
        survey
    }
}

/// The entries of `folder` whose names are numbers.
fn numbered(folder: &Path) -> impl Iterator<Item = (u32, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}
