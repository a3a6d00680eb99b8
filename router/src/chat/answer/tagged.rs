//! Turns arguments between tags into JSON, as they arrive. A string has no quotes there, so the schema tells the types.

use std::mem;

use serde_json::Value;

use super::{
    Step, Tool,
    literal::{LiteralReader, plain, to_json},
    schema::{self, Types},
};
use crate::chat::format::{ArgumentTags, Match, Pattern, Piece};

/// The length of `false`. A longer word is a string.
const MAX_CONSTANT: usize = 5;

pub struct TagPatterns {
    /// Never matches unless the format marks strings.
    key_of_string: Pattern,
    key: Pattern,
    padding: Pattern,
    /// With the padding before it.
    after_value: Pattern,
    /// A string may hold the tag that closes it, so that only counts if the arguments go on or end after it.
    end_of_string: Pattern,
    close: Pattern,
}

impl TagPatterns {
    pub fn new(tags: &ArgumentTags) -> Self {
        let (open, close) = (tags.before_key.trimmed(), tags.close.trimmed());
        let key = |between: &Pattern| open.then(&Pattern::of([Piece::Key])).then(between);
        let [padding, after] = tags.padding.each_ref().map(|text| Pattern::exact(text).or(&Pattern::exact("")));
        let after_value = after.then(&tags.after_value.trimmed());
        Self {
            key_of_string: if tags.before_string == tags.before_other {
                Pattern::default()
            } else {
                key(&tags.before_string)
            },
            key: key(&tags.before_other),
            end_of_string: after_value.before(&open.clone().or(&close)),
            padding,
            after_value,
            close,
        }
    }
}

#[derive(Default)]
pub struct TaggedReader {
    stage: Stage,
    has_begun: bool,
}

#[derive(Default)]
enum Stage {
    #[default]
    BeforeKey,
    Padding(Types),
    String,
    /// A value whose type shows only at its end.
    Undecided(Types, String),
    Literal(LiteralReader),
    AfterLiteral,
}

impl TaggedReader {
    pub fn step(&mut self, text: &str, is_last: bool, tags: &TagPatterns, tool: &Tool, json: &mut String) -> Step {
        let Some(letter) = text.chars().next() else { return Step::Wait };
        let find = |pattern: &Pattern| pattern.find(text, &[], false);
        // A tag that is cut off leaves nothing.
        let undecided = if is_last { Step::Took(text.len()) } else { Step::Wait };
        match &mut self.stage {
            Stage::BeforeKey | Stage::AfterLiteral if letter.is_whitespace() => Step::Took(letter.len_utf8()),
            Stage::BeforeKey => match (find(&tags.key_of_string), find(&tags.key), find(&tags.close)) {
                (Match::Whole(length, key), ..) => self.begin(key.trim(), true, tool, json, length),
                (_, Match::Whole(length, key), _) => self.begin(key.trim(), false, tool, json, length),
                (.., Match::Whole(length, _)) => self.end(json, length),
                (Match::No, Match::No, Match::No) => self.end(json, 0),
                _ => undecided,
            },
            Stage::Padding(types) => {
                let Match::Whole(length, _) = tags.padding.find(text, &[], is_last) else { return Step::Wait };
                json.extend((*types == Types::STRING).then_some('"'));
                self.stage =
                    if *types == Types::STRING { Stage::String } else { Stage::Undecided(*types, String::new()) };
                Step::Took(length)
            }
            Stage::Literal(reader) => match reader.step(text, is_last, None, json) {
                Step::Done(length) => {
                    self.stage = Stage::AfterLiteral;
                    Step::Took(length)
                }
                step => step,
            },
            Stage::AfterLiteral => match find(&tags.after_value) {
                Match::Whole(length, _) => {
                    self.stage = Stage::BeforeKey;
                    Step::Took(length)
                }
                Match::No => self.end(json, 0),
                Match::Partial => undecided,
            },
            Stage::String | Stage::Undecided(..) => match find(&tags.end_of_string) {
                Match::Partial if !is_last => Step::Wait,
                Match::No => self.read_letter(letter, json),
                _ => match tags.after_value.find(text, &[], true) {
                    Match::Whole(length, _) => self.end_value(json, length),
                    _ => self.read_letter(letter, json),
                },
            },
        }
    }

    /// What it still holds of a value that was cut off.
    pub fn flush(&mut self) -> String {
        match mem::take(&mut self.stage) {
            Stage::Undecided(_, text) => open_string(&text),
            Stage::Literal(mut reader) => reader.flush(),
            _ => if self.has_begun { "" } else { "{" }.to_owned(),
        }
    }

    fn begin(&mut self, key: &str, is_string: bool, tool: &Tool, json: &mut String, length: usize) -> Step {
        json.extend([
            if mem::replace(&mut self.has_begun, true) { ", " } else { "{" },
            &Value::from(key).to_string(),
            ": ",
        ]);
        let types = Types::of_argument(&tool.parameters, key);
        self.stage = match schema::is_literal(tool, key) {
            true => Stage::Literal(LiteralReader::default()),
            false => Stage::Padding(if is_string && types.has(Types::STRING) { Types::STRING } else { types }),
        };
        Step::Took(length)
    }

    fn read_letter(&mut self, letter: char, json: &mut String) -> Step {
        if let Stage::Undecided(types, text) = &mut self.stage {
            text.push(letter);
            // Only a text's start is looked at, so a long one costs no more for each letter.
            let is_word = || text.starts_with(char::is_alphabetic) && text.trim().len() > MAX_CONSTANT;
            if types.has(Types::STRING) && text.len() <= 4 * MAX_CONSTANT && is_word() {
                *json += &open_string(text);
                self.stage = Stage::String;
            }
        } else {
            *json += &plain(letter).1;
        }
        Step::Took(letter.len_utf8())
    }

    fn end_value(&mut self, json: &mut String, length: usize) -> Step {
        if let Stage::Undecided(types, text) = mem::take(&mut self.stage) {
            let kind = Types::of_text(&text);
            let is_typed = !types.has(Types::STRING) || kind != Types::STRING && types.has(kind);
            *json += &is_typed.then(|| to_json(&text)).flatten().unwrap_or_else(|| Value::from(text).to_string());
        } else {
            json.push('"');
        }
        Step::Took(length)
    }

    fn end(&mut self, json: &mut String, length: usize) -> Step {
        *json += if self.has_begun { "}" } else { "{}" };
        Step::Done(length)
    }
}

fn open_string(text: &str) -> String {
    let mut json = Value::from(text).to_string();
    json.pop();
    json
}
