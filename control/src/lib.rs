//! The control stream between launcher and router: one JSON value a line, on an inherited Unix socket.
//!
//! The router starts with no model, so that it can report the stage. All that it needs arrives here, which also
//! keeps secrets off its command line.

mod secret;
mod stream;

use std::{ffi::OsString, path::PathBuf, time::Duration};

pub use secret::Secret;
use serde::{Deserialize, Serialize};
pub use stream::{Receiver, Sender, split};

/// The release of this build. Launcher, router and shards must agree on it.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// From the launcher to the router.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Always the first message.
    Configure(Box<Settings>),
    /// What the launcher is waiting for, in words fit for `/health`.
    Stage(String),
    /// The model's files are in place. Comes before any group.
    Model(Model),
    /// Every rank of a group has loaded its weights and is listening.
    Group(Group),
    /// Refuse new requests, finish the open ones, and exit with status 0.
    Drain,
    /// As `Drain`, but no shards will come: open requests fail with this reason.
    Abandon(String),
}

/// From the router to the launcher.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// A real step has run on the group, and requests are being served.
    Ready(Ready),
    /// The router has let go of a group, and keeps its requests for another. Comes once for each `Command::Group`.
    Lost(Loss),
    /// The router cannot serve, or cannot go on.
    Failed(Failure),
}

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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// The name that clients see.
    pub id: String,
    /// The Hub commit, where there is one.
    pub sha: Option<String>,
    /// A `tokenizer.json`.
    pub tokenizer: PathBuf,
    /// Stands in for the `tokenizer_config.json` beside it.
    pub tokenizer_config: Option<PathBuf>,
}

/// The shards that together hold one copy of the model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub id: u32,
    /// gRPC endpoints by rank, such as `unix:///tmp/text-gen-x/shard-0` or `http://10.0.0.2:41263`.
    pub addresses: Vec<String>,
    /// What shards that listen on TCP demand of every call.
    pub secret: Option<Secret>,
}

/// What is being served, with every limit worked out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    pub group: u32,
    pub device: String,
    pub dtype: String,
    pub max_input_tokens: u32,
    pub max_total_tokens: u32,
    pub cache_tokens: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    pub group: u32,
    /// As the router saw it, which is often only a consequence.
    pub failure: Failure,
    pub verdict: Verdict,
}

/// Whether a request is behind the loss of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Unexplained,
    /// One has now been in flight at more than one loss, and is to run alone.
    Suspected,
    /// One has failed for it. Its first loss was taken as unexplained.
    Blamed,
}

/// A failure as the user reads it. Python's `text_gen.errors.Failure` has the same fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub what: String,
    pub why: String,
    pub remedy: String,
}
