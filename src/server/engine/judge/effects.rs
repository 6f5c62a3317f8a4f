//! Putting what a budget has stopped into words.

use super::early_end::EarlyEnd;
use crate::config::network::Destination;
use crate::ipc::init::{Attempt, Attempted};
use crate::languages::rules::Refusal;
use crate::protocol::{ImportLists, RunResult, Status};

impl Attempt {
    /// The entry of `allow` that it needs: plain `net` if the destination is unknown, or none that could be granted.
    pub fn effect(&self) -> String {
        match self.kind {
            Attempted::Change => "fs".into(),
            Attempted::Fork | Attempted::Exec => "proc".into(),
            _ => self.what.parse().map_or("net".into(), |to: Destination| format!("net:{to}")),
        }
    }

    /// What the program tried, to follow "it tried to".
    pub fn describe(&self) -> String {
        let what = format!("{:.300}", self.what).escape_debug().to_string();
        match (self.kind, what.is_empty()) {
            (Attempted::Change, true) => "create or change a file".into(),
            (Attempted::Change, false) => format!("create or change {what}"),
            (Attempted::Fork, _) | (Attempted::Exec, true) => "start a process".into(),
            (Attempted::Exec, false) => format!("execute {what}"),
            (_, true) => "use the network".into(),
            (Attempted::Direct, false) => format!("connect directly to {what}"),
            (Attempted::Ungranted | Attempted::Inner, false) => format!("reach {what}"),
        }
    }
}

pub fn refusal(attempt: &Attempt) -> Refusal {
    let effect = attempt.effect();
    let advice = match attempt.kind {
        _ if effect == "net" => {
            "only net:HOST:PORT in allow, used through the proxy in $http_proxy, leads out".into()
        }
        Attempted::Direct => {
            format!("that needs {effect} in allow, and a client that uses the proxy in $http_proxy")
        }
        Attempted::Inner => {
            "that name leads to a loopback, private or spawner-local address, which the operator \
                             would have to list in network.allow"
                .into()
        }
        _ => format!("add {effect} to allow to grant that"),
    };
    let message = format!("The program was stopped when it tried to {}; {advice}.", attempt.describe());
    Refusal { effect, message }
}

pub fn refuse(result: &mut RunResult, Refusal { effect, message }: Refusal) {
    (result.status, result.exit_code, result.signal) = (Status::Refused, None, None);
    (result.refused, result.message) = (Some(effect), Some(message));
}

/// For code that imports `module`, which `lists` rule out.
pub fn refuse_import(module: &str, lists: &ImportLists) -> EarlyEnd {
    let rule = match &lists.allowed {
        Some(allowed) if allowed.is_empty() => "; no import is".into(),
        Some(allowed) => format!("; these are: {:.1000}", allowed.join(", ")),
        None => "; do without it".into(),
    };
    let message =
        format!("The code was not run because it imports {module:.200}, which is not allowed{rule}.");
    let mut result = RunResult::default();
    refuse(&mut result, Refusal { effect: format!("import:{module:.200}"), message });
    EarlyEnd::Verdict(result.into())
}
