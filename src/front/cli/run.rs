//! `nscell run`: one program, with its streams as our own.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::connect::Target;
use super::exit::FAILED;
use super::files;
use crate::client::{Client, Error, RunEvent};
use crate::front::out_dir::OutDir;
use crate::protocol::{ImportLists, Limits, RunRequest, RunResult, Status, Stream};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    program: Program,
    /// Print the whole result as JSON, in place of the program's output
    #[arg(long)]
    json: bool,
    /// Save the files that the program makes in this folder
    #[arg(short = 'o', long, value_name = "DIR", visible_alias = "artifacts")]
    out_dir: Option<PathBuf>,
    /// Return only this path or glob; may be repeated
    #[arg(long = "output", value_name = "GLOB")]
    outputs: Vec<String>,
    /// Replace files that exist in the folder
    #[arg(long, requires = "out_dir")]
    overwrite: bool,
    /// The effects that the program may use, such as io,fs,net:example.com:443 [default: io,fs,proc]
    #[arg(long, value_name = "EFFECTS", value_delimiter = ',')]
    allow: Option<Vec<String>>,
    /// Refuse Python code that imports one of these modules; guidance, not a boundary
    #[arg(long, value_name = "MODULES", value_delimiter = ',')]
    block_imports: Vec<String>,
    /// Refuse Python code that imports any other module; guidance, not a boundary
    #[arg(long, value_name = "MODULES", value_delimiter = ',')]
    allow_imports: Option<Vec<String>>,
    #[command(flatten)]
    connect: Target,
}

