//! MultiPL-E: HumanEval and MBPP, translated.

use super::humaneval;
use crate::grading::problem::{Layout, Problem, ProgramTests, Reference, Rule, Tests};
use crate::grading::program::Dialect;
use crate::grading::python;
use crate::grading::row::{has, language_name, needed};
use crate::languages::python::testing::Orders;
use crate::languages::scan::pattern;
use crate::object::Object;

pub const LAYOUT: Layout = Layout {
    name: "multipl-e",
    aliases: &[],
    fields: r#""name", "language", "prompt", "tests""#,
    ids: &["name"],
    heeds: &["language"],
    recognises: |row| {
        has(row, &["name", "language", "prompt"])
            && row.string("tests").is_ok_and(|it| it.is_some_and(|it| !it.starts_with('[')))
    },
    read,
};

fn read(row: &Object) -> Result<Problem, String> {
    let language = language_name(&needed(row, "language")?);
    let prompt = needed(row, "prompt")?;
    let test = needed(row, "tests")?;
    let seconds = match language.as_str() {
        "javascript" | "ruby" | "r" | "rust" => 5,
        // TypeScript has 15 s to compile and 15 s to run.
        "go" | "typescript" => 30,
        _ => 15,
    };
    let rule = Rule::per_sample(seconds, "the prompt, the completion and the tests run to their end");
    if language == "python" {
        let entry_points = python::functions(&prompt).last().map(str::to_owned).into_iter().collect();
        let orders = Orders { sources: vec![test], entry_points, ..Orders::default() };
        return humaneval::with_orders(row, orders, rule, Reference::Trusted);
    }
    let in_language = language.clone();
    let tests_close_it = test.trim_start().starts_with('}');
    let prepare = Box::new(move |solution: &str| match tests_close_it {
        true => reopened(solution, &in_language),
        false => solution.to_owned(),
    });
    let tests =
        Tests::Program(ProgramTests { text: format!("\n{test}"), dialect: Dialect::Checked, prepare });
    Ok(Problem { language: Some(language), prompt, ..Problem::new(rule, tests) })
}

/// In some languages the tests close the function, and in Java its class. A whole program has closed them itself,
/// and may have a `main`.
fn reopened(solution: &str, language: &str) -> String {
    if solution.matches('{').count() > solution.matches('}').count() {
        return solution.into();
    }
    let solution = pattern!(r"\b(int|fn|void)\s+main\s*\(").replace_all(solution, "$1 nscell_own_main(");
    match language {
        "cpp" => format!("{solution}\nvoid nscell_open() {{"),
        "rust" => format!("{solution}\nfn nscell_open() {{"),
        "java" => format!("{}\nvoid nscellOpen() {{", solution.rsplit_once('}').unwrap_or_default().0),
        _ => format!("{solution}\nnscell_open() {{ :"),
    }
}
