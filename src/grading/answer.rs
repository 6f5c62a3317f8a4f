//! From a sample to the code that is judged. In a model's reply, that is the code that a person would take.

use std::collections::HashSet;

use super::blocks::{self, Block};
use super::problem::{Problem, Tests};
use super::{python, reasoning};
use crate::languages::scan::pattern;
use crate::protocol::{GradeOptions, Sample};

/// No model writes this much but by repeating itself.
pub const MAX_CODE_CHARS: usize = 1 << 20;
/// Only so many of an answer's last blocks are weighed against each other.
const MAX_BLOCKS: usize = 64;
const MAX_QUOTED_LINES: usize = 8;

/// The whole solution, prompt included, or why there is none. `wanted` has the names that it is to define.
pub fn solution(
    sample: &Sample,
    problem: &Problem,
    wanted: &[&str],
    options: &GradeOptions,
) -> Result<String, &'static str> {
    let as_given =
        |code: &str| if sample.is_whole { code.to_owned() } else { format!("{}{code}", problem.prompt) };
    let code = if options.extract_code {
        let answer = reasoning::answer(&sample.text, sample.starts_in_reasoning || options.reasoning)
            .ok_or("the reply ends before its reasoning does")?;
        let language = problem.language_for(sample.language.as_deref(), options.language.as_deref());
        let reads_input = matches!(&problem.tests, Tests::Cases(cases) if cases.function.is_none());
        let seeking = Seeking { language: &language, wanted, reads_input, prompt: &problem.prompt };
        let code = seeking.choose(answer).unwrap_or_else(|| answer.into());
        if code.trim().is_empty() {
            return Err("the reply has no code");
        }
        seeking.with_prompt(&code).unwrap_or_else(|| as_given(&code))
    } else {
        as_given(&sample.text)
    };
    if code.chars().count() > MAX_CODE_CHARS {
        Err("the code has over 1,048,576 characters")
    } else {
        Ok(code)
    }
}

/// The code in a text that may be a reply, such as a row's own solution.
pub fn python_in(text: &str) -> String {
    let seeking = Seeking { language: "python", wanted: &[], reads_input: false, prompt: "" };
    reasoning::answer(text, false).and_then(|answer| seeking.choose(answer)).unwrap_or_else(|| text.into())
}

struct Seeking<'a> {
    language: &'a str,
    wanted: &'a [&'a str],
    reads_input: bool,
    prompt: &'a str,
}

/// The functions and classes that Python code defines, methods included, and what it binds at its top level.
fn defined(code: &str) -> HashSet<&str> {
    let definition = pattern!(r"(?m)^(?:[ \t]*(?:async )?(?:def|class)[ \t]+(\w+)|(\w+)[ \t]*=[^=])");
    let imported =
        pattern!(r"(?m)^(?:from [\w.]+ )?import (.+)").captures_iter(code).map(|it| it.extract::<1>().1[0]);
    let names = definition.captures_iter(code).map(|found| found.extract::<1>().1[0]);
    names
        .chain(imported.flat_map(|list| list.split([',', ' ', '(', ')', '\r'])))
        .filter(|it| !it.is_empty())
        .collect()
}

/// The names that it calls, or whose attributes it takes, and does not define.
fn needed(code: &str) -> HashSet<&str> {
    let used = pattern!(r"(?:^|[^\w.])([A-Za-z_]\w*)").captures_iter(code).filter_map(|found| found.get(1));
    let own = defined(code);
    used.filter(|name| code[name.end()..].starts_with(['(', '.', '[']))
        .map(|it| it.as_str())
        .filter(|it| !own.contains(it))
        .collect()
}

/// Whether `part` only repeats a few lines of `whole`, as an explanation does.
fn quotes(part: &str, whole: &str) -> bool {
    fn lines(code: &str) -> Vec<&str> {
        code.lines().map(str::trim).filter(|line| !line.is_empty() && *line != "...").collect()
    }
    let part = lines(part);
    let whole = lines(whole);
    let is_signature = part.last().is_some_and(|line| line.ends_with(':'));
    (1..=MAX_QUOTED_LINES).contains(&part.len())
        && (is_signature || !part.iter().any(|line| line.starts_with("def ")))
        && part.len() < whole.len()
        && whole.windows(part.len()).any(|lines| lines == part)
}

/// Whether it leaves out the body of a function.
fn is_abridged(code: &str) -> bool {
    pattern!(r"(?m)(?:\.\.\.|^\s*pass)\s*(?:#.*)?$").is_match(code) || code.trim_end().ends_with(':')
}

