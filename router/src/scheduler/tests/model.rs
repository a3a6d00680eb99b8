//! The simulated model, with no cache. Its answer is what every request must get, whatever happens to it.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::scheduler::*;

pub const VOCABULARY: u32 = 12;

/// Stands for the keys, values and recurrent state of a position. They depend on the scale, the adapter, and every
/// token and image up to it: also behind a window, since each layer looks further back than the one before.
pub type Contents = u64;

pub fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b).wrapping_add(0x9E37_79B9_7F4A_7C15).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x ^ (x >> 31)
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub struct Model(pub Option<LengthScaling>);

impl Model {
    pub fn scale(&self, prompt_length: usize, length: usize) -> u64 {
        match self.0 {
            Some(LengthScaling::PromptLength(threshold)) if prompt_length > threshold => prompt_length as u64,
            Some(LengthScaling::Switch(threshold)) => u64::from(length > threshold),
            _ => 0,
        }
    }

    pub fn next_token(&self, Request { id, tokens, prompt_length, extra_keys, .. }: &Request) -> Sampled {
        sample(*id, contents(self.scale(*prompt_length, tokens.len()), extra_keys, tokens)[tokens.len() - 1])
    }

    pub fn score_prompt(&self, request: &Request) -> Vec<Score> {
        let prompt = &request.tokens[..request.prompt_length];
        let all = contents(self.scale(prompt.len(), prompt.len()), &request.extra_keys, prompt);
        all[1..].iter().map(|&next| score(next)).collect()
    }
}

pub fn contents(scale: u64, keys: &ExtraKeys, tokens: &[u32]) -> Vec<Contents> {
    let mut state = mix(scale, keys.adapter.map_or(0, |adapter| adapter + 1));
    let absorb = |(position, &token)| {
        for image in keys.images.iter().filter(|image| image.positions.start == position) {
            state = mix(state, hash(image));
        }
        state = mix(state, u64::from(token));
        state
    };
    tokens.iter().enumerate().map(absorb).collect()
}

/// There are only two seeds, so requests often generate the same blocks.
pub fn sample(id: RequestId, last: Contents) -> Sampled {
    let draw = mix(last, id % 2);
    Sampled { id: (draw % u64::from(VOCABULARY)) as u32, score: score(draw) }
}

pub fn score(contents: Contents) -> Score {
    Score { logprob: -((contents >> 44) as f32), top: Vec::new() }
}
