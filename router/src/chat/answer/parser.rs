//! Takes an answer apart as it arrives, in any format.
//!
//! How the text is cut into pieces makes no difference to what the parts add up to. Only whitespace and a marker that is
//! still undecided are held back, and markers have a bounded length, so the time is linear. Text that fits no marker
//! is part of the words.

use std::{mem, ops::Range, sync::Arc};

use super::{
    OutputFormat, Part, Step, Tools,
    literal::LiteralReader,
    tagged::{TagPatterns, TaggedReader},
};
use crate::chat::format::{Match, Pattern, Syntax};

/// What a marker begins.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Start,
    Thought,
    Words,
    Call,
}

/// The markers that count in each stage, in the order in which they are tried.
struct Markers {
    at_start: Vec<(Pattern, Next)>,
    in_thought: Vec<(Pattern, Next)>,
    in_words: Vec<(Pattern, Next)>,
    after_call: Vec<(Pattern, Next)>,
    tags: Option<TagPatterns>,
    quote: Option<String>,
    tools: Option<Arc<Tools>>,
    names: Vec<String>,
    tokens: Vec<String>,
    has_grammar: bool,
}

enum Stage {
    /// Before the answer, or between two of its messages.
    Start,
    Thought,
    Words,
    /// In the arguments of the tool with this index.
    Literal(usize, LiteralReader),
    Tagged(usize, TaggedReader),
    AfterCall,
}

pub struct Parser {
    markers: Arc<Markers>,
    stage: Stage,
    held: String,
    /// Where `held` has special tokens, which are left out of the text.
    special: Vec<Range<usize>>,
    /// Whitespace that is dropped if a marker follows.
    space: String,
    /// Whether only whitespace has come since the last marker.
    follows_marker: bool,
    has_words: bool,
}

impl Markers {
    fn of(output: &OutputFormat) -> Self {
        let (format, calls) = (&output.format, &output.format.calls);
        let head = |pattern: &Pattern, counts: bool| match output.tools.is_some() && counts {
            true => (pattern.trimmed().before(&calls.arguments.opening()), Next::Call),
            false => (Pattern::default(), Next::Call),
        };
        let list = |all: Vec<(Pattern, Next)>| all.into_iter().filter(|(pattern, _)| !pattern.is_never()).collect();
        let close = output.thinking.as_ref().map(|tags| tags.close.clone()).unwrap_or_default();
        let (later, answer_close) = (format.calls_after_words(), (format.answer.close.clone(), Next::Start));
        let closing = output.tools.as_ref().map(|_| calls.closing()).unwrap_or_default();
        Self {
            at_start: list(vec![
                head(&calls.first, true),
                (output.thought_opening(), Next::Thought),
                (output.answer_opening(), Next::Words),
            ]),
            in_thought: list(vec![(close, Next::Start), head(&later, format.calls_end_thought)]),
            in_words: if output.has_grammar { Vec::new() } else { list(vec![head(&later, true), answer_close]) },
            after_call: list(vec![head(&calls.next, true), (closing, Next::Words)]),
            tags: if let Syntax::Tagged(tags) = &calls.arguments { Some(TagPatterns::new(tags)) } else { None },
            quote: if let Syntax::Delimited(quote) = &calls.arguments { Some(quote.clone()) } else { None },
            tools: output.tools.clone(),
            names: output.tools.iter().flat_map(|tools| &tools.callable).map(|tool| tool.name.clone()).collect(),
            tokens: output.tokens().into_iter().map(String::from).collect(),
            has_grammar: output.has_grammar,
        }
    }
}

impl Parser {
    pub(super) fn new(output: &OutputFormat) -> Self {
        let markers = Arc::new(Markers::of(output));
        let stage = match output.is_thinking {
            true => Stage::Thought,
            false if markers.at_start.is_empty() => Stage::Words,
            false => Stage::Start,
        };
        let (held, special, space) = Default::default();
        Self { markers, stage, held, special, space, follows_marker: output.is_thinking, has_words: false }
    }

