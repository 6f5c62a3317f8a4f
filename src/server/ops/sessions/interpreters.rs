//! The operations on a session's interpreters. Each has a channel of its own to init, so their cells run side by side.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use super::interpreter::{Interpreter, OWN};
use super::registry::Sessions;
use super::session::Session;
use crate::config::environment::is_name;
use crate::ipc::layout::WORKSPACE;
use crate::ipc::operation::Operation;
use crate::languages::Runtime;
use crate::protocol::{ErrorCode, ErrorReply, InterpreterInfo, InterpreterOptions};
use crate::server::clients::peer::Caller;
use crate::server::ops::budget;
use crate::server::ops::request::{InterpreterOp, InterpreterOpenOp};
use crate::server::ops::validate::{self, require};
use crate::server::util::{cannot, lock};

/// One with a cell under way takes 17 of the 1,024 descriptors that init may have.
const MAX_INTERPRETERS: usize = 48;

impl Sessions {
    pub async fn open_interpreter(
        &self,
        op: InterpreterOpenOp,
        caller: &Caller,
    ) -> Result<InterpreterInfo, ErrorReply> {
        let InterpreterOpenOp { session, language, interpreter, cwd, env } = op;
        let options = InterpreterOptions { language, interpreter, cwd, env };
        let opened = self.visit(&session, caller)?.open_interpreter(options.clone()).await?;
        let entry = self.find_own(&session, caller)?;
        let interpreter = Some(opened.interpreter.clone());
        let is_known = lock(&entry.record).interpreters.iter().any(|known| known.interpreter == interpreter);
        if entry.lasts() && !is_known && opened.interpreter != OWN {
            entry.change(|record| {
                record.interpreters.push(InterpreterOptions { interpreter, ..options });
                Ok(())
            })?;
        }
        Ok(opened)
    }

    /// Oldest first.
    pub fn list_interpreters(&self, id: &str, caller: &Caller) -> Result<Vec<InterpreterInfo>, ErrorReply> {
        Ok(lock(&self.visit(id, caller)?.interpreters).iter().map(|each| each.describe()).collect())
    }

    /// Cancels its runs and ends its process. The next cell starts another.
    pub async fn restart_interpreter(&self, op: InterpreterOp, caller: &Caller) -> Result<(), ErrorReply> {
        let session = self.visit(&op.session, caller)?;
        let interpreter = session.interpreter(&op.interpreter)?;
        interpreter.cancel_runs();
        let mut state = interpreter.state.lock().await;
        (state.untold_loss, state.untold_restart) = (false, false);
        match &state.place {
            Some(place) => place.end_interpreter().await,
            None => Ok(()),
        }
    }

    pub async fn close_interpreter(&self, op: InterpreterOp, caller: &Caller) -> Result<(), ErrorReply> {
        let session = self.visit(&op.session, caller)?;
        let interpreter = session.interpreter(&op.interpreter)?;
        require(
            !interpreter.is_own(),
            format_args!("{OWN:?} lasts as long as the session; restart it instead"),
        )?;
        lock(&session.interpreters).retain(|other| !Arc::ptr_eq(other, &interpreter));
        interpreter.cancel_runs();
        // Init kills it when its channel closes.
        interpreter.state.lock().await.place = None;
        self.find_own(&op.session, caller)?.change(|record| {
            record.interpreters.retain(|known| known.interpreter.as_ref() != Some(&op.interpreter));
            Ok(())
        })
    }
}

impl Session {
    /// One that is open already is left as it is.
    pub(super) async fn open_interpreter(
        &self,
        op: InterpreterOptions,
    ) -> Result<InterpreterInfo, ErrorReply> {
        let runtime = check_language(self, &op.language)?;
        let name = op.interpreter.unwrap_or_else(|| runtime.name.clone());
        require(is_name(&name), "an interpreter's name has up to 64 letters, digits and signs of ._+-")?;
        validate::check_words([].iter(), &op.env)?;
        op.cwd.iter().try_for_each(|cwd| validate::check_path("cwd", cwd))?;
        if let Ok(open) = self.interpreter(&name) {
            return describe_if_of(&open, runtime);
        }
        let cwd =
            op.cwd.map(|cwd| Path::new(WORKSPACE).join(self.locate(&cwd)).to_string_lossy().into_owned());
        if let Some(cwd) = &cwd {
            self.make_folder(cwd, None).await?;
        }
        let (place, for_init) = self.jail.further_place()?;
        let taken = self.ask(Operation::JobChannel, &[for_init.as_fd()], None).await?;
        taken.map_err(cannot("make a channel"))?;
        let env = self.env.clone().into_iter().chain(op.env).collect();
        let new = Interpreter::new(name, cwd.or(self.cwd.clone()), env, place);
        new.language.get_or_init(|| runtime.name.clone());

        let mut all = lock(&self.interpreters);
        if let Some(open) = all.iter().find(|open| open.name == new.name) {
            return describe_if_of(open, runtime);
        }
        validate::at_most(all.len() + 1, MAX_INTERPRETERS, "interpreters in a session")?;
        let described = new.describe();
        all.push(Arc::new(new));
        Ok(described)
    }
}

fn check_language<'a>(session: &'a Session, language: &str) -> Result<&'a Runtime, ErrorReply> {
    let engine = &session.engine;
    let environment = session.runtimes()?;
    let runtime = validate::runtime(engine, environment, language)?;
    if runtime.is_python() {
        return Ok(runtime);
    }
    if runtime.definition.interpreter.is_empty() {
        let all = environment.map_or(&engine.catalog.runtimes, |environment| &environment.runtimes);
        let able = all.iter().filter(|each| each.is_python() || !each.definition.interpreter.is_empty());
        let names = able.map(|each| each.name.as_str()).collect::<Vec<_>>().join(", ");
        let message = format!("{} has no interpreter for cells; these have: {names}", runtime.name);
        return Err(ErrorReply::new(ErrorCode::UnsupportedLanguage, message));
    }
    let budget = budget::read(&engine.config, session.allow.as_deref())?;
    require(
        budget.is_none_or(|budget| budget.fs && budget.proc),
        format_args!("an interpreter for {} needs the effects fs and proc in allow", runtime.name),
    )?;
    Ok(runtime)
}

fn describe_if_of(open: &Interpreter, runtime: &Runtime) -> Result<InterpreterInfo, ErrorReply> {
    let name = &open.name;
    let language = open.language();
    let is_same =
        language == runtime.name || (open.is_own() && open.language.get().is_none() && runtime.is_python());
    require(is_same, format_args!("the interpreter {name:?} is open already, for {language}"))?;
    Ok(open.describe())
}
