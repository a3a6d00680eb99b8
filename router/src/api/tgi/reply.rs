//! TGI's replies.

use schemars::JsonSchema;
use serde::Serialize;

use super::request::ReplyOptions;
use crate::{
    api::lazy::Lazy,
    engine::{FinishReason, Generation, Output, ScoredToken},
    text,
};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateReply")]
pub struct Reply {
    /// Has no special tokens.
    #[schemars(example = &" Paris.")]
    pub generated_text: String,
    /// Only if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

#[derive(Serialize, JsonSchema)]
pub struct Details {
    #[schemars(extend("enum" = ["length", "eos_token", "stop_sequence"]))]
    pub finish_reason: &'static str,
    pub generated_tokens: u32,
    /// Null if the output is greedy.
    pub seed: Option<u64>,
    /// Empty without `decoder_input_details`.
    pub prefill: Lazy<PrefillToken>,
    pub tokens: Lazy<Token>,
    /// For each step, the likeliest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_tokens: Option<Lazy<Vec<Token>>>,
    /// The sequences that lost.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub best_of_sequences: Vec<Sequence>,
}

#[derive(Serialize, JsonSchema)]
pub struct Sequence {
    pub generated_text: String,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Serialize, JsonSchema)]
pub struct StreamEvent {
    /// Counts from 1.
    pub index: u32,
    pub token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_tokens: Vec<Token>,
    /// Null until the last token.
    pub generated_text: Option<String>,
    /// Null until the last token, and unless asked for.
    pub details: Option<StreamDetails>,
}

#[derive(Serialize, JsonSchema)]
pub struct StreamDetails {
    #[schemars(extend("enum" = ["length", "eos_token", "stop_sequence"]))]
    pub finish_reason: &'static str,
    pub generated_tokens: u32,
    pub seed: Option<u64>,
    /// Tokens in the prompt.
    pub input_length: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct Token {
    id: u32,
    /// What it adds to the output: nothing while a character is incomplete.
    text: String,
    /// After the penalties, the temperature and the filters.
    logprob: f32,
    special: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct PrefillToken {
    id: u32,
    text: String,
    /// Null for the first token.
    logprob: Option<f32>,
}

impl From<(text::Token, f32)> for Token {
    fn from((token, logprob): (text::Token, f32)) -> Self {
        Self { id: token.id, text: token.text, logprob, special: token.special }
    }
}

impl From<ScoredToken> for Token {
    fn from(scored: ScoredToken) -> Self {
        (scored.token, scored.logprob.unwrap_or(f32::NAN)).into()
    }
}

impl Sequence {
    pub fn new((output, generation): (Output, Generation), reply_options: &ReplyOptions) -> Self {
        let prompt = output.prompt.as_ref().filter(|_| reply_options.prefill).map(|prompt| prompt.iter(0));
        let prefill = prompt.into_iter().flatten().map(|ScoredToken { token, logprob, .. }| PrefillToken {
            id: token.id,
            text: token.text,
            logprob,
        });
        let top_tokens = output.tokens.iter(usize::MAX).map(|scored| scored.top.into_iter().map(Into::into).collect());
        let details = Details {
            finish_reason: finish_reason(output.finish.expect("a sequence ends with a reason or an error")),
            generated_tokens: generation.generated_tokens(),
            seed: generation.seed(),
            prefill: Lazy::new(prefill),
            tokens: Lazy::new(output.tokens.iter(0).map(Into::into)),
            top_tokens: reply_options.top_tokens.then(|| Lazy::new(top_tokens)),
            best_of_sequences: Vec::new(),
        };
        Self { generated_text: [&*reply_options.preamble].into_iter().chain(output.words()).collect(), details }
    }
}

pub fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Length => "length",
        FinishReason::EndOfSequence => "eos_token",
        FinishReason::StopSequence => "stop_sequence",
    }
}
