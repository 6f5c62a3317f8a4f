//! What each instruction says. Variables in it are replaced only when it is carried out.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::lines::{Heredoc, Line, first_word};
use super::words::split;

#[derive(Clone, Debug)]
pub enum Instruction {
    From {
        image: String,
        name: Option<String>,
        platform: Option<String>,
    },
    Run(Run),
    Copy(Copy),
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    User(String),
    Workdir(String),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    Expose(Vec<String>),
    Volume(Vec<String>),
    StopSignal(String),
    Healthcheck(Value),
    OnBuild(String),
    /// `MAINTAINER`.
    Nothing,
}

#[derive(Clone, Debug)]
pub enum Command {
    Exec(Vec<String>),
    Shell(String),
    /// A heredoc that starts with `#!`.
    Script(String),
}

#[derive(Clone, Debug)]
pub struct Run {
    pub command: Command,
    pub has_network: bool,
    pub caches: Vec<Cache>,
}

/// A `--mount=type=cache`.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Cache {
    pub target: String,
    /// `UID:GID`.
    pub owner: Option<String>,
    pub mode: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Copy {
    pub is_add: bool,
    pub from: Option<String>,
    pub owner: Option<String>,
    pub mode: Option<String>,
    pub checksum: Option<String>,
    pub sources: Vec<String>,
    pub heredocs: Vec<Heredoc>,
    pub destination: String,
}

type Flags<'a> = Vec<(&'a str, &'a str)>;

impl Instruction {
    pub fn parse(line: &Line) -> Result<Self> {
        let Line { keyword, rest, escape, .. } = line;
        let words = || split(rest, *escape).into_iter().map(String::from).collect::<Vec<_>>();
        let instruction = match keyword.as_str() {
            "FROM" => from(line)?,
            "RUN" => Self::Run(run(line)?),
            "COPY" | "ADD" => Self::Copy(copy(line)?),
            "ARG" => {
                let argument = |word: &String| {
                    word.split_once('=')
                        .map_or((word.clone(), None), |(name, value)| (name.into(), Some(value.into())))
                };
                Self::Arg(words().iter().map(argument).collect())
            }
            "ENV" => Self::Env(pairs(line)?),
            "LABEL" => Self::Label(pairs(line)?),
            "USER" => Self::User(rest.clone()),
            "WORKDIR" => Self::Workdir(rest.clone()),
            "CMD" => Self::Cmd(command(rest)),
            "ENTRYPOINT" => Self::Entrypoint(command(rest)),
            "SHELL" => {
                Self::Shell(array(rest).filter(|shell| !shell.is_empty()).context("it takes a JSON array")?)
            }
            "EXPOSE" => Self::Expose(words()),
            "VOLUME" => Self::Volume(array(rest).unwrap_or_else(words)),
            "STOPSIGNAL" => Self::StopSignal(rest.clone()),
            "HEALTHCHECK" => Self::Healthcheck(healthcheck(line)?),
            "MAINTAINER" => Self::Nothing,
            "ONBUILD" => {
                let inner = first_word(rest).0.to_ascii_uppercase();
                ensure!(
                    !["ONBUILD", "FROM", "MAINTAINER"].contains(&inner.as_str()),
                    "ONBUILD cannot take {inner}"
                );
                Self::OnBuild(with_heredocs(rest, &line.heredocs))
            }
            _ => bail!("there is no instruction {keyword:.40}"),
        };
        ensure!(!rest.is_empty(), "{keyword} needs an argument");
        Ok(instruction)
    }
}

/// The options, which must be among the `known`, and what follows them.
fn flags<'a>(line: &'a Line, known: &[&str]) -> Result<(Flags<'a>, &'a str)> {
    let mut flags = Vec::new();
    let mut rest = line.rest.as_str();
    while rest.starts_with("--") {
        let word = split(rest, line.escape)[0];
        let (name, value) = word[2..].split_once('=').unwrap_or((&word[2..], ""));
        ensure!(known.contains(&name), "{} --{name} is not supported", line.keyword);
        flags.push((name, value));
        rest = rest[word.len()..].trim_start();
    }
    Ok((flags, rest))
}

fn flag(flags: &Flags, name: &str) -> Option<String> {
    flags.iter().rfind(|(known, _)| *known == name).map(|(_, value)| (*value).into())
}

