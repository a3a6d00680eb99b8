//! A model's output format: how it marks its thinking, its words and its calls of tools.
//!
//! A format is only data, which is read from the model's files at the start. `answer` parses and enforces any of them.

mod calls;
mod known;
pub mod pattern;
mod probe;
mod response_template;

use std::fmt;

pub use calls::{ArgumentTags, Calls, Syntax, write_key};
pub use pattern::{Match, Pattern, Piece};
use probe::Probe;
use serde_json::{Value, json};

use super::{Compiled, ToolCall};

/// Any template may open a thought with these, through a variable.
const COMMON_THINKING: &[[&str; 2]] = known::THINKING.split_at(2).0;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tags {
    pub open: Pattern,
    pub close: Pattern,
}

impl Tags {
    pub fn new(open: &str, close: &str) -> Self {
        let [open, close] = [open, close].map(|text| Pattern::new(text).trimmed().filtered(|form| !form.is_empty()));
        Self { open, close }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Format {
    pub thinking: Option<Tags>,
    /// Around the words. Most formats have nothing there.
    pub answer: Tags,
    /// Opens words that are not the final answer, and that end as a thought does.
    pub preamble: Pattern,
    pub calls: Calls,
    /// Whether an answer is a row of messages, each with a header that says what it holds.
    pub has_channels: bool,
    /// Whether a call may begin inside a thought.
    pub calls_end_thought: bool,
    /// Where `calls` was found, unless the model has no format for them.
    source: Option<&'static str>,
    /// The tokenizer's added tokens that it uses.
    tokens: Vec<String>,
    markers: Vec<String>,
}

impl Default for Format {
    fn default() -> Self {
        Self {
            thinking: None,
            answer: Tags::default(),
            preamble: Pattern::default(),
            calls: known::plain_calls(),
            has_channels: false,
            calls_end_thought: false,
            source: None,
            tokens: Vec::new(),
            markers: Vec::new(),
        }
    }
}

impl Format {
    /// `described` is the model's `response_template` or null, and `added` are its tokenizer's added tokens.
    pub fn detect(template: &Compiled, described: &Value, added: &[&str]) -> Self {
        let in_source = |marker: &str| template.source.contains(marker);
        let in_files = |marker: &str| in_source(marker) || added.contains(&marker);
        let (mut format, probe) = (Self::default(), Probe::new(template));
        for field in response_template::unusable(described) {
            tracing::warn!(
                "Passing over `{field}` in the model's `response_template`: it is written in a way that text-gen cannot \
                 read, such as with `kv-lines` or look-arounds. Check that the format in the log is the model's"
            );
        }
        format.thinking = response_template::thinking(described)
            .or_else(|| probe.as_ref()?.thinking())
            .or_else(|| known::thinking(&in_source))
            .or_else(|| known::thinking(&in_files));
        let thinking = format.thinking.as_ref();
        let shown = probe.as_ref().map(|probe| probe.answer(thinking));
        format.answer = response_template::answer(described).or(shown).unwrap_or_default();
        if let Some(thinking) = thinking.filter(|tags| probe.as_ref().is_some_and(|probe| probe.ends_message(tags))) {
            (format.has_channels, format.answer.close) = (true, thinking.close.clone());
        }

        let shown = probe.as_ref().and_then(|probe| probe.calls(thinking));
        let found = match (response_template::calls(described), shown) {
            // Where the two agree, the rendered call has more detail, such as ids and whitespace.
            (Some(described), Some(shown)) if agree(&described, &shown) => Some((shown, "its response template")),
            (Some(described), _) => Some((described, "its response template")),
            (None, Some(shown)) => Some((shown, "its chat template")),
            (None, None) => known::calls(&in_source).or_else(|| known::calls(&in_files)).map(|it| (it, "its markers")),
        };
        if let Some((calls, source)) = found {
            (format.calls, format.source) = (calls, Some(source));
        }
        known::complete(&mut format, &in_source);
        format.list_markers(added, &probe.map(|probe| probe.turn_markup()).unwrap_or_default());
        format
    }

    fn list_markers(&mut self, added: &[&str], turn_markup: &str) {
        let calls = self.calls.patterns();
        let thinking = self.thinking.iter().flat_map(|tags| [&tags.open, &tags.close]);
        let patterns = thinking.chain([&self.answer.open, &self.answer.close, &self.preamble]).chain(&calls);
        let text = patterns.flat_map(Pattern::texts).collect::<Vec<_>>().join(" ");
        let used = added.iter().copied().filter(|token| !token.trim().is_empty() && text.contains(token));
        self.tokens = used.clone().map(String::from).collect();
        let own = self.thinking.as_ref().filter(|_| !self.has_channels);
        let own = own.map(|tags| tags.open.text() + &tags.close.text()).unwrap_or_default();
        let tags =
            pattern::words(&text).filter(|word| pattern::is_tag(word)).chain(used.filter(|it| it.starts_with('<')));
        let turn_markup = format!("{turn_markup} {}", self.calls.end.text());
        let tags = tags.filter(|tag| !self.has_channels && !turn_markup.contains(tag) || own.contains(tag));
        self.markers = tags.chain(COMMON_THINKING.iter().flatten().copied()).map(String::from).collect();
        self.markers.sort();
        self.markers.dedup();
    }

    /// Whether the model has no format for calls, so that the prompt has to teach it lines of JSON.
    pub fn is_plain(&self) -> bool {
        self.source.is_none()
    }

    /// The tags that the model writes inside its turn. None of them begins or ends a turn.
    pub fn markers(&self) -> &[String] {
        &self.markers
    }

    /// The added tokens that have to reach the parser, also if they are special.
    pub fn tokens(&self) -> &[String] {
        &self.tokens
    }

    /// As the model would have written them.
    pub fn write_calls(&self, calls: &[ToolCall]) -> String {
        self.calls.write(calls)
    }

    /// The tags of the thought that may follow a prompt.
    pub fn thinking_after(&self, prompt: &str) -> Option<Tags> {
        let opened = || COMMON_THINKING.iter().find(|[open, _]| prompt.trim_end().ends_with(open));
        self.thinking.clone().or_else(|| opened().map(|[open, close]| Tags::new(open, close)))
    }

    /// Whether a tag marks the end of the calls, so that words can follow.
    pub fn has_words_after_calls(&self) -> bool {
        let has_tag = |form: &Vec<Piece>| pattern::trim(form).last().is_some_and(Piece::is_tag);
        let is_closed = matches!(self.calls.arguments, Syntax::Tagged(_)) || self.calls.last.forms.iter().all(has_tag);
        is_closed && !self.has_channels
    }

    /// The forms of a first call that can follow words. The others are calls only at the start of an answer.
    pub fn calls_after_words(&self) -> Pattern {
        let is_marked = |form: &[Piece]| match pattern::trim(form).first() {
            Some(piece @ Piece::Text(_)) => !piece.is("{") && !piece.is("["),
            _ => false,
        };
        self.calls.first.filtered(|form| !self.has_channels && is_marked(form)).trimmed()
    }
}

fn agree(described: &Calls, shown: &Calls) -> bool {
    let opening = |calls: &Calls| pattern::words(calls.first.text().trim_start()).next().map(String::from);
    let has_same_syntax = std::mem::discriminant(&described.arguments) == std::mem::discriminant(&shown.arguments);
    has_same_syntax && opening(described) == opening(shown)
}

/// For the log.
impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let call = self.write_calls(&[ToolCall::new(None, "name", json!({"key": "value"}))]);
        let call = call.split_whitespace().collect::<Vec<_>>().join(" ");
        match self.source {
            Some(source) => write!(out, "The model writes tool calls as {call}, according to {source}.")?,
            None => write!(out, "The model has no format for tool calls, so it is asked for {call}.")?,
        }
        match &self.thinking {
            Some(Tags { open, close }) => write!(out, " Its thinking is between {} and {}", open.text(), close.text()),
            None => write!(out, " It has no tags for thinking"),
        }
    }
}
