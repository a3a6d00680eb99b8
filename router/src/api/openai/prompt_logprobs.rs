//! A prompt's scores, in the shape that vLLM gives them.

use schemars::JsonSchema;
use serde::Serialize;

use super::ranking::Ranking;
use crate::{api::lazy::Lazy, engine::Scores};

/// For each token, its own entry and those of the likeliest ones, by id. The first token has none.
pub type PromptLogprobs = Lazy<Option<Position>>;

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Position(#[schemars(with = "std::collections::BTreeMap<u32, Entry>")] Ranking<u32, Entry>);

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PromptLogprob")]
struct Entry {
    logprob: f32,
    /// 1 for the likeliest token. Null for a prompt's token that is not among those listed.
    rank: Option<usize>,
    decoded_token: String,
}

pub fn list(prompt: &Scores, top_n: usize) -> PromptLogprobs {
    Lazy::new(prompt.iter(usize::MAX).map(move |scored| {
        let rank = scored.top.iter().position(|(token, _)| token.id == scored.token.id).map(|index| index + 1);
        let own = (scored.token, scored.logprob?, rank);
        let top =
            scored.top.into_iter().take(top_n).zip(1..).map(|((token, logprob), rank)| (token, logprob, Some(rank)));
        let entries = [own].into_iter().chain(top);
        let entries =
            entries.map(|(token, logprob, rank)| (token.id, Entry { logprob, rank, decoded_token: token.text }));
        Some(Position(Ranking(entries.collect())))
    }))
}
