//! A request's program, compiled and ready to become any number of jobs.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::bundle::Bundle;
use super::compile::{self, Built};
use super::context::Engine;
use super::facts::Facts;
use super::job::{Job, Stream};
use super::judge::{self, EarlyEnd, Policy, Role};
use super::place::Place;
use super::plan::{Plan, Style};
use super::switchboard::Tools;
use super::{prepare, zygote_choice};
use crate::config::budget::Budget;
use crate::config::limits::Bounds;
use crate::config::runtime::Kind;
use crate::ipc::init::{Exec, Keep, Launch};
use crate::ipc::layout::{BUILD, WORKSPACE};
use crate::ipc::spawner::Spec;
use crate::languages::Runtime;
use crate::languages::command::Variables;
use crate::languages::python::{self, task, warm};
use crate::protocol::{self, ErrorReply, Isolation, RunResult};
use crate::server::clients::peer::Caller;
use crate::server::supply::scheduler::Turn;
use crate::server::util::{SCAN_COST, heavy};

/// Goes before the name of a source file in a session, to keep it apart from the session's own files.
const HIDDEN_PREFIX: &str = ".nscell-";
/// In its place for a Python file, which pytest imports: a module's name cannot begin with a dot.
const MODULE_PREFIX: &str = "_nscell_";

pub struct Program<'a> {
    pub engine: &'a Arc<Engine>,
    pub plan: &'a Plan<'a>,
    /// The jail that it needs.
    pub spec: Spec,
    exec: Exec,
    /// Where the code goes, unless it is a cell.
    source_path: Option<String>,
    /// Made only when the first turn comes, so that a queued run holds no descriptor.
    inputs: OnceLock<Result<Bundle, ErrorReply>>,
    built: Option<Built>,
    warm_orders: Option<Vec<u8>>,
    /// Its zygote, or why it has none.
    choice: Result<usize, String>,
}

impl<'a> Program<'a> {
    /// Compiles it if need be.
    pub async fn new(engine: &'a Arc<Engine>, plan: &'a Plan<'a>, caller: &Caller) -> Result<Self, EarlyEnd> {
        check_imports(engine, plan)?;
        let built = match plan.runtime.filter(|runtime| runtime.is_compiled() && !plan.is_cell()) {
            Some(runtime) => Some(compile::build(engine, plan, runtime, caller).await?),
            None => None,
        };
        let choice = zygote_choice::choose_zygote(engine, plan).await;
        let zygote = choice.as_ref().ok().copied();
        let all_loaded =
            zygote.is_some() && zygote == plan.runtime.and_then(|runtime| runtime.zygotes.last().copied());
        if !all_loaded && !plan.runtime.is_some_and(Runtime::is_compiled) {
            prepare::start(engine, plan, true);
        }
        let request = &plan.request;
        let in_session = plan.request.session.is_some();
        let prefix = if plan.reading.file_name.ends_with(".py") { MODULE_PREFIX } else { HIDDEN_PREFIX };
        let path = format!("{WORKSPACE}/{}{}", if in_session { prefix } else { "" }, plan.reading.file_name);
        let buffered = plan.style.buffered && !request.env.contains_key(python::UNBUFFERED);
        let task = plan.style.task.as_ref().map(|task| format!("{}={task}", task::VARIABLE));
        let mut exec = command(plan, &path, buffered);
        exec.env.extend(task.clone());
        Ok(Self {
            engine,
            plan,
            spec: Spec { zygote, ..plan.spec() },
            source_path: plan.runtime.filter(|_| !plan.is_cell()).map(|_| path),
            inputs: OnceLock::new(),
            built,
            warm_orders: zygote.map(|_| warm::orders(request, buffered, exec.stack_bytes, task)),
            exec,
            choice,
        })
    }

