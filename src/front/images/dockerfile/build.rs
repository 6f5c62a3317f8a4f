//! Carries out a Dockerfile's stages, step by step.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::backend::{Backend, Change};
use super::ignore::Ignore;
use super::instruction::{Cache, Command, Copy, Instruction, Run};
use super::lines::Line;
use super::plan::{self, Origin, Plan, Step, at};
use super::sessions::{Job, Sessions};
use super::sources::Tree;
use super::words::{Variables, expand};
use crate::archive::files::tidy;
use crate::config::storage::Image;
use crate::languages::command::is_variable;
use crate::protocol::Unpack;

/// Docker's, for an image that has none.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_DOCKERFILE_BYTES: u64 = 16 << 20;

/// What to build.
pub struct Project {
    pub plan: Plan,
    context: PathBuf,
    ignore: Ignore,
    arguments: Variables,
}

impl Project {
    pub fn read(
        file: &Path,
        context: Option<&Path>,
        arguments: Variables,
        target: Option<&str>,
    ) -> Result<Self> {
        let context = context.map_or(std::path::absolute(file)?.with_file_name(""), Into::into);
        let project = Self::whole(file, &context, arguments, target)?;
        Ok(Self { ignore: Ignore::read(file, &context)?, ..project })
    }

    /// For a context whose sender has left out what it ignores. It must send the Dockerfile and `.dockerignore` all the
    /// same, so those are deleted here if they are ignored.
    pub fn sent(file: &Path, context: &Path, arguments: Variables, target: Option<&str>) -> Result<Self> {
        let project = Self::whole(file, context, arguments, target)?;
        let ignore = Ignore::read(file, context)?;
        for path in [file, &context.join(".dockerignore")] {
            if path.strip_prefix(context).is_ok_and(|name| ignore.has(name)) {
                fs::remove_file(path)?;
            }
        }
        Ok(project)
    }

    fn whole(file: &Path, context: &Path, arguments: Variables, target: Option<&str>) -> Result<Self> {
        let read = || -> Result<Plan> {
            ensure!(file.metadata()?.len() <= MAX_DOCKERFILE_BYTES, "it has more than 16 MiB");
            let text = crate::text::decode(&fs::read(file)?)
                .or_else(|line| bail!("line {line}: this is not UTF-8 text"))?;
            Plan::new(&text, &arguments, target)
        };
        let plan = read().with_context(|| file.display().to_string())?;
        ensure!(context.is_dir(), "the context {} is not a folder", context.display());
        Ok(Self { plan, ignore: Ignore::default(), context: context.into(), arguments })
    }
}

/// Returns the image's files, and the rest of it.
pub fn build<B: Backend>(
    project: &Project,
    backend: &mut B,
    sessions: &Sessions,
) -> Result<(B::Files, Image)> {
    Builder { project, backend, sessions }.build()
}

struct Builder<'a, B> {
    project: &'a Project,
    backend: &'a mut B,
    sessions: &'a Sessions,
}

/// A stage, as far as it has been built.
#[derive(Clone, Default)]
struct State<F> {
    files: F,
    /// Without layers.
    image: Image,
    arguments: Variables,
    /// An `ENTRYPOINT` clears only a `CMD` that came from the base.
    has_own_cmd: bool,
}

impl<F> State<F> {
    fn variables(&self) -> Variables {
        self.arguments.clone().into_iter().chain(self.image.env.clone()).collect()
    }

    fn cwd(&self) -> &Path {
        self.image.cwd.as_deref().unwrap_or("/").as_ref()
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        let shell = self.image.settings.shell.clone().unwrap_or(vec!["/bin/sh".into(), "-c".into()]);
        match command {
            Command::Exec(argv) => argv.clone(),
            Command::Shell(text) => [shell, vec![text.clone()]].concat(),
            // The interpreter, and the one argument that `#!` may give it.
            Command::Script(text) => {
                let (program, argument) =
                    super::lines::first_word(text[2..].lines().next().unwrap_or_default());
                [program, argument].into_iter().filter(|word| !word.is_empty()).map(Into::into).collect()
            }
        }
    }
}

