//! A container's streams: `attach`, `logs` and `resize`.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::{StreamExt, stream};

use super::container::Container;
use super::error::{DockerError, Reply};
use super::exec::{is_wanted, size_in};
use super::hijack::{Hijack, content_type, frame};
use super::log::{History, Piece};
use super::query::{Query, status, streamed};
use super::record::Phase;
use crate::front::clock::timestamp;

async fn read(history: History) -> Result<Vec<Piece>, DockerError> {
    tokio::task::spawn_blocking(move || history.read()).await?.map_err(DockerError::internal)
}

pub async fn attach(container: Arc<Container>, query: Query, mut request: Request) -> Reply {
    if container.phase() == Phase::Paused {
        container.require_running()?;
    }
    let (history, mut coming) = container.log.follow();
    let earlier = if query.flag("logs") { read(history).await? } else { Vec::new() };
    let follows = query.flag("stream") && !(query.flag("logs") && container.phase() == Phase::Exited);
    let wanted = [query.flag("stdout"), query.flag("stderr")];
    let config = container.record.config.clone();
    Hijack::of(&mut request).answer(config.tty, async move |mut input, mut output| {
        let _visit = container.visit();
        let hang_up = output.hang_up();
        let feeding = async {
            if query.flag("stdin") && config.open_stdin {
                container.until(|state| state.is_up()).await;
                if let Ok(process) = container.main_process().await {
                    input.feed(&process, config.stdin_once && !config.tty).await;
                }
            }
            hang_up.await;
        };
        let sending = async {
            let mut pieces = earlier.into_iter();
            loop {
                let piece = match pieces.next() {
                    Some(piece) => piece,
                    None if follows => coming.recv().await?,
                    None => return Some(()),
                };
                output
                    .send(is_wanted(wanted, piece.stream).then_some((piece.stream, &*piece.data)))
                    .await
                    .ok()?;
            }
        };
        tokio::select! { _ = sending => {}, () = feeding => {} }
        (input, output)
    })
}

/// Makes frames of a line each, as Docker's log has them.
struct Lines {
    is_terminal: bool,
    has_times: bool,
    /// For each stream, whether its last line has yet to end.
    is_inside: [bool; 2],
}

impl Lines {
    /// Each frame, with whether it begins a line.
    fn split<'a>(&'a mut self, piece: &'a Piece) -> impl Iterator<Item = (bool, Vec<u8>)> + 'a {
        piece.data.split_inclusive(|byte| *byte == b'\n').map(|line| {
            let begins =
                !std::mem::replace(&mut self.is_inside[piece.stream as usize], !line.ends_with(b"\n"));
            let time = if begins && self.has_times { timestamp(piece.nanos) + " " } else { String::new() };
            let mut out = Vec::new();
            frame(&mut out, self.is_terminal, piece.stream, &[time.as_bytes(), line].concat());
            (begins, out)
        })
    }
}

pub async fn logs(container: Arc<Container>, query: Query) -> Reply {
    let wanted = [query.flag("stdout"), query.flag("stderr")];
    if wanted == [false; 2] {
        return Err(DockerError::invalid("Bad parameters: you must choose at least one stream"));
    }
    let nanos = |name| {
        query
            .get(name)
            .map_or(Ok(0.0), str::parse::<f64>)
            .map(|seconds| (seconds * 1e9) as u64)
            .map_err(DockerError::invalid)
    };
    let since = nanos("since")?;
    let until = Some(nanos("until")?).filter(|until| *until > 0).unwrap_or(u64::MAX);
    let is_shown =
        move |piece: &Piece| is_wanted(wanted, piece.stream) && (since..=until).contains(&piece.nanos);
    // In this order, a container that ends between the two is not waited for.
    let (history, coming) = container.log.follow();
    let coming = (query.flag("follow") && container.now().is_up()).then(|| (coming, container.visit()));
    let mut earlier = read(history).await?;
    earlier.retain(is_shown);

    let is_terminal = container.record.config.tty;
    let new_lines = || Lines { is_terminal, has_times: query.flag("timestamps"), is_inside: [false; 2] };
    let mut to_skip = query.get("tail").and_then(|count| count.parse().ok()).map_or(0, |count: usize| {
        let mut lines = new_lines();
        earlier
            .iter()
            .map(|piece| lines.split(piece).filter(|(begins, _)| *begins).count())
            .sum::<usize>()
            .saturating_sub(count)
    });
    let later = stream::unfold(coming, async |coming| {
        let (mut coming, visit) = coming?;
        Some((coming.recv().await?, Some((coming, visit))))
    });
    let mut lines = new_lines();
    let mut is_skipping = false;
    let frames = stream::iter(earlier)
        .chain(later.filter(move |piece| std::future::ready(is_shown(piece))))
        .map(move |piece| {
            let kept = lines.split(&piece).filter(|(begins, _)| {
                if *begins {
                    (is_skipping, to_skip) = (to_skip > 0, to_skip.saturating_sub(1));
                }
                !is_skipping
            });
            Ok(kept.map(|(_, frame)| frame).collect::<Vec<_>>().concat())
        });
    streamed(content_type(is_terminal), frames)
}

pub async fn resize(container: &Container, query: &Query) -> Reply {
    container.require_running()?;
    container.main_process().await?.resize(size_in(query)?).await?;
    status(StatusCode::OK)
}
