//! E2B's network rules, as a session's own list of destinations.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::E2bError;

const EVERYWHERE: &str = "0.0.0.0/0";

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access", skip_serializing)]
    pub internet: Option<bool>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

pub fn is_given(value: &Value) -> bool {
    !value.is_null() && *value != json!([]) && *value != json!({})
}

/// A name, an address or a block of addresses, at any port.
fn entry(range: &str) -> String {
    let (host, bits) =
        range.split_once('/').map_or((range, String::new()), |(host, bits)| (host, format!("/{bits}")));
    match range {
        EVERYWHERE => "*:*".into(),
        _ if host.contains(':') => format!("[{host}]{bits}:*"),
        _ => format!("{range}:*"),
    }
}

impl Network {
    pub fn has_internet(&self) -> bool {
        self.internet != Some(false) && !self.deny_out.iter().flatten().any(|range| range == EVERYWHERE)
    }

    /// What is allowed wins over what is denied. What would be dropped in silence must be refused.
    pub fn list(&self) -> Result<Vec<String>, E2bError> {
        if let Some((name, _)) = self.rest.iter().find(|(_, value)| is_given(value)) {
            return Err(E2bError::not_served(&format!("{name:.64} among network rules")));
        }
        let allowed = self.allow_out.iter().flatten().map(|range| entry(range));
        let denied = self.deny_out.iter().flatten().map(|range| format!("!{}", entry(range)));
        Ok(allowed.chain(denied).chain((self.internet != Some(false)).then(|| entry(EVERYWHERE))).collect())
    }

    pub fn describe(&self) -> Value {
        let mut fields = json!(self);
        fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| is_given(value)));
        fields
    }
}
