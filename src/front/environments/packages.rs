//! Environments from packages: PyPI's with uv, and conda-forge's with micromamba.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::survey::survey;
use super::workshop::{Workshop, optional};
use crate::config::environment::{Origin, PREFIX, Record, SHIMS};
use crate::languages::command::PATH;

const GET_UV: &str =
    "`pipx install uv`, or see https://docs.astral.sh/uv/; under sudo it must be on root's PATH";
const GET_MICROMAMBA: &str = "see https://mamba.readthedocs.io/; under sudo it must be on root's PATH";
/// Within the files: a Python that the host lacks.
const OWN_PYTHON: &str = "python";

/// What the command line asks for.
pub struct Wanted {
    /// A version, or for uv also an interpreter's path.
    pub python: Option<String>,
    pub requirements: Vec<PathBuf>,
    pub packages: Vec<String>,
}

impl Wanted {
    fn record(&self, kind: Origin, prefix: &Path) -> Record {
        let files = self.requirements.iter().map(|file| format!("-r {}", file.display()));
        let asked = self.packages.iter().cloned().chain(files).collect();
        Record { kind, asked, path: vec![prefix.join("bin")], warm: true, ..Record::default() }
    }

    /// The requirement files where installers can read them, with the files beside them that they may name.
    fn lists(&self, workshop: &mut Workshop) -> Result<Vec<PathBuf>> {
        for package in &self.packages {
            ensure!(!package.starts_with('-'), "{package:?} is not a package");
        }
        let expose = |file: &PathBuf| {
            let readable = workshop.input(file)?;
            let folder = readable.parent().filter(|folder| {
                folder.metadata().is_ok_and(|found| found.permissions().mode() & 0o001 != 0)
            });
            folder.map(|folder| workshop.expose(folder)).transpose()?;
            Ok(readable)
        };
        self.requirements.iter().map(expose).collect()
    }
}

pub fn from_pypi(workshop: &mut Workshop, wanted: &Wanted) -> Result<Record> {
    let uv = workshop.tool("uv", GET_UV)?;
    let lists = wanted.lists(workshop)?;
    let local = |package: &String| match package.contains(['/', '.']) && Path::new(package).exists() {
        true => workshop.input(package.as_ref()),
        false => Ok(package.into()),
    };
    let packages = wanted.packages.iter().map(local).collect::<Result<Vec<PathBuf>>>()?;
    for folder in
        std::env::var("UV_FIND_LINKS").unwrap_or_default().split(',').filter(|link| Path::new(link).is_dir())
    {
        workshop.expose(folder.as_ref())?;
    }
    write_shims(workshop)?;
    let prefix = workshop.files.join(PREFIX);
    make_virtualenv(workshop, &uv, &prefix, wanted.python.as_deref())?;

    let install = || {
        let mut command = workshop.command(&uv);
        command.args(["pip", "install", "--python"]).arg(prefix.join("bin/python"));
        command
    };
    let install_wanted = || {
        let mut command = install();
        for list in &lists {
            command.arg("-r").arg(list).current_dir(list.parent().unwrap_or(list));
        }
        command.args(&packages);
        command
    };
    if !packages.is_empty() || !lists.is_empty() {
        workshop.step("installing the packages", &mut install_wanted())?;
    }
    // Beside what was asked for, so that it changes no version that was named.
    add_ipython(workshop, &mut install_wanted())?;
    if optional(workshop.step("installing pip", install().arg("pip")))?.is_err() {
        eprintln!("nscell: warning: the environment goes without pip");
    }
    let mut record = wanted.record(Origin::Pypi, &prefix);
    record.env.insert("VIRTUAL_ENV".into(), prefix.to_string_lossy().into());
    survey(workshop, &mut workshop.command(prefix.join("bin/python")), None, &mut record)?;
    Ok(record)
}

/// A session runs its cells in IPython where there is one.
fn add_ipython(workshop: &Workshop, install: &mut Command) -> Result<()> {
    if optional(workshop.step("installing IPython", install.arg("ipython")))?.is_err() {
        eprintln!(
            "nscell: warning: the environment goes without IPython; its sessions have only the common magics"
        );
    }
    Ok(())
}

