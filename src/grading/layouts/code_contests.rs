//! DeepMind's CodeContests, in its own layout.

use serde::Deserialize;

use super::cases;
use crate::grading::problem::{CaseTests, Comparison, Layout, Problem, Rule};
use crate::grading::row::{first_text, language_name, nested, nested_object};
use crate::object::Object;
use crate::protocol::Compare;

pub const LAYOUT: Layout = Layout {
    name: "deepmind-contests",
    aliases: &[],
    fields: r#""public_tests", "private_tests", "generated_tests", as in DeepMind's CodeContests"#,
    ids: &["task_id", "name", "id"],
    heeds: &["language"],
    recognises: |row| row.raw("public_tests").or(row.raw("private_tests")).is_some(),
    read: |row| Problem::or_unusable(read(row), RULE),
};

const RULE: Rule =
    Rule::per_test(6, "every test gives equal words in any letter case, with decimals within 1e-5")
        .with_4_gib();

#[derive(Default, Deserialize)]
#[serde(default)]
struct Duration {
    seconds: f64,
    nanos: f64,
}

fn read(row: &Object) -> Result<Problem, String> {
    let mut all = Vec::new();
    for name in ["public_tests", "private_tests", "generated_tests"] {
        // Hugging Face turns a list of tests into two lists.
        let columns = nested_object(row, name)?;
        let list = nested(row, name)?;
        let pairs = match (&columns, &list) {
            (Some(it), _) => {
                cases::two_lists(it.raw("input").unwrap_or("[]"), it.raw("output").unwrap_or("[]"))?
            }
            (_, Some(list)) => {
                cases::listed(list)?.iter().map(|test| test.pair(true)).collect::<Result<_, _>>()?
            }
            _ => Vec::new(),
        };
        all.extend_from_slice(&cases::streams(&pairs)?);
    }
    let usual = Comparison { compare: Some(Compare::NumbersAnyCase), ..cases::numbers_within(1e-5) };
    let seconds = row.get::<Duration>("time_limit")?.map(|time| time.seconds + time.nanos / 1e9);
    let rule =
        RULE.with_own(seconds, row.get::<f64>("memory_limit_bytes")?.map(|bytes| bytes / f64::from(1 << 20)));
    let problem =
        cases::problem(CaseTests { readings: vec![all.into()], usual, ..CaseTests::default() }, rule)?;
    Ok(Problem { language: first_text(row, &["language"]).map(|name| language_name(&name)), ..problem })
}
