//! What the launcher's flags tell the router.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::Args;
use serde::{Deserialize, Serialize};

use crate::{Limits, Secret, parsers::seconds};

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

/// Each field declares a flag of the launcher.
#[derive(Debug, Clone, Copy, PartialEq, Args, Serialize, Deserialize)]
pub struct Timeouts {
    /// Restart the shards when a step takes longer [default: 60, and more where the steps so far have been slow]
    #[arg(long = "step-timeout", env = "STEP_TIMEOUT", value_name = "SECONDS", value_parser = seconds(1))]
    pub step: Option<Duration>,
    /// How long a shard may take to check or load an adapter, or to decode an image. The vision tower has six times as
    /// long
    #[arg(long = "shard-call-timeout", env = "SHARD_CALL_TIMEOUT", value_name = "SECONDS", value_parser = seconds(1))]
    #[arg(default_value = "300")]
    pub call: Duration,
    /// How long /health stays 200 while the shards restart
    #[arg(long = "recovery-grace", env = "RECOVERY_GRACE", value_name = "SECONDS", value_parser = seconds(0))]
    #[arg(default_value = "300")]
    pub recovery: Duration,
    /// How long a client may take to send its headers or its body, or to read on in its reply
    #[arg(long = "client-timeout", env = "CLIENT_TIMEOUT", value_name = "SECONDS", value_parser = seconds(1))]
    #[arg(default_value = "75")]
    pub client: Duration,
}

/// Who may call the server, at which further paths, and what the APIs show and keep.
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
    /// What clients call the model. Empty: its id.
    pub served_model_names: Vec<String>,
    /// The most bytes that stored responses may take. Unset: a share of the memory.
    pub response_store_bytes: Option<usize>,
    /// The real path of the folder from which clients may load adapters. Unset: they may not.
    pub lora_directory: Option<PathBuf>,
}

/// Where traces go.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Otlp {
    /// A collector's gRPC address, as `http://HOST:PORT`.
    pub endpoint: String,
    pub service_name: String,
}
