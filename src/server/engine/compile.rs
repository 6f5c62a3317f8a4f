//! Compiling a request's program, in a jail of its own, or finding that it has been compiled.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::bundle::Bundle;
use super::cache::{Build, Compiled, Key};
use super::context::Engine;
use super::judge::EarlyEnd;
use super::plan::Plan;
use super::prepare;
use super::tool::{Finished, Tool};
use crate::config::limits::Bounds;
use crate::ipc::layout::BUILD;
use crate::languages::Runtime;
use crate::languages::rules::Source;
use crate::protocol::{ErrorReply, RunRequest, RunResult, Status};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::Owner;
use crate::server::util::{cannot, heavy};

const SAMPLE_TIME_LIMIT_MS: u64 = 120_000;

pub struct Built {
    pub build: Arc<Build>,
    /// Whether it was another request's.
    pub cached: bool,
}

pub async fn build(
    engine: &Arc<Engine>,
    plan: &Plan<'_>,
    runtime: &Runtime,
    caller: &Caller,
) -> Result<Built, EarlyEnd> {
    let built = compile_or_find(engine, plan, runtime, caller).await;
    if built.as_ref().is_err_and(is_rejection) && !runtime.definition.sample.is_empty() {
        check_toolchain(engine, runtime, caller).await?;
    }
    built
}

/// Whether the compiler ended by itself, and without a program.
fn is_rejection(early_end: &EarlyEnd) -> bool {
    matches!(early_end, EarlyEnd::Verdict(result) if result.status == Status::CompileError && result.exit_code.is_some())
}

/// Compiles the runtime's sample, which the cache then keeps.
async fn check_toolchain(engine: &Arc<Engine>, runtime: &Runtime, caller: &Caller) -> Result<(), EarlyEnd> {
    let definition = &runtime.definition;
    let request = RunRequest::code(&runtime.name, &runtime.definition.sample);
    let reading =
        Source { definition, code: &definition.sample, files: &request.files }.read(runtime.rules());
    let bounds = Bounds { compile_ms: SAMPLE_TIME_LIMIT_MS, ..Bounds::DEFAULTS };
    let plan = Plan {
        environment: None,
        request,
        runtime: Some(runtime),
        reading,
        bounds,
        budget: None,
        grants: None,
        audit: false,
        style: Default::default(),
    };
    match compile_or_find(engine, &plan, runtime, caller).await {
        Err(EarlyEnd::Verdict(result)) if result.status == Status::CompileError => {
            Err(ErrorReply::internal(format_args!(
                "the toolchain of {} fails on a right program too: {:.1000}",
                runtime.name, result.stderr
            ))
            .into())
        }
        Err(EarlyEnd::Verdict(result)) if result.status == Status::Timeout => Ok(()),
        other => other.map(drop),
    }
}

async fn compile_or_find(
    engine: &Arc<Engine>,
    plan: &Plan<'_>,
    runtime: &Runtime,
    caller: &Caller,
) -> Result<Built, EarlyEnd> {
    let tool = Tool::new(engine, runtime, plan.bounds.compile_ms, Some(plan));
    let optimize = plan.request.optimize != Some(false);
    let variables = tool.variables(optimize).starting_quickly(plan.starts_quickly());
    let mut argv = variables.expand(&runtime.definition.compile);
    if plan.style.has_case_runner {
        argv.extend(variables.expand(&runtime.definition.cases.compile));
    }
    let key = key(plan, runtime, &argv, &tool.bounds, &caller.peer.owner());
    let entry = engine.builds.entry(key);
    let mut cached = true;
    let compile = || async {
        cached = false;
        if let Some(prepared) = prepare::start(engine, plan, optimize) {
            prepared.cancelled().await;
        }
        let Finished { result, products, .. } = tool.run(argv, caller).await?;
        if result.status != Status::Ok {
            return Ok(Compiled::Failed(result.into()));
        }
        let products = products.iter().filter(|file| file.path.starts_with(BUILD));
        let products = Bundle::new(products.map(|file| (file.path.clone(), &file.data[..], file.executable)));
        let time_ms = result.execution_time_ms.unwrap_or_default();
        Ok::<_, EarlyEnd>(Compiled::Built(Arc::new(Build {
            products: products.map_err(cannot("hold the build"))?,
            time_ms,
        })))
    };
    let compiled = caller.cancel.run_until_cancelled(entry.get_or_try_init(compile)).await;
    let compiled = compiled.unwrap_or_else(|| Err(EarlyEnd::cancelled())).cloned();
    engine.builds.release(key, entry);
    match compiled? {
        Compiled::Built(build) => Ok(Built { build, cached }),
        Compiled::Failed(result) => {
            Err(EarlyEnd::Verdict(RunResult { compile_cached: Some(cached), ..*result }.into()))
        }
    }
}

/// Everything that can change a build, and the user, so that nobody learns from the cache what another has compiled.
fn key(plan: &Plan, runtime: &Runtime, argv: &[String], bounds: &Bounds, owner: &Owner) -> Key {
    let toolchain = runtime.host_programs.iter().map(|program| program.identity());
    let setting =
        format!("{:?}", (owner, runtime.full_name(), argv, bounds.wall_ms, toolchain.collect::<Vec<_>>()));
    let files = plan.request.files.iter().flat_map(|(path, data)| [path.as_bytes(), data]);
    let parts: Vec<&[u8]> =
        [setting.as_bytes(), plan.source().unwrap_or_default()].into_iter().chain(files).collect();
    heavy(parts.iter().map(|part| part.len()).sum(), || {
        parts
            .iter()
            .fold(Sha256::new(), |hash, part| hash.chain_update(part.len().to_le_bytes()).chain_update(part))
            .finalize()
            .into()
    })
}
