//! What a request does to the logits before temperature: watermark, penalties and biases.

use rand_mt::Mt;

use super::SampleRequest;

#[derive(Clone, Copy)]
pub struct Watermark {
    pub gamma: f32,
    pub delta: f32,
}

pub(super) fn apply(logits: &mut [f32], request: &SampleRequest) {
    let (params, output) = (request.params, &request.tokens[request.prompt_length..]);
    if let (Some(watermark), Some(&previous)) = (params.watermark, request.tokens.last()) {
        watermark.apply(logits, previous);
    }
    let penalty = params.repetition_penalty;
    if penalty != 1.0 {
        once_each(logits, request.tokens, |logit| if logit < 0.0 { logit * penalty } else { logit / penalty });
    }
    if params.frequency_penalty != 0.0 {
        output.iter().for_each(|&token| logits[token as usize] -= params.frequency_penalty);
    }
    if params.presence_penalty != 0.0 {
        once_each(logits, output, |logit| logit - params.presence_penalty);
    }
    for &(token, bias) in &params.logit_bias {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = finite(*logit + bias);
        }
    }
}

/// Changes the logit of each of `tokens` once, however often it occurs.
fn once_each(logits: &mut [f32], tokens: &[u32], change: impl Fn(f32) -> f32) {
    let changed: Vec<f32> = tokens.iter().map(|&token| finite(change(logits[token as usize]))).collect();
    tokens.iter().zip(changed).for_each(|(&token, logit)| logits[token as usize] = logit);
}

/// An extreme setting must not make an infinity, whose distance from the best logit would be NaN.
fn finite(logit: f32) -> f32 {
    logit.clamp(f32::MIN, f32::MAX)
}

impl Watermark {
    /// Kirchenbauer's green list: the start of the permutation that `torch.randperm` makes on a CPU, which is what
    /// detectors of this watermark recompute.
    fn apply(self, logits: &mut [f32], previous: u32) {
        const HASH_KEY: u32 = 15_485_863;
        let mut generator = Mt::new(previous.wrapping_mul(HASH_KEY));
        let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
        let green = (logits.len() as f32 * self.gamma) as usize;
        for index in 0..green.min(logits.len()) {
            ids.swap(index, index + generator.next_u32() as usize % (logits.len() - index));
            let logit = &mut logits[ids[index] as usize];
            *logit = finite(*logit + self.delta);
        }
    }
}
