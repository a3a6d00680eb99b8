//! Turns a sequence's tokens into the text of its answer, and decides where that ends.

use std::sync::Arc;

use crate::{
    chat::answer::{Parser, Part},
    scheduler::Finish,
    text::{Decoder, StopMatcher, StopMode},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FinishReason {
    Length,
    EndOfSequence,
    StopSequence,
}

pub(super) struct Detokenizer {
    pub decoder: Decoder,
    pub stops: StopMatcher,
    /// Sorted.
    pub stop_token_ids: Arc<[u32]>,
    pub skip_special_tokens: bool,
    /// How many more tokens have to come before a stop string counts.
    pub min_tokens: u32,
    /// Only a chat has one.
    pub parser: Option<Parser>,
}

/// What one token adds.
pub(super) struct Delta {
    pub parts: Vec<Part>,
    pub finish: Option<FinishReason>,
    /// Whether the token ends inside a character that no other will complete.
    pub is_cut: bool,
    /// Whether it belongs to a thought, or to the tags around one.
    pub is_reasoning: bool,
}

impl Detokenizer {
    pub fn push(&mut self, id: u32, finish: Option<Finish>) -> Delta {
        let (token, mode) = (self.decoder.push(id), self.stops.mode());
        let is_stop_token = self.stop_token_ids.binary_search(&id).is_ok()
            || token.special && self.min_tokens == 0 && self.stops.is_stop(&token.text);
        let is_read = self.parser.as_ref().is_some_and(|parser| parser.reads(&token.text));
        // A marker is no word of the answer, so a stop string that spells it does not apply.
        let is_stop_token = is_stop_token && (!is_read || self.stop_token_ids.binary_search(&id).is_ok());
        let is_end = is_stop_token || token.special && finish == Some(Finish::EndOfSequence);
        let is_hidden = is_end && mode == StopMode::Remove || token.special && self.skip_special_tokens && !is_read;
        let text = if is_hidden { "" } else { &token.text };

        let was_thinking = self.is_thinking();
        if let Some(parser) = self.parser.as_mut().filter(|_| token.special && self.skip_special_tokens && !is_hidden) {
            parser.expect_special(text);
        }
        let mut parts = Vec::new();
        let mut found = self.read(text, false, &mut parts);
        let ends = found || is_stop_token || finish.is_some();
        // A character that was cut off shows as U+FFFD, as when all the ids are decoded at once. A special token
        // cannot carry it, as clients leave those out when they join a stream.
        let goes_on = !found || mode == StopMode::Keep;
        let is_cut = ends && goes_on && self.decoder.is_mid_character() && !token.special && !is_hidden;
        if ends && goes_on {
            found |= self.read(if is_cut { "\u{FFFD}" } else { "" }, true, &mut parts);
            push_words(&mut parts, self.stops.flush());
        }
        self.min_tokens = self.min_tokens.saturating_sub(1);
        let stopped = found || is_stop_token;
        let finish = match finish {
            // Text that was cut at a stop string was not cut by the length.
            _ if stopped && mode != StopMode::Keep => Some(FinishReason::StopSequence),
            Some(Finish::Length) => Some(FinishReason::Length),
            Some(Finish::EndOfSequence) => Some(FinishReason::EndOfSequence),
            None => stopped.then_some(FinishReason::StopSequence),
        };
        Delta { parts, finish, is_cut, is_reasoning: was_thinking || self.is_thinking() }
    }

    fn is_thinking(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_thinking)
    }

    /// Stop strings apply to the answer's words alone, and not to thinking or calls. Says whether it found one.
    fn read(&mut self, text: &str, is_last: bool, parts: &mut Vec<Part>) -> bool {
        let Some(parser) = &mut self.parser else { return self.read_words(text, parts) };
        for part in parser.push(text, is_last) {
            match part {
                Part::Content(words) if self.read_words(&words, parts) => return true,
                Part::Content(_) => {}
                part => {
                    push_words(parts, self.stops.flush());
                    parts.push(part);
                }
            }
        }
        false
    }

    fn read_words(&mut self, words: &str, parts: &mut Vec<Part>) -> bool {
        let (released, found) = if self.min_tokens > 0 { (words.to_owned(), false) } else { self.stops.push(words) };
        push_words(parts, released);
        found
    }
}

fn push_words(parts: &mut Vec<Part>, words: String) {
    parts.extend((!words.is_empty()).then_some(Part::Content(words)));
}
