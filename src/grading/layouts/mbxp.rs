//! MBXP, and mxeval's other suites: Multilingual HumanEval and MathQA-X.

use super::{humaneval, python_tests};
use crate::grading::problem::{Layout, Problem, ProgramTests, Reference, Rule, Tests};
use crate::grading::row::{has, language_name, needed, text};
use crate::object::Object;

pub const LAYOUT: Layout = Layout {
    name: "mbxp",
    aliases: &["mxeval"],
    fields: r#""language", "prompt", "test""#,
    ids: &["task_id"],
    heeds: &["language"],
    recognises: |row| match language_name(&text(row, "language")).as_str() {
        "" => false,
        "python" => humaneval::defines_check(row),
        _ => has(row, &["prompt", "test"]),
    },
    read,
};

const RULE: Rule = Rule::per_sample(15, "the solution and its test run to their end");

/// Models wrote its canonical solutions.
fn read(row: &Object) -> Result<Problem, String> {
    let language = language_name(&needed(row, "language")?);
    let prompt = needed(row, "prompt")?;
    let test = needed(row, "test")?;
    if language == "python" {
        return humaneval::with_orders(
            row,
            python_tests::orders(row, vec![test])?,
            RULE,
            Reference::Doubtful,
        );
    }
    Ok(Problem {
        language: Some(language),
        entry_point: row.string("entry_point")?,
        reference: Reference::canonical(row, &prompt, Reference::Doubtful),
        prompt,
        ..Problem::new(RULE, Tests::Program(ProgramTests::new(test)))
    })
}
