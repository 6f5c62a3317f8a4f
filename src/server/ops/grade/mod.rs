//! The `grade` operation: a row and its samples become verdicts. `eval`, the rewards and Ray all come here.

mod cases;
mod findings;
mod grader;
mod inputs;
mod judge;
mod memory;
mod outcome;
mod program;
mod python;
mod request;
mod validation;

pub use memory::Memory;
pub use request::grade;
