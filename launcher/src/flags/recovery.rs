//! How long the server waits for its shards and its clients, and how often it tries again.

use std::time::Duration;

use clap::Args;
use text_gen_control::Timeouts;

use super::positive;

#[derive(Debug, Args)]
pub struct RecoveryFlags {
    /// How long open requests may go on after SIGTERM or Ctrl-C
    #[arg(long, short, env, value_name = "SECONDS", default_value_t = 90)]
    pub graceful_termination_timeout: u32,
    /// How long the shards may go without any progress while they start
    #[arg(long, env, value_name = "SECONDS", default_value_t = 600, value_parser = positive())]
    pub startup_timeout: u32,
    /// Restart the shards when a step takes longer [default: 60, and more where the steps so far have been slow]
    #[arg(long, env, value_name = "SECONDS", value_parser = positive())]
    step_timeout: Option<u32>,
    /// How often the shards are restarted in a row before the launcher exits. Every 15 s of serving earns one back
    #[arg(long, env, value_name = "N", default_value_t = 5)]
    pub max_restarts: u32,
    /// How long /health stays 200 while the shards restart
    #[arg(long, env, value_name = "SECONDS", default_value_t = 300)]
    recovery_grace: u32,
    /// How long a client may take to send its headers or its body, or to read on in its reply
    #[arg(long, env, value_name = "SECONDS", default_value_t = 75, value_parser = positive())]
    client_timeout: u32,
}

impl RecoveryFlags {
    pub fn timeouts(&self) -> Timeouts {
        let seconds = |count: u32| Duration::from_secs(count.into());
        Timeouts {
            step: self.step_timeout.map(seconds),
            recovery: seconds(self.recovery_grace),
            client: seconds(self.client_timeout),
        }
    }
}
