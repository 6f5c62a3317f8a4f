//! From a client's options to a session with its jail.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::disk::Disk;
use super::entry::Entry;
use super::interpreter::{Interpreter, OWN};
use super::network;
use super::process_table::Processes;
use super::record::Record;
use super::session::{MAX_TUNNELS, Session};
use super::system::{self, ROOT, System};
use crate::config::budget::Budget;
use crate::config::limits::Bounds;
use crate::config::roots::SHARED_ROOT;
use crate::ipc::layout::WORKSPACE;
use crate::ipc::spawner::{Spec, SystemSpec};
use crate::languages::{Environment, Runtime};
use crate::protocol::{ErrorCode, ErrorReply, SessionOptions};
use crate::server::clients::peer::Caller;
use crate::server::egress::{Grants, Member};
use crate::server::engine::context::{Engine, spec_for};
use crate::server::engine::judge::EarlyEnd;
use crate::server::engine::place::Place;
use crate::server::engine::zygote_choice;
use crate::server::ops::store::{Files, Origin};
use crate::server::ops::{budget, tenants, validate};
use crate::server::util::{lock, now_ms};

const MAX_NOTES_BYTES: usize = 64 << 10;
/// What each costs beside its text.
const NOTE_OVERHEAD: usize = 64;

/// Options that can be met.
pub struct Checked<'a> {
    pub engine: &'a Arc<Engine>,
    options: SessionOptions,
    environment: Option<&'a Environment>,
    runtime: Option<&'a Runtime>,
    /// Of a system session.
    files: Option<Files>,
    pub bounds: Bounds,
    budget: Option<Budget>,
    /// Whether the session has had a jail before.
    has_run: bool,
}

/// With an `origin`, it is a system session that starts from that.
pub fn check<'a>(
    engine: &'a Arc<Engine>,
    caller: &Caller,
    mut options: SessionOptions,
    origin: Option<Origin>,
) -> Result<Checked<'a>, ErrorReply> {
    let config = &engine.config;
    let tenant = &caller.tenant;
    if origin.is_none() {
        tenants::check_environment(tenant, options.environment.as_deref())?;
    }
    tenants::check_grants(engine, tenant, options.allow.as_deref())?;
    options
        .network
        .iter()
        .try_for_each(|list| network::read_list(list, Some((&config.network, tenant))).map(drop))?;
    options.open_network |= options.network.is_some();
    options.system |= origin.is_some();
    options.lifetime_ms.map_or(Ok(()), |ms| check_span(engine, "lifetime_ms", ms))?;
    options.idle_ms.map_or(Ok(()), |ms| check_span(engine, "idle_ms", ms))?;
    settle(engine, caller, options, origin)
}

/// For a session that is on disk. Its times and its own list of destinations stay as they were accepted.
pub fn check_again<'a>(
    engine: &'a Arc<Engine>,
    caller: &Caller,
    options: SessionOptions,
    files: Files,
) -> Result<Checked<'a>, ErrorReply> {
    Ok(Checked { has_run: true, ..settle(engine, caller, options, Some(files.into()))? })
}

fn settle<'a>(
    engine: &'a Arc<Engine>,
    caller: &Caller,
    mut options: SessionOptions,
    origin: Option<Origin>,
) -> Result<Checked<'a>, ErrorReply> {
    let config = &engine.config;
    let origin = options.system.then(|| system::check(engine, caller, &options, origin)).transpose()?;
    let environment = match &origin {
        Some(origin) => system::runtimes(engine, &origin.files)?,
        None => validate::environment(engine, options.environment.as_deref())?,
    };
    let runtime =
        options.language.as_deref().map(|name| validate::runtime(engine, environment, name)).transpose()?;
    let environment =
        environment.or_else(|| engine.catalog.environment(&Environment::name_for(&runtime?.name)).ok());
    let settle = if options.system { system::bounds } else { validate::bounds };
    let bounds = settle(config, &validate::defaults_for(config, runtime), &options.limits)?;
    let files = origin.map(|origin| system::take_defaults(&mut options, origin, environment));
    system::check_user(options.user.as_deref(), options.system)?;
    validate::require(
        options.system || options.groups.is_empty() && options.mounts.is_empty(),
        "groups and mounts need a system session",
    )?;
    validate::check_words([].iter(), &options.env)?;
    let budget = budget::read(config, options.allow.as_deref())?;
    let may_write = budget.as_ref().is_none_or(|budget| budget.fs);
    validate::require(may_write || !options.writable_root, "writable_root needs the effect fs in allow")?;
    validate::require(options.writable_root || !options.user_account, "user_account needs writable_root")?;
    validate::require(budget.is_none() || !options.open_network, "give either allow or open_network")?;
    validate::require(options.reserve_cpus.is_none_or(|cpus| cpus > 0.0), "reserve_cpus must be above 0")?;
    validate::check_label(options.label.as_deref())?;
    options.cwd.iter().try_for_each(|cwd| validate::check_path("cwd", cwd))?;
    check_notes(&options.notes)?;
    Ok(Checked { engine, options, environment, runtime, files, bounds, budget, has_run: false })
}

