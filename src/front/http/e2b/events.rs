//! What the interpreter tells of one execution: a line of JSON for each event.

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::stream::Out;
use crate::protocol::{Exception, Shown, Stream};

/// How long the start of a line waits for its end. Unbuffered, `print` writes the two apart.
const LINE_PATIENCE: Duration = Duration::from_millis(50);
/// Proxies cut a connection that stays silent.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(5);
const MAX_LINE_BYTES: usize = 64 << 10;
const FORMS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

/// How an execution has ended.
#[derive(Default)]
pub struct CellResult {
    pub shown: Vec<Shown>,
    /// Whether the last of those is the last expression's value.
    pub has_value: bool,
    pub error: Option<Exception>,
}

pub struct Events<'a> {
    out: &'a Out,
    /// Of standard output and error.
    unsent: [Vec<u8>; 2],
    last_keepalive: Instant,
}

impl<'a> Events<'a> {
    pub fn new(out: &'a Out) -> Self {
        Self { out, unsent: Default::default(), last_keepalive: Instant::now() }
    }

    pub async fn send(&self, event: Value) {
        self.out.send(ascii_line(&event)).await;
    }

    pub async fn output(&mut self, stream: Stream, data: &[u8]) {
        let index = usize::from(stream == Stream::Stderr);
        self.unsent[index].extend_from_slice(data);
        if data.ends_with(b"\n") || self.unsent[index].len() > MAX_LINE_BYTES {
            self.flush(index, false).await;
        }
    }

    /// Waits for `next`, and meanwhile sends the lines that stay unfinished, and signs of life.
    pub async fn waiting_for<T>(&mut self, next: impl Future<Output = T>) -> T {
        let mut next = std::pin::pin!(next);
        if let Ok(outcome) = tokio::time::timeout(LINE_PATIENCE, &mut next).await {
            return outcome;
        }
        self.flush(0, false).await;
        self.flush(1, false).await;
        loop {
            match tokio::time::timeout_at(self.last_keepalive + KEEPALIVE_PERIOD, &mut next).await {
                Ok(outcome) => return outcome,
                Err(_) => self.keep_alive().await,
            }
        }
    }

    async fn keep_alive(&mut self) {
        self.last_keepalive = Instant::now();
        self.send(json!({ "type": "keepalive" })).await;
    }

    /// Until the `end`, a character that has only begun is held back.
    async fn flush(&mut self, index: usize, end: bool) {
        let unsent = &mut self.unsent[index];
        let begun =
            unsent.utf8_chunks().last().map_or(0, |chunk| if end { 0 } else { chunk.invalid().len() });
        let text = String::from_utf8_lossy(unsent.drain(..unsent.len() - begun).as_slice()).into_owned();
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        if !text.is_empty() {
            self.send(json!({ "type": (["stdout", "stderr"][index]), "text": text, "timestamp": timestamp }))
                .await;
        }
    }

    pub async fn finish(mut self, CellResult { shown, has_value, error }: CellResult) {
        self.flush(0, true).await;
        self.flush(1, true).await;
        let count = shown.len();
        for (index, forms) in shown.into_iter().enumerate() {
            self.send(result(forms, has_value && index + 1 == count)).await;
        }
        if let Some(Exception { name, message, traceback }) = error {
            self.send(json!({ "type": "error", "name": name, "value": message, "traceback": traceback }))
                .await;
        }
        self.send(json!({ "type": "end_of_execution" })).await;
    }
}

/// The Python SDK also ends a line at U+0085, U+2028 and U+2029, so all that is not ASCII is escaped.
fn ascii_line(event: &Value) -> String {
    let mut line = String::new();
    for character in event.to_string().chars().chain(['\n']) {
        match character.is_ascii() {
            true => line.push(character),
            false => {
                line.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")))
            }
        }
    }
    line
}

fn result(forms: Shown, is_main: bool) -> Value {
    let mut event = json!({ "type": "result", "is_main_result": is_main });
    let mut extra = Map::new();
    for (mime, data) in forms {
        match FORMS.iter().find(|(known, _)| *known == mime) {
            Some((_, name)) => event[name] = data,
            None => _ = extra.insert(mime, data),
        }
    }
    // E2B gives a string without its quotes.
    let unquote = |text: &str| {
        ['\'', '"'].iter().find_map(|quote| Some(text.strip_prefix(*quote)?.strip_suffix(*quote)?.to_owned()))
    };
    if let Some(bare) = event["text"].as_str().and_then(unquote) {
        event["text"] = bare.into();
    }
    event["extra"] = extra.into();
    event
}
