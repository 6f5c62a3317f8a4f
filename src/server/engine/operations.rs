//! The server's end of a session's [operations](crate::ipc::operation). Any number may be under way.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::errno::Errno;
use tokio::sync::{MutexGuard, OwnedMutexGuard, oneshot};

use crate::ipc::channel::Channel;
use crate::ipc::failure::errno_of;
use crate::ipc::operation::{Exit, Operation, OperationResult, Report};
use crate::server::async_channel::AsyncChannel;
use crate::server::util::lock;

/// Room for the longest listing of a folder.
const MAX_REPORT_BYTES: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Operations {
    channel: AsyncChannel,
    /// Absent once init has gone.
    waiting: Mutex<Option<Waiting>>,
    /// Held to send one, and for as long as init is to stand still.
    gate: Arc<tokio::sync::Mutex<()>>,
}

/// Init stands still, and other operations wait. Dropping it lets both go on.
pub struct StoppedClocks {
    operations: Arc<Operations>,
    _gate: OwnedMutexGuard<()>,
}

impl Drop for StoppedClocks {
    fn drop(&mut self) {
        let operations = self.operations.clone();
        tokio::spawn(async move { operations.ask(Operation::StartClocks, &[], None).await.is_ok() });
    }
}

#[derive(Default)]
struct Waiting {
    last_number: u64,
    outcomes: HashMap<u64, oneshot::Sender<Result<Done, Errno>>>,
    exits: HashMap<u64, oneshot::Sender<Exit>>,
}

pub struct Done {
    pub number: u64,
    pub outcome: OperationResult,
    pub fd: Option<OwnedFd>,
}

pub enum Undone {
    Failed(Errno),
    /// Init has died, or stands still.
    NoAnswer,
}

impl Operations {
    /// Also returns the end for init.
    pub fn new() -> io::Result<(Arc<Self>, Channel)> {
        let (ours, theirs) = Channel::pair()?;
        let channel = AsyncChannel::new(ours.limited(MAX_REPORT_BYTES))?;
        let operations =
            Arc::new(Self { channel, waiting: Some(Waiting::default()).into(), gate: Arc::default() });
        tokio::spawn(operations.clone().hear_reports());
        Ok((operations, theirs))
    }

    async fn hear_reports(self: Arc<Self>) {
        loop {
            let heard = self.channel.receive::<(u64, Report)>().await;
            let mut waiting = lock(&self.waiting);
            let Some(Waiting { outcomes, exits, .. }) = waiting.as_mut() else { break };
            let ((number, report), mut fds) = match heard {
                Ok(heard) => heard,
                // A long message is lost when there is no descriptor free for it. Nobody can tell whose it was.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    outcomes.drain().for_each(|(_, asker)| _ = asker.send(Err(Errno::EMFILE)));
                    continue;
                }
                Err(_) => break,
            };
            match report {
                Report::Done(done) => {
                    if done.is_err() {
                        exits.remove(&number);
                    }
                    let done =
                        done.map(|outcome| Done { number, outcome, fd: fds.pop() }).map_err(Errno::from_raw);
                    outcomes.remove(&number).map(|asker| asker.send(done));
                }
                Report::Ended(exit) => _ = exits.remove(&number).map(|asker| asker.send(exit)),
            }
        }
        *lock(&self.waiting) = None;
    }

    /// `exit` gets the end of the process that the operation starts.
    pub async fn ask(
        &self,
        operation: Operation,
        fds: &[BorrowedFd<'_>],
        exit: Option<oneshot::Sender<Exit>>,
    ) -> Result<Done, Undone> {
        self.exchange(operation, fds, exit, Some(self.gate.lock().await)).await
    }

    pub async fn stop_clocks(self: &Arc<Self>) -> Result<StoppedClocks, Undone> {
        let stopped = StoppedClocks { operations: self.clone(), _gate: self.gate.clone().lock_owned().await };
        self.exchange(Operation::StopClocks, &[], None, None).await.map(|_| stopped)
    }

    async fn exchange(
        &self,
        operation: Operation,
        fds: &[BorrowedFd<'_>],
        exit: Option<oneshot::Sender<Exit>>,
        gate: Option<MutexGuard<'_, ()>>,
    ) -> Result<Done, Undone> {
        let (asker, answer) = oneshot::channel();
        let number = {
            let mut waiting = lock(&self.waiting);
            let waiting = waiting.as_mut().ok_or(Undone::NoAnswer)?;
            waiting.last_number += 1;
            waiting.outcomes.insert(waiting.last_number, asker);
            waiting.exits.extend(exit.map(|exit| (waiting.last_number, exit)));
            waiting.last_number
        };
        let exchange = async {
            let sent = self.channel.send(&(number, operation), fds).await;
            drop(gate);
            match sent.map_err(|error| errno_of(&error)) {
                Ok(()) => answer.await.ok(),
                Err(Errno::EPIPE | Errno::ECONNRESET) => None,
                // The fault is ours, and the session is well.
                Err(_) => lock(&self.waiting).as_mut().map(|waiting| {
                    drop((waiting.outcomes.remove(&number), waiting.exits.remove(&number)));
                    Err(Errno::EMFILE)
                }),
            }
        };
        let done = tokio::time::timeout(PATIENCE, exchange).await.ok().flatten().ok_or(Undone::NoAnswer)?;
        done.map_err(Undone::Failed)
    }
}