pub fn check_notes(notes: &BTreeMap<String, String>) -> Result<(), ErrorReply> {
    let bytes = notes.iter().map(|(name, text)| name.len() + text.len() + NOTE_OVERHEAD).sum();
    validate::at_most(bytes, MAX_NOTES_BYTES, "bytes in notes")
}

/// An empty note is removed.
pub fn change_notes(
    notes: &mut BTreeMap<String, String>,
    changes: BTreeMap<String, String>,
) -> Result<(), ErrorReply> {
    notes.extend(changes);
    notes.retain(|_, text| !text.is_empty());
    check_notes(notes)
}

/// Of a time for which a session may stay open with no request.
pub fn check_span(engine: &Engine, name: &str, ms: u64) -> Result<(), ErrorReply> {
    validate::require(ms > 0, format_args!("{name} must be at least 1"))?;
    let most = engine.config.sessions.max_idle_ms;
    if ms > most.get() {
        let message = format!("{name} may be at most {most} on this host");
        return Err(ErrorReply::new(ErrorCode::NotPermitted, message));
    }
    Ok(())
}

impl Checked<'_> {
    fn environment_name(&self) -> Option<String> {
        self.options.environment.clone().or(self.environment.map(|environment| environment.info.name.clone()))
    }

    pub fn record(&self, caller: &Caller) -> Record {
        let options = self.options.clone();
        let owner = caller.peer.owner();
        let usual_idle = options.lifetime_ms.is_none().then_some(self.engine.config.sessions.idle_ms.get());
        Record {
            uid: owner.uid,
            acts_for: owner.name.as_deref().map(Into::into),
            tenant: caller.tenant.name.to_string(),
            files: self.files.clone(),
            environment: self.environment_name(),
            limits: self.bounds.to_limits(),
            opened_ms: now_ms(),
            ends_ms: options.lifetime_ms.map(|ms| now_ms().saturating_add(ms)),
            idle_ms: options.idle_ms.or(usual_idle),
            paused: None,
            interpreters: Vec::new(),
            restarts: 0,
            options,
        }
    }

    /// Also returns the Python of which a worker waits in the jail, or why none does.
    async fn build_jail(
        &self,
        entry: &Entry,
        has_device: bool,
        caller: &Caller,
    ) -> Result<(Place, Result<String, String>), EarlyEnd> {
        let Self { engine, ref options, environment, runtime, .. } = *self;
        let root = runtime.map(|each| each.root).or(environment.map(|each| each.root)).unwrap_or(SHARED_ROOT);
        let spec = Spec {
            session: true,
            overcommitted: engine.config.sessions.overcommit_mb.is_some()
                && caller.tenant.rules.overcommit != Some(false),
            read_only: self.budget.as_ref().is_some_and(|budget| !budget.fs),
            writable_root: options.writable_root,
            user_account: options.user_account,
            ..spec_for(root, &self.bounds)
        };
        if let Some(Files { stacks, host, .. }) = &self.files {
            let disk = entry.lasts().then(|| entry.id.clone());
            let system = SystemSpec {
                stacks: stacks.clone(),
                is_image: host.is_none(),
                disk,
                has_run: self.has_run,
                has_device,
                mounts: options.mounts.clone(),
            };
            let place = engine.open_system_session(spec, system, caller).await?;
            return Ok((place, Err("a system session's Python is its own".into())));
        }
        let python = runtime.or_else(|| engine.catalog.find_in(environment, "python").ok());
        let choice =
            zygote_choice::choose_for_session(engine, python.filter(|each| each.root == root), options).await;
        let zygote = choice.as_ref().ok().map(|(_, zygote)| *zygote);
        let mut place = engine.open_session(Spec { zygote, ..spec }, caller).await?;
        let warm =
            choice.and_then(|(python, _)| place.take_warm_failure().map_or(Ok(python.name.clone()), Err));
        Ok((place, warm))
    }

    pub async fn open(&self, entry: &Entry, caller: &Caller) -> Result<Session, ErrorReply> {
        let Self { engine, ref options, bounds, .. } = *self;
        let network = engine.config.network.for_session(options.system);
        let open = Grants::open(&network, &caller.tenant.rules).filter(|_| options.open_network);
        let (mut place, warm) = self
            .build_jail(entry, open.is_some() || !options.groups.is_empty(), caller)
            .await
            .map_err(EarlyEnd::into_error)?;
        // These may have been changed while it waited.
        let (user, list, restarts) = {
            let record = lock(&entry.record);
            (record.options.user.clone(), record.options.network.clone(), record.restarts)
        };
        let disk = place
            .jail()
            .and_then(|jail| Some(Disk::new(jail.disk.clone()?, &engine.storage_dir(), &jail.meter)));
        let system = disk.transpose()?.zip(self.files.clone()).map(|(disk, files)| System {
            user: user.unwrap_or(ROOT.into()).into(),
            files,
            disk,
            last_saved: None.into(),
        });
        let mut env = options.env.clone();
        if let Some(open) = &open {
            network::add_variables(&mut env, open, options.system);
            list.iter()
                .try_for_each(|list| network::read_list(list, None).map(|rules| open.narrow(rules)))?;
        }
        for name in ["USER", "LOGNAME"].into_iter().filter(|_| options.user_account) {
            env.entry(name.into()).or_insert("user".into());
        }
        let mut grants = open.or(self.budget.as_ref().map(|budget| Grants::of(budget, &network)));
        if !options.groups.is_empty() {
            let member = Member::new(&entry.owner, &options.groups).map_err(ErrorReply::invalid)?;
            grants = Some(grants.unwrap_or_else(|| Grants::closed(&network)).with_groups(member));
        }
        let (operations, meter, jail) = place.open_operations(grants.clone()).await?;
        let cwd: Option<String> =
            options.cwd.as_ref().map(|cwd| Path::new(WORKSPACE).join(cwd).to_string_lossy().into());
        let session = Session {
            id: entry.id.as_str().into(),
            owner: entry.owner.clone(),
            tenant: caller.tenant.clone(),
            overcommitted: place.spec().overcommitted,
            interpreters: vec![Arc::new(Interpreter::new(OWN.into(), cwd.clone(), env.clone(), place))]
                .into(),
            cwd,
            grants,
            label: options.label.clone(),
            engine: engine.clone(),
            environment: self.environment_name(),
            system,
            language: self.runtime.map(|runtime| runtime.name.clone()),
            bounds,
            env,
            allow: options.allow.clone(),
            warm,
            operations,
            meter,
            processes: Processes::new(
                &engine.scheduler.output_of(&caller.tenant),
                restarts + u32::from(self.has_run),
            ),
            tunnels: Semaphore::new(MAX_TUNNELS),
            jail,
            lines: Default::default(),
            activity: entry.activity.clone(),
            is_ready: if self.has_run { Default::default() } else { ().into() },
            lasts_until: entry.lasts().then(|| entry.ended.clone()),
            closed: entry.ended.child_token(),
        };
        // A session that is on disk must go on even if that is full.
        self.furnish(&session).await.or_else(|error| if self.has_run { Ok(()) } else { Err(error) })?;
        // Nobody would learn the id of one whose request is cancelled.
        if caller.cancel.is_cancelled() { Err(EarlyEnd::cancelled().into_error()) } else { Ok(session) }
    }

    async fn furnish(&self, session: &Session) -> Result<(), ErrorReply> {
        if let Some(cwd) = &session.cwd {
            session.make_folder(cwd, self.options.system.then(|| ROOT.into())).await?;
        }
        if self.options.system {
            // The folder is there, so this only tries the user.
            session.make_folder("/", None).await?;
            if let Some(file) =
                self.engine.config.network.certificates.as_ref().filter(|_| session.grants.is_some())
            {
                network::add_certificates(session, file).await?;
            }
        }
        Ok(())
    }
}
