//! The daemon as one MCP client uses it: fixed settings, and at most one session.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Mutex;

use super::inbox::Folder;
use crate::client::{Client, Error, ReconnectingClient, Session};
use crate::ipc::layout::{OWN_FOLDERS, WORKSPACE};
use crate::protocol::{
    Bytes, EnvironmentInfo, ErrorCode, ErrorReply, Limits, RunRequest, RunResult, RuntimeInfo, SessionOptions,
};

/// The choices of whoever started the server.
pub struct Settings {
    /// Never empty; the first is the default.
    pub languages: Vec<RuntimeInfo>,
    pub environment: Option<EnvironmentInfo>,
    pub allow: Option<Vec<String>>,
    pub open_network: bool,
    /// Whether the session is a system session.
    pub system: bool,
    pub limits: Limits,
    pub files: BTreeMap<String, Bytes>,
    pub in_dirs: Vec<Folder>,
    pub max_output_chars: usize,
}

impl Settings {
    pub fn grants(&self, effect: &str) -> bool {
        self.allow.as_ref().is_none_or(|allow| allow.iter().any(|granted| granted == effect))
    }

    pub fn language_names(&self) -> Vec<&str> {
        self.languages.iter().map(|runtime| runtime.name.as_str()).collect()
    }
}

pub struct Sandbox {
    pub settings: Settings,
    client: ReconnectingClient,
    session: Mutex<Option<Arc<Session>>>,
    /// Whether a session has ended by itself since the model was last told of one.
    replaced: AtomicBool,
}

impl Sandbox {
    pub fn new(client: ReconnectingClient, settings: Settings) -> Self {
        Self { settings, client, session: Mutex::default(), replaced: false.into() }
    }

    /// Has the daemon judge the limits and the budget, so that a mistake in them stops the server at its start.
    pub async fn check_settings(&self) -> Result<(), Error> {
        if self.settings.system {
            return self.session(None).await.map(drop);
        }
        self.run(RunRequest::argv(["true"])).await.map(drop)
    }

    pub fn request(&self, language: Option<&str>, code: String) -> Result<RunRequest, Error> {
        let languages = &self.settings.languages;
        let runtime = language.map_or(languages.first(), |name| RuntimeInfo::find(languages, name));
        let runtime = runtime.ok_or_else(|| {
            let names = self.settings.language_names().join(", ");
            ErrorReply::new(ErrorCode::UnsupportedLanguage, format!("language must be one of: {names}"))
        })?;
        Ok(RunRequest::code(&runtime.name, code))
    }

    pub async fn run(&self, request: RunRequest) -> Result<RunResult, Error> {
        let Settings { allow, limits, files, .. } = &self.settings;
        let allow = allow.clone();
        let files = files.clone();
        let open_network = self.settings.open_network;
        // A system session's disk has a ceiling of its own, far above that of a fresh jail.
        let limits = Limits { disk_mb: limits.disk_mb.filter(|_| !self.settings.system), ..*limits };
        let request = RunRequest { allow, open_network, limits, files, ..request };
        self.client().await?.run(&request).await
    }

    /// What `work` gives, and whether the session had ended and was replaced.
    pub async fn in_session<T, Work: Future<Output = Result<T, Error>>>(
        &self,
        work: impl Fn(Arc<Session>) -> Work,
    ) -> Result<(T, bool), Error> {
        let session = self.session(None).await?;
        let outcome = match work(session.clone()).await {
            Err(Error::Reply(reply)) if reply.code == ErrorCode::NotFound && reply.errno.is_none() => {
                // It stays set if this call fails or is cancelled.
                self.replaced.store(true, Ordering::Relaxed);
                work(self.session(Some(session.id())).await?).await
            }
            outcome => outcome,
        };
        Ok((outcome?, self.replaced.swap(false, Ordering::Relaxed)))
    }

    pub async fn end_session(&self) -> Result<(), Error> {
        self.replaced.store(false, Ordering::Relaxed);
        let Some(session) = self.session.lock().await.take() else { return Ok(()) };
        self.reattached(session).await?.close().await
    }

    /// Nothing is retried or waited for: the model is told, and decides.
    pub async fn client(&self) -> Result<Client, Error> {
        Ok(self.client.try_connected().await?.client)
    }

    /// The session. One is opened if there is none, or only the one that has `ended`.
    async fn session(&self, ended: Option<&str>) -> Result<Arc<Session>, Error> {
        let mut current = self.session.lock().await;
        let session = match current.clone().filter(|session| Some(session.id()) != ended) {
            Some(session) => self.reattached(session).await?,
            None => Arc::new(self.open_session().await?),
        };
        Ok(current.insert(session).clone())
    }

    /// The same session, on a new connection if its own was lost.
    async fn reattached(&self, session: Arc<Session>) -> Result<Arc<Session>, Error> {
        match session.client().is_closed() {
            true => Ok(Arc::new(Session::attach(&self.client().await?, session.id()))),
            false => Ok(session),
        }
    }

    async fn open_session(&self) -> Result<Session, Error> {
        let Settings { languages, allow, limits, files, .. } = &self.settings;
        let language = languages.first().map(|runtime| runtime.name.clone());
        let options = SessionOptions {
            language,
            allow: allow.clone(),
            open_network: self.settings.open_network,
            system: self.settings.system,
            user: self.settings.system.then(|| "0".into()),
            // Files that are made there reach the user.
            cwd: self.settings.system.then(|| WORKSPACE.into()),
            writable_root: self.settings.grants("fs") && !self.settings.system,
            limits: *limits,
            ..Default::default()
        };
        let session = Session::open(&self.client().await?, &options).await?;
        // As in a fresh jail, so that what the model saves there reaches the user. An image's own folder stays.
        for folder in OWN_FOLDERS.into_iter().filter(|_| options.writable_root) {
            if session.client().remove_file(session.id(), folder, false).await.is_ok() {
                session.client().link_file(session.id(), folder, WORKSPACE).await?;
            }
        }
        for (path, data) in files {
            session.write_file(path, data).await?;
        }
        Ok(session)
    }
}
