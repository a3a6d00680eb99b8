//! Keeps text that spells a control token from becoming that token.
//!
//! A template mixes its own text with its clients'. So before it runs, a mark is put inside each spelling that a client
//! wrote. The tokenizer then finds only the template's control tokens, and drops the marks before it splits the rest.

use std::cell::Cell;

use aho_corasick::{AhoCorasick, Anchored, Input, StartKind};

/// A noncharacter, which Unicode sets aside for such uses. Where a text has its own, that is doubled.
pub const MARK: char = '\u{FDD0}';

/// Another noncharacter, which begins what stands for an image in a message. Where a text has its own, a mark follows.
pub const IMAGE_MARK: char = '\u{FDD1}';

/// What control tokens begin with, and what a normalizer may turn into that.
const BRACKETS: [char; 5] = ['<', '[', '＜', '﹤', '［'];

/// What gets a mark.
#[derive(Clone, Copy, PartialEq)]
pub enum EscapeScope {
    Spellings,
    /// These too: a template that cuts a word out of a text, or changes its case, can make a control token of any.
    Brackets,
}

pub struct ControlTokens {
    /// Sorted.
    spellings: Vec<String>,
    finder: AhoCorasick,
    /// Finds the other tags that have to stay whole.
    tags: AhoCorasick,
}

impl ControlTokens {
    /// `tags` are the ordinary added tokens, and the tags that the template may look for.
    pub fn new(mut spellings: Vec<String>, tags: &[&str]) -> tokenizers::Result<Self> {
        // A mark needs a character on each side.
        spellings.retain(|spelling| spelling.trim().chars().count() > 1);
        spellings.sort();
        spellings.dedup();
        let tags = tags.iter().filter(|tag| tag.starts_with(BRACKETS));
        let tags = AhoCorasick::builder().start_kind(StartKind::Anchored).build(tags)?;
        Ok(Self { finder: AhoCorasick::new(&spellings)?, tags, spellings })
    }

    /// These and `more`.
    pub fn with(&self, more: &[String]) -> tokenizers::Result<Self> {
        Ok(Self { tags: self.tags.clone(), ..Self::new([&self.spellings, more].concat(), &[])? })
    }

    pub fn contains(&self, spelling: &str) -> bool {
        self.first_from(spelling) == Some(spelling)
    }

    /// How many stand unmarked in a text.
    pub fn count(&self, text: &str) -> usize {
        self.finder.find_iter(text).count()
    }

    /// Marks each control token in `text`, but for those in `kept`.
    pub fn escape(&self, text: &mut String, kept: &[&str], scope: EscapeScope) {
        let found = self.finder.find_overlapping_iter(&*text).filter(|found| !kept.contains(&&text[found.range()]));
        let own_marks = text.match_indices(MARK).chain(text.match_indices(IMAGE_MARK)).map(|(at, _)| at);
        let mut starts: Vec<_> = found.map(|found| found.start()).chain(own_marks).chain(self.begun(text)).collect();
        if scope == EscapeScope::Brackets {
            let is_tag = |rest: &str| {
                kept.iter().any(|tag| rest.starts_with(tag))
                    || self.tags.is_match(Input::new(rest).anchored(Anchored::Yes))
            };
            starts.extend(text.match_indices(BRACKETS).map(|(at, _)| at).filter(|&at| !is_tag(&text[at..])));
        }
        if starts.is_empty() {
            return;
        }
        starts.sort_unstable();
        starts.dedup();
        let mut starts = starts.into_iter().peekable();
        let marked = text.char_indices().flat_map(|(at, letter)| [Some(letter), starts.next_if_eq(&at).map(|_| MARK)]);
        *text = marked.flatten().collect();
    }

    /// Where a control token begins that the next text could complete, if a template trims and joins the two.
    fn begun<'a>(&'a self, text: &'a str) -> impl Iterator<Item = usize> + 'a {
        let text = text.trim_end();
        let letters = text.char_indices().rev().take(self.finder.max_pattern_len());
        let starts = letters.filter(|(_, letter)| !letter.is_alphanumeric()).map(|(at, _)| at);
        starts.filter(move |&at| {
            self.first_from(&text[at..]).is_some_and(|whole| whole.starts_with(&text[at..]) && whole != &text[at..])
        })
    }

    fn first_from(&self, text: &str) -> Option<&str> {
        self.spellings.get(self.spellings.partition_point(|spelling| **spelling < *text)).map(String::as_str)
    }
}

/// Given each character of an escaped text in turn, says whether it belongs to the text itself.
pub(super) fn unescaper() -> impl Fn(char) -> bool {
    let follows_mark = Cell::new(false);
    move |letter| {
        follows_mark.set(letter == MARK && !follows_mark.get());
        !follows_mark.get()
    }
}

/// The text without its marks, and what turns an offset in the escaped text into one in that.
pub fn unescape(escaped: &str) -> (String, impl Fn(u32) -> u32 + use<>) {
    let (is_text, mut text, mut marks) = (unescaper(), String::new(), Vec::new());
    for (at, letter) in escaped.char_indices() {
        if is_text(letter) { text.push(letter) } else { marks.push(at as u32) }
    }
    (text, move |offset| offset - (marks.partition_point(|&at| at < offset) * MARK.len_utf8()) as u32)
}