    /// Whether this special token has to reach it.
    pub fn reads(&self, token: &str) -> bool {
        self.markers.tokens.iter().any(|known| known == token)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.stage, Stage::Thought)
    }

    /// Says that the next text is this special token. If it is no part of a marker or of arguments, it is dropped.
    pub fn expect_special(&mut self, token: &str) {
        self.special.push(self.held.len()..self.held.len() + token.len());
    }

    /// What may yet turn out to be a marker is held back, until `is_last`.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        let (markers, mut held, mut parts, mut at) = (self.markers.clone(), mem::take(&mut self.held), Vec::new(), 0);
        held += text;
        while at < held.len() {
            let special = self.special.iter().find(|range| range.start == at).map(Range::len);
            let Some(length) = self.step(&markers, &held[at..], special, is_last, &mut parts) else { break };
            at += length;
        }
        held.drain(..at);
        self.held = held;
        self.special.retain(|range| range.start >= at);
        self.special.iter_mut().for_each(|range| *range = range.start - at..range.end - at);
        if is_last {
            self.finish(&mut parts);
        }
        parts
    }

    /// How many bytes it has taken, unless it needs more. `special` is the length of a special token at the start.
    fn step(
        &mut self,
        markers: &Markers,
        text: &str,
        special: Option<usize>,
        is_last: bool,
        parts: &mut Vec<Part>,
    ) -> Option<usize> {
        let tool = |index: usize| &markers.tools.as_ref().expect("a call was found").callable[index];
        let mut json = String::new();
        let step = match &mut self.stage {
            Stage::Literal(index, reader) => reader.step(text, is_last, Some(&tool(*index).parameters), &mut json),
            Stage::Tagged(index, reader) => reader.step(text, is_last, markers.tags.as_ref()?, tool(*index), &mut json),
            Stage::Start => return self.read(&markers.at_start, text, special, is_last, parts),
            Stage::Thought => return self.read(&markers.in_thought, text, special, is_last, parts),
            Stage::Words => return self.read(&markers.in_words, text, special, is_last, parts),
            Stage::AfterCall => return self.read(&markers.after_call, text, special, is_last, parts),
        };
        add(parts, Part::Arguments(json));
        match step {
            Step::Wait => None,
            Step::Took(length) => Some(length),
            Step::Done(length) => {
                self.stage = Stage::AfterCall;
                Some(length)
            }
        }
    }

    /// Takes one of `expected`, or else one character.
    fn read(
        &mut self,
        expected: &[(Pattern, Next)],
        text: &str,
        special: Option<usize>,
        is_last: bool,
        parts: &mut Vec<Part>,
    ) -> Option<usize> {
        let letter = text.chars().next()?;
        if letter.is_whitespace() && (self.follows_marker || !expected.is_empty()) {
            self.space.push(letter);
            return Some(letter.len_utf8());
        }
        let is_after_call = matches!(self.stage, Stage::AfterCall);
        for (pattern, next) in expected {
            // A marker that is cut off is no text, if it is sure to be one. The start of a call is never dropped.
            let is_sure = is_last && *next != Next::Call && (special.is_some() || is_after_call);
            match pattern.find(text, &self.markers.names, is_last && !is_sure) {
                Match::No => {}
                Match::Partial => return is_sure.then(|| self.enter(*next, "", parts)).map(|()| text.len()),
                Match::Whole(length, name) => {
                    // With nothing to close the calls, the gap before the next words is still theirs.
                    let space = if length == 0 { mem::take(&mut self.space) } else { String::new() };
                    self.enter(*next, name, parts);
                    self.space = space;
                    return Some(length);
                }
            }
        }
        if is_after_call || matches!(self.stage, Stage::Start) {
            self.stage = Stage::Words;
            return Some(0);
        }
        // What a grammar has counted as text has to stay.
        if let Some(length) = special.filter(|_| self.is_thinking() || !self.markers.has_grammar) {
            return Some(length);
        }
        let mut text = mem::take(&mut self.space);
        // Words on both sides of a call or a thought stay apart.
        if mem::take(&mut self.follows_marker) && (self.is_thinking() || !self.has_words) {
            text.clear();
        }
        text.push(letter);
        self.has_words |= !self.is_thinking();
        add(parts, if self.is_thinking() { Part::Reasoning(text) } else { Part::Content(text) });
        Some(letter.len_utf8())
    }

    fn enter(&mut self, next: Next, name: &str, parts: &mut Vec<Part>) {
        self.space.clear();
        self.follows_marker = true;
        self.stage = match next {
            Next::Start => Stage::Start,
            Next::Thought => Stage::Thought,
            Next::Words => Stage::Words,
            Next::Call => {
                let index = self.markers.names.iter().position(|known| known == name).unwrap_or(0);
                parts.push(Part::Call(self.markers.names[index].clone()));
                match self.markers.tags {
                    Some(_) => Stage::Tagged(index, TaggedReader::default()),
                    None => Stage::Literal(index, LiteralReader::new(self.markers.quote.clone())),
                }
            }
        };
    }

    /// Arguments that were cut off are left open, so that no client takes them for whole.
    fn finish(&mut self, parts: &mut Vec<Part>) {
        let space = if self.follows_marker { String::new() } else { mem::take(&mut self.space) };
        let part = match &mut self.stage {
            Stage::Literal(_, reader) => Part::Arguments(reader.flush()),
            Stage::Tagged(_, reader) => Part::Arguments(reader.flush()),
            Stage::Thought => Part::Reasoning(space),
            Stage::Start | Stage::Words | Stage::AfterCall => Part::Content(space),
        };
        add(parts, part);
    }
}

fn add(parts: &mut Vec<Part>, part: Part) {
    if !part.text().is_empty() {
        part.append_to(parts);
    }
}
