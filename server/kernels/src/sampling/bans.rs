//! The tokens that a request may not sample. Their logits become minus infinity.

use super::{SampleRequest, Vocabulary};

pub(super) fn apply(logits: &mut [f32], vocabulary: &Vocabulary, request: &SampleRequest) {
    let (params, output) = (request.params, &request.tokens[request.prompt_length..]);
    if output.len() < params.min_new_tokens {
        bar(logits, vocabulary.end_ids.iter().chain(&params.stop_token_ids));
    }
    let words = params.bad_words.iter().filter_map(|word| word.split_last());
    bar(logits, words.filter(|(_, before)| output.ends_with(before)).map(|(last, _)| last));
    if !params.allowed_token_ids.is_empty() {
        bar_all_but(logits, &params.allowed_token_ids);
    }
    if let Some(padding) = logits.get_mut(vocabulary.known..) {
        padding.fill(f32::NEG_INFINITY);
    }
    if let Some(allowed) = request.allowed {
        for (index, logits) in logits.chunks_mut(8).enumerate() {
            let bits = allowed.get(index).copied().unwrap_or(0);
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
}

fn bar<'a>(logits: &mut [f32], tokens: impl Iterator<Item = &'a u32>) {
    for &token in tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

/// `kept` is in rising order.
fn bar_all_but(logits: &mut [f32], kept: &[u32]) {
    let (size, mut next) = (logits.len(), 0);
    for token in kept.iter().map(|&token| token as usize).take_while(|&token| token < size) {
        logits[next..token].fill(f32::NEG_INFINITY);
        next = token + 1;
    }
    logits[next..].fill(f32::NEG_INFINITY);
}
