//! A fairness group: runs of one connection that the client has marked as belonging together, such as one program's tests.
//! The waiting run whose group has used the least time goes first, so an endless loop with many tests holds up nobody else.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::server::util::lock;

pub const MAX_NAME_BYTES: usize = 256;
/// Beyond this many, a connection forgets the group that it has not named for longest.
const MOST_GROUPS: usize = 4096;
/// Only a group's last runs count, so one that comes again and again is not put behind an endless loop in the end.
const RUNS_COUNTED: usize = 16;
/// What a run is taken to cost until one of its group's has ended.
const FIRST_GUESS: Duration = Duration::from_secs(2);

/// One connection's groups, by name.
pub struct Groups(Mutex<LruCache<String, Arc<Group>>>);

#[derive(Default)]
pub struct Group(Mutex<Usage>);

#[derive(Default)]
struct Usage {
    running: u32,
    costs: VecDeque<Duration>,
}

/// One of a group's runs. Dropping it adds its time to the group's.
pub struct Timer {
    group: Arc<Group>,
    started: Instant,
}

impl Default for Groups {
    fn default() -> Self {
        Self(LruCache::unbounded().into())
    }
}

impl Groups {
    pub fn find(&self, name: &str) -> Arc<Group> {
        let mut groups = lock(&self.0);
        if groups.len() > MOST_GROUPS {
            groups.pop_lru();
        }
        groups.get_or_insert_ref(name, Arc::default).clone()
    }
}

impl Group {
    /// The time that it will have used when one more run has ended.
    pub fn use_after_next(&self) -> Duration {
        let usage = lock(&self.0);
        let used: Duration = usage.costs.iter().sum();
        used + used.checked_div(usage.costs.len() as u32).unwrap_or(FIRST_GUESS) * (usage.running + 1)
    }

    pub fn start(self: Arc<Self>) -> Timer {
        lock(&self.0).running += 1;
        Timer { group: self, started: Instant::now() }
    }

    fn finish(&self, cost: Duration) {
        let mut usage = lock(&self.0);
        usage.running -= 1;
        usage.costs.push_front(cost);
        usage.costs.truncate(RUNS_COUNTED);
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.group.finish(self.started.elapsed());
    }
}

#[cfg(test)]
#[test]
fn a_quick_group_goes_before_a_new_one_and_a_slow_one_goes_last() {
    let groups = Groups::default();
    for (name, milliseconds, count) in [("slow", 3000, 1), ("quick", 50, 1000)] {
        for _ in 0..count {
            lock(&groups.find(name).0).running += 1;
            groups.find(name).finish(Duration::from_millis(milliseconds));
        }
    }
    assert!(["quick", "new", "slow"].map(|name| groups.find(name).use_after_next()).is_sorted());
}