/// A program and what it is given, as a command line names them.
#[derive(clap::Args)]
pub struct Program {
    /// The source; - reads it from standard input. With neither this nor -c, ARGS is a command to execute in the jail
    #[arg(value_name = "FILE")]
    source: Option<PathBuf>,
    /// The source, as text
    #[arg(short, long, conflicts_with = "source", allow_hyphen_values = true)]
    code: Option<String>,
    /// A runtime's name [default: by the file's ending, else python]
    #[arg(short, long)]
    language: Option<String>,
    /// A file or folder to put in the working directory, as PATH or NAME=PATH; may be repeated
    #[arg(short, long = "file", value_name = "[NAME=]PATH")]
    files: Vec<String>,
    /// A variable for the program; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Execute a fresh interpreter
    #[arg(long)]
    cold: bool,
    #[command(flatten)]
    limits: LimitFlags,
    /// The program's arguments
    #[arg(last = true)]
    args: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits (the daemon's defaults apply to the rest)")]
pub struct LimitFlags {
    /// Time from the program's start
    #[arg(long, value_name = "MS")]
    wall_ms: Option<u64>,
    /// CPU time of all its processes
    #[arg(long, value_name = "MS")]
    cpu_ms: Option<u64>,
    /// Memory, scratch files included
    #[arg(long, value_name = "MIB")]
    memory_mb: Option<u64>,
    /// Processes and threads
    #[arg(long, value_name = "N")]
    pids: Option<u64>,
    /// Scratch space
    #[arg(long, value_name = "MIB")]
    disk_mb: Option<u64>,
    /// Output kept of each stream
    #[arg(long, value_name = "BYTES")]
    output_bytes: Option<u64>,
    /// A CPU quota, such as 0.5
    #[arg(long, value_name = "CORES")]
    cpus: Option<f64>,
    /// Time for the compiler
    #[arg(long, value_name = "MS")]
    compile_ms: Option<u64>,
}

impl LimitFlags {
    pub fn limits(&self) -> Limits {
        let Self { wall_ms, cpu_ms, memory_mb, pids, disk_mb, output_bytes, cpus, compile_ms } = *self;
        Limits { wall_ms, cpu_ms, memory_mb, pids, disk_mb, output_bytes, cpus, compile_ms, total_ms: None }
    }
}

impl Program {
    /// The request, with its language left open unless it was named.
    pub fn read(&self) -> Result<RunRequest> {
        let (code, code_bytes) = match self.source.as_deref().map(files::read_source).transpose()? {
            Some(files::Source::Text(text)) => (Some(text), None),
            Some(files::Source::Declared(bytes)) => (None, Some(bytes)),
            None => (self.code.clone(), None),
        };
        let mut request = match code.is_some() || code_bytes.is_some() {
            true => RunRequest {
                code,
                code_bytes,
                language: self.language.clone(),
                args: self.args.clone(),
                ..RunRequest::default()
            },
            false if !self.args.is_empty() && self.language.is_none() => RunRequest::argv(&self.args),
            false => bail!("give a FILE, -c CODE, or -- and a command"),
        };
        for variable in &self.env {
            let (name, value) =
                variable.split_once('=').with_context(|| format!("--env {variable:?} is not NAME=VALUE"))?;
            request.env.insert(name.into(), value.into());
        }
        request.files = files::read_inputs(&self.files)?;
        if let Some(path) = &self.source {
            // A folder of inputs may well hold the source too.
            let is_source = |name: &str, data: &[u8]| {
                path.file_name() == Some(name.as_ref())
                    && (request.code_bytes.as_deref() == Some(data)
                        || crate::text::decode(data).is_ok_and(|text| Some(text) == request.code))
            };
            request.files.retain(|name, data| !is_source(name, data));
        }
        request.limits = self.limits.limits();
        Ok(request)
    }

    pub fn is_on_stdin(&self) -> bool {
        self.source.as_deref() == Some("-".as_ref())
    }

    /// Settles what depends on the daemon.
    pub async fn complete(&self, request: &mut RunRequest, client: &Client) -> Result<(), Error> {
        if request.argv.is_none() && request.language.is_none() {
            request.language = Some(language_of(self.source.as_deref(), client).await?);
        }
        // A zygote would take longer to start than the one interpreter that it saves.
        request.warm = (self.cold || client.is_private()).then_some(false);
        Ok(())
    }
}

async fn language_of(source: Option<&Path>, client: &Client) -> Result<String, Error> {
    let Some(ending) = source.and_then(Path::extension).and_then(|ending| ending.to_str()) else {
        return Ok("python".into());
    };
    let info = client.quick_info().await?;
    let present = info.runtimes.into_iter().map(|runtime| (runtime.name, runtime.extensions));
    let mut known =
        present.chain(info.missing_runtimes.into_iter().map(|runtime| (runtime.name, runtime.extensions)));
    Ok(known
        .find(|(_, endings)| endings.iter().any(|known| known.eq_ignore_ascii_case(ending)))
        .map_or("python".into(), |(name, _)| name))
}

pub async fn main(args: Args) -> Result<ExitCode> {
    let mut request = args.program.read()?;
    request.outputs = (!args.outputs.is_empty()).then(|| args.outputs.clone());
    request.allow = args.allow.clone();
    let imports = ImportLists { blocked: args.block_imports.clone(), allowed: args.allow_imports.clone() };
    request.imports = (!imports.is_empty()).then_some(imports);
    request.stream = !args.json;
    if !args.program.is_on_stdin() {
        request.stdin = files::read_redirected_stdin()?;
        request.stdin_open = request.stdin.is_none();
    }
    // Before the run, so that its files are not lost to a folder that cannot be made.
    let out_dir = args.out_dir.as_deref().map(OutDir::open).transpose()?;
    let client = args.connect.or_private().await?;
    let outcome = async {
        args.program.complete(&mut request, &client).await?;
        watch(&client, &request).await
    };
    let outcome = outcome.await;
    client.close().await;
    let (result, streamed) = match outcome {
        Ok(Some(finished)) => finished,
        // Nobody reads our output any more.
        Ok(None) => return Ok((128 + libc::SIGPIPE as u8).into()),
        Err(error) => {
            if let (true, Some(Error::Reply(reply))) = (args.json, error.downcast_ref()) {
                println!("{}", serde_json::json!({ "error": reply }));
            }
            return Err(error);
        }
    };

    if args.json {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&result)?)?;
    } else if !streamed {
        // A compiler's messages come only with the result.
        std::io::stderr().write_all(&result.stderr_bytes())?;
    }
    for note in notes(&result, &args) {
        eprintln!("nscell: {note}");
    }
    if let Some(folder) = out_dir {
        folder.save_all(&result.artifacts, args.overwrite)?;
    }
    Ok(exit_code(&result).into())
}

