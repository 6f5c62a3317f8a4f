//! The `info` operation, and the counts behind it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::{StreamExt, stream};

use crate::config::limits::Bounds;
use crate::host::{OWNER, Version};
use crate::languages::Runtime;
use crate::protocol::{
    ErrorCode, ErrorReply, Grade, Info, Isolation, Load, MAX_REQUEST_BYTES, RuntimeInfo, Status, VERSION,
    Verdict,
};
use crate::server::clients::peer::Caller;
use crate::server::clients::tenant::is_gateway;
use crate::server::engine::context::Engine;
use crate::server::engine::tool::{Finished, Tool};
use crate::server::ops::image_list::ImageList;
use crate::server::ops::request::{InfoOp, MAX_CASES};
use crate::server::ops::tenants::{self, Uses};
use crate::server::ops::validate;
use crate::server::util::{forever, lock};

const VERSION_TIME_LIMIT_MS: u64 = 30_000;

pub struct Tally {
    started: Instant,
    pub connections: AtomicU64,
    pub tenants: &'static Uses,
    images: ImageList,
    verdicts: Mutex<BTreeMap<Status, u64>>,
    errors: Mutex<BTreeMap<ErrorCode, u64>>,
}

impl Tally {
    pub fn start() -> Self {
        let (connections, images, verdicts, errors) = Default::default();
        Self {
            started: Instant::now(),
            connections,
            tenants: forever(Uses::default()),
            images,
            verdicts,
            errors,
        }
    }

    pub fn verdict(&self, status: Status) {
        *lock(&self.verdicts).entry(status).or_default() += 1;
    }

    /// A graded sample counts as one run.
    pub fn grade(&self, grade: &Grade) {
        self.verdict(match grade.verdict {
            Verdict::Passed => Status::Ok,
            Verdict::Failed => Status::WrongAnswer,
            Verdict::EarlyExit => Status::Error,
            Verdict::CompileError => Status::CompileError,
            Verdict::Timeout => Status::Timeout,
            Verdict::OutOfMemory => Status::OutOfMemory,
            Verdict::NotJudged => return grade.error.into_iter().for_each(|code| self.error(code)),
        });
    }

    pub fn error(&self, code: ErrorCode) {
        *lock(&self.errors).entry(code).or_default() += 1;
    }
}

pub fn isolation(cgroups: Version, own_uid: bool, defaults: &Bounds) -> Isolation {
    Isolation {
        namespaces: ["user", "net", "pid", "mount", "ipc", "uts", "cgroup"].map(Into::into).into(),
        cgroup: cgroups as u8,
        seccomp: "default".into(),
        limits: defaults.to_limits(),
        warm: false,
        cold_because: None,
        own_uid,
        weaker: (!own_uid)
            .then(|| "one host uid: the daemon has no root, so every jail runs as its user".into())
            .into_iter()
            .collect(),
    }
}

/// `engine` is the one that has the environment in `op`, and `host` the one that has all but the images.
pub async fn info(
    host: &Engine,
    engine: &Arc<Engine>,
    tally: &Tally,
    sessions: &BTreeMap<Arc<str>, u64>,
    op: InfoOp,
    caller: &Caller,
) -> Result<Info, ErrorReply> {
    tenants::check_environment(&caller.tenant, op.environment.as_deref())?;
    let environment = validate::environment(engine, op.environment.as_deref())?;
    let runtimes = environment.map_or(&engine.catalog.runtimes, |environment| &environment.runtimes);
    if op.versions != Some(false) {
        let asked =
            runtimes.iter().map(|runtime| runtime.version.get_or_init(move || ask_version(engine, runtime)));
        stream::iter(asked.collect::<Vec<_>>()).buffered(engine.scheduler.slots()).count().await;
    }
    let describe = |runtime: &Runtime| RuntimeInfo {
        name: runtime.name.clone(),
        aliases: runtime.definition.aliases.clone(),
        extensions: runtime.definition.extensions.clone(),
        version: runtime.version.get().cloned().flatten(),
        compiled: runtime.is_compiled(),
        preload: if runtime.zygotes.is_empty() { Vec::new() } else { runtime.definition.preload.clone() },
    };
    fn by_name<K: ToString>(counts: &Mutex<BTreeMap<K, u64>>) -> BTreeMap<String, u64> {
        lock(counts).iter().map(|(key, count)| (key.to_string(), *count)).collect()
    }
    let sees_all = caller.peer.acts_for.get().is_none() && is_gateway(&engine.config, caller.peer.uid);
    let mut tenants = tally.tenants.describe((!sees_all).then_some(&caller.tenant));
    for load in &mut tenants {
        load.sessions = sessions.get(load.tenant.as_str()).copied().unwrap_or(0);
        engine.scheduler.describe(load);
    }
    let mut environments = tally.images.describe(&host.catalog).await;
    environments.extend(host.catalog.made_environments().map(|each| each.info.clone()));
    environments.retain(|each| caller.tenant.rules.may_use(&each.name));
    environments.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Info {
        tenants,
        protocol: VERSION,
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_ms: tally.started.elapsed().as_millis() as u64,
        runtimes: runtimes.iter().map(describe).collect(),
        missing_runtimes: engine.catalog.missing.clone(),
        environments,
        environments_dir: host.catalog.environments_dir.clone(),
        storage_dir: host.catalog.storage_dir.clone(),
        tenant: caller.tenant.name.to_string(),
        owner_uid: OWNER.as_raw(),
        defaults: engine.config.defaults().to_limits(),
        ceilings: engine.config.ceilings().to_limits(),
        max_request_bytes: MAX_REQUEST_BYTES as u64,
        max_reply_bytes: max_reply_bytes(engine),
        isolation: engine.isolation.clone(),
        load: Load {
            sessions: sessions.values().sum(),
            connections: tally.connections.load(Ordering::Relaxed),
            ..engine.scheduler.load()
        },
        pools: engine.pool.describe(&engine.catalog.zygotes),
        verdicts: by_name(&tally.verdicts),
        errors: by_name(&tally.errors),
    })
}

/// Two streams, twice over with `cases`, at six bytes of JSON and two of base64 for each byte; files as base64;
/// and the other fields of every case.
fn max_reply_bytes(engine: &Engine) -> u64 {
    let bytes = 4 * 8 * engine.config.ceilings().output_bytes
        + (engine.config.artifacts.total_mb.min(1024) << 21)
        + MAX_CASES as u64 * (16 << 10);
    bytes.min(u32::MAX.into())
}

async fn ask_version(engine: &Arc<Engine>, runtime: &Runtime) -> Option<String> {
    let tool = Tool::new(engine, runtime, VERSION_TIME_LIMIT_MS, None);
    let argv =
        Some(tool.variables(true).expand(&runtime.definition.version)).filter(|argv| !argv.is_empty())?;
    let Finished { result, stdout, .. } =
        tool.run_at_once(argv).await.ok().filter(|done| done.result.status == Status::Ok)?;
    let text = format!("{}{}", String::from_utf8_lossy(&stdout?), result.stderr);
    text.lines().map(str::trim).find(|line| !line.is_empty()).map(|line| format!("{line:.200}"))
}
