//! Describing sessions, and changing how long they last, what they reach, their user and what is noted on them.

use super::entry::Entry;
use super::network::read_list;
use super::open::{change_notes, check_span};
use super::registry::Sessions;
use super::system::check_user;
use crate::ipc::cpu_time;
use crate::protocol::{ErrorReply, SessionInfo};
use crate::server::clients::peer::Caller;
use crate::server::engine::context::Engine;
use crate::server::ops::request::SessionUpdateOp;
use crate::server::ops::validate::require;
use crate::server::util::{lock, now_ms};

impl Sessions {
    /// Those that the caller may manage, oldest first; with `only`, just that one.
    pub fn list(&self, only: Option<&str>, caller: &Caller) -> Vec<SessionInfo> {
        let owner = caller.peer.owner();
        let entries = only.map_or_else(|| self.entries(), |id| self.find(id).into_iter().collect());
        let mut sessions: Vec<_> = entries
            .iter()
            .filter(|entry| owner.may_manage(&entry.owner))
            .map(|entry| describe(entry))
            .collect();
        sessions.sort_by_key(|session| session.opened_ms);
        sessions
    }

    /// Why there is no session with that id.
    pub fn reason(&self, id: &str) -> String {
        self.endings.reason(id)
    }

    pub fn update(
        &self,
        engine: &Engine,
        op: SessionUpdateOp,
        caller: &Caller,
    ) -> Result<SessionInfo, ErrorReply> {
        let entry = self.find_own(&op.session, caller)?;
        let session = entry.session();
        let engine = session.as_ref().map_or(engine, |session| &session.engine);
        op.lifetime_ms.map_or(Ok(()), |ms| check_span(engine, "lifetime_ms", ms))?;
        let rules = op
            .network
            .as_ref()
            .map(|list| read_list(list, Some((&engine.config.network, &entry.tenant))))
            .transpose()?;
        entry.activity.send_modify(|activity| activity.last_visit_ms = now_ms());
        entry.change(|record| {
            let options = &mut record.options;
            require(
                rules.is_none() || options.open_network,
                "network needs a session that was opened with open_network or network",
            )?;
            check_user(op.user.as_deref(), options.system)?;
            change_notes(&mut options.notes, op.notes)?;
            options.network = op.network.or(options.network.take());
            options.user = op.user.clone().or(options.user.take());
            // The clocks of a paused session stand at the start of its pause.
            let now = record.paused.map_or(now_ms(), |pause| pause.since_ms);
            record.ends_ms = op.lifetime_ms.map(|ms| now.saturating_add(ms)).or(record.ends_ms);
            options.lifetime_ms = options.lifetime_ms.or(op.lifetime_ms);
            Ok(())
        })?;
        if let Some(session) = &session {
            session.grants.iter().zip(rules).for_each(|(grants, rules)| grants.narrow(rules));
            session.system.iter().zip(op.user).for_each(|(system, user)| *lock(&system.user) = user);
        }
        Ok(describe(&entry))
    }
}

pub(super) fn describe(entry: &Entry) -> SessionInfo {
    let session = entry.session();
    let record = lock(&entry.record);
    let meter = session.as_ref().map(|session| &session.meter);
    let cpu = meter.and_then(|meter| cpu_time::read(&*meter.open_cpu_time().ok()?).ok());
    SessionInfo {
        session: entry.id.as_str().into(),
        uid: record.uid,
        acts_for: record.acts_for.clone(),
        tenant: record.tenant.clone(),
        label: record.options.label.clone(),
        environment: record.environment.clone(),
        system: record.options.system,
        paused: record.paused.is_some(),
        put_away: session.is_none(),
        restarts: record.restarts,
        opened_ms: record.opened_ms,
        age_ms: now_ms().saturating_sub(record.opened_ms),
        ends_ms: record.ends_ms,
        limits: record.limits,
        overcommitted: session.as_ref().is_some_and(|session| session.overcommitted),
        memory_bytes: meter.and_then(|meter| meter.memory()).unwrap_or_default(),
        files_bytes: meter.and_then(|meter| meter.files_bytes()).unwrap_or_default(),
        cpu_ms: cpu.unwrap_or_default().as_millis() as u64,
        denied: session.as_ref().map(|session| session.jail.denied()).unwrap_or_default(),
        notes: record.options.notes.clone(),
    }
}
