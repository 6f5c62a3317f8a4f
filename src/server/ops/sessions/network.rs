//! A session's own list of destinations, and the certificate authorities that a system session is given.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use super::session::Session;
use super::system::ROOT;
use crate::config::network::{Network, Rule};
use crate::ipc::memory_file::{read_file, sealed_file};
use crate::ipc::operation::{FileOperation, Operation};
use crate::protocol::{ErrorCode, ErrorReply};
use crate::server::clients::tenant::Tenant;
use crate::server::egress::Grants;
use crate::server::ops::{budget, validate};
use crate::server::util::cannot;

const MAX_RULES: usize = 256;
/// Where Debian and Alpine, and Red Hat, keep all the authorities that they trust.
const BUNDLES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];
const MAX_BUNDLE_BYTES: u64 = 4 << 20;
/// `update-ca-certificates` finds the operator's here, so they outlast an upgrade and reach Java's store.
const ADDED: &str = "/usr/local/share/ca-certificates/nscell.crt";
/// The host's and the operator's, for programs that come with a bundle of their own.
const OWN_BUNDLE: &str = "/etc/ssl/nscell.crt";
const BUNDLE_VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
];

/// Reads a session's own list. A wildcard stands for what the operator permits beneath it. With `limits`, a destination that
/// it names and the operator does not permit is an error.
pub fn read_list(list: &[String], limits: Option<(&Network, &Tenant)>) -> Result<Vec<Rule>, ErrorReply> {
    validate::at_most(list.len(), MAX_RULES, "entries in network")?;
    let read = |entry: &String| {
        let rule: Rule =
            entry.parse().map_err(|problem| ErrorReply::invalid(format_args!("network: {problem:.400}")))?;
        match rule.only_destination().zip(limits) {
            Some((to, (network, tenant))) if !network.may_grant(&to) || !tenant.rules.may_grant(&to) => {
                let message = format!(
                    "net:{to} cannot be granted: the operator has not listed it for the tenant {}",
                    tenant.name
                );
                Err(ErrorReply::new(ErrorCode::NotPermitted, message))
            }
            _ => Ok(rule),
        }
    };
    list.iter().map(read).collect()
}

/// Adds the variables of an open network. A system session needs the proxy only for the host's loopback.
pub fn add_variables(env: &mut BTreeMap<String, String>, grants: &Grants, is_system: bool) {
    let has_proxy = !is_system || grants.share_loopback();
    let mut variables =
        if has_proxy { budget::proxy_variables(grants) } else { budget::index_variables(grants) };
    if is_system && grants.network.certificates.is_some() {
        variables.extend(BUNDLE_VARIABLES.map(|name| (name, OWN_BUNDLE.into())));
    }
    for (name, value) in variables {
        env.entry(name.into()).or_insert(value);
    }
}

/// Has a system session trust the authorities in the operator's file.
pub async fn add_certificates(session: &Session, file: &Path) -> Result<(), ErrorReply> {
    let unusable = |why: &dyn std::fmt::Display| {
        ErrorReply::internal(format_args!("cannot use network.certificates: {why}"))
    };
    let added = fs::read(file).map_err(|error| unusable(&error))?;
    let added = crate::text::decode(&added).unwrap_or_default().replace('\r', "") + "\n";
    if !added.contains("-----BEGIN CERTIFICATE-----") {
        return Err(unusable(&"it has no certificate in PEM format"));
    } else if added.contains("PRIVATE KEY-----") {
        return Err(unusable(&"it holds a private key, which every session could read"));
    }
    let hosts = BUNDLES.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    for (path, text) in [(ADDED, added.clone()), (OWN_BUNDLE, format!("{hosts}\n{added}"))] {
        if read(session, path).await?.as_ref() != Some(&text) {
            write(session, path, &text).await?;
        }
    }
    for path in BUNDLES {
        if let Some(bundle) = read(session, path).await?.filter(|bundle| !bundle.contains(added.trim())) {
            write(session, path, &format!("{bundle}\n{added}")).await?;
        }
    }
    Ok(())
}

fn as_root(path: &str, operation: FileOperation) -> Operation {
    Operation::File { path: path.into(), user: Some(ROOT.into()), operation }
}

async fn read(session: &Session, path: &str) -> Result<Option<String>, ErrorReply> {
    let opened = session.ask(as_root(path, FileOperation::Open), &[], None).await?;
    let data = opened.ok().and_then(|done| read_file(&File::from(done.fd?), MAX_BUNDLE_BYTES).ok());
    Ok(data.and_then(|data| String::from_utf8(data).ok()))
}

async fn write(session: &Session, path: &str, text: &str) -> Result<(), ErrorReply> {
    let content = sealed_file(text.as_bytes()).map_err(cannot("make a file"))?;
    let operation = FileOperation::Write { offset: 0, mode: None, metadata: None };
    let written = session.ask(as_root(path, operation), &[content.as_fd()], None).await?;
    written.map(drop).map_err(cannot("hand in network.certificates"))
}
