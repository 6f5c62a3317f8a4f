//! A request's parameters and body, as Docker reads them, and the plain kinds of reply.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use futures_util::Stream;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{DockerError, Reply};

const MAX_JSON_BYTES: usize = 8 << 20;

pub struct Query(Vec<(String, String)>);

/// For each kind of filter, its values.
pub struct Filters(BTreeMap<String, Vec<String>>);

impl Query {
    pub fn of(uri: &Uri) -> Result<Self, DockerError> {
        axum::extract::Query::try_from_uri(uri).map(|query| Self(query.0)).map_err(DockerError::invalid)
    }

    /// An empty value counts as absent.
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |(key, value)| key == name && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    pub fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| !["0", "no", "false", "none"].contains(&value.to_lowercase().as_str()))
    }

    /// A number, or JSON.
    pub fn parsed<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, DockerError> {
        let wrong = |error| DockerError::invalid(format_args!("the parameter {name} is malformed: {error}"));
        self.get(name).map_or(Ok(None), |text| serde_json::from_str(text).map_err(wrong))
    }

    /// A kind that is not `known` is refused, since the answer would be wrong without it.
    pub fn filters(&self, known: &[&str]) -> Result<Filters, DockerError> {
        let given: BTreeMap<String, Value> = self.parsed("filters")?.unwrap_or_default();
        if let Some(kind) = given.keys().find(|kind| !known.contains(&kind.as_str())) {
            return Err(DockerError::invalid(format_args!(
                "invalid filter '{kind:.64}'; nscell has {}",
                known.join(", ")
            )));
        }
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let values = |value: Value| match value {
            Value::Object(set) => set.into_iter().map(|(value, _)| value).collect(),
            Value::Array(list) => list.iter().map(text).collect(),
            other => vec![text(&other)],
        };
        Ok(Filters(given.into_iter().map(|(kind, value)| (kind, values(value))).collect()))
    }
}

impl Filters {
    /// Whether one of that kind's values fits, if there are any.
    pub fn any(&self, kind: &str, fits: impl Fn(&str) -> bool) -> bool {
        self.0.get(kind).is_none_or(|values| values.is_empty() || values.iter().any(|value| fits(value)))
    }

    /// Each of the values is a regular expression.
    pub fn matches(&self, kind: &str, text: &str) -> bool {
        self.any(kind, |pattern| regex::Regex::new(pattern).is_ok_and(|regex| regex.is_match(text)))
    }

    pub fn have_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.get("label").into_iter().flatten().all(|wanted| match wanted.split_once('=') {
            Some((name, value)) => labels.get(name).is_some_and(|found| found == value),
            None => labels.contains_key(wanted),
        })
    }
}

/// No body, and `null`, count as `{}`.
pub async fn read_json<T: DeserializeOwned>(body: Body) -> Result<T, DockerError> {
    let too_large = |_| DockerError::new(StatusCode::PAYLOAD_TOO_LARGE, "a JSON body may have 8 MiB");
    let bytes = axum::body::to_bytes(body, MAX_JSON_BYTES).await.map_err(too_large)?;
    let text = if matches!(bytes.trim_ascii(), b"" | b"null") { b"{}" } else { &bytes[..] };
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text))
        .map_err(|error| DockerError::invalid(format_args!("the body is malformed: {error:.300}")))
}

pub fn json(value: impl Into<Value>) -> Reply {
    Ok(Json(value.into()).into_response())
}

pub fn created(value: Value) -> Reply {
    Ok((StatusCode::CREATED, Json(value)).into_response())
}

pub fn status(status: StatusCode) -> Reply {
    Ok(status.into_response())
}

/// The status and the headers go out at once. An error ends the connection, so that a part never passes for the whole.
pub fn streamed(
    kind: &'static str,
    pieces: impl Stream<Item = Result<Vec<u8>, DockerError>> + Send + 'static,
) -> Reply {
    let pieces = futures_util::TryStreamExt::map_err(pieces, |fault| fault.message);
    Ok(([(header::CONTENT_TYPE, kind)], Body::from_stream(pieces)).into_response())
}

/// One of the messages that tell of progress.
pub fn line(message: Value) -> Vec<u8> {
    format!("{message}\r\n").into()
}
