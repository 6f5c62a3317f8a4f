//! Works on many records at once and writes their results in order, in bounded memory.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use super::reader::Position;
use super::results::{Earlier, EarlierLines, KEY_FIELD, Results};
use crate::client::Error;
use crate::object::Object;

/// The most input that is with the daemon, or waits for it, at one time.
pub const RUNNING_BYTES: usize = 32 << 20;
/// The most results that wait for a slow line before them.
const WAITING_BYTES: usize = 16 << 20;

/// One record's result, which is worked out only when `work` is awaited.
pub struct PendingResult {
    pub place: Position,
    /// From [`super::results::key`].
    pub key: String,
    /// Asked about an earlier result whose key is not `key`, and so may have an older format.
    pub other_key: Option<KeyCheck>,
    pub bytes: usize,
    /// Whether it goes to the daemon in one request with the record before it, if that runs too.
    pub joins_last: bool,
    /// What a request takes beside its records.
    pub request_bytes: usize,
    /// An error stops everything: it means that there is no daemon to go on with.
    pub work: BoxFuture<'static, Result<Object, Error>>,
}

pub type KeyCheck = Box<dyn Fn(&Earlier) -> Fate + Send>;

/// What `--resume` makes of an earlier result.
#[derive(PartialEq)]
pub enum Fate {
    Stands,
    /// It is this record's, by a rule that has been corrected.
    Outdated,
    /// It is the result of something else.
    Foreign,
}

/// What a command makes of its results.
pub trait Tally {
    /// False for a result that `--resume` does again.
    fn is_final(result: &Object) -> bool;

    fn count(&mut self, result: &Object);

    /// A few words for the progress bar.
    fn brief(&self) -> String;
}

pub struct Pipeline {
    pub results: Results,
    pub total: Option<u64>,
    /// How many requests keep the daemon busy.
    pub slots: u64,
    /// A result from one environment does not stand for another's.
    pub environment: Option<String>,
}

pub enum Ended {
    /// With this many results kept from before.
    Finished {
        kept: u64,
    },
    Stopped(ExitCode),
}

enum Step {
    Keep(Object),
    Run(PendingResult),
}

impl Pipeline {
    pub async fn run<T: Tally + 'static>(
        mut self,
        to_do: impl Iterator<Item = Result<PendingResult>> + Send + 'static,
        tally: &mut T,
    ) -> Result<Ended> {
        let interrupted = interruption()?;
        let (sender, steps) = mpsc::channel(2);
        let earlier = self.results.earlier.take();
        let name = self.results.name.clone();
        let is_final = T::is_final;
        let environment = self.environment.take();
        let to_do = to_do.map(move |pending| match &environment {
            Some(name) => {
                pending.map(|each| PendingResult { key: super::results::key(&[&each.key, name]), ..each })
            }
            None => pending,
        });
        std::thread::spawn(move || {
            let send = |step| sender.blocking_send(Ok(step)).is_ok();
            if let Err(error) = plan(to_do, earlier, &name, is_final, send) {
                let _ = sender.blocking_send(Err(error));
            }
        });
        let bar = progress_bar(self.total);
        let advice = match self.results.resumable {
            true => format!("; the results so far are in {}, and --resume does the rest", self.results.name),
            false => String::new(),
        };
        let ended = tokio::select! {
            ended = self.drive(steps, tally, &bar) => ended,
            Ok(code) = interrupted => {
                bar.suspend(|| eprintln!("nscell: interrupted{advice}"));
                Ok(Ended::Stopped(code.into()))
            }
        };
        bar.finish_and_clear();
        match ended {
            Err(error) if error.is::<Error>() => bail!("the daemon is gone ({error}){advice}"),
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) =>
            {
                Ok(Ended::Stopped((128 + libc::SIGPIPE as u8).into()))
            }
            ended => ended,
        }
    }

    async fn drive(
        &mut self,
        mut steps: mpsc::Receiver<Result<Step>>,
        tally: &mut impl Tally,
        bar: &ProgressBar,
    ) -> Result<Ended> {
        // Runs that sleep hold no slot, so the daemon can use many more runs than it has slots.
        let most_running = (self.slots as usize * 16).clamp(32, 1000);
        let mut running = FuturesUnordered::new();
        let mut running_bytes = 0;
        let mut requests = 0;
        let mut next = None;
        let (mut waiting, mut waiting_bytes) = (HashMap::<u64, Object>::new(), 0);
        let mut taken = 0;
        let mut written = 0;
        let mut kept = 0;
        let mut reading = true;
        let mut input = Ok(());
        let unwritable = format!("cannot write {}", self.results.name);
        let shares_screen = self.results.is_terminal();
        loop {
            // Taking only the first of a request's records would split the request.
            let joins_last = matches!(next, Some(Ok(Step::Run(PendingResult { joins_last: true, .. }))));
            let has_room = (joins_last || running.len() < most_running || requests < self.slots)
                && running_bytes < RUNNING_BYTES
                && waiting_bytes < WAITING_BYTES;
            let step = next.take_if(|_| has_room);
            let index = taken;
            taken += u64::from(step.is_some());
            let (index, result) = match step {
                Some(Ok(Step::Keep(result))) => {
                    kept += 1;
                    bar.reset_eta();
                    (index, result)
                }
                Some(Ok(Step::Run(PendingResult { key, bytes, request_bytes, work, .. }))) => {
                    let bytes = if joins_last { bytes } else { bytes + request_bytes };
                    running_bytes += bytes;
                    requests += u64::from(!joins_last);
                    running.push(async move { (index, key, bytes, joins_last, work.await) });
                    continue;
                }
                // What was read before an error is still worth finishing.
                Some(Err(error)) => {
                    (reading, input) = (false, Err(error));
                    continue;
                }
                None => tokio::select! {
                    step = steps.recv(), if reading && next.is_none() => {
                        (reading, next) = (step.is_some(), step);
                        continue;
                    }
                    Some((index, key, bytes, joins_last, result)) = running.next() => {
                        running_bytes -= bytes;
                        requests -= u64::from(!joins_last);
                        (index, result?.with(KEY_FIELD, key))
                    }
                    else => break,
                },
            };
            tally.count(&result);
            if !bar.is_hidden() {
                bar.inc(1);
                bar.set_message(tally.brief());
            }
            waiting_bytes += result.memory();
            waiting.insert(index, result);
            while let Some(result) = waiting.remove(&written) {
                written += 1;
                waiting_bytes -= result.memory();
                let mut write = || self.results.write(&result).with_context(|| unwritable.clone());
                if shares_screen { bar.suspend(write)? } else { write()? }
            }
        }
        input?;
        self.results.finish().context(unwritable)?;
        Ok(Ended::Finished { kept })
    }
}

