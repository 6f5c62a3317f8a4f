//! `.dockerignore`: the paths that a build context goes without.

use std::path::Path;

use anyhow::{Context, Result};
use regex::Regex;

use super::pattern;
use crate::archive::files::tidy;

/// Each pattern, and whether it takes its paths back in. The last that matches decides.
#[derive(Default)]
pub struct Ignore(Vec<(Regex, bool)>);

impl Ignore {
    /// From `DOCKERFILE.dockerignore`, or else from the context's own.
    pub fn read(dockerfile: &Path, context: &Path) -> Result<Self> {
        let own = format!("{}.dockerignore", dockerfile.display());
        let files = [own.into(), context.join(".dockerignore")];
        let Some(file) = files.iter().find(|file| file.is_file()) else { return Ok(Self::default()) };
        let read = || Self::parse(&String::from_utf8_lossy(&std::fs::read(file)?));
        read().with_context(|| format!("cannot use {}", file.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
        let rule = |line: &str| {
            let (line, is_exception) =
                line.strip_prefix('!').map_or((line, false), |rest| (rest.trim(), true));
            Ok((pattern::compile(&tidy(line.as_ref()).to_string_lossy(), true)?, is_exception))
        };
        lines.map(str::trim).filter(|line| !line.is_empty()).map(rule).collect::<Result<_>>().map(Self)
    }

    pub fn has(&self, path: &Path) -> bool {
        let path = tidy(path);
        let names = path.ancestors().map(Path::to_string_lossy).filter(|name| !name.is_empty());
        let names: Vec<_> = names.collect();
        let deciding = self.0.iter().rfind(|(pattern, _)| names.iter().any(|name| pattern.is_match(name)));
        deciding.is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether something in an ignored folder may be wanted after all.
    pub fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, is_exception)| *is_exception)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_pattern_that_matches_decides() {
        let ignore =
            Ignore::parse("# a\n*.md\n!README*.md\n/README-secret.md\n**/*.py[co]\n./build/\n*/temp?")
                .unwrap();
        for path in ["a.md", "README-secret.md", "a.pyc", "a/b/c.pyo", "/build/a/b", "a/temp1"] {
            assert!(ignore.has(path.as_ref()), "{path}");
        }
        for path in ["/", "# a", "README.md", "a/b.md", "a.py", "a/build", "temp1", "a/b/temp1"] {
            assert!(!ignore.has(path.as_ref()), "{path}");
        }
    }
}