impl<B: Backend> Builder<'_, B> {
    fn build(mut self) -> Result<(B::Files, Image)> {
        let plan = &self.project.plan;
        let sessions = self.sessions;
        let total = plan.lines().count();
        let mut count = 0;
        let mut announce = |line: &Line| {
            count += 1;
            sessions.say(format_args!("[{count}/{total}] {}", line.summary()));
        };
        let mut built = HashMap::new();
        let mut last = Default::default();
        for index in plan.needed.iter().copied() {
            let stage = &plan.stages[index];
            announce(&stage.from);
            let mut state = self.begin(&stage.origin, &built).with_context(|| at(&stage.from))?;
            for trigger in std::mem::take(&mut state.image.settings.on_build) {
                let mut fire = || {
                    plan::steps(&trigger)?
                        .iter()
                        .try_for_each(|step| self.step(step, index, &mut state, &built))
                };
                fire().with_context(|| format!("{}: in an ONBUILD of that image", at(&stage.from)))?;
            }
            for step in &stage.steps {
                announce(&step.line);
                self.step(step, index, &mut state, &built).with_context(|| at(&step.line))?;
            }
            last = (state.files.clone(), state.image.clone());
            built.insert(index, state);
        }
        Ok(last)
    }

    fn begin(&mut self, origin: &Origin, built: &HashMap<usize, State<B::Files>>) -> Result<State<B::Files>> {
        let mut state = match origin {
            Origin::Stage(index) => built.get(index).context("that stage has not been built")?.clone(),
            Origin::Image(name) if name == "scratch" => State::default(),
            Origin::Image(name) => {
                let (files, Image { user, cwd, env, settings, .. }) = self.backend.find(name)?;
                State {
                    files,
                    image: Image { user, cwd, env, settings, ..Image::default() },
                    ..State::default()
                }
            }
        };
        state.image.env.entry("PATH".into()).or_insert(PATH.into());
        Ok(State { has_own_cmd: false, ..state })
    }

    fn step(
        &mut self,
        step: &Step,
        stage: usize,
        state: &mut State<B::Files>,
        built: &HashMap<usize, State<B::Files>>,
    ) -> Result<()> {
        let variables = state.variables();
        let escape = step.line.escape;
        let word = |text: &String| expand(text, &variables, escape);
        let pairs = |pairs: &[(String, String)]| -> Result<Vec<_>> {
            pairs.iter().map(|(name, value)| Ok((word(name)?, word(value)?))).collect()
        };
        let settings = &mut state.image.settings;
        match &step.instruction {
            Instruction::Run(run) => {
                let mut caches = run.caches.clone();
                for Cache { target, owner, mode } in &mut caches {
                    for text in [Some(target), owner.as_mut(), mode.as_mut()].into_iter().flatten() {
                        *text = word(text)?;
                    }
                }
                self.run(&Run { caches, ..run.clone() }, state)?;
            }
            Instruction::Copy(copy) => {
                let origin = copy.from.as_ref().map(|from| self.project.plan.origin(stage, from, escape));
                let from = origin.map(|origin| self.begin(&origin?, built)).transpose()?;
                self.copy(&copy.expanded(&variables, escape)?, from.as_ref(), state)?;
            }
            Instruction::Workdir(path) => {
                let path = Path::new("/").join(tidy(&state.cwd().join(word(path)?)));
                state.image.cwd = Some(path.to_string_lossy().trim_end_matches('/').to_owned())
                    .filter(|cwd| !cwd.is_empty());
                let owner = state.image.user.clone();
                let recipe = format!("workdir {path:?} {owner:?}");
                let folder = Unpack {
                    path: path.to_string_lossy().into(),
                    make_folders: true,
                    owner,
                    ..Unpack::default()
                };
                self.add_layer(state, &recipe, Change::Unpack(vec![(self.backend.spare_file()?, folder)]))?;
            }
            Instruction::Arg(declared) => {
                for (name, default) in declared {
                    let default =
                        default.as_ref().map(|text| expand(text, &state.variables(), escape)).transpose()?;
                    let Project { arguments, plan, .. } = self.project;
                    let value = arguments.get(name).cloned().or(default).or(plan.globals.get(name).cloned());
                    state.arguments.extend(value.map(|value| (name.clone(), value)));
                }
            }
            Instruction::Env(set) => {
                for (name, value) in pairs(set)? {
                    ensure!(is_variable(&name, &value), "{name:?} cannot be a variable");
                    state.image.env.insert(name, value);
                }
            }
            Instruction::Label(set) => settings.labels.extend(pairs(set)?),
            Instruction::User(user) => state.image.user = Some(word(user)?).filter(|user| !user.is_empty()),
            Instruction::Cmd(command) => {
                (state.image.settings.cmd, state.has_own_cmd) = (Some(state.argv(command)), true)
            }
            Instruction::Entrypoint(command) => {
                settings.cmd.take_if(|_| !state.has_own_cmd);
                state.image.settings.entrypoint = Some(state.argv(command));
            }
            Instruction::Shell(shell) => settings.shell = Some(shell.clone()),
            Instruction::Expose(ports) => {
                for port in ports
                    .iter()
                    .map(word)
                    .collect::<Result<Vec<_>>>()?
                    .iter()
                    .flat_map(|text| text.split_whitespace())
                {
                    let port = if port.contains('/') { port.to_lowercase() } else { format!("{port}/tcp") };
                    settings.exposed_ports.insert(port, json!({}));
                }
            }
            Instruction::Volume(paths) => {
                for path in paths {
                    settings.volumes.insert(word(path)?, json!({}));
                }
            }
            Instruction::StopSignal(signal) => settings.stop_signal = Some(word(signal)?),
            Instruction::Healthcheck(check) => settings.healthcheck = Some(check.clone()),
            Instruction::OnBuild(text) => settings.on_build.push(text.clone()),
            Instruction::From { .. } | Instruction::Nothing => {}
        }
        Ok(())
    }

    fn run(&mut self, run: &Run, state: &mut State<B::Files>) -> Result<()> {
        let job = Job {
            argv: state.argv(&run.command),
            script: if let Command::Script(text) = &run.command { Some(text.clone()) } else { None },
            user: state.image.user.clone(),
            cwd: state.image.cwd.clone(),
            env: state.variables(),
            has_network: run.has_network,
            caches: run.caches.iter().map(|it| (tidy(&state.cwd().join(&it.target)), it.clone())).collect(),
        };
        self.add_layer(state, &json!(job).to_string(), Change::Run(&job))
    }

    fn copy(
        &mut self,
        copy: &Copy,
        from: Option<&State<B::Files>>,
        state: &mut State<B::Files>,
    ) -> Result<()> {
        let context = Tree { root: &self.project.context, ignore: &self.project.ignore };
        let sources = (from.map(|from| &from.files), context);
        let (recipe, parts) = copy.prepare((&mut *self.backend, self.sessions), sources, state.cwd())?;
        self.add_layer(state, &recipe, Change::Unpack(parts))
    }

    /// Takes the step's result from the cache, or else makes the change. `recipe` is all that the result depends on.
    fn add_layer(&mut self, state: &mut State<B::Files>, recipe: &str, change: Change) -> Result<()> {
        let cached = self.backend.cached(&state.files, recipe);
        let cached = cached.inspect(|_| self.sessions.say(format_args!("  from the cache")));
        state.files = cached.map_or_else(|| self.backend.make(&state.files, recipe, change), Ok)?;
        Ok(())
    }
}
