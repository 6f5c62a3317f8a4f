//! What must be read from a program's text in order to start it: its file name, its main class, its imports.
//! Nothing here is a security decision.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::Runtime;
use super::command::Variables;
use super::definition::Kind;
use crate::jail::WORKSPACE;
use crate::protocol::Bytes;

macro_rules! regex {
    ($pattern:literal) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("the pattern is valid"));
        &*REGEX
    }};
}

/// A request's code and the files beside it.
pub struct Source<'a> {
    pub runtime: &'a Runtime,
    pub code: &'a str,
    pub files: &'a BTreeMap<String, Bytes>,
}

impl<'a> Source<'a> {
    /// The name of the file that holds the code.
    pub fn file_name(&self) -> String {
        let usual = &self.runtime.definition.source;
        match self.runtime.definition.kind {
            Kind::Javascript if is_es_module(self.code) => "main.mjs".into(),
            Kind::Java => {
                java_classes(self.code).public.map_or(usual.clone(), |class| format!("{class}.java"))
            }
            _ => usual.clone(),
        }
    }

    /// Adds the placeholders whose values depend on the text.
    pub fn describe(&self, variables: Variables<'a>) -> Variables<'a> {
        let ending = |endings: &[String]| -> Vec<&String> {
            self.files
                .keys()
                .filter(|path| {
                    path.rsplit_once('.')
                        .is_some_and(|(_, ending)| endings.iter().any(|known| known == ending))
                })
                .collect()
        };
        // With a folder in front, no name can pass for an option.
        let placed = |paths: Vec<&String>| paths.iter().map(|path| format!("./{path}")).collect::<Vec<_>>();
        let own_ending: Vec<String> =
            self.runtime.definition.source.rsplit('.').take(1).map(Into::into).collect();
        let mut sources = ending(&[&self.runtime.definition.extensions[..], &own_ending].concat());
        match self.runtime.definition.kind {
            Kind::C => {
                // One that is included, or that has a `main` of its own, is no part to link.
                let included = |path: &str| {
                    regex!(r#"#\s*include\s*["<](?:\./)?([^">]+)"#)
                        .captures_iter(self.code)
                        .any(|found| &found[1] == path)
                };
                sources.retain(|path| !included(path) && !self.defines(path, regex!(r"\bmain\s*\(")));
                let harmless = starts_with_bits(self.code)
                    && sources
                        .iter()
                        .all(|path| starts_with_bits(&String::from_utf8_lossy(&self.files[*path])));
                let precompiled = harmless.then(|| variables.fill("-I{prepared}"));
                variables
                    .with_list("sources", placed(sources))
                    .with_list("precompiled", precompiled.into_iter().collect())
            }
            Kind::Go => {
                sources.retain(|path| !path.contains('/') && !path.ends_with("_test.go"));
                sources.retain(|path| !self.defines(path, regex!(r"\bfunc\s+main\s*\(")));
                variables.with_list("sources", placed(sources))
            }
            Kind::Java => {
                let jars = ending(&["jar".into()]).into_iter().map(|jar| format!("{WORKSPACE}/{jar}"));
                let classpath: Vec<String> = [WORKSPACE.to_owned()].into_iter().chain(jars).collect();
                variables
                    .with_list("sources", placed(sources))
                    .with("classpath", classpath.join(":"))
                    .with("main", java_classes(self.code).main)
            }
            _ => variables.with_list("sources", placed(sources)),
        }
    }

    fn defines(&self, path: &str, definition: &Regex) -> bool {
        definition.is_match(&without_text(&String::from_utf8_lossy(&self.files[path])))
    }

    /// Whether what the runtime's `prepare` makes could be of use.
    pub fn needs_prepare(&self) -> bool {
        let definition = &self.runtime.definition;
        let words = &definition.prepare_for;
        !definition.prepare.is_empty()
            && (words.is_empty() || words.iter().any(|word| self.code.contains(word)))
    }

    /// How many of the runtime's `preload` modules the code should find loaded: up to the last that it imports.
    pub fn preload_count(&self) -> usize {
        let modules = &self.runtime.definition.preload;
        let Some(last) = modules.iter().rposition(|module| self.imports(module)) else { return 0 };
        // pandas and seaborn import matplotlib themselves, and pandas only when it is asked to draw.
        let draws = ["plot", "hist"].iter().any(|word| self.code.contains(word));
        let matplotlib = modules.iter().rposition(|module| draws && module.starts_with("matplotlib"));
        1 + last.max(matplotlib.unwrap_or(0))
    }

    /// Whether the code seems to import the Python `module`, or a sibling in the same package.
    fn imports(&self, module: &str) -> bool {
        module.split('.').next().filter(|package| self.code.contains(package)).is_some_and(|package| {
            let statements = regex!(r"(?m)(?:^|[;:])[ \t]*(?:import[ \t]+([^\n;#]+)|from[ \t]+(\w+))")
                .captures_iter(self.code);
            let mut names = statements
                .filter_map(|found| found.get(1).or(found.get(2)))
                .flat_map(|list| list.as_str().split(','));
            names.any(|name| name.trim().split(['.', ' ']).next() == Some(package))
        })
    }
}

/// `code` with its comments and quoted text blanked, for languages that write them as C does.
fn without_text(code: &str) -> std::borrow::Cow<'_, str> {
    regex!(r#"(?s)//[^\n]*|/\*.*?\*/|""".*?"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`(?:\\.|[^`\\])*`"#)
        .replace_all(code, " \"\" ")
}

fn is_es_module(code: &str) -> bool {
    if !["import", "export", "await"].iter().any(|word| code.contains(word)) {
        return false;
    }
    let code = without_text(code);
    let declares = regex!(
        r#"(?m)(?:^|[;}"])\s*(?:import\s*[{*"]|import\s+[\w$]|export\s*[{*]|export\s+\w)|\bimport\.meta\b"#
    )
    .is_match(&code);
    let awaits_at_top = || {
        let mut unindented = regex!(r"(?m)^(?:[^\s].*)?\bawait\b.*").find_iter(&code);
        (regex!(r"\bawait\b").is_match(&code) && !regex!(r"\basync\b").is_match(&code))
            || unindented.any(|line| !line.as_str().contains("async"))
    };
    declares || (!regex!(r"\brequire\s*\(|\bmodule\.exports\b").is_match(&code) && awaits_at_top())
}

/// Whether <bits/stdc++.h> comes before anything that could change its meaning, a macro or a pragma.
fn starts_with_bits(code: &str) -> bool {
    regex!(r#"\A(?:\s|//[^\n\\]*\n|/\*(?:[^*]|\*+[^*/])*\*+/)*#\s*include\s*[<"]bits/stdc\+\+\.h[>"]"#)
        .is_match(code)
}

struct JavaClasses {
    /// The public top-level type, which the file must be named after.
    public: Option<String>,
    /// The binary name of the class to start.
    main: String,
}

fn java_classes(code: &str) -> JavaClasses {
    let code = without_text(code);
    let tokens = regex!(
        r"[{};]|\bpublic\b|\.\s*class\b|\b(?:class|interface|enum)\s+([\w$]+)|\brecord\s+([\w$]+)\s*[(<]|\bvoid\s+main\s*\("
    );
    let (mut public, mut first, mut mains) = (None, None, Vec::new());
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
                mains.push(open.iter().flatten().copied().collect::<Vec<_>>().join("$"))
            }
            _ => {}
        }
    }
    let preferred =
        [public, Some("Main")].into_iter().flatten().find(|name| mains.iter().any(|main| main == name));
    let main = preferred
        .or(mains.first().map(String::as_str))
        .or(public)
        .or(first)
        .filter(|name| !name.is_empty())
        .unwrap_or("Main");
    let package = regex!(r"\A[\s\x22]*package\s+([\w.]+)\s*;")
        .captures(&code)
        .map_or(String::new(), |found| format!("{}.", &found[1]));
    JavaClasses {
        public: public.filter(|name| name.len() < 200).map(Into::into),
        main: format!("{package}{main}"),
    }
}
