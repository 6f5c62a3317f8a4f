//! JavaScript and TypeScript, on Node.js.

use super::rules::{Reading, Rules, Source};
use super::scan::{pattern, without_text};

/// Makes Node's own HTTP clients use a budget's proxy. Any program may start Node, so every budget sets it.
pub const PROXY_SWITCH: (&str, &str) = ("NODE_USE_ENV_PROXY", "1");

pub struct Javascript;

impl Rules for Javascript {
    fn read(&self, source: &Source, reading: &mut Reading) {
        if is_es_module(source.code) {
            reading.file_name = "main.mjs".into();
            // Node never frees such a module, or what it holds.
            reading.suits_case_runner = false;
        }
    }
}

fn is_es_module(code: &str) -> bool {
    if !["import", "export", "await"].iter().any(|word| code.contains(word)) {
        return false;
    }
    let code = without_text(code);
    let declares = pattern!(
        r#"(?m)(?:^|[;}"])\s*(?:import\s*[{*"]|import\s+[\w$]|export\s*[{*]|export\s+\w)|\bimport\.meta\b"#
    )
    .is_match(&code);
    let awaits_at_top = || {
        let mut unindented = pattern!(r"(?m)^(?:[^\s].*)?\bawait\b.*").find_iter(&code);
        (pattern!(r"\bawait\b").is_match(&code) && !pattern!(r"\basync\b").is_match(&code))
            || unindented.any(|line| !line.as_str().contains("async"))
    };
    declares || (!pattern!(r"\brequire\s*\(|\bmodule\.exports\b").is_match(&code) && awaits_at_top())
}
