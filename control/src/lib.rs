//! The control stream between launcher and router: one JSON value a line, on an inherited Unix socket.
//!
//! The router starts with no model, so that it can report the stage. All that it needs arrives here, which also
//! keeps secrets off its command line.

mod images;
mod limits;
pub mod parsers;
mod secret;
mod settings;
mod stream;
mod tls;

use std::path::PathBuf;

pub use images::{HostPattern, Images};
pub use limits::Limits;
pub use secret::Secret;
use serde::{Deserialize, Serialize};
pub use settings::{Http, Otlp, Settings, Timeouts};
pub use stream::{Receiver, Sender, split};
pub use tls::{Identity, TLS_NAME, Tls};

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
    /// Answers each `Report::Lost`. The requests that were in flight wait for it.
    Diagnosis { group: u32, cause: Cause },
    /// Refuse new requests, finish the open ones, and exit with status 0.
    Drain,
    /// As `Drain`, but no shards will come: open requests fail with this reason.
    Abort(String),
}

/// From the router to the launcher.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// A real step has run on the group, and requests are being served.
    Ready(Ready),
    /// The router has dropped a group, and keeps its requests for another. Comes once for each `Command::Group`.
    Lost(Loss),
    /// Answers each `Command::Diagnosis`.
    Verdict { group: u32, verdict: Verdict },
    /// The router cannot serve, or cannot go on.
    Failed(Failure),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// The name that clients see.
    pub id: String,
    /// The Hub commit, where there is one.
    pub sha: Option<String>,
    /// A `tokenizer.json`.
    pub tokenizer: PathBuf,
    /// Stands in for the `tokenizer_config.json` beside it.
    pub tokenizer_config: Option<PathBuf>,
    /// Those of `--lora-adapters`.
    #[serde(default)]
    pub adapters: Vec<Adapter>,
    /// It came with the model, and answers the requests that name no other.
    pub default_adapter: Option<Adapter>,
}

/// A LoRA adapter that has passed the check. The last two fields are as `LoadAdapterRequest` takes them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Adapter {
    pub name: String,
    pub source: String,
    pub fingerprint: String,
}

/// The shards that together hold one copy of the model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub id: u32,
    /// gRPC endpoints by rank, such as `unix:///tmp/text-gen-x/shard-0` or `https://10.0.0.2:41263`.
    pub addresses: Vec<String>,
    /// For shards on other hosts.
    pub tls: Option<Box<Tls>>,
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
}

/// What the launcher has found out about the loss of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A shard crashed, reported an error or ran out of memory, which a request can bring about.
    Crash,
    /// Something that no request can bring about, such as a kill or a pause by another process.
    External,
    /// It knows only what the router has reported.
    Unknown,
}

/// Whether a request is behind the loss of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Unexplained,
    /// Requests are under suspicion, and are tried apart from the rest.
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
