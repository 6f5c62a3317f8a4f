//! What all connections share, and which code carries out each operation.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::ipc::operation::FileOperation;
use crate::protocol::{ErrorReply, RunRequest, RunResult, Status};
use crate::server::clients::backlog::Backlog;
use crate::server::clients::intake::Intake;
use crate::server::clients::peer::Caller;
use crate::server::clients::reply::Answer;
use crate::server::engine::context::Engine;
use crate::server::engine::generations::Generations;
use crate::server::ops::info::{self, Tally};
use crate::server::ops::request::{NoFields, PathOp, SessionWork, SnapshotWork, Work};
use crate::server::ops::sessions::Sessions;
use crate::server::ops::tenants::{self, Queued};
use crate::server::ops::test_sets::TestSets;
use crate::server::ops::validate::require;
use crate::server::ops::{audit, grade, reload, run};
use crate::server::util::stopping;

/// There is one, and it lives as long as the process.
pub struct Service {
    pub engines: &'static Generations,
    pub intake: Intake,
    /// What all clients have yet to read.
    pub replies: Arc<Backlog>,
    pub sessions: Sessions,
    pub test_sets: TestSets,
    pub grading: grade::Memory,
    pub tally: Tally,
    /// No new work is taken.
    pub stopping: CancellationToken,
    /// The time for finishing is over.
    pub aborting: CancellationToken,
}

impl Service {
    pub async fn carry_out(&'static self, work: Work, caller: &Caller) -> Result<Answer, ErrorReply> {
        let snapshot = match &work {
            Work::SessionOpen(options) if options.system => {
                let find = async |name| {
                    self.sessions.find_image(&self.engines.current(), name, &caller.tenant).await
                };
                OptionFuture::from(options.environment.as_deref().map(find)).await
            }
            other => {
                OptionFuture::from(
                    other.plain_environment().map(|name| self.sessions.find_snapshot(name, &caller.tenant)),
                )
                .await
            }
        };
        let snapshot = snapshot.transpose()?.flatten();
        let is_for_session = snapshot.is_none() || matches!(work, Work::SessionOpen(_));
        require(is_for_session, "that environment is a snapshot, which only a session can start from")?;
        let (engine, _in_use) = match work.plain_environment().filter(|_| snapshot.is_none()) {
            Some(name) => {
                tenants::check_environment(&caller.tenant, Some(name))?;
                let broken = |error| ErrorReply::internal(format!("cannot use the image {name}: {error:#}"));
                self.engines.enter_for(name).await.map_err(broken)?
            }
            None => self.engines.enter(),
        };
        let engine = &engine;
        let sessions = &self.sessions;
        let done = |()| Answer::Small(json!({}));
        Ok(match work {
            Work::Run(request) => {
                let _queued = self.admit(engine, &request, caller)?;
                if let Some(id) = &request.session {
                    sessions.get_ready(engine, id, false, caller).await?;
                }
                let result = run::run(engine, sessions, &self.test_sets, *request, caller).await?;
                self.tally.tenants.add(&caller.tenant, 1, &result.network);
                self.check_not_aborted(&result)?;
                self.tally.verdict(result.status);
                Answer::Run(result.into())
            }
            Work::Audit(request) => {
                let _queued = self.admit(engine, &request, caller)?;
                let audit = audit::audit(engine, *request, caller).await?;
                self.check_not_aborted(&audit.run)?;
                Answer::Audit(audit.into())
            }
            Work::Grade(request) => {
                let _queued = self.tally.tenants.enqueue(&caller.tenant)?;
                let graded =
                    Box::pin(grade::grade(engine, &self.grading, &self.test_sets, *request, caller)).await?;
                self.tally.tenants.add(&caller.tenant, graded.grades.len() as u64, &[]);
                graded.grades.iter().for_each(|grade| self.tally.grade(grade));
                Answer::Small(json!(graded))
            }
            Work::Card(op) => {
                Answer::Small(json!({ "card": audit::card(engine, &op.language, caller).await? }))
            }
            Work::Info(op) => {
                let host = self.engines.current();
                Answer::Small(json!(
                    info::info(&host, engine, &self.tally, &sessions.count(), op, caller).await?
                ))
            }
            Work::Reload(NoFields {}) => Answer::Small(json!(reload::reload(self.engines, caller).await?)),
            Work::SessionOpen(options) => {
                let opened =
                    Box::pin(sessions.open(engine, *options, snapshot.map(|it| it.origin), caller)).await?;
                Answer::Small(json!({ "session": opened.id }))
            }
            Work::SessionPause(op) => Answer::Small(json!(Box::pin(sessions.pause(op, caller)).await?)),
            Work::SessionResume(op) => {
                Answer::Small(json!(Box::pin(sessions.resume(engine, op, caller)).await?))
            }
            Work::SessionFork(op) => {
                Answer::Small(json!({ "sessions": Box::pin(sessions.fork(engine, op, caller)).await? }))
            }
            Work::Snapshots(work) => {
                Answer::Small(Box::pin(self.carry_out_on_snapshots(engine, work, caller)).await?)
            }
            Work::SessionClose(op) => Box::pin(sessions.close(&op.session, caller)).await.map(done)?,
            Work::SessionList(op) => {
                caller.until_caught_up().await?;
                let found = sessions.list(op.session.as_deref(), caller);
                Answer::Small(match op.session.filter(|_| found.is_empty()) {
                    Some(id) => json!({ "sessions": [], "reason": sessions.reason(&id) }),
                    None => json!({ "sessions": found }),
                })
            }
            Work::SessionUpdate(op) => {
                caller.until_caught_up().await?;
                Answer::Small(json!(sessions.update(engine, op, caller)?))
            }
            Work::InSession(work) => {
                let wait = |bytes| self.tally.tenants.wait(&engine.config.scheduler, &caller.tenant, bytes);
                let _waiting = work.bytes_while_waiting().map(wait).transpose()?;
                let (id, only_looks) = work.session();
                sessions.get_ready(engine, id, only_looks, caller).await?;
                self.carry_out_in_session(work, caller).await?
            }
            Work::TestSetOpen(NoFields {}) => {
                Answer::Small(json!({ "test_set": self.test_sets.open(&engine.config.test_sets, caller)? }))
            }
            Work::TestSetWrite(op) => {
                self.test_sets.write(&engine.config.test_sets, &op, caller).map(done)?
            }
            Work::TestSetFinish(op) => {
                Answer::Small(json!({ "cases": self.test_sets.finish(&op.test_set, caller).await? }))
            }
            Work::TestSetRemove(op) => self.test_sets.remove(&op.test_set, caller).map(done)?,
        })
    }

