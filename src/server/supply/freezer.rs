//! Stops and continues all processes of a session at once, through its cgroup. They see no signal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::meter::Meter;
use crate::host::Version;

/// A process stops only once its system call is over, and one may be syncing a large file.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Freezer {
    control: File,
    version: Version,
    meter: Meter,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy)]
struct State {
    is_frozen: bool,
    since: Instant,
    /// Before `since`.
    time_thawed: Duration,
}

impl State {
    fn time_thawed(&self) -> Duration {
        self.time_thawed + if self.is_frozen { Duration::ZERO } else { self.since.elapsed() }
    }
}

/// Dropping it thaws the session.
pub struct Frozen(Arc<Freezer>);

impl Freezer {
    pub fn new(control: OwnedFd, version: Version, meter: Meter) -> Self {
        let state = State { is_frozen: false, since: Instant::now(), time_thawed: Duration::ZERO };
        Self { control: control.into(), version, meter, state: watch::Sender::new(state) }
    }

    fn set(&self, is_frozen: bool) -> io::Result<()> {
        self.state.send_modify(|state| {
            *state = State { is_frozen, since: Instant::now(), time_thawed: state.time_thawed() }
        });
        let words = if self.version == Version::V2 { ["0", "1"] } else { ["THAWED", "FROZEN"] };
        self.control.write_all_at(words[usize::from(is_frozen)].as_bytes(), 0)
    }

    pub async fn freeze(self: &Arc<Self>) -> io::Result<Frozen> {
        let frozen = Frozen(self.clone());
        let start = Instant::now();
        self.set(true)?;
        while !self.has_stopped()? {
            match start.elapsed() {
                waited if waited > PATIENCE => return Err(io::ErrorKind::TimedOut.into()),
                waited if waited > Duration::from_millis(1) => {
                    tokio::time::sleep(waited.min(PATIENCE / 1000) / 4).await
                }
                _ => tokio::task::yield_now().await,
            }
        }
        Ok(frozen)
    }

    fn has_stopped(&self) -> io::Result<bool> {
        if self.version == Version::V2 {
            return self.meter.is_frozen();
        }
        let mut word = [0; 16];
        self.control.read_at(&mut word, 0)?;
        // V1 misses a process that was about to sleep, unless it is asked again.
        Ok(word.starts_with(b"FROZEN") || self.control.write_all_at(b"FROZEN", 0).map(|()| false)?)
    }

    pub fn was_frozen_since(&self, time: Instant) -> bool {
        let state = self.state.borrow();
        state.is_frozen || state.since > time
    }

    /// The time for which the session is frozen does not count.
    pub async fn sleep(&self, span: Duration) {
        let mut state = self.state.subscribe();
        let end = state.borrow().time_thawed().saturating_add(span);
        while let Ok(now) = state.wait_for(|state| !state.is_frozen).await.map(|state| state.time_thawed())
            && now < end
        {
            tokio::time::sleep(end - now).await;
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = self.0.set(false);
    }
}
