//! What the server and a jail's init say to each other.
//!
//! Init has no privilege, but no program can steer it. The server takes its word on time, as on an exit status, and
//! bounds all else that it sends.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::failure::Failure;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToInit {
    /// Descriptors: the cgroup's count of CPU time, one for each bundle, those that `warm`, `paired` and
    /// `tool_pause` bring, and then the program's own, from 0 on.
    Run(Box<Job>),
    /// Ends the job early. Ignored if it is over.
    Stop(Stop),
    /// Between jobs: kills this channel's interpreter, so that its next cell starts another.
    EndInterpreter,
    /// A session's first message. Brings the channel for [operations](super::operation). If `proxy`, init answers with that.
    Operations { proxy: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// As when its time is up: a cell is interrupted first, and a session's other processes are spared.
    Job,
    /// SIGKILL for the job's process group.
    Group,
    /// SIGKILL for everything in the jail.
    All,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub bundles: Vec<Vec<BundledFile>>,
    pub launch: Launch,
    /// The waiting Python worker stands in for the launch's command. Brings a file of arguments and variables.
    pub warm: bool,
    /// Brings a channel to the init of another job, with which this one starts and whose waits it is not charged.
    pub paired: bool,
    /// How long the clock may pause in all. Brings a descriptor that can be read while the client has a tool's call.
    pub tool_pause: Option<Duration>,
    pub keep: Keep,
    pub collect: Collect,
    /// A file to delete afterwards.
    pub temporary: Option<String>,
    /// Present under an explicit budget.
    pub policy: Option<Policy>,
    /// Whether the jail is to have a proxy.
    pub proxy: bool,
    pub time: TimeLimits,
    /// The numbers of the program's descriptors that are pipes which the server reads.
    pub captured: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TimeLimits {
    pub wall: Duration,
    pub cpu: Option<Duration>,
    /// The jail's quota, in cores.
    pub cpus: Option<f64>,
    /// Whether the server adds up the time of several jobs, and so wants a pulse at every look.
    pub summed: bool,
    /// Time for each lap, and the descriptor of the counter by which the program begins the next. A lap is one test.
    pub lap: Option<(Duration, usize)>,
}

/// Whether a jail that is no session's may take another job after this one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    #[default]
    No,
    AsItIs,
    /// Only if this job leaves its files as it found them.
    IfUnchanged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeLimit {
    Wall,
    Cpu,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub rules: Rules,
    /// The seccomp filter for these rules, as the kernel reads it.
    pub filter: Vec<u8>,
}

/// What init looks out for, beside connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rules {
    pub watch_fs: bool,
    pub watch_proc: bool,
    /// The runtime says when the user's code begins and ends, and only that part is charged.
    pub lenient: bool,
    /// Attempts are noted, and the run goes on.
    pub audit: bool,
}

/// A use of an effect outside the budget.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub kind: Attempted,
    /// A path or a destination; empty if there is none or it could not be read.
    pub what: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attempted {
    Change,
    Fork,
    Exec,
    /// A connection that passes the proxy by.
    Direct,
    Ungranted,
    /// A granted name whose addresses the operator has not listed.
    Inner,
}

impl Attempt {
    pub fn new(kind: Attempted, what: impl std::fmt::Display) -> Self {
        Self { kind, what: format!("{:.300}", what.to_string()) }
    }
}

/// One of the files that lie end to end in a bundle's descriptor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BundledFile {
    pub path: String,
    pub size: u64,
    pub executable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Launch {
    Exec(Exec),
    /// Hands the descriptors to a Python that stays, started thus if need be: a session's, or one that runs cases. It
    /// has a channel as descriptor 3. It sends one byte when it is ready, and at the end of each job one byte, which is
    /// `!` unless it wants no more, and then perhaps a wait status.
    Resident(Exec),
    /// The same for an interpreter that has only pipes. It reads each cell from descriptor 3, writes its output to 1 and
    /// 2 and its report to 4, and then one byte to 5.
    ///
    /// A job without a cell is a test case. One byte on descriptor 3 says that its input is in the file at descriptor 0.
    /// The reply on 5 is then as a Python's, with the wait status.
    Relayed(Exec),
}

impl Launch {
    pub fn exec_mut(&mut self) -> &mut Exec {
        let (Self::Exec(exec) | Self::Resident(exec) | Self::Relayed(exec)) = self;
        exec
    }

    pub fn exec(&self) -> &Exec {
        let (Self::Exec(exec) | Self::Resident(exec) | Self::Relayed(exec)) = self;
        exec
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exec {
    pub argv: Vec<String>,
    /// Each as `NAME=value`.
    pub env: Vec<String>,
    pub cwd: String,
    /// In place of the usual limit on the stack.
    pub stack_bytes: Option<u64>,
    /// In a system session, and only there: who runs it, and owns the files of its job.
    pub user: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collect {
    /// Paths or globs. `None` means whatever the job created or changed in the workspace.
    pub patterns: Option<Vec<String>>,
    pub max_files: usize,
    pub max_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromInit {
    Ready,
    /// Init has failed, and ends.
    Failed(Failure),
    /// The job failed by no fault of the request, and nothing of it has run.
    NotStarted(Failure),
    /// The job's files or working directory cannot be had, or its session has no room for another process.
    Rejected {
        what: String,
        errno: i32,
    },
    /// Before a jail's first program with a proxy. Descriptors: the proxy's listening socket, and a channel on which init
    /// takes an [`Attempt`] and answers once it has acted on it.
    Proxy,
    /// From now on the program may have run. With the jail's CPU time so far.
    Started(Duration),
    /// Comes when `computing` changes, and every second besides, unless the server is not reading.
    Pulse {
        computing: bool,
        charged: Duration,
    },
    /// One descriptor for each path.
    Files(Vec<String>),
    Ended(Ended),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ended {
    /// A wait status. Absent for a warm worker, which is not init's child, and for a cell that its interpreter outlived.
    pub status: Option<i32>,
    /// Why the program could not be executed.
    pub exec_errno: Option<i32>,
    /// Real time from the program's start to its end.
    pub elapsed: Duration,
    /// The part of it that counts against `wall_ms`.
    pub charged: Duration,
    /// The host's monotonic clock at the end. A partner sees the end of its input only after that.
    pub at: Duration,
    /// Whether the jail can take another job.
    pub reusable: bool,
    /// Whether it was the warm worker that ended, so that its zygote has the status.
    pub worker_ended: bool,
    /// Whether the warm worker did the job.
    pub warm: bool,
    /// The CPU time of the jail's processes but init.
    pub cpu: Duration,
    /// The limit that init stopped the job for.
    pub out_of_time: Option<TimeLimit>,
    /// Whether init itself stood still for so long that it cannot tell whether the job ended in time.
    pub missed_deadline: bool,
    /// Whether a `Stop` came before the end.
    pub stopped: bool,
    pub disk_full: bool,
    /// Whether the interpreter of this channel has died since its last job.
    pub state_lost: bool,
    pub warnings: Vec<String>,
    /// What init stopped the job for.
    pub refused: Option<Attempt>,
    /// What it stopped a session's processes for since the last job.
    pub refused_earlier: Option<Attempt>,
    /// In an audit.
    pub attempts: Vec<Attempt>,
    /// Whether a lenient runtime never said that the user's code began.
    pub never_began: bool,
}

/// What the server's proxy says to init, which answers each with an empty message.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromProxy {
    /// The program asked for something that is not granted.
    Attempt(Attempt),
    /// The answer is to carry a new TCP socket of the jail's network, if one can be made.
    Socket { ipv6: bool },
}
