//! What the launcher's flags tell the router.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Secret;

/// The launcher's flags, as far as they concern the router.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The launcher's release.
    pub version: String,
    /// Holds the shards' sockets. The router removes it when the stream closes, in case the launcher was killed.
    pub run_directory: PathBuf,
    /// The program and first arguments that start a router, which it uses to try grammars in another process.
    pub router_command: Option<Vec<OsString>>,
    pub limits: Limits,
    pub http: Http,
    pub otlp: Option<Otlp>,
    pub timeouts: Timeouts,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Timeouts {
    /// For the answer to a step. Unset: worked out from the steps so far.
    pub step: Option<Duration>,
    /// For new shards, until `/health` fails.
    pub recovery: Duration,
    /// For a client to send its headers, to send its body, and to take more of its reply.
    pub client: Duration,
}

/// Who may call the server, and at which further paths.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Http {
    pub api_key: Option<Secret>,
    /// What `Host` may name besides an address or localhost, in lower case. A leading dot takes in all subdomains.
    /// Unset: anything.
    pub allowed_hosts: Option<Vec<String>>,
    /// The origins whose pages may call, as browsers spell them. `*` is any.
    pub cors_origins: Vec<String>,
    /// Answers as `/vertex`.
    pub predict_route: Option<String>,
    /// Answers as `/health`.
    pub health_route: Option<String>,
}

/// Where traces go.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Otlp {
    /// A collector's gRPC address, as `http://HOST:PORT`.
    pub endpoint: String,
    pub service_name: String,
}

/// The launcher has checked them against each other. An unset limit is worked out from the model and the cache.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max_concurrent_requests: u32,
    pub max_input_tokens: Option<u32>,
    pub max_total_tokens: Option<u32>,
    pub max_batch_prefill_tokens: Option<u32>,
    pub max_batch_total_tokens: Option<u32>,
    pub max_batch_size: Option<u32>,
    pub max_stop_sequences: Option<u32>,
    pub max_top_n_tokens: Option<u32>,
    pub max_best_of: Option<u32>,
    /// Prompts in one request.
    pub max_client_batch_size: u32,
    /// Bytes in a request's body.
    pub payload_limit: Option<u64>,
    /// Threads that tokenize.
    pub validation_workers: u32,
    pub prefix_caching: bool,
    pub grammar_support: bool,
    /// The share of the vocabulary that a watermark favours.
    pub watermark_gamma: f32,
    /// What it adds to their logits.
    pub watermark_delta: f32,
}

impl Limits {
    /// How many requests a group runs at once.
    pub fn slots(&self) -> u32 {
        self.max_concurrent_requests.min(self.max_batch_size.unwrap_or(u32::MAX))
    }
}
