//! Which zygote a program is forked from, or why it starts cold.

use super::context::Engine;
use super::plan::Plan;
use crate::config::runtime::Kind;
use crate::ipc::init::Keep;
use crate::languages::Runtime;
use crate::languages::python::needs::{Loaded, Needs};
use crate::languages::python::warm;
use crate::languages::rules::Reading;
use crate::protocol::{RunRequest, SessionOptions};
use crate::server::util::{SCAN_COST, heavy};

/// The zygote that can run this as a fresh interpreter would, or why there is none.
pub async fn choose_zygote(engine: &Engine, plan: &Plan<'_>) -> Result<usize, String> {
    let request = &plan.request;
    // A warm pytest serves one job, in a jail of its own.
    let is_alone = plan.style.keep == Keep::No;
    let suits =
        |runtime: &&Runtime| runtime.is_python() || (runtime.definition.kind == Kind::Pytest && is_alone);
    // A session's interpreter was chosen when it was opened.
    let Some(runtime) = plan.runtime.filter(suits).filter(|_| request.session.is_none()) else {
        return Err(String::new());
    };
    let Some(&lean) = runtime.zygotes.first() else {
        return Err(runtime.never_warm.clone().unwrap_or_default());
    };
    if let Some(reason) = warm::needs_cold_start(request) {
        return Err(reason);
    }
    if plan.budget_needs_cold_start() {
        return Err("this host's ptrace_scope would hide a warm run's children from its budget".into());
    }
    let size =
        plan.source().map_or(0, <[u8]>::len) + request.files.values().map(|data| data.len()).sum::<usize>();
    let needs = heavy(size * SCAN_COST, || Needs::of(request));
    let Reading { preload, set, .. } = plan.reading;
    let with_set = set.map(|set| runtime.set_zygotes[set][preload]);
    let larger = with_set.into_iter().chain((preload > 0).then(|| runtime.zygotes[preload]));
    for zygote in larger.filter(|_| !needs.changes_settings) {
        let Some(loaded) = engine.pool.spawners.idlest().zygote(zygote).await else {
            // There may be no room for one with a set. Any other is down, and `cold_because` tells the operator why.
            if Some(zygote) == with_set {
                continue;
            }
            return Err(why_not(engine, zygote, None));
        };
        if needs.obstacle(Loaded(&loaded)).is_none() && !needs.imports_late(Loaded(&loaded)) {
            return Ok(zygote);
        }
    }
    let loaded =
        engine.pool.spawners.idlest().zygote(lean).await.ok_or_else(|| why_not(engine, lean, None))?;
    needs.obstacle(Loaded(&loaded)).map_or(Ok(lean), Err)
}

/// The Python that can wait in a new session's jail and its zygote, or why none can. No package is imported ahead for
/// it, since any cell may set a variable or install another version first.
pub async fn choose_for_session<'a>(
    engine: &Engine,
    python: Option<&'a Runtime>,
    options: &SessionOptions,
) -> Result<(&'a Runtime, usize), String> {
    let python = python.filter(|runtime| runtime.is_python()).ok_or("the session is for another language")?;
    let zygote = python.notebook_zygote.ok_or_else(|| python.never_warm.clone().unwrap_or_default())?;
    if options.allow.is_some() {
        return Err("the session has a budget".into());
    }
    let start = RunRequest { warm: options.warm, env: options.env.clone(), ..RunRequest::default() };
    if let Some(reason) = warm::needs_cold_start(&start) {
        return Err(reason);
    }
    let loaded =
        engine.pool.spawners.idlest().zygote(zygote).await.ok_or_else(|| why_not(engine, zygote, None))?;
    Loaded(&loaded).ignores(&options.env).map_or(Ok((python, zygote)), Err)
}

/// For a Python run that was cold, after `choice`.
pub fn cold_because(engine: &Engine, choice: &Result<usize, String>) -> Option<String> {
    match choice {
        Ok(zygote) => Some(why_not(engine, *zygote, None)),
        Err(reason) => Some(reason.clone()).filter(|reason| !reason.is_empty()),
    }
}

/// `failure` is what became of a jail that was to have a worker of that zygote.
pub fn why_not(engine: &Engine, zygote: usize, failure: Option<String>) -> String {
    let name = &engine.catalog.zygotes[zygote].name;
    match (engine.pool.spawners.why_down(zygote), failure) {
        (Some(reason), _) => format!("the warm interpreter {name} is down: {reason}"),
        (None, Some(failure)) => format!("a copy of the warm interpreter {name} failed: {failure}"),
        (None, None) => format!("the warm interpreter {name} was not ready"),
    }
}
