//! How long the server waits for its shards and its clients, and how often it tries again.

use std::time::Duration;

use clap::Args;
use text_gen_control::{Timeouts, parsers::seconds};

#[derive(Debug, Args)]
pub struct RecoveryFlags {
    /// How long open requests may go on after SIGTERM or Ctrl-C
    #[arg(long, short, env, value_name = "SECONDS", default_value = "90", value_parser = seconds(0))]
    pub graceful_termination_timeout: Duration,
    /// How long the shards may go without any progress while they start
    #[arg(long, env, value_name = "SECONDS", default_value = "600", value_parser = seconds(1))]
    pub startup_timeout: Duration,
    /// How often the shards are restarted in a row before the launcher exits. Every 15 s of serving earns one back
    #[arg(long, env, value_name = "N", default_value_t = 5)]
    pub max_restarts: u32,
    #[command(flatten)]
    pub timeouts: Timeouts,
}
