//! HumanEval+ and MBPP+: as inputs, which is EvalPlus's own layout, and as code, which Hugging Face serves.

use super::{humaneval, mbpp};
use crate::grading::problem::{InputTests, Layout, Problem, Rule, Tests};
use crate::grading::row::{self, has, needed, text};
use crate::object::Object;

pub const HUMANEVAL_PLUS: Layout = Layout {
    name: "humaneval+",
    aliases: &[],
    fields: r#""base_input", "plus_input"; or HumanEval's, with a list of inputs in "test""#,
    ids: &["task_id"],
    heeds: &[],
    recognises: |row| has_inputs(row) || text(row, "test").contains("def check(candidate):\n    inputs = "),
    read: |row| match has_inputs(row) {
        true => read_inputs(row, 0),
        false => {
            let rule = Rule { hides_packages: humaneval::is_original(row), ..AS_CODE };
            humaneval::read(row, mended(row)?, rule)
        }
    },
};

pub const MBPP_PLUS: Layout = Layout {
    name: "mbpp+",
    aliases: &[],
    fields: r#""base_input", "plus_input"; or "test_list" and "test""#,
    ids: &["task_id"],
    heeds: &[],
    recognises: |row| {
        (has_inputs(row) && mbpp_number(row).is_some())
            || (has(row, &["test_list"]) && !text(row, "test").trim().is_empty())
    },
    read: |row| match has_inputs(row) {
        true => read_inputs(row, mbpp_number(row).ok_or("its \"task_id\" is not one of MBPP's")?),
        false => {
            let mut problem = mbpp::read(row, vec![mended(row)?], AS_CODE)?;
            if let Tests::Python(tests) = &mut problem.tests {
                tests.base = mbpp::assertions(row)?;
            }
            Ok(problem)
        }
    },
};

const AS_CODE: Rule =
    Rule::per_sample(60, "the test, which holds the base and the plus inputs, passes").with_4_gib();
const AS_INPUTS: Rule = Rule::per_test(
    4,
    "every base and plus input gives the canonical solution's output, in the limit or 4 times that solution's time",
)
.with_4_gib();

fn has_inputs(row: &Object) -> bool {
    has(row, &["base_input", "plus_input"])
}

fn mbpp_number(row: &Object) -> Option<u32> {
    let id = row::id(row, &["task_id"]).ok()??;
    id.strip_prefix("Mbpp/").unwrap_or(&id).parse().ok()
}

/// As published, HumanEval/32's test fails every solution, and those of Mbpp/737, 787 and 794 assert nothing.
fn mended(row: &Object) -> Result<String, String> {
    let unchecked = "        exact_match = exp == (out is not None)\n";
    Ok(needed(row, "test")?
        .replace("_poly(*candidate(*inp), inp) <=", "abs(_poly(*inp, candidate(*inp))) <=")
        .replace(&format!("{unchecked}\n"), &format!("{unchecked}    assert exact_match\n\n")))
}

fn read_inputs(row: &Object, mbpp_number: u32) -> Result<Problem, String> {
    let prompt = needed(row, "prompt")?;
    let entry_point = needed(row, "entry_point")?;
    let inputs = |name| row::nested(row, name).map(|json| json.unwrap_or_default().into_owned());
    let tests = Tests::Inputs(InputTests {
        base: inputs("base_input")?,
        plus: inputs("plus_input")?,
        canonical: format!("{prompt}{}", needed(row, "canonical_solution")?),
        mbpp_number,
        atol: row.get("atol")?.unwrap_or(0.0),
    });
    let rule = Rule { hides_packages: humaneval::is_original(row), ..AS_INPUTS };
    // It needs no reference: the canonical solution runs with every sample, which is not judged where that fails.
    Ok(Problem { prompt, entry_point: Some(entry_point), ..Problem::new(rule, tests) })
}
