//! One answer in a model's format: its thinking, words and calls of tools. An `OutputFormat` gives both the grammar that
//! holds the model to it and the parser that takes it apart.

#[cfg(any(test, feature = "fuzzing"))]
pub mod examples;
mod grammar;
mod literal;
mod parser;
mod schema;
mod tagged;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

pub use parser::Parser;
use serde_json::Value;

use super::format::{Format, Pattern, Tags};
use crate::grammar::ThinkingBudget;

#[derive(Debug, Clone, PartialEq)]
pub struct Tools {
    /// Those that the model may call. There is at least one.
    pub callable: Vec<Tool>,
    pub choice: Choice,
    /// Whether an answer may hold several calls.
    pub parallel: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    /// Has no whitespace, quote or backslash.
    pub name: String,
    pub parameters: Value,
    pub strict: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Choice {
    Auto,
    Required,
}

/// A piece of an answer.
#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    /// The start of a call of the tool with this name.
    Call(String),
    /// More of the last call's JSON.
    Arguments(String),
}

impl Part {
    pub fn text(&self) -> &str {
        let (Self::Reasoning(text) | Self::Content(text) | Self::Call(text) | Self::Arguments(text)) = self;
        text
    }

    /// Joins it to the last of `parts` if it continues that.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::Content(text)), Self::Content(more))
            | (Some(Self::Arguments(text)), Self::Arguments(more)) => *text += &more,
            (_, part) => parts.push(part),
        }
    }
}

/// What may follow one prompt. The default is plain text.
#[derive(Debug, Clone)]
pub struct OutputFormat {
    format: Arc<Format>,
    /// Unset if the model does not think, or has begun its words.
    thinking: Option<Tags>,
    /// Whether the prompt has opened the thought. Otherwise the model may, as its first words.
    is_thinking: bool,
    /// Whether the prompt has closed an empty thought, which is how templates turn thinking off.
    is_thinking_off: bool,
    /// The most tokens that the thought may have.
    budget: Option<u32>,
    tools: Option<Arc<Tools>>,
    /// Whether a client's grammar holds the words, so that nothing in them is a marker.
    has_grammar: bool,
}

impl Default for OutputFormat {
    fn default() -> Self {
        static PLAIN: LazyLock<Arc<Format>> = LazyLock::new(Arc::default);
        Self::new(&PLAIN, "", "", None, None)
    }
}

impl OutputFormat {
    /// `begun` is what the prompt already holds of the answer.
    pub fn new(format: &Arc<Format>, prompt: &str, begun: &str, tools: Option<Tools>, budget: Option<u32>) -> Self {
        let (mut thinking, mut is_thinking, mut is_thinking_off) = (format.thinking_after(prompt), false, false);
        if let Some((open, close)) = thinking.as_ref().map(|tags| (tags.open.text(), tags.close.text())) {
            is_thinking = prompt.trim_end().ends_with(&open) || begun.rfind(&open) > begun.rfind(&close);
            // With channels, every message ends as a thought does.
            let is_empty = |before: &str| !format.has_channels || before.trim_end().ends_with(&open);
            is_thinking_off = prompt.trim_end().strip_suffix(&close).is_some_and(is_empty);
            thinking = thinking.filter(|_| is_thinking || begun.trim().is_empty());
        }
        Self {
            format: format.clone(),
            budget: budget.filter(|_| thinking.is_some() && !is_thinking_off),
            thinking,
            is_thinking,
            is_thinking_off,
            tools: tools.map(Arc::new),
            has_grammar: false,
        }
    }

    /// The added tokens that this answer's parser reads.
    pub fn tokens(&self) -> Vec<&str> {
        let mut patterns = vec![self.answer_opening(), self.format.answer.close.clone()];
        patterns.extend(self.thinking.iter().flat_map(|tags| [self.thought_opening(), tags.close.clone()]));
        patterns.extend(self.tools.iter().flat_map(|_| self.format.calls.patterns()));
        let texts: Vec<_> = patterns.iter().flat_map(Pattern::texts).collect();
        let tokens = self.format.tokens().iter().map(String::as_str);
        tokens.filter(|token| texts.iter().any(|text| text.contains(token))).collect()
    }

    /// What closes the thought when it has had its share of tokens. `encode` tokenizes a text.
    pub fn thinking_budget(&self, encode: impl FnOnce(&str) -> Vec<u32>) -> Option<ThinkingBudget> {
        Some(ThinkingBudget::new(self.budget?, self.is_thinking, encode(&self.thinking.as_ref()?.close.text())))
    }

    pub fn parser(&self) -> Parser {
        Parser::new(self)
    }

    /// A client's grammar binds only the final answer, so a preamble then counts as thinking.
    fn thought_opening(&self) -> Pattern {
        match &self.thinking {
            Some(tags) if self.has_grammar => tags.open.clone().or(&self.format.preamble),
            Some(tags) => tags.open.clone(),
            None => Pattern::default(),
        }
    }

    fn answer_opening(&self) -> Pattern {
        let open = self.format.answer.open.clone();
        if self.has_grammar { open } else { open.or(&self.format.preamble) }
    }
}

/// What a reader has done with the start of a text.
enum Step {
    /// Nothing, until more text comes.
    Wait,
    /// It has taken so many bytes.
    Took(usize),
    /// With so many more bytes, it has reached its end.
    Done(usize),
}
