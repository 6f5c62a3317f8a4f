//! The one way to run anything. A [`job::Job`] and a [`place::Place`] go in, [`facts::Facts`] come out, and the
//! [`judge`] makes a result of them.

mod budget_filter;
pub mod bundle;
pub mod cache;
pub mod compare;
mod compile;
pub mod context;
pub mod facts;
pub mod generations;
mod image_engines;
pub mod job;
pub mod judge;
pub mod operations;
pub mod output;
mod pair;
pub mod place;
pub mod plan;
mod prepare;
pub mod program;
mod streams;
pub mod switchboard;
pub mod tool;
pub mod total;
pub mod value;
mod watch;
pub mod zygote_choice;
