//! Sabline enforces a budget of its own, inside ours. This translates between the two.

use serde_json::Value;

use super::effects::refuse;
use super::plan::Plan;
use crate::budget::{Budget, HANDED_ON};
use crate::jail::{PROXY, WORKSPACE};
use crate::protocol::RunResult;

/// The run's budget as Sabline's `--allow` takes it.
pub fn allow(plan: &Plan) -> String {
    if plan.audit {
        return format!("io,fs,net,{}", HANDED_ON.join(","));
    }
    let budget = plan.budget.clone().unwrap_or_else(Budget::usual);
    // It has no `proc`, and its `fs` covers reading, which for the given files is our `io`.
    let mut effects = Budget { proc: false, ..budget.clone() }.effects();
    effects.extend((!budget.fs).then(|| format!("fs:read:{WORKSPACE}")));
    // It uses no proxy that it has not been granted.
    effects.extend((!budget.net.is_empty()).then(|| format!("net:{PROXY}")));
    effects.join(",")
}

/// Turns its report of a refusal into ours. Like an exit code, that report is the program's word.
pub fn recognise_refusal(result: &mut RunResult) {
    let last_error =
        result.stderr.lines().rev().find_map(|line| line.rsplit_once("error[")?.1.split_once("] "));
    let Some((code, text)) = last_error.filter(|_| result.exit_code == Some(1)) else { return };
    let between = |before: &str, after: &str| Some(text.split_once(before)?.1.split_once(after)?.0);
    let effect = match code {
        "E310" => between(" needs the '", "' effect"),
        "E311" => Some("ffi"),
        "E313" | "E318" => Some("fs"),
        "E314" | "E317" => Some("net"),
        "E315" => Some(if text.contains(" net operation") { "net" } else { "fs" }),
        _ => None,
    };
    let Some(effect) = effect.map(|effect| format!("{effect:.32}")) else { return };
    let advice = match effect.as_str() {
        _ if code == "E318" => "no budget grants that".into(),
        "net" => "add net:HOST:PORT to allow to grant that".into(),
        _ => format!("add {effect} to allow to grant that"),
    };
    let message = format!("Sabline stopped the program ({code}: {text:.300}); {advice}.");
    refuse(result, effect, message);
}

/// The effects in its static audit that no jail can see being used, and `fs` if the program may write.
pub fn declared_effects(audit: &Value) -> Vec<String> {
    let declared = audit["effects"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let files = &audit["fs_paths"];
    let writes =
        files["write_any"] == true || files["write"].as_array().is_some_and(|paths| !paths.is_empty());
    declared
        .filter(|effect| HANDED_ON.contains(effect) || (*effect == "fs" && writes))
        .map(Into::into)
        .collect()
}
