//! The ways in which models write calls of tools, and a parser for them.

use std::mem;

use serde_json::Value;

use super::{Part, undecided_from};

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

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ToolCallFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, also Qwen's.
    Hermes,
    /// `{"name": "f", "parameters": {}}` as the whole answer, perhaps after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    Mistral,
    /// `[TOOL_CALLS]f[ARGS]{}`
    MistralArgs,
    /// `{"name": "f", "arguments": {}}`, one a line, as the whole answer. For models that have no format known here.
    Plain,
}

impl ToolCallFormat {
    /// The format in which a chat template writes earlier calls.
    pub fn of_template(source: &str) -> Self {
        let has = |text| source.contains(text);
        if has("[TOOL_CALLS]") {
            if has("[ARGS]") { Self::MistralArgs } else { Self::Mistral }
        } else if has("<tool_call>") {
            Self::Hermes
        } else if has("ipython") || has("<|python_tag|>") {
            Self::Llama3
        } else {
            Self::Plain
        }
    }

    /// Whether a template writes XML, not JSON, between Hermes' tags. The grammar still makes the model write JSON.
    pub fn has_xml_arguments(source: &str) -> bool {
        source.contains("<tool_call>") && (source.contains("<function=") || source.contains("<arg_key>"))
    }

    pub(super) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>", "</tool_call>"],
            Self::Llama3 => &["<|python_tag|>"],
            Self::Mistral => &["[TOOL_CALLS]"],
            Self::MistralArgs => &["[TOOL_CALLS]", "[ARGS]"],
            Self::Plain => &[],
        }
    }

    /// What ends the text and begins the calls. Without one, an answer is either text or calls.
    pub(super) fn trigger(self) -> Option<&'static str> {
        self.markers().first().copied().filter(|_| self != Self::Llama3)
    }

    /// What stands before a call's arguments. Whitespace may come between these words.
    pub(super) fn head(self, name: &str) -> Vec<String> {
        if self == Self::MistralArgs {
            return vec![format!("{name}[ARGS]")];
        }
        let key = if self == Self::Llama3 { "\"parameters\"" } else { "\"arguments\"" };
        ["{", "\"name\"", ":", &format!("\"{name}\""), ",", key, ":"].map(String::from).into()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Only at the start, in a format without a trigger: this may be text or a call.
    Undecided,
    Text,
    /// Before a call's arguments, or after them.
    Between,
    Arguments(Nesting),
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

/// The grammar has kept the calls well formed, so this only has to find where their parts lie.
#[derive(Clone)]
pub(super) struct ToolCallParser {
    format: ToolCallFormat,
    /// Each tool's name, and its head without whitespace.
    heads: Vec<(String, String)>,
    stage: Stage,
    held: String,
    /// `held` without whitespace, while a head is looked for.
    squeezed: String,
    has_called: bool,
}

impl ToolCallParser {
    pub fn new(format: ToolCallFormat, tools: &Tools) -> Self {
        // One name can end in another, and nothing but the trigger marks where it begins.
        let lead = if format == ToolCallFormat::MistralArgs { "[TOOL_CALLS]" } else { "" };
        let head = |tool: &Tool| (tool.name.clone(), format!("{lead}{}", format.head(&tool.name).concat()));
        Self {
            format,
            heads: tools.callable.iter().map(head).collect(),
            stage: if format.trigger().is_some() { Stage::Text } else { Stage::Undecided },
            held: String::new(),
            squeezed: String::new(),
            has_called: false,
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool, parts: &mut Vec<Part>) {
        for letter in text.chars() {
            self.held.push(letter);
            match self.stage {
                Stage::Text => self.look_for_trigger(parts),
                Stage::Undecided | Stage::Between if letter.is_whitespace() => {}
                Stage::Undecided | Stage::Between => self.look_for_head(letter, parts),
                Stage::Arguments(nesting) => self.follow_arguments(nesting, letter, parts),
            }
        }
        let end = match (self.stage, self.format.trigger()) {
            (Stage::Arguments(_), _) => return self.release_arguments(parts),
            (Stage::Text, Some(trigger)) if !is_last => undecided_from(&self.held, trigger),
            (Stage::Text, _) => self.held.len(),
            // A call that was cut off before its name is complete is only text.
            _ if is_last && !self.has_called => self.held.len(),
            _ => 0,
        };
        parts.push(Part::Content(self.held.drain(..end).collect()));
    }

    fn look_for_trigger(&mut self, parts: &mut Vec<Part>) {
        let Some(trigger) = self.format.trigger() else { return };
        if let Some(before) = self.held.strip_suffix(trigger) {
            parts.push(Part::Content(self.held.drain(..before.trim_end().len()).collect()));
            (self.stage, self.squeezed) = (Stage::Between, trigger.to_owned());
        }
    }

    fn look_for_head(&mut self, letter: char, parts: &mut Vec<Part>) {
        self.squeezed.push(letter);
        if let Some((name, _)) = self.heads.iter().find(|(_, head)| self.squeezed.ends_with(head)) {
            parts.push(Part::Call(name.clone()));
            (self.stage, self.has_called) = (Stage::Arguments(Nesting::default()), true);
            self.held.clear();
            self.squeezed.clear();
        } else if self.stage == Stage::Undecided {
            let tag = self.format.markers().first().unwrap_or(&"");
            let begun = self.squeezed.strip_prefix(tag).unwrap_or(&self.squeezed);
            if !tag.starts_with(begun) && !self.heads.iter().any(|(_, head)| head.starts_with(begun)) {
                self.stage = Stage::Text;
            }
        }
    }

    fn follow_arguments(&mut self, mut nesting: Nesting, letter: char, parts: &mut Vec<Part>) {
        match letter {
            _ if nesting.depth == 0 && letter.is_whitespace() => return self.held.clear(),
            _ if nesting.is_escaped => nesting.is_escaped = false,
            '\\' => nesting.is_escaped = nesting.is_in_string,
            '"' => nesting.is_in_string ^= true,
            '{' | '[' if !nesting.is_in_string => nesting.depth += 1,
            '}' | ']' if !nesting.is_in_string => nesting.depth = nesting.depth.saturating_sub(1),
            _ => {}
        }
        self.stage = Stage::Arguments(nesting);
        if nesting.depth == 0 {
            self.release_arguments(parts);
            self.stage = Stage::Between;
        }
    }

    fn release_arguments(&mut self, parts: &mut Vec<Part>) {
        if !self.held.is_empty() {
            parts.push(Part::Arguments(mem::take(&mut self.held)));
        }
    }
}