impl Seeking<'_> {
    /// Whether this is a solution by its look: it defines what is asked for, or reads the input.
    fn solves(&self, code: &str) -> bool {
        let signature = self.prompt.trim_end().lines().last().and_then(|line| line.trim().split_once('('));
        match self.language {
            _ if self.reads_input => {
                pattern!(r"\binput\b|(?i-u:stdin)|open\(0|\bread\(0|\bcin\b|scanf|System\.in|\bread\w*\b")
                    .is_match(code)
            }
            "python" => {
                let is_definition = |name: &&str| {
                    let mut found =
                        pattern!(r"(?m)^(?:[ \t]*(?:async )?(?:def|class)[ \t]+(\w+)|(\w+)[ \t]*=[^=])")
                            .captures_iter(code);
                    found.any(|found| found.extract::<1>().1[0] == *name)
                };
                self.wanted.iter().any(is_definition)
            }
            _ => {
                pattern!(r"(?m)^(#include|import |package )").is_match(code)
                    || signature.is_some_and(|(start, _)| code.contains(start))
            }
        }
    }

    /// Whether it only shows how to use a block before it, or what that prints.
    fn is_example(&self, block: &Block, earlier: &HashSet<&str>) -> bool {
        let says_so =
            pattern!(r"(?i-u)example|usage|\buse\b|\btest|output|prints|sample|\brun\b|\bcall|\btry\b");
        let is_transcript = pattern!(r"^\s*(?:>>>|\$ )").is_match(blocks::first_line(&block.code));
        let is_no_code = !block.code.lines().any(blocks::is_code) && block.tag != self.language
            || blocks::first_line(&block.code).is_empty();
        let feeds_input = pattern!(r"sys\.stdin\s*=|\bStringIO\(|\bpatch\(").is_match(&block.code);
        is_transcript
            || is_no_code
            || (feeds_input || !self.solves(&block.code))
                && (says_so.is_match(block.introduction) || !needed(&block.code).is_disjoint(earlier))
    }

    fn choose(&self, answer: &str) -> Option<String> {
        let mut blocks = blocks::find(answer);
        blocks.drain(..blocks.len().saturating_sub(MAX_BLOCKS));
        let is_ours = |block: &Block| block.tag == self.language || block.tag.is_empty();
        let mut earlier = HashSet::new();
        let mut ranks = Vec::new();
        for (index, block) in blocks.iter().enumerate() {
            let is_whole = self.reads_input && self.solves(&block.code) && block.code.contains("print");
            let is_quote =
                !is_whole && blocks[..index].iter().any(|it| is_ours(it) && quotes(&block.code, &it.code));
            let defines = self.solves(&block.code) && !self.reads_input && !is_quote;
            let is_solution = !self.is_example(block, &earlier) && !is_quote;
            ranks.push((is_ours(block), defines, is_solution, block.tag == self.language));
            earlier.extend(defined(&block.code));
        }
        let best = (0..blocks.len()).max_by_key(|index| ranks[*index])?;
        let mut code = blocks[best].code.clone();
        if self.language != "python" {
            return Some(code);
        }
        // A later block may correct one of its functions.
        for block in blocks[best + 1..].iter().filter(|block| is_ours(block) && !self.reads_input) {
            let is_statement =
                |line: &str| pattern!(r"^[^\s#@)]").is_match(line) && !line.starts_with("def ");
            let corrects =
                python::functions(&block.code).any(|name| python::functions(&code).any(|it| it == name));
            if corrects
                && !block.code.lines().any(is_statement)
                && !is_abridged(&block.code)
                && !quotes(&block.code, &code)
            {
                code = format!("{code}\n{}", block.code);
            }
        }
        // An answer may give its imports, its helpers and each function a block of their own.
        for block in blocks[..best].iter().rev().filter(|block| is_ours(block)) {
            let own = defined(&code);
            let offered = defined(&block.code);
            let mut lacking =
                needed(&code).into_iter().chain(self.wanted.iter().copied().filter(|it| !own.contains(it)));
            let is_draft = self.reads_input && self.solves(&block.code)
                || self.wanted.iter().any(|it| own.contains(it) && offered.contains(it));
            if !is_draft
                && block.code.starts_with(|c: char| !c.is_whitespace())
                && lacking.any(|name| offered.contains(name))
                && !code.starts_with([' ', '\t'])
            {
                code = python::prefixed(&block.code, &code);
            }
        }
        Some(code)
    }

    /// A whole function keeps the prompt's imports and helpers, which a reply need not repeat.
    /// There is nothing for code that continues the prompt.
    fn with_prompt(&self, code: &str) -> Option<String> {
        let is_indented = code.lines().find(|line| !line.trim().is_empty())?.starts_with([' ', '\t']);
        match self.language {
            _ if self.prompt.is_empty() => Some(code.into()),
            "python" if is_indented || python::functions(code).next().is_none() && !self.solves(code) => None,
            "python" => Some(python::prefixed(&python::completed(self.prompt), code)),
            _ if !self.solves(code) => None,
            _ => {
                let imports = pattern!(r"(?m)^(#include.*|using namespace .*|import .*;|use .*;)\n");
                let all = imports.find_iter(self.prompt).map(|line| line.as_str());
                Some(all.filter(|line| !code.contains(line.trim())).chain([code]).collect())
            }
        }
    }
}

#[cfg(test)]
mod tests;