/// From the system's Python of that version, else one that uv downloads, else conda-forge's.
fn make_virtualenv(workshop: &mut Workshop, uv: &Path, prefix: &Path, python: Option<&str>) -> Result<()> {
    let own = workshop.files.join(OWN_PYTHON);
    let make = |workshop: &Workshop, python: &Path| {
        let mut command = workshop.command(uv);
        // The caller's own may lead to a version manager's shims.
        command.env("PATH", PATH).env("UV_PYTHON_INSTALL_DIR", &own);
        command.args(["venv", "--no-project", "--python"]).arg(python).arg(prefix);
        workshop.step("making a virtual environment", &mut command)
    };
    let version = python.unwrap_or("3");
    if version.contains('/') {
        let real = workshop.expose(version.as_ref())?;
        workshop.expose(real.ancestors().nth(2).unwrap_or(&real))?;
        return make(workshop, &real);
    }
    let Err(error) = optional(make(workshop, version.as_ref()))? else { return Ok(()) };
    let fix = format!("install Python {version} or micromamba, which takes it from conda-forge");
    let Ok(micromamba) = workshop.tool("micromamba", GET_MICROMAMBA) else {
        anyhow::bail!("{error:#}.\nFix: {fix}");
    };
    let own = own.join("conda-forge");
    let mut command = conda_create(workshop, &micromamba, &own);
    workshop.step(
        &format!("taking Python {version} from conda-forge"),
        command.arg(format!("python={version}")),
    )?;
    make(workshop, &own.join("bin/python"))
}

fn conda_create(workshop: &Workshop, micromamba: &Path, prefix: &Path) -> Command {
    let mut command = workshop.command(micromamba);
    command
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix);
    command
}

pub fn from_conda(workshop: &mut Workshop, wanted: &Wanted) -> Result<Record> {
    let micromamba = workshop.tool("micromamba", GET_MICROMAMBA)?;
    let lists = wanted.lists(workshop)?;
    write_shims(workshop)?;
    let prefix = workshop.files.join(PREFIX);
    let mut command = conda_create(workshop, &micromamba, &prefix);
    for list in &lists {
        command.arg("--file").arg(list);
    }
    command.args(&wanted.packages).args(wanted.python.iter().map(|version| format!("python={version}")));
    command.args((wanted.packages.is_empty() && lists.is_empty()).then_some("python"));
    workshop.step("installing the packages", &mut command)?;

    let mut record = wanted.record(Origin::Conda, &prefix);
    record.env = activation(workshop, &micromamba, &prefix).context("cannot activate the environment")?;
    if prefix.join("bin/python").exists() {
        let mut install = workshop.command(&micromamba);
        install.args([
            "install",
            "--yes",
            "--freeze-installed",
            "--override-channels",
            "--channel",
            "conda-forge",
        ]);
        add_ipython(workshop, install.arg("--prefix").arg(&prefix))?;
        survey(workshop, &mut workshop.command(prefix.join("bin/python")), None, &mut record)?;
    }
    for entry in fs::read_dir(prefix.join("conda-meta"))?.flatten() {
        // NAME-VERSION-BUILD.json
        if let [_, version, name] =
            entry.file_name().to_string_lossy().rsplitn(3, '-').collect::<Vec<_>>()[..]
        {
            record.packages.insert(name.into(), version.into());
        }
    }
    let named =
        wanted.packages.iter().filter_map(|spec| spec.split(['=', '<', '>', '!', '~', ' ', '[']).next());
    record.main_packages.extend(named.filter(|name| *name != "python").map(Into::into));
    Ok(record)
}

/// The variables by which packages find their files, such as `JAVA_HOME`.
fn activation(workshop: &Workshop, micromamba: &Path, prefix: &Path) -> Result<BTreeMap<String, String>> {
    let mut command = workshop.command(micromamba);
    let listed = workshop.output(command.args(["run", "--prefix"]).arg(prefix).args(["env", "-0"]), None)?;
    let listed = String::from_utf8_lossy(&listed);
    let prefix = prefix.to_string_lossy();
    let variables = listed.split('\0').filter_map(|variable| variable.split_once('='));
    let is_name = |name: &str| {
        name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && !["PATH", "_"].contains(&name)
    };
    let own = variables.filter(|(name, value)| is_name(name) && value.contains(&*prefix));
    Ok(own.map(|(name, value)| (name.into(), value.into())).collect())
}

/// Before the first step, while no installer can have put a link in their way.
fn write_shims(workshop: &Workshop) -> Result<()> {
    let folder = workshop.files.join(SHIMS);
    fs::create_dir(&folder)?;
    for (name, module) in [("pip", "pip"), ("pip3", "pip"), ("pytest", "pytest"), ("pytest-3", "pytest")] {
        fs::write(folder.join(name), format!("#!/bin/sh\nexec python -m {module} \"$@\"\n"))?;
        fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}
