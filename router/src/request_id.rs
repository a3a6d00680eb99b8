//! The id that a request has in its reply's headers, in the log and in its trace.

use std::{fmt, sync::Arc};

const MAX_BYTES: usize = 128;

tokio::task_local! {
    static CURRENT: RequestId;
}

/// Visible ASCII with no quote or backslash, so it needs no escaping in a header, a log line or JSON.
#[derive(Debug, Clone)]
pub struct RequestId(Arc<str>);

impl RequestId {
    pub fn random() -> Self {
        Self(format!("{:032x}", rand::random::<u128>()).into())
    }

    /// The id that a client has chosen, if it is fit to be one.
    pub fn chosen(text: &str) -> Option<Self> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(&byte));
        (is_plain && (1..=MAX_BYTES).contains(&text.len())).then(|| Self(text.into()))
    }

    /// The id of the request whose handler is running. Streams and spawned tasks run outside the handler, so they
    /// must take the id with them.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_else(|_| Self::random())
    }

    /// Makes this the current id while `handler` runs.
    pub fn scope<F: Future>(self, handler: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, handler)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
