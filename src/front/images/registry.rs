//! Pulling from a registry.

use std::fs::File;
use std::io::Seek;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::StatusCode;

use super::http::{self, Response, is_on_loopback, success};
use super::oci::{self, Described, Descriptor, Part, read_document, verified};
use crate::config::reference::{DEFAULT_REGISTRY, Reference};
use crate::hash::Hashing;
use crate::sys::lock::lock;

/// Where the default registry's API is.
const DEFAULT_API: &str = "registry-1.docker.io";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
/// Where podman and skopeo are told which images need a signature.
const POLICY: &str = "/etc/containers/policy.json";

/// A registry lacks an image, or keeps it from this user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotShown(&'static str);

pub struct Registry {
    reference: Reference,
    /// Up to and with the repository.
    url: String,
    login: Option<String>,
    authorization: Mutex<Option<String>>,
}

impl Registry {
    pub fn new(reference: Reference, login: Option<String>) -> Result<Self> {
        let policy = std::fs::read(POLICY).ok().and_then(|text| serde_json::from_slice(&text).ok());
        ensure!(
            policy.is_none_or(|policy| accepts_unsigned(&policy, &reference)),
            "{POLICY} rejects it or asks for a signature, and nscell checks none; \
             copy it to an archive with skopeo, which does"
        );
        let host = if reference.registry == DEFAULT_REGISTRY { DEFAULT_API } else { &reference.registry };
        let secure = format!("https://{host}/v2/");
        let lacks_tls = is_on_loopback(&secure) && http::get_once(&secure, &[]).is_err();
        let url =
            format!("{}://{host}/v2/{}", if lacks_tls { "http" } else { "https" }, reference.repository);
        Ok(Self { login, reference, url, authorization: None.into() })
    }

    pub fn describe(&self) -> Result<Described> {
        let Reference { tag, digest, .. } = &self.reference;
        let mut top =
            self.document("manifests", digest.as_ref().or(tag.as_ref()).map_or("", String::as_str))?;
        if let Some(digest) = digest {
            top = verified(top, digest)?;
        }
        oci::describe(top, |part, descriptor| match part {
            Part::Manifest => self.document("manifests", &descriptor.digest),
            Part::Config => self.document("blobs", &descriptor.digest),
        })
    }

    fn document(&self, kind: &str, name: &str) -> Result<Vec<u8>> {
        let response = self.get(&format!("{kind}/{name}"), &[("accept", MANIFEST_TYPES.into())])?;
        if response.status() == StatusCode::NOT_FOUND {
            return success(response).map(|_| Vec::new()).context(NotShown("the registry does not have it"));
        }
        read_document(success(response)?.into_body().into_reader())
    }

    pub fn download(&self, layer: &Descriptor, file: &mut File, bar: &ProgressBar) -> Result<()> {
        let path = format!("blobs/{}", layer.digest);
        http::download(file, layer.size, bar, |headers| self.get(&path, headers))?;
        ensure!(
            Hashing::new(&*file).finish()? == layer.hex()?,
            "what came as {} has another digest",
            layer.digest
        );
        Ok(file.rewind()?)
    }

    /// Logs in when the registry asks, which it does again when a token has run out.
    fn get(&self, path: &str, headers: &[(&str, String)]) -> Result<Response> {
        let authorization = || lock(&self.authorization);
        let send = || {
            let own = Vec::from_iter(authorization().clone().map(|value| ("authorization", value)));
            http::get(&format!("{}/{path}", self.url), &[headers, &own].concat())
        };
        let mut response = send()?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let answer = self.answer(http::header(&response, "www-authenticate"));
            *authorization() = answer.with_context(|| self.advice())?;
            response = send()?;
        }
        match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                success(response).with_context(|| self.advice())
            }
            _ => Ok(response),
        }
    }

    fn advice(&self) -> NotShown {
        NotShown(match self.login {
            Some(_) => "the registry does not have it, or does not accept your credentials",
            None => {
                "the registry does not have it, or wants credentials: use `docker login` or REGISTRY_AUTH_FILE"
            }
        })
    }

    fn answer(&self, challenge: &str) -> Result<Option<String>> {
        if !challenge.to_ascii_lowercase().starts_with("bearer ") {
            return Ok(self.login.clone());
        }
        let field = |name: &str| {
            let (_, rest) = challenge.split_once(&format!("{name}="))?;
            rest.strip_prefix('"').map_or(rest.split(',').next(), |quoted| quoted.split('"').next())
        };
        let realm = field("realm").context("the registry names no place to log in")?;
        ensure!(
            if is_on_loopback(realm) { is_on_loopback(&self.url) } else { realm.starts_with("https://") },
            "the registry asks for a login at {realm:.200?}, which is not safe"
        );
        let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let url = format!(
            "{realm}{}service={}&scope={}",
            if realm.contains('?') { '&' } else { '?' },
            encode(field("service").unwrap_or_default()),
            encode(&format!("repository:{}:pull", self.reference.repository)),
        );
        let login = Vec::from_iter(self.login.clone().map(|value| ("authorization", value)));
        let body = read_document(success(http::get(&url, &login)?)?.into_body().into_reader())?;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = reply["token"].as_str().or(reply["access_token"].as_str());
        Ok(Some(format!("Bearer {}", token.context("the registry gave no token")?)))
    }
}

/// Whether the narrowest scope of a `containers-policy.json` that covers the image asks for nothing.
fn accepts_unsigned(policy: &Value, reference: &Reference) -> bool {
    let name = format!("{}/{}", reference.registry, reference.repository);
    let host = reference.registry.split(':').next().unwrap_or_default();
    let mut scopes = vec![reference.canonical(), name.clone()];
    scopes.extend(name.rmatch_indices('/').map(|(at, _)| name[..at].to_owned()));
    scopes.extend(host.match_indices('.').map(|(at, _)| format!("*{}", &host[at..])));
    scopes.push(String::new());
    let rules = scopes.iter().find_map(|scope| policy["transports"]["docker"].get(scope));
    let mut rules = rules.unwrap_or(&policy["default"]).as_array().into_iter().flatten();
    rules.all(|rule| rule["type"] == "insecureAcceptAnything")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_narrowest_scope_of_a_policy_decides() {
        let policy = serde_json::json!({
            "default": [{ "type": "reject" }],
            "transports": { "docker": {
                "*.example.org": [{ "type": "insecureAcceptAnything" }],
                "r.example.org/signed": [{ "type": "signedBy" }],
            } },
        });
        let accepts = |name| accepts_unsigned(&policy, &Reference::parse(name).unwrap());
        assert_eq!(["r.example.org/a", "r.example.org/signed/a", "a"].map(accepts), [true, false, false]);
    }
}
