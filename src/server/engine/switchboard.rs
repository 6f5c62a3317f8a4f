//! Passes a program's calls of host tools to the client, and the answers back. `tools.py` is at the other end, and
//! each message between the two is a line of JSON.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::Semaphore;

use super::value::is_within_bounds;
use crate::protocol::{Data, MAX_TOOL_BYTES, ToolCall, ToolError};
use crate::server::clients::peer::{Caller, next_of};
use crate::server::util::{heavy, lock};

/// With the client at one time.
const MAX_OPEN_CALLS: usize = 64;
/// A program that goes on calling past its cap, or a client that does not read, must not keep the server busy.
const PAUSE: Duration = Duration::from_millis(1);

/// What a job may call.
#[derive(Clone, Copy)]
pub struct Tools<'a> {
    pub names: &'a [String],
    pub max_calls: Option<u64>,
    /// How long its clock may stand still for them, in all.
    pub pause: Duration,
}

pub struct Switchboard<'a> {
    socket: UnixStream,
    pub tools: Tools<'a>,
    calls: OpenCalls,
}

struct OpenCalls {
    numbers: Mutex<HashSet<u32>>,
    room: Semaphore,
    /// Can be read while there is one. Init's clock looks at it.
    flag: EventFd,
}

#[derive(Serialize)]
struct Answer {
    call: u32,
    value: Option<Data>,
    exception: Option<ToolError>,
}

type ToProgram<'a> = tokio::sync::Mutex<WriteHalf<'a>>;

impl<'a> Switchboard<'a> {
    /// Also returns the program's end.
    pub fn new(tools: Tools<'a>) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let flag = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let calls = OpenCalls { numbers: Mutex::default(), room: Semaphore::new(MAX_OPEN_CALLS), flag };
        Ok((Self { socket: UnixStream::from_std(ours)?, tools, calls }, theirs.into()))
    }

    pub fn flag(&self) -> std::os::fd::BorrowedFd<'_> {
        self.calls.flag.as_fd()
    }

    /// Returns when either side has hung up, or the program has sent what is no call. Its calls then fail.
    pub async fn run(mut self, caller: &Caller) {
        let (from_program, to_program) = self.socket.split();
        let to_program = ToProgram::new(to_program);
        tokio::select! {
            _ = pass_calls(from_program, &to_program, self.tools, &self.calls, caller) => {}
            _ = pass_answers(&to_program, &self.calls, caller) => {}
        }
        let _ = self.calls.flag.read();
    }
}

impl OpenCalls {
    fn add(&self, number: u32) -> Option<()> {
        lock(&self.numbers).insert(number).then(|| self.flag.write(1).ok())?.map(drop)
    }

    fn remove(&self, number: u32) -> bool {
        let mut numbers = lock(&self.numbers);
        let was_open = numbers.remove(&number);
        if numbers.is_empty() {
            let _ = self.flag.read();
        }
        self.room.add_permits(was_open.into());
        was_open
    }
}

async fn pass_calls(
    from_program: ReadHalf<'_>,
    to_program: &ToProgram<'_>,
    tools: Tools<'_>,
    calls: &OpenCalls,
    caller: &Caller,
) -> Option<()> {
    let mut lines = BufReader::new(from_program);
    let mut made = 0;
    loop {
        let place = calls.room.acquire().await.ok()?;
        while caller.peer.is_behind() {
            tokio::time::sleep(PAUSE).await;
        }
        let mut line = Vec::new();
        (&mut lines).take(MAX_TOOL_BYTES as u64 + 1).read_until(b'\n', &mut line).await.ok()?;
        let call = heavy(4 * line.len(), || read_call(&line, tools.names))?;
        made += 1;
        if let Some(most) = tools.max_calls.filter(|most| made > *most) {
            let message = format!("this run may make {most} tool calls (max_tool_calls)");
            let exception = Some(ToolError::new("RuntimeError", message));
            send(to_program, Answer { call: call.call, value: None, exception }).await?;
            tokio::time::sleep(PAUSE).await;
            continue;
        }
        calls.add(call.call)?;
        place.forget();
        caller.event("call", &call);
    }
}

fn read_call(line: &[u8], names: &[String]) -> Option<ToolCall> {
    let call: ToolCall = serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?;
    let shaped = call.args.json().starts_with('[') && call.kwargs.json().starts_with('{');
    (shaped && names.contains(&call.tool) && is_within_bounds(line)).then_some(call)
}

async fn pass_answers(to_program: &ToProgram<'_>, calls: &OpenCalls, caller: &Caller) -> Option<()> {
    loop {
        let given = next_of(&caller.answers).await?;
        if calls.remove(given.call) {
            let _ = given.taken.send(());
            send(to_program, Answer { call: given.call, value: given.value, exception: given.exception })
                .await?;
        }
    }
}

async fn send(to_program: &ToProgram<'_>, answer: Answer) -> Option<()> {
    let mut line = serde_json::to_vec(&answer).ok()?;
    // In JSON, a line break can only be white space.
    line.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
    line.push(b'\n');
    to_program.lock().await.write_all(&line).await.ok()
}
