//! HumanEvalPack, and HumanEval-X, which it extends.

use super::humaneval;
use crate::grading::problem::{Layout, Prepare, Problem, ProgramTests, Reference, Rule, Tests};
use crate::grading::row::{has, language_name, needed, text};
use crate::languages::python::testing::Orders;
use crate::languages::scan::pattern;
use crate::object::Object;

pub const LAYOUT: Layout = Layout {
    name: "humanevalpack",
    aliases: &["humaneval-x"],
    fields: r#""prompt", "test", and a "task_id" such as Go/0"#,
    ids: &["task_id"],
    heeds: &["language"],
    recognises: |row| has(row, &["prompt", "test"]) && language(row).is_some(),
    read,
};

const WORDS: &str = "the test runs to its end with no failed assertion, after the usual imports";

// What the harness lets a solution use without importing it.
const PYTHON_MODULES: &str =
    "math re sys copy datetime itertools collections heapq statistics functools hashlib numpy string";
const CPP_HEADERS: &str = "stdlib.h algorithm cmath math.h numeric stdio.h vector set map queue stack list deque \
                           string climits cstring iostream sstream fstream";
const GO_PACKAGES: &str = "math strings fmt strconv time bytes regexp sort math/rand crypto/md5 testing \
                           github.com/stretchr/testify/assert";

fn language(row: &Object) -> Option<String> {
    let id = text(row, "task_id");
    Some(language_name(&pattern!(r"^(Python|CPP|Go|Java|JavaScript|Rust)/\d+$").captures(&id)?[1]))
}

fn read(row: &Object) -> Result<Problem, String> {
    let language = language(row).ok_or("its \"task_id\" names no language, as \"Go/0\" does")?;
    let mut prompt = needed(row, "prompt")?;
    let test = format!("\n{}\n", needed(row, "test")?);
    // HumanEval-X's Rust prompts are only the comment.
    if language == "rust" && prompt.trim_end().ends_with("*/") {
        prompt += &text(row, "declaration");
    }
    let called = pattern!(r"\ncheck\((\w+)\)\s*\z").captures(&test).map(|found| found[1].to_owned());
    let entry_point = called.or(row.string("entry_point")?);
    let (seconds, prepare): (u64, Prepare) = match language.as_str() {
        "python" => return read_python(row, test, entry_point),
        "cpp" => (60, Box::new(with_cpp_headers)),
        "go" => {
            let test = test.clone();
            (20, Box::new(move |solution| with_go_imports(solution, &test)))
        }
        // The harness gives 300 s, for Cargo to build the crates.
        "rust" => (60, Box::new(str::to_owned)),
        _ => (10, Box::new(str::to_owned)),
    };
    let tests = Tests::Program(ProgramTests { prepare, ..ProgramTests::new(test) });
    let reference = Reference::canonical(row, &prompt, Reference::Trusted);
    Ok(Problem {
        language: Some(language),
        prompt,
        entry_point,
        reference,
        ..Problem::new(Rule::per_sample(seconds, WORDS), tests)
    })
}

fn read_python(row: &Object, test: String, entry_point: Option<String>) -> Result<Problem, String> {
    let imports: String = PYTHON_MODULES.split(' ').map(|module| format!("import {module}\n")).collect();
    let head = format!("{imports}import numpy as np\nfrom typing import *\nfrom collections import *\n");
    let orders = Orders {
        sources: vec![test],
        entry_points: Vec::from_iter(entry_point),
        helpers: head.clone(),
        ..Orders::default()
    };
    Ok(Problem {
        head,
        ..humaneval::with_orders(row, orders, Rule::per_sample(10, WORDS), Reference::Trusted)?
    })
}

fn with_cpp_headers(solution: &str) -> String {
    let boost = solution.contains("boost::").then_some("boost/any.hpp");
    let headers: String =
        CPP_HEADERS.split(' ').chain(boost).map(|name| format!("#include <{name}>\n")).collect();
    let before_main = solution.split("int main").next().unwrap_or_default();
    format!("{headers}using namespace std;\n{before_main}")
}

/// Go refuses an import that is not used, or is there twice.
fn with_go_imports(solution: &str, test: &str) -> String {
    let code = format!("{solution}{test}");
    let code = pattern!(r#"(?s)"(?:[^"\\\n]|\\.)*"|//[^\n]*|/\*.*?\*/"#).replace_all(&code, " ");
    let uses = pattern!(r"(\w+)\.[A-Z]").captures_iter(&code);
    let used: Vec<_> = uses.map(|found| found.extract::<1>().1[0]).collect();
    let is_wanted = |path: &&str| {
        used.contains(&path.rsplit('/').next().unwrap_or(path)) && !solution.contains(&format!("\"{path}\""))
    };
    let imports: String =
        GO_PACKAGES.split(' ').filter(is_wanted).map(|path| format!("import \"{path}\"\n")).collect();
    format!("package main\n{imports}{}", pattern!(r"(?m)^package main\b").replace(solution, ""))
}
