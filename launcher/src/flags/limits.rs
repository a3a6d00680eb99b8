//! What one request may ask for, and how requests share the shards.

use clap::{
    Args,
    builder::{BoolishValueParser, RangedI64ValueParser},
};
use text_gen_control::Limits;

use super::{positive, share};

#[derive(Debug, Args)]
pub struct RequestFlags {
    /// Tokens in a prompt [default: one less than the total]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_input_tokens: Option<u32>,
    /// The older name of --max-input-tokens
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_input_length: Option<u32>,
    /// Tokens in a prompt and its output together [default: the model's context, or what fits in memory]
    #[arg(long, env, value_name = "N", value_parser = room_for_a_request())]
    max_total_tokens: Option<u32>,
    /// Stop strings [default: 4, and 32 under /v1]
    #[arg(long, env, value_name = "N")]
    max_stop_sequences: Option<u32>,
    /// Likeliest tokens reported for each position [default: 5, and 20 under /v1]
    #[arg(long, env, value_name = "N")]
    max_top_n_tokens: Option<u32>,
    /// Sequences for one prompt [default: 2 for best_of, and 16 for n under /v1]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_best_of: Option<u32>,
    /// Prompts in one request
    #[arg(long, env, value_name = "N", default_value_t = 64, value_parser = positive())]
    max_client_batch_size: u32,
    /// The size of a request's body [default: 2000000, or more if a full context needs it]
    #[arg(long, env, value_name = "BYTES", value_parser = clap::value_parser!(u64).range(1..))]
    payload_limit: Option<u64>,
    /// Threads that tokenize prompts
    #[arg(long, env, value_name = "N", default_value_t = 2, value_parser = positive())]
    validation_workers: u32,
    /// Refuse requests that constrain their output
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_grammar_support: bool,
    /// The share of the vocabulary that a watermark favours
    #[arg(long, env, value_name = "SHARE", default_value_t = 0.5, value_parser = share)]
    watermark_gamma: f32,
    /// What a watermark adds to the logits of the favoured tokens
    #[arg(long, env, value_name = "BONUS", default_value_t = 2.0, value_parser = finite, allow_negative_numbers = true)]
    watermark_delta: f32,
}

#[derive(Debug, Args)]
pub struct BatchingFlags {
    /// Requests queued or running; one more is answered with 429
    #[arg(long, env, value_name = "N", default_value_t = 128, value_parser = positive())]
    max_concurrent_requests: u32,
    /// Requests in one step [default: no limit of its own]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_batch_size: Option<u32>,
    /// Prompt tokens in one step; longer prompts take several steps [default: chosen for the device]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_batch_prefill_tokens: Option<u32>,
    /// The size of the KV cache in tokens [default: chosen from the available memory]
    #[arg(long, env, value_name = "N", value_parser = room_for_a_request())]
    max_batch_total_tokens: Option<u32>,
    /// Reuse the work done on prompts that begin alike
    #[arg(long, env, value_name = "BOOL", default_value = "true", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    prefix_caching: bool,
}

/// A token of the prompt, and one of output.
fn room_for_a_request() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(2..)
}

fn finite(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|number: &f32| number.is_finite()).ok_or("it must be a number")
}

pub fn resolve(request: &RequestFlags, batching: &BatchingFlags) -> Result<Limits, String> {
    let (input_flag, input) = match (request.max_input_tokens, request.max_input_length) {
        (Some(_), Some(_)) => {
            return Err("--max-input-length is the older name of --max-input-tokens. Set only one of them".into());
        }
        (None, Some(length)) => ("--max-input-length", Some(length)),
        (tokens, None) => ("--max-input-tokens", tokens),
    };
    let (total, cache) = (request.max_total_tokens, batching.max_batch_total_tokens);
    // The cache is not compared with these here: with sliding windows, a request may be longer than it.
    if let Some((input, total)) = input.zip(total).filter(|(input, total)| input >= total) {
        return Err(format!(
            "{input_flag} ({input}) must be less than --max-total-tokens ({total}), to leave room for output"
        ));
    }
    Ok(Limits {
        max_concurrent_requests: batching.max_concurrent_requests,
        max_input_tokens: input,
        max_total_tokens: total,
        max_batch_prefill_tokens: batching.max_batch_prefill_tokens,
        max_batch_total_tokens: cache,
        max_batch_size: batching.max_batch_size,
        max_stop_sequences: request.max_stop_sequences,
        max_top_n_tokens: request.max_top_n_tokens,
        max_best_of: request.max_best_of,
        max_client_batch_size: request.max_client_batch_size,
        payload_limit: request.payload_limit,
        validation_workers: request.validation_workers,
        prefix_caching: batching.prefix_caching,
        grammar_support: !request.disable_grammar_support,
        watermark_gamma: request.watermark_gamma,
        watermark_delta: request.watermark_delta,
    })
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use crate::flags::{flags, try_flags};

    #[test]
    fn a_limit_that_leaves_no_room_for_a_request_is_refused() {
        for (flag, least) in [
            ("--max-concurrent-requests", 1),
            ("--max-batch-size", 1),
            ("--max-batch-prefill-tokens", 1),
            ("--max-input-tokens", 1),
            ("--max-total-tokens", 2),
            ("--max-batch-total-tokens", 2),
        ] {
            assert!(try_flags(&format!("{flag} {least}")).is_ok(), "{flag}");
            let refusal = try_flags(&format!("{flag} {}", least - 1)).unwrap_err();
            assert!(refusal.kind() == ErrorKind::ValueValidation && refusal.to_string().contains(flag), "{refusal}");
        }
    }

    #[test]
    fn limits_may_touch_but_not_cross() {
        let resolve = |line| flags(line).resolve(Vec::new()).map(|config| config.limits.max_input_tokens);
        assert_eq!(resolve("--max-input-length 63 --max-total-tokens 64 --max-batch-total-tokens 32"), Ok(Some(63)));
        for line in ["--max-input-tokens 64 --max-total-tokens 64", "--max-input-tokens 8 --max-input-length 8"] {
            let message = resolve(line).unwrap_err();
            assert!(line.split(' ').step_by(2).all(|flag| message.contains(flag)), "{message}");
        }
    }
}
