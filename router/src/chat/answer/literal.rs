//! Turns a value in JSON, in Python or with bare keys into JSON, as it arrives. JSON itself passes unchanged.

use std::mem;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Step, schema::Types};
use crate::chat::format::pattern::MAX_SPACE;

#[derive(Default)]
pub struct LiteralReader {
    /// What the format has in place of quotes.
    delimiter: Option<String>,
    /// For each open list or object, the JSON that closes it.
    open: Vec<char>,
    /// Whether the outermost is a call in Python.
    is_call: bool,
    string: Option<Quote>,
    /// A number, a constant or a bare key so far.
    word: String,
    /// The JSON of an argument's name.
    key: String,
    /// What the argument may be, from the colon to its end.
    expected: Option<Types>,
    /// The JSON of a string where the schema wants something else.
    quoted: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Quote {
    Double,
    Single,
    Delimiter,
}

impl LiteralReader {
    pub fn new(delimiter: Option<String>) -> Self {
        Self { delimiter, ..Self::default() }
    }

    /// With `parameters`, the value is a call's arguments, and these get the types that their schemas give.
    pub fn step(&mut self, text: &str, is_last: bool, parameters: Option<&Value>, json: &mut String) -> Step {
        let Some(letter) = text.chars().next() else { return Step::Wait };
        if let Some(quote) = self.string {
            return self.read_string(quote, letter, text, is_last, json);
        }
        let (took, is_outermost) = (Step::Took(letter.len_utf8()), self.open.is_empty());
        if !self.word.is_empty() {
            let ends = if is_outermost { letter.is_whitespace() || letter == '<' } else { ",:=]})".contains(letter) };
            if !ends {
                self.word.push(letter);
                return took;
            }
            self.end_word(":=".contains(letter), json);
            return if is_outermost { Step::Done(0) } else { Step::Took(0) };
        }
        match self.delimiter.as_deref() {
            Some(delimiter) if text.starts_with(delimiter) => {
                return self.begin(Quote::Delimiter, delimiter.len(), json);
            }
            Some(delimiter) if delimiter.starts_with(text) && !is_last => return Step::Wait,
            _ => {}
        }
        match letter {
            '"' => return self.begin(Quote::Double, 1, json),
            '\'' => return self.begin(Quote::Single, 1, json),
            '{' | '[' | '(' => {
                self.is_call |= letter == '(' && is_outermost && parameters.is_some();
                let is_object = letter == '{' || is_outermost && self.is_call;
                json.push(if is_object { '{' } else { '[' });
                self.open.push(if is_object { '}' } else { ']' });
            }
            '}' | ']' | ')' if !is_outermost => {
                json.extend(self.open.pop());
                return if self.open.is_empty() { Step::Done(1) } else { took };
            }
            ':' | '=' if !is_outermost => {
                *json += if letter == ':' { ":" } else { ": " };
                if let Some(parameters) = parameters.filter(|_| self.open.len() == 1) {
                    let key: String = serde_json::from_str(&mem::take(&mut self.key)).unwrap_or_default();
                    self.expected = Some(Types::of_argument(parameters, &key));
                }
            }
            ',' if !is_outermost => {
                json.push(',');
                self.expected.take_if(|_| self.open.len() == 1);
            }
            _ if letter.is_whitespace() => json.extend((!is_outermost).then_some(letter)),
            _ => self.word.push(letter),
        }
        took
    }

    /// What it still holds of a value that was cut off.
    pub fn flush(&mut self) -> String {
        let is_key = self.open.len() == 1 && self.open[0] == '}' && self.expected.is_none() && !self.word.is_empty();
        self.quoted.take().unwrap_or_default() + if is_key { "\"" } else { "" } + &mem::take(&mut self.word)
    }

    fn end_word(&mut self, is_key: bool, json: &mut String) {
        let word = mem::take(&mut self.word);
        let (word, space) = word.split_at(word.trim_end().len());
        let wants_string = self.open.len() == 1 && self.expected == Some(Types::STRING);
        match scalar(word).filter(|scalar| !is_key && (!wants_string || *scalar == "null")) {
            Some(scalar) => *json += scalar,
            None => self.write(&Value::from(word).to_string(), json),
        }
        *json += space;
    }

    fn begin(&mut self, quote: Quote, length: usize, json: &mut String) -> Step {
        let is_misfit = self.open.len() == 1 && self.expected.is_some_and(|types| !types.has(Types::STRING));
        (self.string, self.quoted) = (Some(quote), is_misfit.then(String::new));
        self.write("\"", json);
        Step::Took(length)
    }

