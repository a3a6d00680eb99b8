//! TGI's replies.

use serde::Serialize;

use crate::{
    engine::{FinishReason, PromptToken},
    text,
};

#[derive(Serialize)]
pub struct Reply {
    pub generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

#[derive(Serialize)]
pub struct Details {
    pub finish_reason: &'static str,
    pub generated_tokens: u32,
    pub seed: Option<u64>,
    pub prefill: Vec<PrefillToken>,
    pub tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_tokens: Vec<Vec<Token>>,
    /// The sequences that lost.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub best_of_sequences: Vec<Sequence>,
}

#[derive(Serialize)]
pub struct Sequence {
    pub generated_text: String,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Serialize)]
pub struct StreamEvent {
    pub index: u32,
    pub token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_tokens: Vec<Token>,
    pub generated_text: Option<String>,
    pub details: Option<StreamDetails>,
}

#[derive(Serialize)]
pub struct StreamDetails {
    pub finish_reason: &'static str,
    pub generated_tokens: u32,
    pub seed: Option<u64>,
    pub input_length: usize,
}

#[derive(Serialize)]
pub struct Token {
    id: u32,
    text: String,
    logprob: f32,
    special: bool,
}

#[derive(Serialize)]
pub struct PrefillToken {
    id: u32,
    text: String,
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
