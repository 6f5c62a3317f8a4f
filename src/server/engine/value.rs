//! Plain data, read from JSON and compared as Python would. Nothing in it can run or has a say in the comparison.

use std::cmp::Ordering;
use std::fmt;

use num_bigint::BigInt;
use num_traits::{FromPrimitive, ToPrimitive};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::compare::is_within;
use crate::protocol::{Bytes, Compare};

/// With some room above what `plain_data.py` writes.
const MAX_DEPTH: usize = 110;
/// Reading a decimal integer takes quadratic time. `$int` has no limit.
const MAX_DIGITS: usize = 100_000;

/// Whether a client's parser can take this JSON: it is not nested too deep, and has no number that is slow to read.
pub fn is_within_bounds(json: &[u8]) -> bool {
    // A dictionary with keys that are not text takes three levels of JSON.
    const MAX_JSON_DEPTH: usize = 3 * MAX_DEPTH;
    // Python reads no longer integer.
    const MAX_NUMBER_BYTES: usize = 4000;
    let mut depth = 0_usize;
    let mut digits = 0;
    let mut in_text = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_text = !in_text,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' if !in_text => depth += 1,
            b']' | b'}' if !in_text => depth = depth.saturating_sub(1),
            _ => {}
        }
        digits = if !in_text && byte.is_ascii_digit() { digits + 1 } else { 0 };
        if depth > MAX_JSON_DEPTH || digits > MAX_NUMBER_BYTES {
            return false;
        }
    }
    true
}

#[derive(Debug)]
pub enum Value {
    None,
    /// Booleans too, which equal 0 and 1 in Python.
    Int(BigInt),
    Float(f64),
    Complex(f64, f64),
    /// It may hold half of a surrogate pair.
    Text(Vec<u8>),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    /// Sorted.
    Set(Vec<Value>),
    /// Sorted by key.
    Dict(Vec<(Value, Value)>),
}

/// What counts as the same.
#[derive(Clone, Copy)]
pub struct Rule {
    pub compare: Option<Compare>,
    pub tolerance: Option<f64>,
}

type Parsed<T> = Result<T, String>;

fn json<'a, T: Deserialize<'a>>(text: &'a str) -> Parsed<T> {
    serde_json::from_str(text).map_err(|error| format!("{:.200}", error.to_string()))
}

impl Value {
    /// `text` is one JSON value, with no space around it. The error says why it is not plain data.
    pub fn parse(text: &str) -> Parsed<Self> {
        Self::parse_at(text, 0)
    }

    fn parse_at(text: &str, depth: usize) -> Parsed<Self> {
        if depth > MAX_DEPTH {
            return Err("it is nested too deep".into());
        }
        Ok(match text.bytes().next() {
            Some(b'n') => Self::None,
            Some(b't' | b'f') => Self::Int(u8::from(text == "true").into()),
            Some(b'"') => Self::Text(json::<Text>(text)?.0),
            Some(b'[') => Self::List(Self::parse_items(text, depth)?),
            Some(b'{') => match &json::<Fields>(text)?.0[..] {
                [(Text(form), inner)] if form.starts_with(b"$") => {
                    Self::parse_form(form, inner.get(), depth)?
                }
                fields => Self::dict(fields.iter().map(|(key, value)| {
                    Ok((Self::Text(key.0.clone()), Self::parse_at(value.get(), depth + 1)?))
                }))?,
            },
            _ if text.contains(['.', 'e', 'E']) => Self::Float(text.parse().map_err(|_| "it is no number")?),
            _ if text.len() > MAX_DIGITS => {
                return Err(format!("an integer of over {MAX_DIGITS} digits must be written as $int"));
            }
            _ => Self::Int(
                text.parse::<i64>()
                    .map(Into::into)
                    .or_else(|_| text.parse())
                    .map_err(|_| "it is no number")?,
            ),
        })
    }

    fn parse_items(text: &str, depth: usize) -> Parsed<Vec<Self>> {
        json::<Vec<&RawValue>>(text)?.iter().map(|item| Self::parse_at(item.get(), depth + 1)).collect()
    }

    fn parse_form(form: &[u8], inner: &str, depth: usize) -> Parsed<Self> {
        Ok(match form {
            b"$tuple" => Self::Tuple(Self::parse_items(inner, depth)?),
            b"$set" | b"$frozenset" => {
                let mut items = Self::parse_items(inner, depth)?;
                items.iter().try_for_each(Self::check_hashable)?;
                items.sort_by(Self::order);
                items.dedup_by(|a, b| a.order(b).is_eq());
                Self::Set(items)
            }
            b"$dict" => {
                let parse = |item: &RawValue| Self::parse_at(item.get(), depth + 1);
                Self::dict(
                    json::<Vec<[&RawValue; 2]>>(inner)?
                        .iter()
                        .map(|[key, value]| Ok((parse(key)?, parse(value)?))),
                )?
            }
            b"$bytes" => {
                Self::Bytes(Bytes::from_base64(&json::<String>(inner)?).map_err(|_| "$bytes takes base64")?.0)
            }
            b"$float" => {
                Self::Float(json::<String>(inner)?.parse().map_err(|_| "$float takes inf, -inf or nan")?)
            }
            b"$int" => {
                let text = json::<String>(inner)?.replacen("0x", "", 1);
                Self::Int(BigInt::parse_bytes(text.as_bytes(), 16).ok_or("$int takes hexadecimal")?)
            }
            b"$complex" => {
                match Self::parse_items(inner, depth)?.iter().map(Self::real).collect::<Vec<_>>()[..] {
                    [Some(real), Some(0.0)] => Self::Float(real),
                    [Some(real), Some(imaginary)] => Self::Complex(real, imaginary),
                    _ => return Err("$complex takes two numbers".into()),
                }
            }
            _ => {
                return Err(format!(
                    "{:.40} is no form of plain data; a key like that goes in $dict",
                    String::from_utf8_lossy(form)
                ));
            }
        })
    }

