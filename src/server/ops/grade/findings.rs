//! What the validation of a problem has shown.

use crate::grading::problem::Problem;
use crate::languages::python::testing::Plan;

#[derive(Default)]
pub struct Validation {
    pub plan: Plan,
    pub same_process: bool,
    /// How many tests a sample must pass at least.
    pub tests: u64,
    /// Whether the problem's own solution ran into a limit.
    pub is_too_tight: bool,
}

impl Validation {
    /// The names that a solution is to define.
    pub fn wanted<'a>(&'a self, problem: &'a Problem) -> Vec<&'a str> {
        let named = problem.entry_point.iter().filter(|_| self.plan.names.is_empty());
        let names = self.plan.names.iter().map(String::as_str);
        names.chain(named.filter_map(|name| name.rsplit('.').next())).collect()
    }
}
