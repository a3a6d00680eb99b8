//! Tells a reasoning model's thinking from the answer that follows it.

use std::mem;

use super::undecided_from;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
}

impl Tags {
    pub const ALL: [Self; 2] =
        [Self { open: "<think>", close: "</think>" }, Self { open: "[THINK]", close: "[/THINK]" }];
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Thinking {
    pub tags: Tags,
    /// Whether the prompt has opened the tag. Otherwise the model may, as its first words.
    pub is_open: bool,
}

impl Thinking {
    /// How the answer to a prompt begins. `begun` is what the prompt already holds of that answer.
    pub fn after(tags: Tags, prompt: &str, begun: &str) -> Option<Self> {
        let is_open = prompt.trim_end().ends_with(tags.open) || begun.rfind(tags.open) > begun.rfind(tags.close);
        // An empty pair of tags is how templates turn thinking off.
        let is_over = !begun.trim().is_empty() || prompt.trim_end().ends_with(tags.close);
        (is_open || !is_over).then_some(Self { tags, is_open })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Undecided,
    Thinking,
    Answering,
}

/// Drops the tags, and the whitespace around them.
#[derive(Clone)]
pub(super) struct ReasoningParser {
    tags: Tags,
    stage: Stage,
    is_after_tag: bool,
    held: String,
}

impl ReasoningParser {
    pub fn new(Thinking { tags, is_open }: Thinking) -> Self {
        let stage = if is_open { Stage::Thinking } else { Stage::Undecided };
        Self { tags, stage, is_after_tag: is_open, held: String::new() }
    }

    /// Returns more of the thinking, and more of the answer.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, String) {
        self.hold(text);
        let mut reasoning = String::new();
        if self.stage == Stage::Undecided {
            let start = self.held.trim_start();
            if start.starts_with(self.tags.open) {
                self.pass_tag(self.held.len() - start.len() + self.tags.open.len(), Stage::Thinking);
            } else if is_last || !self.tags.open.starts_with(start) {
                self.stage = Stage::Answering;
            }
        }
        if self.stage == Stage::Thinking {
            if let Some(at) = self.held.find(self.tags.close) {
                reasoning = self.held[..at].trim_end().to_owned();
                self.pass_tag(at + self.tags.close.len(), Stage::Answering);
            } else {
                let end = if is_last { self.held.len() } else { undecided_from(&self.held, self.tags.close) };
                reasoning = self.held.drain(..end).collect();
            }
        }
        (reasoning, if self.stage == Stage::Answering { mem::take(&mut self.held) } else { String::new() })
    }

    fn hold(&mut self, text: &str) {
        let text = if self.is_after_tag { text.trim_start() } else { text };
        self.is_after_tag &= text.is_empty();
        self.held += text;
    }

    fn pass_tag(&mut self, end: usize, stage: Stage) {
        let held = mem::take(&mut self.held);
        (self.stage, self.is_after_tag) = (stage, true);
        self.hold(&held[end..]);
    }
}
