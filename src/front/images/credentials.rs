//! A registry's user and password, from the files that `docker login` and `podman login` write.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::config::reference::{DEFAULT_REGISTRY, Reference};

/// What `docker login` calls the default registry.
pub const DEFAULT_LOGIN: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Logins {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Login {
    auth: String,
    #[serde(alias = "Username")]
    pub username: String,
    #[serde(alias = "Secret")]
    pub password: String,
}

impl Login {
    /// With its user and password, if it has those in either form.
    pub fn complete(self) -> Option<Self> {
        if !self.password.is_empty() {
            return Some(self);
        }
        let joined = String::from_utf8(BASE64_STANDARD.decode(&self.auth).ok()?).ok()?;
        joined.split_once(':').map(|(username, password)| Self {
            username: username.into(),
            password: password.into(),
            ..self
        })
    }

    /// The value of an `Authorization` header.
    pub fn header(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }
}

/// Absent unless the user has logged in there.
pub fn find(reference: &Reference) -> Result<Option<Login>> {
    let named = |variable| std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let docker = named("DOCKER_CONFIG").or_else(|| Some(named("HOME")?.join(".docker")));
    let usual = [
        named("XDG_RUNTIME_DIR").map(|folder| folder.join("containers/auth.json")),
        docker.map(|folder| folder.join("config.json")),
    ];
    let files = match named("REGISTRY_AUTH_FILE") {
        Some(file) => vec![file],
        None => usual.into_iter().flatten().filter(|file| file.is_file()).collect(),
    };
    for file in files {
        let read = || -> Result<Logins> { Ok(serde_json::from_slice(&std::fs::read(&file)?)?) };
        let logins = read().with_context(|| format!("cannot read the credentials in {}", file.display()))?;
        if let Some(login) = logins.find(reference) {
            return Ok(Some(login));
        }
    }
    Ok(None)
}

impl From<BTreeMap<String, Login>> for Logins {
    fn from(auths: BTreeMap<String, Login>) -> Self {
        Self { auths, ..Self::default() }
    }
}

impl Logins {
    /// What the file says, or its helper.
    pub fn find(&self, reference: &Reference) -> Option<Login> {
        let registry = reference.registry.as_str();
        let full_name = format!("{registry}/{}/", reference.repository);
        // A key is a host, a host with the start of a repository, or a URL.
        let covers = |key: &str| match key.split_once("://") {
            _ if key == DEFAULT_LOGIN => registry == DEFAULT_REGISTRY,
            Some((_, rest)) => rest.split('/').next() == Some(registry),
            None => full_name.starts_with(&format!("{key}/")),
        };
        let stored = self.auths.iter().filter(|(key, _)| covers(key)).max_by_key(|(key, _)| key.len());
        let server = if registry == DEFAULT_REGISTRY { DEFAULT_LOGIN } else { registry };
        let helper = self.cred_helpers.get(server).or(self.creds_store.as_ref());
        helper.and_then(|helper| ask_helper(helper, server)).or_else(|| stored?.1.clone().complete())
    }
}

fn ask_helper(helper: &str, server: &str) -> Option<Login> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
    let _ = child.stdin.take()?.write_all(server.as_bytes());
    serde_json::from_slice::<Login>(&child.wait_with_output().ok()?.stdout).ok()?.complete()
}
