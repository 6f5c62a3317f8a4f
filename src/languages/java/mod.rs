//! Java.

use std::collections::HashSet;

use super::rules::{Reading, Rules, Source};
use super::scan::{pattern, without_text};
use crate::ipc::layout::WORKSPACE;

const MAX_NAME_BYTES: usize = 200;

/// Where Debian puts a library that MultiPL-E's problems import. Java passes over an entry that does not exist.
const JAVATUPLES: &str = "/usr/share/java/javatuples.jar";

pub struct Java;

impl Rules for Java {
    fn read(&self, source: &Source, reading: &mut Reading) {
        let JavaClasses { public, main } = java_classes(source.code);
        if let Some(class) = public {
            reading.file_name = format!("{class}.java");
        }
        reading.suits_case_runner &=
            pattern!(r"\bpublic\s+static\s+void\s+main\s*\(\s*(?:final|String)").is_match(source.code);
        let jars = source.paths(|ending| ending == "jar").map(|jar| format!("{WORKSPACE}/{jar}"));
        let tuples = source.code.contains("org.javatuples").then(|| JAVATUPLES.to_owned());
        let classpath: Vec<String> = [WORKSPACE.to_owned()].into_iter().chain(jars).chain(tuples).collect();
        reading.placeholders = vec![("classpath", classpath.join(":")), ("main", main)];
    }
}

struct JavaClasses {
    /// The public top-level type, which the file must be named after.
    public: Option<String>,
    /// The binary name of the class to start.
    main: String,
}

fn java_classes(code: &str) -> JavaClasses {
    let code = without_text(code);
    let tokens = pattern!(
        r"[{};]|\bpublic\b|\.\s*class\b|\b(?:class|interface|enum)\s+([\w$]+)|\brecord\s+([\w$]+)\s*[(<]|\bvoid\s+main\s*\("
    );
    let mut public = None;
    let mut first = None;
    let mut first_main = None;
    // The top-level types that have a `main`.
    let mut top_mains = HashSet::new();
    // The name of each open brace's type, if it belongs to one.
    let (mut open, mut named, mut is_public): (Vec<Option<&str>>, _, _) = (Vec::new(), None, false);
    for token in tokens.captures_iter(&code) {
        match (&token[0], token.get(1).or(token.get(2))) {
            (_, Some(name)) => {
                named = Some(name.as_str());
                if open.is_empty() {
                    first = first.or(named);
                    public = public.or(named.filter(|_| is_public));
                }
            }
            ("public", _) => is_public = true,
            ("{", _) => open.push(named.take()),
            ("}", _) => (_, is_public) = (open.pop(), false),
            (";", _) => is_public = false,
            (text, _) if text.starts_with("void") => {
                first_main
                    .get_or_insert_with(|| open.iter().flatten().copied().collect::<Vec<_>>().join("$"));
                // A longer name is too long for a file, and hashing it again and again would be slow.
                if let [Some(name)] = open[..]
                    && name.len() < MAX_NAME_BYTES
                {
                    top_mains.insert(name);
                }
            }
            _ => {}
        }
    }
    let preferred = [public, Some("Main")].into_iter().flatten().find(|name| top_mains.contains(name));
    let main = preferred
        .or(first_main.as_deref())
        .or(public)
        .or(first)
        .filter(|name| !name.is_empty())
        .unwrap_or("Main");
    let package = pattern!(r"\A[\s\x22]*package\s+([\w.]+)\s*;")
        .captures(&code)
        .map_or(String::new(), |found| format!("{}.", &found[1]));
    JavaClasses {
        public: public.filter(|name| name.len() < MAX_NAME_BYTES).map(Into::into),
        main: format!("{package}{main}"),
    }
}