fn array(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

fn command(text: &str) -> Command {
    array(text).map_or_else(|| Command::Shell(text.into()), Command::Exec)
}

/// As a shell would read it.
fn with_heredocs(text: &str, heredocs: &[Heredoc]) -> String {
    heredocs.iter().fold(text.into(), |text, Heredoc { name, body, .. }| format!("{text}\n{body}{name}"))
}

fn from(line: &Line) -> Result<Instruction> {
    let (flags, rest) = flags(line, &["platform"])?;
    let (image, name) = match rest.split_whitespace().collect::<Vec<_>>()[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => (image, Some(name.to_lowercase())),
        _ => bail!("expected FROM IMAGE or FROM IMAGE AS NAME"),
    };
    Ok(Instruction::From { image: image.into(), name, platform: flag(&flags, "platform") })
}

fn run(line: &Line) -> Result<Run> {
    let (flags, rest) = flags(line, &["mount", "network"])?;
    let network = flag(&flags, "network").unwrap_or("default".into());
    ensure!(["default", "none"].contains(&network.as_str()), "RUN --network={network} is not supported");
    let mut caches = Vec::new();
    for (_, mount) in flags.iter().filter(|(name, _)| *name == "mount") {
        let field = |names: &[&str]| {
            let mut fields = mount.trim_matches('"').split(',').filter_map(|field| field.split_once('='));
            fields.find(|(name, _)| names.contains(name)).map(|(_, value)| value)
        };
        let kind = field(&["type"]).unwrap_or("bind");
        ensure!(kind == "cache", "RUN --mount=type={kind} is not supported");
        ensure!(field(&["from"]).is_none(), "RUN --mount with from is not supported");
        let target = field(&["target", "dst", "destination"]).context("the mount has no target")?.into();
        let uid = field(&["uid"]);
        let gid = field(&["gid"]);
        let owner = uid.or(gid).map(|_| format!("{}:{}", uid.unwrap_or("0"), gid.unwrap_or("0")));
        caches.push(Cache { target, owner, mode: field(&["mode"]).map(String::from) });
    }
    let command = match &line.heredocs[..] {
        [only] if only.marker == rest && only.body.starts_with("#!") => Command::Script(only.body.clone()),
        [only] if only.marker == rest => Command::Shell(only.body.clone()),
        heredocs => command(&with_heredocs(rest, heredocs)),
    };
    ensure!(
        !rest.is_empty() && !matches!(&command, Command::Exec(argv) if argv.is_empty()),
        "RUN needs a command"
    );
    Ok(Run { command, has_network: network == "default", caches })
}

fn copy(line: &Line) -> Result<Copy> {
    let is_add = line.keyword == "ADD";
    let (flags, rest) = flags(line, &["chown", "chmod", "link", if is_add { "checksum" } else { "from" }])?;
    let rest =
        line.heredocs.iter().fold(rest.to_owned(), |rest, heredoc| rest.replacen(&heredoc.marker, "", 1));
    let mut sources =
        array(&rest).unwrap_or_else(|| split(&rest, line.escape).into_iter().map(Into::into).collect());
    let destination = sources.pop().filter(|_| !sources.is_empty() || !line.heredocs.is_empty());
    let is_git = |source: &String| {
        source.starts_with("git@")
            || source.contains("://") && source.contains(".git#")
            || source.contains("://") && source.ends_with(".git")
    };
    ensure!(
        !is_add || !sources.iter().any(is_git),
        "ADD of a Git repository is not supported; use RUN git clone"
    );
    Ok(Copy {
        is_add,
        from: flag(&flags, "from"),
        owner: flag(&flags, "chown"),
        mode: flag(&flags, "chmod"),
        checksum: flag(&flags, "checksum"),
        sources,
        heredocs: line.heredocs.clone(),
        destination: destination.context("it needs a source and a destination")?,
    })
}

/// `A=1 B=2`, or the older `A all the rest`.
fn pairs(line: &Line) -> Result<Vec<(String, String)>> {
    let words = split(&line.rest, line.escape);
    if let Some(name) = words.first().filter(|word| !word.contains('=')) {
        ensure!(words.len() > 1, "{name} has no value");
        return Ok(vec![((*name).into(), line.rest[name.len()..].trim_start().into())]);
    }
    let pair = |word: &&str| {
        let (name, value) =
            word.split_once('=').with_context(|| format!("expected NAME=VALUE, and found {word}"))?;
        Ok((name.into(), value.into()))
    };
    words.iter().map(pair).collect()
}

/// As an image's configuration has it.
fn healthcheck(line: &Line) -> Result<Value> {
    const OPTIONS: [&str; 5] = ["interval", "timeout", "start-period", "start-interval", "retries"];
    const FIELDS: [&str; 5] = ["Interval", "Timeout", "StartPeriod", "StartInterval", "Retries"];
    let (flags, rest) = flags(line, &OPTIONS)?;
    let (kind, rest) = first_word(rest);
    let test = match (kind.to_ascii_uppercase().as_str(), array(rest)) {
        ("NONE", _) => vec!["NONE".into()],
        ("CMD", Some(argv)) => [vec!["CMD".into()], argv].concat(),
        ("CMD", None) if !rest.is_empty() => vec!["CMD-SHELL".to_owned(), rest.into()],
        _ => bail!("expected HEALTHCHECK CMD COMMAND or HEALTHCHECK NONE"),
    };
    let mut check = json!({ "Test": test });
    for (option, field) in OPTIONS.into_iter().zip(FIELDS) {
        if let Some(text) = flag(&flags, option) {
            let number = if option == "retries" { text.parse().ok() } else { nanoseconds(&text) };
            check[field] = number.with_context(|| format!("--{option}={text} is malformed"))?.into();
        }
    }
    Ok(check)
}

/// Of a duration such as `1m30s`.
fn nanoseconds(text: &str) -> Option<u64> {
    let numbers = text.split(char::is_alphabetic).filter(|number| !number.is_empty());
    let mut units = text.split(|c: char| !c.is_alphabetic()).filter(|unit| !unit.is_empty());
    let mut total = 0.0;
    for number in numbers.filter(|_| text != "0") {
        let unit = [("ns", 1.0), ("us", 1e3), ("ms", 1e6), ("s", 1e9), ("m", 6e10), ("h", 3.6e12)];
        let name = units.next()?;
        total += number.parse::<f64>().ok()? * unit.into_iter().find(|(known, _)| *known == name)?.1;
    }
    (units.next().is_none() && !text.is_empty()).then_some(total as u64)
}
