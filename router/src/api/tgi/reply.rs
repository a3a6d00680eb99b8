//! TGI's replies.

use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    engine::{FinishReason, PromptToken},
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
    pub prefill: Vec<PrefillToken>,
    pub tokens: Vec<Token>,
    /// For each step, the likeliest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_tokens: Vec<Vec<Token>>,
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

impl From<PromptToken> for PrefillToken {
    fn from(PromptToken { token, logprob, .. }: PromptToken) -> Self {
        Self { id: token.id, text: token.text, logprob }
    }
}

impl Details {
    pub fn mean_logprob(&self) -> f64 {
        self.tokens.iter().map(|token| f64::from(token.logprob)).sum::<f64>() / self.tokens.len() as f64
    }
}

pub fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Length => "length",
        FinishReason::EndOfSequence => "eos_token",
        FinishReason::StopSequence => "stop_sequence",
    }
}
