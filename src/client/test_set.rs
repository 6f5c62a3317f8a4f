//! Test cases that are sent once and named in later requests.

use std::borrow::Borrow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::calls::Client;
use super::error::Error;
use crate::protocol::{Bytes, Case, ErrorReply};

const CHUNK_BYTES: usize = 4 << 20;

impl Client {
    /// Stores cases in the daemon, and returns their id for [`RunRequest::test_set`](crate::protocol::RunRequest).
    /// A request that names a set which has been evicted gets `not_found`; store it again then.
    pub async fn store_test_set(
        &self,
        cases: impl IntoIterator<Item = impl Borrow<Case>>,
    ) -> Result<String, Error> {
        let test_set = self.open_test_set().await?;
        let mut cases = cases.into_iter().peekable();
        let mut unsent = Vec::new();
        let mut offset = 0;
        while let Some(case) = cases.next() {
            let line = serde_json::to_vec(case.borrow()).map_err(ErrorReply::invalid)?;
            // Plain data may have been written on several lines. Outside a string, a line break means nothing.
            unsent.extend(line.into_iter().filter(|byte| *byte != b'\n').chain([b'\n']));
            if unsent.len() >= CHUNK_BYTES || cases.peek().is_none() {
                for chunk in std::mem::take(&mut unsent).chunks(2 * CHUNK_BYTES) {
                    let fields =
                        json!({ "test_set": test_set, "offset": offset, "data": Bytes::from(chunk) });
                    self.call::<IgnoredAny>("test_set_write", &fields).await?;
                    offset += chunk.len();
                }
            }
        }
        self.call::<IgnoredAny>("test_set_finish", &json!({ "test_set": test_set })).await?;
        Ok(test_set)
    }

    pub(super) async fn open_test_set(&self) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Opened {
            test_set: String,
        }
        self.call::<Opened>("test_set_open", &json!({})).await.map(|opened| opened.test_set)
    }

    /// Frees a test set's room before it would be evicted.
    pub async fn remove_test_set(&self, test_set: &str) -> Result<(), Error> {
        self.call::<IgnoredAny>("test_set_remove", &json!({ "test_set": test_set })).await.map(drop)
    }
}
