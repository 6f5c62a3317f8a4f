//! Two jobs that run at once, joined by a pipe each way.

use std::io;
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe::Receiver;

use super::facts::Facts;
use super::job::Job;
use super::output::pipe;
use super::streams::Ends;
use super::watch::{self, ActiveJail, Control, JobError};
use crate::ipc::channel::Channel;
use crate::server::util::cannot;

/// Runs a program and its judge. If the judge ends and `is_decisive` says so of its facts, the program is stopped.
pub async fn run(
    [programs_place, judges_place]: [&mut ActiveJail; 2],
    [program, judge]: [&Job<'_>; 2],
    control: Control<'_>,
    is_decisive: &(dyn Fn(&Facts) -> bool + Sync),
) -> Result<[Facts; 2], JobError> {
    let [(programs_ends, programs_input), (judges_ends, judges_input)] =
        join().map_err(cannot("join two jails"))?;
    let stop_program = control.cancel.child_token();
    let stop_judge = control.cancel.child_token();
    let program = async {
        let facts = watch::run(
            programs_place,
            program,
            Control { cancel: &stop_program, ..control },
            Some(programs_ends),
        )
        .await;
        if facts.is_err() {
            stop_judge.cancel();
        }
        control.turn.set_computing(0, false);
        tokio::spawn(discard(programs_input));
        facts
    };
    let judge = async {
        let facts = watch::run(
            judges_place,
            judge,
            Control { cancel: &stop_judge, number: 1, ..control },
            Some(judges_ends),
        )
        .await;
        if facts.as_ref().map_or(true, is_decisive) {
            stop_program.cancel();
        }
        control.turn.set_computing(1, false);
        tokio::spawn(discard(judges_input));
        facts
    };
    match tokio::join!(program, judge) {
        (Ok(program), Ok(judge)) => Ok([program, judge]),
        (Err(JobError::NotStarted(error)), Err(JobError::NotStarted(_))) => Err(JobError::NotStarted(error)),
        (Err(JobError::Final(error)), _) | (_, Err(JobError::Final(error))) => Err(error.into()),
        (Err(JobError::NotStarted(error)), _) | (_, Err(JobError::NotStarted(error))) => Err(error.into()),
    }
}

/// Each job's ends, and a copy of its input for the server to hold, so that its partner never gets SIGPIPE.
fn join() -> io::Result<[(Ends, OwnedFd); 2]> {
    let ((first_reads, second_writes), (second_reads, first_writes)) = (pipe()?, pipe()?);
    let (first_init, second_init) = Channel::pair()?;
    let side = |reads: OwnedFd, writes, init: Channel| {
        let held = reads.try_clone()?;
        io::Result::Ok((
            Ends { from_partner: Some(reads), to_partner: Some(writes), to_other_init: init.into() },
            held,
        ))
    };
    Ok([side(first_reads, first_writes, first_init)?, side(second_reads, second_writes, second_init)?])
}

/// Reads what is still written to a job that has ended, until the writer has ended too.
async fn discard(input: OwnedFd) -> io::Result<u64> {
    tokio::io::copy(&mut Receiver::from_owned_fd(input)?, &mut tokio::io::sink()).await
}
