//! Holding a program's output against the expected answer.

use crate::protocol::Compare;

pub const DEFAULT_TOLERANCE: f64 = 1e-6;

/// Where `output` first differs from `expected`, in words; `None` if it is right. The answer itself is not quoted.
pub fn difference(output: &[u8], expected: &[u8], compare: Compare, tolerance: f64) -> Option<String> {
    match compare {
        Compare::Exact => first_mismatch(output.iter(), expected.iter(), PartialEq::eq)
            .map(|number| format!("byte {number}")),
        Compare::Lines => first_mismatch(lines(output), lines(expected), PartialEq::eq)
            .map(|number| format!("line {number}")),
        Compare::Tokens => first_mismatch(words(output), words(expected), PartialEq::eq)
            .map(|number| format!("word {number}")),
        Compare::TokensAnyCase => {
            first_mismatch(words(output), words(expected), |a, b| is_same_in_any_case(a, b))
                .map(|number| format!("word {number}"))
        }
        Compare::Numbers => {
            first_mismatch(words(output), words(expected), |a, b| is_same_number(a, b, tolerance))
                .map(|number| format!("word {number}"))
        }
        Compare::NumbersAnyCase => first_mismatch(words(output), words(expected), |a, b| {
            is_same_number(a, b, tolerance) || is_same_in_any_case(a, b)
        })
        .map(|number| format!("word {number}")),
        Compare::Codeforces => {
            let are_both = |word: &[u8], a: &[u8], b: &[u8]| {
                a.eq_ignore_ascii_case(word) && b.eq_ignore_ascii_case(word)
            };
            first_mismatch(words(output), words(expected), |a, b| {
                a == b || are_both(b"yes", a, b) || are_both(b"no", a, b)
            })
            .map(|number| format!("word {number}"))
        }
        Compare::Livecodebench => {
            let output = String::from_utf8_lossy(output);
            let expected = String::from_utf8_lossy(expected);
            first_mismatch(output.trim().split('\n'), expected.trim().split('\n'), |a, b| {
                is_same_line_or_decimals(a, b)
            })
            .map(|number| format!("line {number}"))
        }
        Compare::Float => first_mismatch(words(output), words(expected), |a, b| is_close(a, b, tolerance))
            .map(|number| format!("word {number}")),
    }
}

/// Counts from 1.
fn first_mismatch<T>(
    mut ours: impl Iterator<Item = T>,
    mut theirs: impl Iterator<Item = T>,
    same: impl Fn(&T, &T) -> bool,
) -> Option<usize> {
    for number in 1.. {
        match (ours.next(), theirs.next()) {
            (None, None) => break,
            (Some(a), Some(b)) if same(&a, &b) => {}
            _ => return Some(number),
        }
    }
    None
}

/// Lines that end in LF, CRLF or CR, without trailing white space or trailing empty lines.
fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let ended_by_lf = text.trim_ascii_end().split(|byte| *byte == b'\n');
    ended_by_lf
        .flat_map(|line| line.trim_ascii_end().split(|byte| *byte == b'\r'))
        .map(<[u8]>::trim_ascii_end)
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

fn is_same_in_any_case(output: &[u8], expected: &[u8]) -> bool {
    let lower = |word| std::str::from_utf8(word).ok().map(str::to_lowercase);
    output.eq_ignore_ascii_case(expected) || lower(output).is_some_and(|word| Some(word) == lower(expected))
}

fn number(word: &[u8]) -> Option<f64> {
    std::str::from_utf8(word).ok()?.parse::<f64>().ok().filter(|number| number.is_finite())
}

/// Whether two numbers are within `tolerance` of each other, absolutely or relative to `scale`.
pub fn is_within(ours: f64, theirs: f64, tolerance: f64, scale: f64) -> bool {
    // The subtraction itself rounds, which must not fail an answer that is exactly at the tolerance.
    (ours - theirs).abs() <= tolerance * scale.abs().max(1.0) * (1.0 + 1e-9)
}

fn is_close(output: &[u8], expected: &[u8], tolerance: f64) -> bool {
    output == expected
        || number(output)
            .zip(number(expected))
            .is_some_and(|(ours, theirs)| is_within(ours, theirs, tolerance, theirs))
}

fn is_same_number(output: &[u8], expected: &[u8], tolerance: f64) -> bool {
    let is_integer = |word: &[u8]| word.iter().all(|byte| b"+-0123456789".contains(byte));
    if !is_integer(output) && !is_integer(expected) {
        return is_close(output, expected, tolerance);
    }
    // Such as a string of bits, which is no number.
    let is_padded = |word: &[u8]| matches!(word, [b'0', _, ..]) && is_integer(word);
    if is_padded(output) || is_padded(expected) {
        return output == expected;
    }
    // From 2^53 on, a float cannot tell neighbouring integers apart.
    let near = |(ours, theirs): (f64, f64)| theirs.abs() < 9e15 && is_within(ours, theirs, tolerance, 1.0);
    output == expected
        || Decimal::parse(output).is_some_and(|ours| Some(ours) == Decimal::parse(expected))
        || (is_integer(output) != is_integer(expected)
            && number(output).zip(number(expected)).is_some_and(near))
}

fn is_same_line_or_decimals(output: &str, expected: &str) -> bool {
    let decimals = |line| words(str::as_bytes(line)).map(Decimal::parse);
    output.trim() == expected.trim()
        || first_mismatch(decimals(output), decimals(expected), |a, b| a.is_some() && a == b).is_none()
}

/// A decimal number in one spelling: its digits have no zero at either end.
#[derive(Default, PartialEq)]
struct Decimal {
    negative: bool,
    digits: String,
    exponent: i64,
}

impl Decimal {
    fn parse(word: &[u8]) -> Option<Self> {
        let word = std::str::from_utf8(word).ok()?;
        let negative = word.starts_with('-');
        let rest = word.strip_prefix(['-', '+']).unwrap_or(word);
        if ["inf", "infinity"].iter().any(|name| rest.eq_ignore_ascii_case(name)) {
            return Some(Self { negative, digits: "inf".into(), exponent: 0 });
        }
        let (mantissa, exponent) = rest.split_once(['e', 'E']).unwrap_or((rest, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = [whole, fraction].concat();
        let exponent = exponent.parse::<i64>().ok()?;
        if all.is_empty() || !all.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let significant = all.trim_end_matches('0');
        let exponent =
            exponent.checked_add((all.len() - significant.len()) as i64 - fraction.len() as i64)?;
        let digits = significant.trim_start_matches('0').to_owned();
        Some(if digits.is_empty() { Self::default() } else { Self { negative, digits, exponent } })
    }
}