    fn dict(pairs: impl DoubleEndedIterator<Item = Parsed<(Self, Self)>>) -> Parsed<Self> {
        // Of two equal keys, the later one's value counts.
        let mut pairs: Vec<_> = pairs.rev().collect::<Parsed<_>>()?;
        pairs.iter().try_for_each(|(key, _)| key.check_hashable())?;
        pairs.sort_by(|a, b| a.0.order(&b.0));
        pairs.dedup_by(|a, b| a.0.order(&b.0).is_eq());
        Ok(Self::Dict(pairs))
    }

    fn check_hashable(&self) -> Parsed<()> {
        match self {
            Self::List(_) | Self::Dict(_) => {
                Err("a list or a dict cannot be a key or in a set; use $tuple".into())
            }
            Self::Tuple(items) => items.iter().try_for_each(Self::check_hashable),
            _ => Ok(()),
        }
    }

    fn real(&self) -> Option<f64> {
        match self {
            Self::Int(number) => number.to_f64(),
            // Adding zero makes a negative zero positive.
            Self::Float(number) => Some(if number.is_nan() { f64::NAN } else { number + 0.0 }),
            _ => None,
        }
    }

    /// An order of the values that can be keys, in which equal ones stand together.
    fn order(&self, other: &Self) -> Ordering {
        let rank = |value: &Self| match value {
            Self::None | Self::List(_) | Self::Dict(_) => 0,
            Self::Int(_) | Self::Float(_) => 1,
            Self::Complex(..) => 2,
            Self::Text(_) => 3,
            Self::Bytes(_) => 4,
            Self::Tuple(_) => 5,
            Self::Set(_) => 6,
        };
        // Beyond 2^53, different integers have the same nearest float.
        let whole = |value: &Self| match value {
            Self::Int(number) => Some(number.clone()),
            other => BigInt::from_f64(other.real()?),
        };
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.cmp(b),
            (Self::Text(a), Self::Text(b)) | (Self::Bytes(a), Self::Bytes(b)) => a.cmp(b),
            (Self::Complex(a, b), Self::Complex(c, d)) => {
                (a + 0.0).total_cmp(&(c + 0.0)).then(b.total_cmp(d))
            }
            (Self::Tuple(a), Self::Tuple(b)) | (Self::Set(a), Self::Set(b)) => a
                .iter()
                .zip(b)
                .map(|(a, b)| a.order(b))
                .find(|order| order.is_ne())
                .unwrap_or(a.len().cmp(&b.len())),
            _ => match self.real().zip(other.real()) {
                Some((a, b)) => a.total_cmp(&b).then_with(|| whole(self).cmp(&whole(other))),
                None => rank(self).cmp(&rank(other)),
            },
        }
    }

    /// Whether this, which a function returned, is the `expected` value.
    pub fn matches(self, expected: &Self, rule: Rule) -> bool {
        match self {
            Self::Tuple(items) if rule.compare == Some(Compare::Livecodebench) => {
                Self::List(items).equals(expected, rule)
            }
            other => other.equals(expected, rule),
        }
    }

    fn equals(&self, expected: &Self, rule: Rule) -> bool {
        let all = |ours: &[Self], theirs: &[Self]| {
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| a.equals(b, rule))
        };
        let close = |ours: f64, theirs: f64| {
            theirs.is_finite()
                && rule.tolerance.is_some_and(|tolerance| is_within(ours, theirs, tolerance, theirs))
        };
        match (self, expected) {
            (Self::None, Self::None) => true,
            (Self::List(a), Self::List(b))
            | (Self::Tuple(a), Self::Tuple(b))
            | (Self::Set(a), Self::Set(b)) => all(a, b),
            (Self::List(a), Self::Tuple(b)) | (Self::Tuple(a), Self::List(b)) => {
                rule.compare.is_none() && all(a, b)
            }
            (Self::Dict(a), Self::Dict(b)) => {
                a.len() == b.len()
                    && a.iter().zip(b).all(|(a, b)| a.0.order(&b.0).is_eq() && a.1.equals(&b.1, rule))
            }
            (Self::None | Self::List(_) | Self::Dict(_), _) => false,
            (Self::Complex(a, b), Self::Complex(c, d)) if close(*a, *c) && close(*b, *d) => true,
            (Self::Int(a), Self::Int(b)) => a == b,
            _ => {
                self.order(expected).is_eq()
                    || self.real().zip(expected.real()).is_some_and(|(a, b)| close(a, b))
            }
        }
    }
}

/// A JSON string, as bytes.
struct Text(Vec<u8>);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Self(Vec::new()))
    }
}

impl Visitor<'_> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(bytes.into()))
    }
}

/// A JSON object, with its values unparsed.
struct Fields<'a>(Vec<(Text, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Self)
    }
}
