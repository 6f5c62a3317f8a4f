//! A runtime's tools, as jobs: its compiler, `prepare`, and the commands that tell its version, card or audit.

use std::sync::Arc;

use super::bundle::Bundle;
use super::context::{Engine, spec_for};
use super::facts::ReturnedFile;
use super::job::{Job, Stream};
use super::judge::{EarlyEnd, Policy, Role, judge};
use super::place::Place;
use crate::config::limits::Bounds;
use crate::ipc::init::{Collect, Exec, Keep, Launch};
use crate::ipc::layout::{BUILD, WORKSPACE};
use crate::ipc::spawner::Spec;
use crate::languages::Runtime;
use crate::languages::command::Variables;
use crate::protocol::RunResult;
use crate::server::clients::peer::Caller;
use crate::server::engine::plan::Plan;
use crate::server::supply::scheduler::Turn;
use crate::server::util::cannot;

const MAX_PRODUCTS: usize = 4096;

pub struct Tool<'a> {
    engine: &'a Arc<Engine>,
    runtime: &'a Runtime,
    pub bounds: Bounds,
    /// The request whose code and files lie beside it.
    subject: Option<&'a Plan<'a>>,
}

pub struct Finished {
    /// As for a program that it compiled. Its `stderr` has both of the tool's streams.
    pub result: RunResult,
    /// Absent unless it ended by itself and all was kept.
    pub stdout: Option<Vec<u8>>,
    /// What it left in [`BUILD`].
    pub products: Vec<ReturnedFile>,
}

impl<'a> Tool<'a> {
    pub fn new(
        engine: &'a Arc<Engine>,
        runtime: &'a Runtime,
        wall_ms: u64,
        subject: Option<&'a Plan<'a>>,
    ) -> Self {
        let settings = &engine.config.compile;
        let cpus = engine.config.ceilings().cpus;
        let memory_mb = settings.memory_mb.get();
        let pids = settings.pids.get();
        let disk_mb = settings.disk_mb.get();
        Self {
            engine,
            runtime,
            bounds: Bounds { wall_ms, memory_mb, pids, disk_mb, cpus, ..Bounds::DEFAULTS },
            subject,
        }
    }

    pub fn variables(&self, optimize: bool) -> Variables<'a> {
        let variables = Variables::new(self.runtime, &self.bounds).optimized(optimize);
        match self.subject {
            Some(plan) => variables.with_reading(&plan.reading).with("source", &plan.reading.file_name),
            None => variables.with("source", &self.runtime.definition.source),
        }
    }

    fn spec(&self) -> Spec {
        spec_for(self.runtime.compile_root, &self.bounds)
    }

    pub async fn run(&self, argv: Vec<String>, caller: &Caller) -> Result<Finished, EarlyEnd> {
        self.run_in(self.engine.admit([self.spec()], &self.bounds, caller).await?, argv, caller).await
    }

    /// Without waiting for a turn.
    pub async fn run_at_once(&self, argv: Vec<String>) -> Result<Finished, EarlyEnd> {
        self.run_in(self.engine.admit_at_once(self.spec()), argv, &Caller::internal()).await
    }

    async fn run_in(
        &self,
        (turn, [mut place]): (Turn, [Place; 1]),
        argv: Vec<String>,
        caller: &Caller,
    ) -> Result<Finished, EarlyEnd> {
        let bounds = self.bounds;
        let inputs = self.subject.map(|plan| plan.inputs(Some(&plan.reading.file_name))).transpose()?;
        // Makes the folder. It is deleted before the products are collected.
        let placeholder = format!("{BUILD}/.empty");
        let folder =
            Bundle::new([(placeholder.clone(), &[][..], false)]).map_err(cannot("hold the files"))?;
        let env = Variables::new(self.runtime, &bounds).environment(&Default::default());
        let kept = Stream::Kept(bounds.output_bytes, None);
        let job = Job {
            launch: Launch::Exec(Exec { argv, env, cwd: WORKSPACE.into(), stack_bytes: None, user: None }),
            warm_orders: None,
            own_files: None,
            keep: Keep::No,
            total: None,
            bundles: inputs.iter().chain([&folder]).collect(),
            streams: vec![Stream::Bytes(&[]), kept, kept],
            collect: Collect {
                patterns: Some(vec![BUILD.into()]),
                max_files: MAX_PRODUCTS,
                max_bytes: bounds.disk_mb << 20,
            },
            temporary: Some(placeholder),
            bounds,
            policy: None,
            grants: None,
        };
        let mut facts = place.run(&job, &turn, caller).await?;
        let products = std::mem::take(&mut facts.files);
        let stdout = (!facts.stdout.is_cut()).then(|| facts.stdout.kept.clone());
        let role = Role::Tool { too_many_files: products.len() >= MAX_PRODUCTS };
        let result =
            judge(facts, Policy { role, bounds: &bounds, runtime: None, isolation: &self.engine.isolation })?;
        if caller.cancel.is_cancelled() {
            return Err(EarlyEnd::cancelled());
        }
        Ok(Finished { stdout: stdout.filter(|_| result.exit_code.is_some()), result, products })
    }
}
