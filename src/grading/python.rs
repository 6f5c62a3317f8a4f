//! The Python that surrounds a sample's code.

use std::sync::LazyLock;

use crate::languages::scan::pattern;

/// The contest harnesses import these modules, and every name in them, in this order.
const MODULES: &str = "string re datetime collections heapq bisect copy math random statistics itertools functools \
                       operator io sys json builtins typing";

/// As in verl's `prime_code`: solutions use those names without importing them, recurse deeply, and print long numbers.
pub static PRELUDE: LazyLock<String> = LazyLock::new(|| prelude(600_000, 0));
/// For tests that expect a `RecursionError`. It keeps Python's own limit.
pub static SHALLOW_PRELUDE: LazyLock<String> = LazyLock::new(|| prelude(1000, 0));
pub static LIVECODEBENCH_PRELUDE: LazyLock<String> = LazyLock::new(|| prelude(50_000, 50_000));

fn prelude(recursion_limit: u32, digits: u32) -> String {
    let modules = || MODULES.split_whitespace();
    let stars: String = modules().map(|module| format!("from {module} import *\n")).collect();
    let plain: Vec<_> = modules().filter(|module| !["builtins", "typing"].contains(module)).collect();
    format!(
        "{stars}import {}\nsys.setrecursionlimit({recursion_limit})\n\
         getattr(sys, 'set_int_max_str_digits', int)({digits})\n",
        plain.join(", "),
    )
}

/// Leaves the packages that a fresh install of human-eval has. Samples often end in stray imports,
/// so without this a score would depend on what the host happens to have installed.
/// Before 3.10, Python has no list of its own modules.
const HIDE_PACKAGES: &str = r#"
    own = getattr(sys, "stdlib_module_names", None)
    if not own:
        lib, listdir = __import__("os").__file__.rpartition("/")[0], __import__("os").listdir
        own = {*sys.builtin_module_names, *(name.partition(".")[0] for name in listdir(lib) + listdir(lib + "/lib-dynload"))}
    class Hide:
        def find_spec(name, path=None, target=None):
            if not (path or name == "numpy" or name[0] == "_" or name in own):
                raise ModuleNotFoundError("No module named %r" % name, name=name)
    sys.meta_path.insert(0, Hide)"#;

/// A solution that does nothing, whatever it is asked for.
const STUB: &str = "
def __getattr__(name):
    if name[:2] == '__':
        raise AttributeError(name)
    nothing = lambda *args, **named: None
    members = {'__init__': nothing, '__getattr__': lambda self, name: nothing, '__module__': 'solution'}
    return globals().setdefault(name, type(name, (), members) if name[0].isupper() else nothing)
";

/// A module that has `prelude`, and does nothing whatever else it is asked for.
pub fn stub(prelude: &str) -> String {
    Sample { prelude, code: STUB, hides_packages: false }.as_module(&[])
}

/// `text` as a Python string. It keeps its line breaks, because the daemon picks a zygote by `import` lines.
pub fn literal(text: &str) -> String {
    let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\r', r"\r").replace('\0', r"\x00");
    format!(r#""""{text}""""#)
}

/// A solution, and what goes before it.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub prelude: &'a str,
    pub code: &'a str,
    pub hides_packages: bool,
}

impl Sample<'_> {
    /// Defines `nscell_load(names)`, which runs it as under human-eval: no input, and its output dropped.
    /// The prelude never supplies the names that are `asked_for`.
    pub fn loader(&self, asked_for: &[&str]) -> String {
        let [prelude, code] = [self.prelude, self.code].map(literal);
        let hide = if self.hides_packages { HIDE_PACKAGES } else { "" };
        let asked_for: String = asked_for.iter().map(|name| literal(name) + ",").collect();
        format!(
            r#"def nscell_load(names, exec=exec, compile=compile):
    import sys
    sys.stdin.close(){hide}
    sys.stdout = sys.stderr = open("/dev/null", "w", encoding="utf-8", errors="replace")
    exec({prelude}, names)
    supplied = {{name: names.pop(name) for name in ({asked_for}) if name in names}}
    exec(compile({code}, "<solution>", "exec", dont_inherit=True), names)
    return names, supplied
"#
        )
    }

    /// A module in which tests find what they ask for.
    pub fn as_module(&self, asked_for: &[&str]) -> String {
        format!("{}globals().pop('nscell_load')(globals())\n", self.loader(asked_for))
    }

    /// A module whose `nscell_call` calls `function`: a method of `Solution` if there is one, as on LeetCode.
    pub fn as_function(&self, function: &str) -> String {
        let (owner, method) = function.split_once('.').unwrap_or(("Solution", function));
        let [owner_name, method_name] = [owner, method].map(literal);
        format!(
            r#"{}def nscell_find(names, supplied, getattr=getattr, NameError=NameError):
    if getattr(names.get({owner_name}), {method_name}, None):
        names.update({{**supplied, **names}})
        return lambda *args: getattr(names[{owner_name}](), {method_name})(*args)
    if {function} not in names:
        raise NameError("the code does not define %r" % {function})
    return names[{function}]
nscell_call = nscell_find(*nscell_load(globals()))
"#,
            self.loader(&[method]),
            function = literal(function),
        )
    }

    /// A script with real streams. A Python that runs it for many cases compiles it once.
    pub fn as_script(&self, ignores_exit: bool) -> String {
        let [prelude, code] = [self.prelude, self.code].map(literal);
        let ignored = if ignores_exit { "SystemExit" } else { "()" };
        format!(
            r#"def nscell_run(names, kept=vars(__import__("sys")), exec=exec):
    if "nscell_code" not in kept:
        kept["nscell_code"] = [compile(each, "<solution>", "exec", dont_inherit=True) for each in ({prelude}, {code})]
    try:
        for code in kept["nscell_code"]:
            exec(code, names)
    except {ignored}:
        pass
globals().pop("nscell_run")(globals())
"#
        )
    }
}

/// A prompt as code that runs by itself: most end in a docstring, but some in a bare signature.
pub fn completed(prompt: &str) -> String {
    let last = prompt.trim_end().lines().last().unwrap_or_default();
    match last.ends_with(':') && !last.trim_start().starts_with('#') {
        true => format!("{}\n{}    pass\n", prompt.trim_end(), &last[..last.len() - last.trim_start().len()]),
        false => format!("{prompt}\n"),
    }
}

/// The functions that `code` defines at its top level.
pub fn functions(code: &str) -> impl Iterator<Item = &str> {
    pattern!(r"(?m)^def\s+(\w+)\s*\(").captures_iter(code).map(|found| found.extract::<1>().1[0])
}

/// `prelude` and `code`, with the lines that Python wants first moved there.
pub fn prefixed(prelude: &str, code: &str) -> String {
    let future = pattern!(r"(?m)^from __future__ import (?:\([\w,\s]+\)|[\w, ]+)[ \t]*(?:#.*)?\r?\n");
    let first: String = future.find_iter(code).map(|line| line.as_str()).collect();
    format!("{first}{prelude}{}", future.replace_all(code, ""))
}

/// Whether a prompt is the start of a solution, and not a statement in words.
pub fn is_code(prompt: &str) -> bool {
    let first =
        prompt.lines().find(|line| !line.trim().is_empty() && !line.starts_with('#')).unwrap_or_default();
    pattern!(r#"^\s*(?:(?:async )?def \w+ ?\(|class \w+.*:|import [\w., ]+\r?$|from [\w.]+ import |@\w|\w+ ?=|"""|''')"#)
        .is_match(first)
}