/// Pairs the records with the results from before. `send` returns false when nobody listens any more.
fn plan(
    to_do: impl Iterator<Item = Result<PendingResult>>,
    mut earlier: Option<EarlierLines>,
    name: &str,
    is_final: fn(&Object) -> bool,
    send: impl Fn(Step) -> bool,
) -> Result<()> {
    let mut next_earlier = || {
        let next = earlier.as_mut().map_or(Ok(None), EarlierLines::read)?;
        if next.is_none() {
            earlier = None;
        }
        anyhow::Ok(next)
    };
    let refusal = format!("cannot resume {name}, which belongs to another input or other settings");
    let mut request_is_open = false;
    for pending in to_do {
        let mut pending = pending?;
        pending.joins_last &= request_is_open;
        request_is_open = pending.joins_last;
        let fate = |old: &Earlier| match &pending.other_key {
            _ if old.key == pending.key => Fate::Stands,
            Some(check) => check(old),
            None => Fate::Foreign,
        };
        let step = match next_earlier()?.map(|old| (fate(&old), old)) {
            Some((Fate::Foreign, old)) => {
                bail!("{refusal}: its line {} is not the result of the input's {}", old.line, pending.place)
            }
            Some((Fate::Stands, old)) if is_final(&old.object) => Step::Keep(old.object),
            _ => Step::Run(pending),
        };
        request_is_open |= matches!(step, Step::Run(_));
        if !send(step) {
            return Ok(());
        }
    }
    match next_earlier()? {
        Some(old) => {
            bail!("{refusal}: from line {} on, it has more results than the input has lines", old.line)
        }
        None => Ok(()),
    }
}

/// Yields the exit code on Ctrl-C or SIGTERM.
fn interruption() -> io::Result<oneshot::Receiver<u8>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (sender, receiver) = oneshot::channel();
    tokio::spawn(async move {
        let code = 128
            + tokio::select! {
                _ = interrupt.recv() => libc::SIGINT,
                _ = terminate.recv() => libc::SIGTERM,
            };
        let _ = sender.send(code as u8);
        // The command may be stuck writing to a pipe that nobody reads.
        tokio::time::sleep(Duration::from_secs(5)).await;
        std::process::exit(code);
    });
    Ok(receiver)
}

fn progress_bar(total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => "{wide_bar} {human_pos}/{human_len}  {msg}  {elapsed}, {eta} left",
        None => "{spinner} {human_pos}  {msg}  {elapsed}",
    };
    let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr_with_hz(5));
    bar.set_style(ProgressStyle::with_template(template).expect("the templates are constant"));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

/// Counts by name, most frequent first, each with its share.
pub fn table(counts: &BTreeMap<String, u64>) -> String {
    let total: u64 = counts.values().sum();
    let mut rows: Vec<_> = counts.iter().collect();
    rows.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let row = |(name, count): (&String, &u64)| {
        format!("  {name:<21}{count:>8}{:>8.1}%\n", 100.0 * *count as f64 / total as f64)
    };
    rows.into_iter().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::front::records::reader::Records;

    #[test]
    fn a_record_cannot_join_a_request_that_was_never_opened() {
        let records = Records::new(&b"{}\n{}\n{}\n{}"[..]).unwrap();
        let to_do = records.zip([true, true, false, true]).map(|(record, joins_last)| {
            let work = Box::pin(std::future::pending());
            let place = record?.place;
            Ok(PendingResult {
                place,
                key: String::new(),
                other_key: None,
                bytes: 0,
                joins_last,
                request_bytes: 0,
                work,
            })
        });
        let joins = std::cell::RefCell::new(Vec::new());
        let send = |step| {
            joins.borrow_mut().push(matches!(step, Step::Run(PendingResult { joins_last: true, .. })));
            true
        };
        plan(to_do, None, "", |_| true, send).unwrap();
        assert_eq!(joins.into_inner(), [false, true, false, true]);
    }
}