/// Relays input, output and Ctrl-C. Returns the result and whether any error output was relayed.
async fn watch(client: &Client, request: &RunRequest) -> Result<Option<(RunResult, bool)>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut run = client.start(request)?;
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; 256 << 10];
    let in_foreground = !crate::sys::misc::stdin_is_anothers_terminal();
    let mut reading = request.stdin_open && in_foreground;
    let mut sending = tokio::task::JoinSet::new();
    let mut streamed = false;
    loop {
        tokio::select! {
            event = run.next_event() => match event? {
                RunEvent::Finished(result) => return Ok(Some((*result, streamed))),
                // The command offers no tools.
                RunEvent::Call(_) => {}
                RunEvent::Output(stream, data) => {
                    streamed |= stream == Stream::Stderr;
                    let mut stdout = std::io::stdout();
                    let written = if stream == Stream::Stdout { stdout.write_all(&data).and_then(|()| stdout.flush()) } else { std::io::stderr().write_all(&data) };
                    match written {
                        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(None),
                        other => other.context("cannot write the program's output")?,
                    }
                }
            },
            length = stdin.read(&mut buffer), if reading && sending.is_empty() => {
                let length = length.unwrap_or(0);
                reading = length > 0;
                sending.spawn(run.write_stdin(&buffer[..length], !reading));
            }
            Some(sent) = sending.join_next() => reading &= matches!(sent, Ok(Ok(()))),
            _ = interrupt.recv() => run.cancel(),
            _ = terminate.recv() => run.cancel(),
        }
    }
}

/// What the user must be told beyond the program's own output.
fn notes(result: &RunResult, args: &Args) -> Vec<String> {
    let flag = |limit: &String| format!("--{}", limit.replace('_', "-"));
    let stopped = matches!(result.status, Status::Timeout | Status::OutOfMemory);
    let mut limits = result.limits_hit.iter().filter(|limit| *limit != "cpus");
    let mut notes = Vec::new();
    if let Some(message) =
        result.message.as_ref().filter(|_| !matches!(result.status, Status::Error | Status::CompileError))
    {
        let advice = match result.status {
            Status::Refused if result.isolation.is_none() => String::new(),
            Status::Refused => " See --allow.".into(),
            _ => stopped
                .then(|| limits.next())
                .flatten()
                .map_or(String::new(), |limit| format!(" {} raises the limit.", flag(limit))),
        };
        notes.push(format!("{message}{advice}"));
    }
    notes.extend(limits.map(|limit| match limit.as_str() {
        "output_bytes" => "The output was cut. --output-bytes raises the limit.".into(),
        cap if cap.starts_with("network.") => format!("The program reached the operator's cap, {cap}."),
        _ => format!("The program reached its {limit} limit. {} raises it.", flag(limit)),
    }));
    if !args.json {
        if args.out_dir.is_some() || !args.outputs.is_empty() {
            notes.extend(result.warnings.iter().cloned());
        }
        if args.out_dir.is_none() && !result.artifacts.is_empty() && std::io::stderr().is_terminal() {
            notes.push(format!("The program made {} file(s); --out-dir saves them.", result.artifacts.len()));
        }
    }
    notes
}

fn exit_code(result: &RunResult) -> u8 {
    match result.status {
        Status::Ok | Status::Error => result.exit_code.unwrap_or(1) as u8,
        Status::Signaled => 128 + result.signal.unwrap_or(0) as u8,
        Status::Timeout => 124,
        Status::OutOfMemory => 137,
        Status::Refused => 126,
        Status::CompileError | Status::WrongAnswer => 1,
        Status::Cancelled => 130,
        Status::Unknown => FAILED,
    }
}
