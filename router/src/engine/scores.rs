//! Tokens with their logprobs. They stay ids until a reply is written, since as text they take ten times the memory.

use std::sync::Arc;

use crate::{
    scheduler::Score,
    text::{Decoder, Token},
};

/// Clones share the tokens.
#[derive(Clone)]
pub struct Scores(Arc<Tokens>);

pub(super) struct Tokens {
    /// As it was before the first token.
    pub decoder: Decoder,
    pub ids: Vec<u32>,
    /// For the last tokens: a prompt's first has none, and the others only if the request asked.
    pub scores: Vec<Score>,
    /// Whether the last token ends inside a character that no other will complete.
    pub is_cut: bool,
}

pub struct ScoredToken {
    pub token: Token,
    /// Unset for a prompt's first token, for an encoder's, and where scores were not asked for.
    pub logprob: Option<f32>,
    /// The likeliest tokens at this position, best first.
    pub top: Vec<(Token, f32)>,
}

impl Scores {
    pub(super) fn new(tokens: Tokens) -> Self {
        Self(Arc::new(tokens))
    }

    /// What one position holds, with so many of the likeliest tokens.
    pub(super) fn bytes_each(top_n: usize) -> usize {
        // An allocation has a header, and a smallest size.
        size_of::<(u32, Score)>() + if top_n > 0 { 24 + top_n * size_of::<(u32, f32)>() } else { 0 }
    }

    /// Each token, with at most `top_n` of the likeliest ones.
    pub fn iter(&self, top_n: usize) -> impl Iterator<Item = ScoredToken> + Send + use<> {
        let (tokens, mut decoder) = (self.0.clone(), self.0.decoder.clone());
        let count = tokens.ids.len();
        (0..count).map(move |position| {
            let score = (position + tokens.scores.len()).checked_sub(count).map(|index| &tokens.scores[index]);
            // An encoder gives its prompt no logprobs, which the shards write as NaN.
            let score = score.filter(|score| !score.logprob.is_nan());
            let top = score.iter().flat_map(|score| &score.top).take(top_n);
            let top = top.map(|&(id, logprob)| (decoder.peek(id), logprob)).collect();
            let mut token = decoder.push(tokens.ids[position]);
            if tokens.is_cut && position + 1 == count {
                token.text.push(char::REPLACEMENT_CHARACTER);
            }
            ScoredToken { token, logprob: score.map(|score| score.logprob), top }
        })
    }

    /// What a token stands for, even if that is only part of a character.
    pub fn bytes_of(&self, id: u32) -> &[u8] {
        self.0.decoder.bytes_of(id)
    }
}