    fn admit<'a>(
        &'a self,
        engine: &Engine,
        request: &RunRequest,
        caller: &'a Caller,
    ) -> Result<Queued<'a>, ErrorReply> {
        tenants::check_run(engine, &caller.tenant, request)?;
        self.tally.tenants.enqueue(&caller.tenant)
    }

    async fn carry_out_on_snapshots(
        &self,
        engine: &Arc<Engine>,
        work: SnapshotWork,
        caller: &Caller,
    ) -> Result<Value, ErrorReply> {
        let sessions = &self.sessions;
        let done = |()| json!({});
        Ok(match work {
            SnapshotWork::Save(op) => json!(sessions.snapshot(engine, op, caller).await?),
            SnapshotWork::Pull(op) => {
                json!(self.until_stop(sessions.pull_snapshot(engine, op, caller)).await?)
            }
            SnapshotWork::Load(NoFields {}) => {
                json!({ "snapshots": self.until_stop(sessions.load_snapshots(engine, caller)).await? })
            }
            SnapshotWork::Copy(op) => json!(sessions.copy_snapshot(engine, op, caller).await?),
            SnapshotWork::List(op) => {
                caller.until_caught_up().await?;
                json!({ "snapshots": sessions.list_snapshots(engine, op, &caller.tenant).await? })
            }
            SnapshotWork::Update(op) => json!(sessions.update_snapshot(op, caller).await?),
            SnapshotWork::Remove(op) => sessions.remove_snapshot(&op.snapshot, caller).await.map(done)?,
            SnapshotWork::Export(op) => {
                self.until_stop(sessions.export_snapshot(engine, op, caller)).await.map(done)?
            }
        })
    }

    async fn carry_out_in_session(&self, work: SessionWork, caller: &Caller) -> Result<Answer, ErrorReply> {
        let sessions = &self.sessions;
        let done = |()| json!({});
        let change = async |session, path, user, operation| {
            sessions.with_path(PathOp { session, path, user }, operation, caller).await.map(|_| json!({}))
        };
        Ok(Answer::Small(match work {
            SessionWork::FileRead(op) => return sessions.read(op, caller).await.map(Answer::File),
            SessionWork::Changes(op) => json!({ "path": sessions.changes(&op.session, caller).await? }),
            SessionWork::FileWrite(op) => sessions.write(op, caller).await.map(done)?,
            SessionWork::FileStat(op) => {
                json!(sessions.with_path(op, FileOperation::Stat, caller).await?.pop())
            }
            SessionWork::FileList(op) => {
                json!({ "entries": sessions.with_path(op, FileOperation::List, caller).await? })
            }
            SessionWork::FileMove(op) => {
                change(op.session, op.path, op.user, FileOperation::MoveTo(op.to)).await?
            }
            SessionWork::FileLink(op) => {
                change(op.session, op.path, op.user, FileOperation::LinkTo(op.to)).await?
            }
            SessionWork::FileRemove(op) => {
                change(op.session, op.path, op.user, FileOperation::Remove { recursive: op.recursive })
                    .await?
            }
            SessionWork::FolderMake(op) => {
                change(op.session, op.path, op.user, FileOperation::MakeFolder).await?
            }
            SessionWork::ArchiveRead(op) => {
                self.until_stop(Box::pin(sessions.read_archive(op, caller))).await.map(done)?
            }
            SessionWork::ArchiveWrite(op) => {
                self.until_stop(Box::pin(sessions.write_archive(op, caller))).await.map(done)?
            }
            SessionWork::InterpreterOpen(op) => json!(sessions.open_interpreter(op, caller).await?),
            SessionWork::InterpreterList(op) => {
                caller.until_caught_up().await?;
                json!({ "interpreters": sessions.list_interpreters(&op.session, caller)? })
            }
            SessionWork::InterpreterRestart(op) => {
                sessions.restart_interpreter(op, caller).await.map(done)?
            }
            SessionWork::InterpreterClose(op) => sessions.close_interpreter(op, caller).await.map(done)?,
            SessionWork::ProcessStart(op) => json!(sessions.start_process(op, caller).await?),
            SessionWork::ProcessList(op) => {
                caller.until_caught_up().await?;
                json!({ "processes": sessions.list_processes(&op.session, caller)? })
            }
            SessionWork::ProcessSignal(op) => sessions.signal_process(op, caller).await.map(done)?,
            SessionWork::ProcessResize(op) => sessions.resize_process(op, caller).map(done)?,
            SessionWork::ProcessRead(op) => json!(self.until_stop(sessions.read_process(op, caller)).await?),
            SessionWork::ProcessWait(op) => {
                json!(self.until_stop(sessions.wait_for_process(op, caller)).await?)
            }
            SessionWork::ProcessWrite(op) => {
                self.until_stop(sessions.write_to_process(op, caller)).await.map(done)?
            }
            SessionWork::PortConnect(op) => {
                self.until_stop(sessions.connect_port(op, caller)).await.map(done)?
            }
        }))
    }

    /// For a request that could wait for ever, and so hold up the daemon's end.
    async fn until_stop<T>(
        &self,
        work: impl Future<Output = Result<T, ErrorReply>>,
    ) -> Result<T, ErrorReply> {
        self.stopping.run_until_cancelled(work).await.ok_or_else(stopping)?
    }

    /// A run that the daemon's end has cut short was not cancelled by its client.
    fn check_not_aborted(&self, result: &RunResult) -> Result<(), ErrorReply> {
        if result.status == Status::Cancelled && self.aborting.is_cancelled() {
            Err(stopping())
        } else {
            Ok(())
        }
    }
}
