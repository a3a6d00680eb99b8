//! Tools that a provider runs or defines itself, such as `web_search`. Agents send them unasked, so they are left out.

use std::collections::BTreeSet;

use crate::{engine::Error, request_id::RequestId};

const MAX_LOGGED: usize = 8;
const MAX_TYPE_BYTES: usize = 48;

/// The types of those that a request has.
#[derive(Default)]
pub struct HostedTools(BTreeSet<String>);

impl HostedTools {
    pub fn leave_out(&mut self, kind: &str) {
        // The log gets no free text from a client.
        let is_plain =
            kind.len() <= MAX_TYPE_BYTES && kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if self.0.len() < MAX_LOGGED {
            self.0.insert(if is_plain { kind } else { "other" }.to_owned());
        }
    }

    pub fn log(self) {
        if !self.0.is_empty() {
            let types = Vec::from_iter(self.0).join(" ");
            tracing::info!(types, request_id = %RequestId::current(), "Left out the tools that text-gen does not host");
        }
    }
}

pub fn refuse_choice(name: &str) -> Error {
    Error::invalid("tool_choice", format!("names `{name}`, a tool that this server does not host. Choose a function"))
}
