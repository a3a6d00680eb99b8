//! Adaptive chunked prefill: sizes chunks by measured time, so that no stream or new request waits long for a step.
//!
//! A token attends to all before it, so its cost grows with its position. Costs are therefore kept by bands of
//! positions, each twice as wide as the last.

use std::time::Duration;

use crate::scheduler::{ChunkLimit, Row};

/// How many decode steps a step with prompts may last. At this size the products already run at their full rate.
const DECODES: f64 = 10.0;
/// The same while no stream waits, in the fastest decode steps. A step's fixed cost is then 3% of its time.
const DECODES_ALONE: f64 = 32.0;
/// A shorter step would cost throughput, and spare a new request little.
const LEAST_SECONDS_ALONE: f64 = 0.1;
/// A smaller chunk costs about as much as a decode, and tells nothing of a token's cost.
const LEAST_TOKENS: usize = 32;
/// Until a chunk has been measured.
const FIRST_TOKENS: usize = 128;
/// The positions in the first band.
const FIRST_BAND: usize = 1024;
const BANDS: usize = 12;

/// Times are in seconds. Most are moving means, since costs change with the batch.
#[derive(Default)]
pub struct ChunkSizer {
    /// `--max-batch-prefill-tokens`. The user has then chosen how long a step is: as long as such a chunk takes at
    /// the start of a prompt.
    chosen: Option<u32>,
    decode_step: Option<f64>,
    fastest_decode_step: Option<f64>,
    prompt_token: [Option<f64>; BANDS],
}

/// The prompt tokens of a step.
#[derive(Clone, Copy)]
pub struct Chunks {
    tokens: usize,
    mean_start: usize,
}

impl Chunks {
    pub fn of(rows: &[Row]) -> Self {
        let chunks = rows.iter().filter(|row| row.is_prefill());
        let tokens: usize = chunks.clone().map(|row| row.count).sum();
        Self { tokens, mean_start: chunks.map(|row| row.start * row.count).sum::<usize>() / tokens.max(1) }
    }
}

impl ChunkSizer {
    pub fn new(chosen: Option<u32>) -> Self {
        Self { chosen, ..Self::default() }
    }

    pub fn observe(&mut self, chunks: Chunks, took: Duration) {
        let took = took.as_secs_f64();
        let (mean, seconds, weight) = match chunks.tokens {
            _ if took == 0.0 => return,
            0 => {
                self.fastest_decode_step = Some(self.fastest_decode_step.map_or(took, |fastest| fastest.min(took)));
                (&mut self.decode_step, took, 0.1)
            }
            1..LEAST_TOKENS => return,
            tokens => {
                let band = (1..BANDS).take_while(|&band| start_of(band) <= chunks.mean_start).count();
                (&mut self.prompt_token[band], took / tokens as f64, 0.5)
            }
        };
        *mean = Some(mean.map_or(seconds, |mean| mean + weight * (seconds - mean)));
    }

    pub fn limits(&self) -> Vec<ChunkLimit> {
        let Some((step, fastest)) = self.decode_step.zip(self.fastest_decode_step) else { return Vec::new() };
        let Some(first) = self.prompt_token.into_iter().flatten().next() else {
            let beside_decodes = if self.chosen.is_some() { usize::MAX } else { FIRST_TOKENS };
            return vec![ChunkLimit { from: 0, alone: usize::MAX, beside_decodes }];
        };
        let chosen = self.chosen.map_or(0.0, |tokens| first * f64::from(tokens));
        let alone = (DECODES_ALONE * fastest).max(LEAST_SECONDS_ALONE).max(chosen);
        let beside_decodes = (DECODES * step).max(chosen);
        let mut token = first / 2.0;
        let limit = |(band, measured): (usize, Option<f64>)| {
            // At worst, twice the position is twice the cost.
            token = measured.unwrap_or(2.0 * token);
            let tokens_in = |seconds: f64| LEAST_TOKENS.max((seconds / token).round() as usize);
            // Most prompts end in the first band, and a lone one is then cut in the same way every time.
            let alone = if band == 0 { usize::MAX } else { tokens_in(alone) };
            ChunkLimit { from: start_of(band), alone, beside_decodes: tokens_in(beside_decodes) }
        };
        self.prompt_token.into_iter().enumerate().map(limit).collect()
    }
}

fn start_of(band: usize) -> usize {
    band.checked_sub(1).map_or(0, |doublings| FIRST_BAND << doublings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn observe(sizer: &mut ChunkSizer, tokens: usize, mean_start: usize, milliseconds: f64) {
        sizer.observe(Chunks { tokens, mean_start }, Duration::from_secs_f64(milliseconds / 1e3));
    }

    #[test]
    fn a_chunk_settles_at_the_time_of_ten_decodes() {
        for (decode_ms, token_ms, expected) in [(15.0, 1.0, 135), (8.0, 0.025, 2880), (1.0, 5.0, LEAST_TOKENS)] {
            let mut sizer = ChunkSizer::default();
            observe(&mut sizer, 0, 0, decode_ms);
            for _ in 0..20 {
                let tokens = sizer.limits()[0].beside_decodes;
                observe(&mut sizer, tokens, 0, decode_ms + token_ms * tokens as f64);
            }
            let tokens = sizer.limits()[0].beside_decodes;
            assert!(tokens.abs_diff(expected) <= expected / 50, "{tokens} for {expected}");
        }
    }

    #[test]
    fn the_steps_of_a_lone_prompt_do_not_grow_with_its_context() {
        for (chosen, budget, most_ms) in [(None, 512, 700.0), (Some(1024), 1024, 1400.0)] {
            let mut sizer = ChunkSizer::new(chosen);
            observe(&mut sizer, 0, 0, 15.0);
            // The second prompt starts where a token is cheap again.
            for _ in 0..2 {
                let mut start = 0;
                while start < 32_000 {
                    let limit = sizer.limits().into_iter().rfind(|limit| limit.from <= start).unwrap();
                    let tokens = limit.alone.min(budget);
                    let took = tokens as f64 * (1.0 + start as f64 / 3000.0);
                    assert!(took < most_ms && took > most_ms / 4.0, "{tokens} tokens at {start} take {took} ms");
                    observe(&mut sizer, tokens, start, took);
                    start += tokens;
                }
            }
        }
    }
}
