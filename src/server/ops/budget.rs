//! From a request's `allow` to its budget, and the variables that go with one.

use crate::config::Config;
use crate::config::budget::Budget;
use crate::ipc::layout::PROXY;
use crate::languages::{javascript, r};
use crate::protocol::{ErrorCode, ErrorReply};
use crate::server::egress::Grants;
use crate::server::engine::plan::Plan;

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
/// With these on, npm calls its registry unasked, which would stop the run.
const QUIET_NPM: [&str; 2] = ["NPM_CONFIG_AUDIT", "NPM_CONFIG_UPDATE_NOTIFIER"];

/// The budget that `allow` asks for, if the operator permits it.
pub fn read(config: &Config, allow: Option<&[String]>) -> Result<Option<Budget>, ErrorReply> {
    let Some(allow) = allow else { return Ok(None) };
    let budget =
        Budget::parse(allow).map_err(|problem| ErrorReply::invalid(format_args!("allow: {problem}")))?;
    match budget.net.iter().find(|destination| !config.network.may_grant(destination)) {
        Some(destination) => Err(ErrorReply::new(
            ErrorCode::NotPermitted,
            format_args!(
                "net:{destination} cannot be granted: the operator has not listed it in network.allow"
            ),
        )),
        None => Ok(Some(budget)),
    }
}

/// The variables that send a program to its proxy, and to the operator's indexes.
pub fn proxy_variables(grants: &Grants) -> Vec<(&'static str, String)> {
    let mut variables = index_variables(grants);
    variables.extend(PROXY_VARIABLES.map(|name| (name, format!("http://{PROXY}"))));
    // Where a port of the host's loopback is granted, the proxy tells that from the jail's own.
    let direct =
        if grants.share_loopback() { "0.0.0.0,sandbox" } else { "localhost,127.0.0.1,::1,0.0.0.0,sandbox" };
    variables.extend(["no_proxy", "NO_PROXY"].map(|name| (name, direct.into())));
    variables.extend(QUIET_NPM.map(|name| (name, "false".into())));
    variables.push(("NPM_CONFIG_FETCH_RETRIES", "2".into()));
    variables.push((javascript::PROXY_SWITCH.0, javascript::PROXY_SWITCH.1.into()));
    variables
}

/// The variables that send pip and npm to the operator's indexes.
pub fn index_variables(grants: &Grants) -> Vec<(&'static str, String)> {
    let mut variables = Vec::new();
    if let Some(index) = grants.network.pip_index.as_ref().filter(|index| grants.cover(&index.destination)) {
        variables.push(("PIP_INDEX_URL", index.url.clone()));
        variables.extend((!index.secure).then(|| ("PIP_TRUSTED_HOST", index.destination.host.to_string())));
    }
    if let Some(index) = grants.network.npm_registry.as_ref().filter(|index| grants.cover(&index.destination))
    {
        variables.push(("NPM_CONFIG_REGISTRY", index.url.clone()));
    }
    variables
}

/// Adds the variables that a program under a budget, or with an open network, gets.
pub fn add_variables(plan: &mut Plan) -> Result<(), ErrorReply> {
    let Some(grants) = &plan.grants else { return Ok(()) };
    let mut variables = proxy_variables(grants);
    if let Some(runtime) = plan.runtime.filter(|_| plan.budget.is_some()) {
        let definition = &runtime.definition;
        let ours = |name: &str| variables.iter().any(|(ours, _)| *ours == name);
        let steers = |name: &&String| r::steers_start_up(name) && !ours(name);
        if let Some(name) = plan.request.env.keys().find(steers).filter(|_| plan.is_lenient()) {
            return Err(ErrorReply::invalid(format_args!(
                "env: {name:.64} could steer the start-up of {}, which the budget does not cover; \
                     leave it out, or allow both fs and proc",
                runtime.name
            )));
        }
        if plan.is_lenient() || !definition.budget.lenient {
            variables
                .extend(definition.budget.env.iter().map(|(name, value)| (name.as_str(), value.clone())));
        }
    }
    for (name, value) in variables {
        plan.request.env.entry(name.into()).or_insert(value);
    }
    Ok(())
}
