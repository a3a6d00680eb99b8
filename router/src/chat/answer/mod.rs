//! The shape of a model's answer: its thinking, then text or calls of tools. A shape gives both the grammar that
//! holds a model to it and the parser that takes it apart.

mod calls;
mod grammar;
#[cfg(test)]
mod tests;
mod thinking;

use calls::ToolCallParser;
pub use calls::{Choice, Tool, ToolCallFormat, Tools};
use thinking::ReasoningParser;
pub use thinking::{Tags, Thinking};

/// Tokenizers may make special tokens of these, which the parsers have to see all the same.
pub const MARKERS: [&str; 9] = [
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
];

/// The default is plain text.
#[derive(Debug, Default)]
pub struct OutputFormat {
    pub thinking: Option<Thinking>,
    pub calls: Option<(ToolCallFormat, Tools)>,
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

impl OutputFormat {
    /// The markers that belong to this shape.
    pub fn markers(&self) -> Vec<&'static str> {
        let tags = self.thinking.iter().flat_map(|thinking| [thinking.tags.open, thinking.tags.close]);
        tags.chain(self.calls.iter().flat_map(|(format, _)| format.markers()).copied()).collect()
    }

    pub fn parser(&self) -> Parser {
        Parser {
            markers: self.markers(),
            reasoning_parser: self.thinking.map(ReasoningParser::new),
            calls: self.calls.as_ref().map(|(format, tools)| ToolCallParser::new(*format, tools)),
        }
    }
}

/// Takes an answer apart as it arrives. How the text is cut into pieces makes no difference to what the parts add up to.
#[derive(Clone)]
pub struct Parser {
    markers: Vec<&'static str>,
    reasoning_parser: Option<ReasoningParser>,
    calls: Option<ToolCallParser>,
}

impl Parser {
    /// Whether this special token has to reach it as text.
    pub fn reads(&self, token: &str) -> bool {
        self.markers.contains(&token)
    }

    /// What may yet turn out to be a marker is held back, until `is_last`.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        let (reasoning, rest) = match &mut self.reasoning_parser {
            Some(reasoning_parser) => reasoning_parser.push(text, is_last),
            None => (String::new(), text.to_owned()),
        };
        let mut parts = vec![Part::Reasoning(reasoning)];
        match &mut self.calls {
            Some(calls) => calls.push(&rest, is_last, &mut parts),
            None => parts.push(Part::Content(rest)),
        }
        parts.retain(|part| !matches!(part, Part::Reasoning(text) | Part::Content(text) if text.is_empty()));
        parts
    }
}

/// Where the end of `text` that is whitespace, and then a start of `marker`, begins.
fn undecided_from(text: &str, marker: &str) -> usize {
    let begun = (1..marker.len()).rev().find(|&length| text.ends_with(&marker[..length])).unwrap_or(0);
    text[..text.len() - begun].trim_end().len()
}
