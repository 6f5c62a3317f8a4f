//! The options of `nscell env create --dockerfile` and `nscell snapshots build`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use crate::client::Endpoint;
use crate::front::images::dockerfile::{Project, Sessions};

#[derive(clap::Args)]
#[command(next_help_heading = "Building")]
#[group(id = "building")]
pub struct Build {
    /// Build an image from a Dockerfile
    #[arg(long, value_name = "FILE")]
    pub dockerfile: Option<PathBuf>,
    /// The folder that COPY and ADD read [default: the Dockerfile's]
    #[arg(long, value_name = "DIR", requires = "dockerfile")]
    context: Option<PathBuf>,
    /// A value for an ARG, or without one this command's variable of that name; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]", requires = "dockerfile")]
    build_arg: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE", requires = "dockerfile")]
    target: Option<String>,
    /// Carry out every step again, and ask the registry again for base images
    #[arg(long, requires = "dockerfile")]
    pub no_cache: bool,
    /// Only read the Dockerfile, and print the steps that a build would take
    #[arg(long, requires = "dockerfile")]
    pub check: bool,
    /// The memory of each RUN, in MiB [default: 4096, or less if the daemon has less]
    #[arg(long, value_name = "MIB", requires = "dockerfile")]
    memory_mb: Option<u64>,
    /// The disk that each RUN may fill, in MiB [default: a system session's]
    #[arg(long, value_name = "MIB", requires = "dockerfile")]
    disk_mb: Option<u64>,
}

impl Build {
    pub fn project(&self) -> Result<Option<Project>> {
        let pair = |text: &String| match text.split_once('=') {
            Some((name, value)) => Some((name.into(), value.into())),
            None => Some((text.clone(), std::env::var(text).ok()?)),
        };
        let arguments = self.build_arg.iter().filter_map(pair).collect();
        let read =
            |file: &PathBuf| Project::read(file, self.context.as_deref(), arguments, self.target.as_deref());
        self.dockerfile.as_ref().map(read).transpose()
    }

    pub fn sessions(&self, endpoint: Option<Endpoint>) -> Sessions {
        let mut sessions = Sessions::new(endpoint, |output| _ = std::io::stderr().write_all(output));
        (sessions.memory_mb, sessions.disk_mb) = (self.memory_mb, self.disk_mb);
        sessions
    }

    pub fn show_plan(&self) -> Result<()> {
        for line in self.project()?.iter().flat_map(|project| project.plan.lines()) {
            writeln!(std::io::stdout(), "line {}: {}", line.number, line.summary())?;
        }
        Ok(())
    }
}