    /// The job that runs it as the request says.
    pub fn job(&self) -> Result<Job<'_>, ErrorReply> {
        let request = &self.plan.request;
        let bounds = self.plan.bounds;
        let config = &self.engine.config;
        let inputs = (self.source_path.is_some() || !request.files.is_empty())
            .then(|| self.inputs.get_or_init(|| self.plan.inputs(self.source_path.as_deref())).as_ref());
        let inputs = inputs.transpose().map_err(Clone::clone)?;
        let stdin = request.stdin.as_deref().unwrap_or_default();
        let kept = |name| Stream::Kept(bounds.output_bytes, request.stream.then_some(name));
        let pause = Duration::from_millis(config.ceilings().wall_ms);
        let tools = Tools { names: &request.tools, max_calls: request.max_tool_calls, pause };
        let launch = match self.plan.style {
            Style { has_case_runner: true, .. } => Launch::Relayed,
            Style { resident: true, .. } => Launch::Resident,
            _ => Launch::Exec,
        };
        Ok(Job {
            launch: launch(self.exec.clone()),
            own_files: None,
            keep: self.plan.style.keep,
            total: None,
            warm_orders: self.warm_orders.as_deref(),
            bundles: inputs
                .into_iter()
                .chain(self.built.as_ref().map(|built| &built.build.products))
                .collect(),
            streams: [
                if request.stdin_open { Stream::FromClient(stdin) } else { Stream::Bytes(stdin) },
                kept(protocol::Stream::Stdout),
                kept(protocol::Stream::Stderr),
            ]
            .into_iter()
            .chain((!request.tools.is_empty()).then_some(Stream::Tools(tools)))
            .chain(
                self.plan
                    .runtime
                    .filter(|it| it.definition.kind == Kind::Pytest)
                    .map(|_| Stream::Kept(16, None)),
            )
            .collect(),
            collect: self.plan.collect(config),
            temporary: self.source_path.clone().filter(|_| request.session.is_some()),
            bounds,
            policy: self.plan.policy()?,
            grants: self.plan.grants.clone(),
        })
    }

    /// If `result` looks as if the program could not be parsed, and the runtime's parser agrees: the verdict on that.
    pub async fn check_syntax(
        &self,
        result: &RunResult,
        place: &mut Place,
        turn: &Turn,
        caller: &Caller,
    ) -> Result<(), EarlyEnd> {
        let suspect =
            |runtime: &&Runtime| result.exit_code > Some(0) && runtime.reports_syntax_error(&result.stderr);
        let (Some(runtime), Some(source)) = (self.plan.runtime.filter(suspect), &self.source_path) else {
            return Ok(());
        };
        let variables = Variables::new(runtime, &self.plan.bounds).with("source", source);
        let argv = variables.expand(&runtime.definition.syntax);
        let env = variables.environment(&Default::default());
        let usual = self.job()?;
        let job = Job {
            launch: Launch::Exec(Exec { argv, env, ..self.exec.clone() }),
            warm_orders: None,
            keep: Keep::No,
            bounds: Bounds { wall_ms: usual.bounds.compile_ms, cpu_ms: None, ..usual.bounds },
            ..usual
        };
        place.leave();
        let parsed = place.run(&job, turn, caller).await?;
        let failed = parsed.status.is_some_and(|status| status.code() > Some(0));
        if failed && runtime.reports_syntax_error(&String::from_utf8_lossy(&parsed.stderr.kept)) {
            return Err(judge::unparsable(result));
        }
        Ok(())
    }

    pub fn judge(&self, facts: Facts) -> Result<RunResult, ErrorReply> {
        let runtime = self.plan.runtime;
        let program = self.exec.argv[0].as_str();
        let role = match (runtime, &self.source_path) {
            (Some(_), None) => Role::Cell,
            // A system session answers for its own runtimes.
            _ => Role::Program(
                (runtime.is_none() || program.starts_with(BUILD) || self.plan.request.user.is_some())
                    .then_some(program),
            ),
        };
        let policy = Policy { role, bounds: &self.plan.bounds, runtime, isolation: &self.engine.isolation };
        heavy(4 * (facts.stdout.kept.len() + facts.stderr.kept.len()), || judge::judge(facts, policy))
    }

    /// Adds the compiler's figures to a request's result, and why it was cold.
    pub fn with_compile_time(&self, mut result: RunResult) -> RunResult {
        let is_unexplained = |isolation: &&mut Isolation| !isolation.warm && isolation.cold_because.is_none();
        if let Some(isolation) = result.isolation.as_mut().filter(is_unexplained) {
            isolation.cold_because = zygote_choice::cold_because(self.engine, &self.choice);
        }
        let (compile_time_ms, compile_cached) =
            self.built.as_ref().map(|built| (built.build.time_ms, built.cached)).unzip();
        RunResult { compile_time_ms, compile_cached, ..result }
    }
}

/// `source_path` and `buffered` matter only to code.
pub fn command(plan: &Plan, source_path: &str, buffered: bool) -> Exec {
    let request = &plan.request;
    let mut argv = request.argv.clone().unwrap_or_default();
    let mut variables = Variables::default();
    if let Some(runtime) = plan.runtime {
        let allow = runtime.rules().allow(plan.budget.as_ref().unwrap_or(&Budget::usual()), plan.audit);
        variables =
            Variables::new(runtime, &plan.bounds).with_reading(&plan.reading).with("source", source_path);
        variables = allow.into_iter().fold(variables, |variables, allow| variables.with("allow", allow));
        variables = variables.starting_quickly(plan.starts_quickly());
        let definition = &runtime.definition;
        argv = variables.expand(if plan.style.has_case_runner {
            &definition.cases.run
        } else {
            &definition.run
        });
    }
    argv.extend(request.args.iter().cloned());
    let shared =
        plan.environment.filter(|_| plan.runtime.is_none()).into_iter().flat_map(|each| each.variables());
    let extra = shared.chain(request.env.clone()).collect();
    let mut env = variables.unbuffered(!plan.style.buffered).environment(&extra);
    env.retain(|variable| !buffered || variable.split('=').next() != Some(python::UNBUFFERED));
    Exec {
        argv,
        user: None,
        env,
        stack_bytes: request
            .stack_mb
            .map(|mb| mb << 20)
            .or_else(|| plan.runtime?.stack_bytes(plan.bounds.memory_mb)),
        cwd: Path::new(WORKSPACE).join(request.cwd.as_deref().unwrap_or_default()).to_string_lossy().into(),
    }
}

/// Refuses code that declares an import which the operator's or the request's lists rule out.
fn check_imports(engine: &Engine, plan: &Plan) -> Result<(), EarlyEnd> {
    let Some(code) = plan.python_code() else { return Ok(()) };
    let all = [Some(&engine.config.imports), plan.request.imports.as_ref()];
    for lists in all.into_iter().flatten().filter(|lists| !lists.is_empty()) {
        let given = plan.request.files.keys().filter_map(|path| path.split(['/', '.']).next()).collect();
        if let Some(module) =
            heavy(code.len() * SCAN_COST, || python::imports::first_offence(lists, code, &given))
        {
            return Err(judge::refuse_import(&module, lists));
        }
    }
    Ok(())
}
