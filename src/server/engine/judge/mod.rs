//! The judge: pure functions from facts to a result. No other code gives a status.

mod answer;
mod assertions;
mod cases;
mod early_end;
mod effects;
mod opinion;
mod process;
#[cfg(test)]
mod tests;

pub use answer::{judge_call, output_mistake, wrong_answer};
pub use assertions::judge_tests;
pub use cases::{count_cases, sum_up, unparsable};
pub use early_end::EarlyEnd;
pub use effects::refuse_import;
pub use opinion::{Feedback, Opinion, accepts, judge_failed, judge_interaction};
pub use process::{Policy, Role, judge};
