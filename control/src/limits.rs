//! What one request may ask for, and how requests share the shards.

use clap::{
    Args,
    builder::{BoolishValueParser, TypedValueParser},
};
use serde::{Deserialize, Serialize};

use crate::{
    Images,
    parsers::{finite, positive, room_for_a_request, share},
};

const BATCHING: &str = "Batching";

/// Each field declares a flag of the launcher, which checks them against each other. The router works out an unset
/// limit from the model and the cache.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
pub struct Limits {
    /// Tokens in a prompt [default: one less than the total]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    pub max_input_tokens: Option<u32>,
    /// Tokens in a prompt and its output together [default: the model's context, or what fits in memory]
    #[arg(long, env, value_name = "N", value_parser = room_for_a_request())]
    pub max_total_tokens: Option<u32>,
    /// Stop strings [default: 4, and 32 under /v1]
    #[arg(long, env, value_name = "N")]
    pub max_stop_sequences: Option<u32>,
    /// Likeliest tokens reported for each position [default: 5, and 20 under /v1]
    #[arg(long, env, value_name = "N")]
    pub max_top_n_tokens: Option<u32>,
    /// Sequences for one prompt [default: 2 for best_of, and 16 for n under /v1]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    pub max_best_of: Option<u32>,
    /// Prompts in one request
    #[arg(long, env, value_name = "N", default_value_t = 64, value_parser = positive())]
    pub max_client_batch_size: u32,
    /// The size of a request's body [default: 2000000, or more if a full context or images need it]
    #[arg(long, env, value_name = "BYTES", value_parser = clap::value_parser!(u64).range(1..))]
    pub payload_limit: Option<u64>,
    /// Threads that tokenize prompts
    #[arg(long, env, value_name = "N", default_value_t = 2, value_parser = positive())]
    pub validation_workers: u32,
    /// Refuse requests that constrain their output
    #[arg(long = "disable-grammar-support", env = "DISABLE_GRAMMAR_SUPPORT")]
    #[arg(value_parser = BoolishValueParser::new().map(|disabled| !disabled))]
    pub grammar_support: bool,
    /// The share of the vocabulary that a watermark favours
    #[arg(long, env, value_name = "SHARE", default_value_t = 0.5, value_parser = share)]
    pub watermark_gamma: f32,
    /// What a watermark adds to the logits of the favoured tokens
    #[arg(long, env, value_name = "BONUS", default_value_t = 2.0, value_parser = finite, allow_negative_numbers = true)]
    pub watermark_delta: f32,

    /// Requests queued or running; one more is answered with 429
    #[arg(help_heading = BATCHING)]
    #[arg(long, env, value_name = "N", default_value_t = 128, value_parser = positive())]
    pub max_concurrent_requests: u32,
    /// Requests in one step [default: no limit of its own]
    #[arg(help_heading = BATCHING)]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    pub max_batch_size: Option<u32>,
    /// Prompt tokens in one step; longer prompts take several steps [default: chosen for the device]
    #[arg(help_heading = BATCHING)]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    pub max_batch_prefill_tokens: Option<u32>,
    /// The size of the KV cache in tokens. With sliding windows, a request may be longer [default: chosen from the available memory]
    #[arg(help_heading = BATCHING)]
    #[arg(long, env, value_name = "N", value_parser = room_for_a_request())]
    pub max_batch_total_tokens: Option<u32>,
    /// Reuse the work done on prompts that begin alike
    #[arg(help_heading = BATCHING)]
    #[arg(long, env, value_name = "BOOL", default_value = "true", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub prefix_caching: bool,
    /// The most draft tokens that a step verifies for a request; 0 turns speculative decoding off
    #[arg(help_heading = BATCHING)]
    #[arg(long, env, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(..=64))]
    pub speculate: u32,

    #[command(flatten)]
    #[serde(flatten)]
    pub images: Images,
}

impl Limits {
    /// How many requests a group runs at once.
    pub fn slots(&self) -> u32 {
        self.max_concurrent_requests.min(self.max_batch_size.unwrap_or(u32::MAX))
    }
}
