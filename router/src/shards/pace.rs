//! Sizes the chunks of prompts by measured time, so that streams keep flowing while a long prompt is computed.

use std::time::Duration;

/// How many decode steps a step with prompts may last. At this size the products already run at their full rate.
const DECODES: f64 = 10.0;
/// A smaller chunk costs about as much as a decode, and tells nothing of a token's cost.
const LEAST_TOKENS: usize = 32;
/// Until a chunk has been measured.
const FIRST_TOKENS: usize = 128;

/// Both in seconds. Each is a moving mean, since costs grow with the batch and with the position.
#[derive(Default)]
pub struct Pace {
    decode_step: Option<f64>,
    prompt_token: Option<f64>,
}

impl Pace {
    pub fn observe(&mut self, prompt_tokens: usize, took: Duration) {
        let (mean, seconds, weight) = match prompt_tokens {
            _ if took.is_zero() => return,
            0 => (&mut self.decode_step, took.as_secs_f64(), 0.1),
            1..LEAST_TOKENS => return,
            _ => (&mut self.prompt_token, took.as_secs_f64() / prompt_tokens as f64, 0.5),
        };
        *mean = Some(mean.map_or(seconds, |mean| mean + weight * (seconds - mean)));
    }

    /// The prompt tokens for a step that also decodes.
    pub fn chunk(&self) -> usize {
        match (self.decode_step, self.prompt_token) {
            (None, _) => usize::MAX,
            (_, None) => FIRST_TOKENS,
            (Some(step), Some(token)) => LEAST_TOKENS.max((DECODES * step / token) as usize),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_settles_at_the_time_of_ten_decodes() {
        for (decode_ms, token_ms, expected) in [(15.0, 1.0, 135), (8.0, 0.025, 2880), (1.0, 5.0, LEAST_TOKENS)] {
            let mut pace = Pace::default();
            pace.observe(0, Duration::from_secs_f64(decode_ms / 1e3));
            for _ in 0..20 {
                let tokens = pace.chunk();
                pace.observe(tokens, Duration::from_secs_f64((decode_ms + token_ms * tokens as f64) / 1e3));
            }
            assert!(pace.chunk().abs_diff(expected) <= expected / 50, "{} for {expected}", pace.chunk());
        }
    }
}