    fn write(&mut self, text: &str, json: &mut String) {
        if self.open.len() == 1 && self.expected.is_none() {
            self.key += text;
        }
        *self.quoted.as_mut().unwrap_or(json) += text;
    }

    fn read_string(&mut self, quote: Quote, letter: char, text: &str, is_last: bool, json: &mut String) -> Step {
        let followers = if self.is_call && self.open.len() == 1 { ",)" } else { ",:=)]}<" };
        let closing = match (quote, self.delimiter.as_deref().unwrap_or_default()) {
            (Quote::Double, _) if letter == '"' => Some(1),
            // Templates put a text between single quotes without escaping those in it.
            (Quote::Single, _) if letter == '\'' => {
                match text[1..].chars().take(MAX_SPACE).find(|c| !c.is_whitespace()) {
                    None if !is_last && text[1..].chars().nth(MAX_SPACE - 1).is_none() => return Step::Wait,
                    next => next.is_none_or(|next| followers.contains(next)).then_some(1),
                }
            }
            (Quote::Delimiter, delimiter) if text.starts_with(delimiter) => Some(delimiter.len()),
            (Quote::Delimiter, delimiter) if delimiter.starts_with(text) && !is_last => return Step::Wait,
            _ => None,
        };
        let Some(length) = closing else {
            let read =
                if letter == '\\' && quote != Quote::Delimiter { escape(text, is_last) } else { Some(plain(letter)) };
            let Some((length, piece)) = read else { return Step::Wait };
            self.write(&piece, json);
            return Step::Took(length);
        };
        self.write("\"", json);
        self.string = None;
        if let Some((quoted, types)) = self.quoted.take().zip(self.expected) {
            let value = serde_json::from_str::<String>(&quoted).ok().filter(|text| types.has(Types::of_text(text)));
            *json += &value.and_then(|text| to_json(&text)).unwrap_or(quoted);
        }
        if self.open.is_empty() { Step::Done(length) } else { Step::Took(length) }
    }
}

/// The JSON of a whole value, if the text is one. A bare word is none.
pub fn to_json(text: &str) -> Option<String> {
    let mut rest = text.trim();
    if !rest.starts_with(['{', '[', '"']) {
        return scalar(rest).map(String::from);
    }
    let (mut reader, mut json) = (LiteralReader::default(), String::new());
    loop {
        match reader.step(rest, true, None, &mut json) {
            Step::Wait => return None,
            Step::Took(length) => rest = &rest[length..],
            Step::Done(length) => {
                return (length == rest.len() && serde_json::from_str::<IgnoredAny>(&json).is_ok()).then_some(json);
            }
        }
    }
}

fn scalar(word: &str) -> Option<&str> {
    match word {
        "true" | "True" => Some("true"),
        "false" | "False" => Some("false"),
        "null" | "None" => Some("null"),
        _ => {
            (Types::of_text(word) == Types::NUMBER && serde_json::from_str::<IgnoredAny>(word).is_ok()).then_some(word)
        }
    }
}

/// A character's length, and how a JSON string spells it.
pub fn plain(letter: char) -> (usize, String) {
    let quoted = Value::from(letter.to_string()).to_string();
    (letter.len_utf8(), quoted[1..quoted.len() - 1].to_owned())
}

/// As `plain`, for the escape at the start of `text`, or nothing until it is whole. As in Python, a backslash that begins
/// none is itself.
fn escape(text: &str, is_last: bool) -> Option<(usize, String)> {
    let digits = match text.as_bytes().get(1) {
        None => return is_last.then(|| (1, "\\".to_owned())),
        Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't') => return Some((2, text[..2].to_owned())),
        Some(b'\'') => return Some((2, "'".to_owned())),
        Some(b'x') => 2,
        Some(b'u') => 4,
        Some(b'U') => 8,
        Some(_) => return Some(plain('\\')),
    };
    let given = text[2..].bytes().take(digits).take_while(u8::is_ascii_hexdigit).count();
    if given < digits {
        return (is_last || 2 + given < text.len()).then(|| plain('\\'));
    }
    let letter = u32::from_str_radix(&text[2..2 + digits], 16).ok().and_then(char::from_u32);
    Some(match letter {
        _ if digits == 4 => (6, text[..6].to_owned()),
        Some(letter) => (2 + digits, plain(letter).1),
        None => plain('\\'),
    })
}
