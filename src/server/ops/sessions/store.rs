//! Keeping system sessions from filling the store, and handing out a session's changes.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::disk::has_less_room;
use super::registry::Sessions;
use super::session::Session;
use crate::ipc::operation::Operation;
use crate::protocol::{ErrorCode, ErrorReply};
use crate::server::clients::peer::Caller;
use crate::server::util::cannot;

const WATCH_PERIOD: Duration = Duration::from_millis(250);

impl Sessions {
    /// While the store is nearly full, closes the largest session that is still writing, one at a time.
    /// Where their writes are not measured, it closes all that may be writing.
    pub async fn watch_store(&self) {
        loop {
            tokio::time::sleep(WATCH_PERIOD).await;
            let mut open: Vec<_> = self.entries().iter().filter_map(|entry| entry.session()).collect();
            open.retain(|session| session.system.is_some());
            if open.is_empty() {
                self.system_opened.notified().await;
            }
            let growth = |session: Arc<Session>| {
                let written = session.system.as_ref()?.disk.growth()?;
                let storage = &session.engine.config.storage;
                has_less_room(&session.engine.storage_dir(), storage.keep_free_mb)
                    .then_some((written, session))
            };
            let mut writers: Vec<_> = open.into_iter().filter_map(growth).collect();
            writers.sort_by_key(|(written, _)| Reverse(*written));
            for (_, session) in writers {
                session.give_up_disk();
                // The room that the largest gives back may be enough.
                if session.system.as_ref().is_some_and(|system| system.disk.is_measured()) {
                    if let Some(entry) = self.find_any(&session.id) {
                        self.clear_failed_jail(&entry, &mut *entry.turn.lock().await).await;
                    }
                    break;
                }
            }
        }
    }

    /// Kills a session's processes, and returns the path of the folder that holds what it has changed in its image.
    pub async fn changes(&self, id: &str, caller: &Caller) -> Result<String, ErrorReply> {
        let session = self.visit(id, caller)?;
        if !caller.peer.owner().is_operator() {
            return Err(ErrorReply::new(
                ErrorCode::NotPermitted,
                "only the daemon's owner may read a session's changes",
            ));
        }
        let system = session.system.as_ref().filter(|system| system.files.host.is_none());
        let system = system.ok_or_else(|| {
            ErrorReply::invalid("only a system session from an image of the store has changes")
        })?;
        session.ask(Operation::KillAll, &[], None).await?.map_err(cannot("stop the session's processes"))?;
        Ok(system.disk.lend())
    }
}
