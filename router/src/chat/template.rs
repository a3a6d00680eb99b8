//! One chat template, rendered as transformers renders it.

use std::{collections::HashSet, io};

use minijinja::{Environment, ErrorKind, Value, value::Serde};
use serde_json::Value as Json;

use super::{JsonObject, json::MAX_TEXT_BYTES, python};

/// One unit is an instruction, or 64 bytes of a new value. So this bounds both time and memory.
const FUEL: u64 = 5_000_000;
/// Some templates look through all earlier messages for each one. That gets fuel of its own, up to 2,000 messages.
const FUEL_FOR_PAIR: u64 = 10;
const MAX_PAIRS: u64 = 2000 * 2000;
const TOO_MANY_STEPS: &str = "the chat template takes too many steps";
const TOO_LONG: &str = "the chat template writes more than";
const NAME: &str = "chat_template";
/// Marks the end of a message that is to be continued. Its space shows whether the template trims.
const MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub struct Compiled {
    pub source: String,
    environment: Environment<'static>,
    pub special_tokens: JsonObject,
    /// The words inside its tags.
    names: HashSet<String>,
    /// What stands between quotes in it.
    strings: HashSet<String>,
}

impl Compiled {
    pub fn new(file: &str, source: &str, special_tokens: JsonObject) -> Result<Self, String> {
        let mut environment = python::environment();
        environment
            .add_template_owned(NAME, python::adapt_source(source))
            .map_err(|error| format!("the chat template in {file} does not compile: {error}. Correct it"))?;
        let tags = [("{{", "}}"), ("{%", "%}")].into_iter().flat_map(|(open, close)| {
            source.split(open).skip(1).map(move |rest| rest.split_once(close).map_or(rest, |(tag, _)| tag))
        });
        // Every second piece between quotes is a string.
        let code = tags.flat_map(|tag| tag.split(['"', '\'']).step_by(2));
        let names = code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_')).map(String::from);
        let quoted = ['"', '\''].into_iter().flat_map(|quote| source.split(quote));
        let strings = quoted.filter(|text| !text.contains(char::is_whitespace)).map(String::from).collect();
        Ok(Self { source: source.to_owned(), environment, special_tokens, names: names.collect(), strings })
    }

    /// minijinja's own list would leave out a variable that the template also sets, as most do with `tools`.
    pub fn reads(&self, variable: &str) -> bool {
        self.names.contains(variable)
    }

    /// The text of a special token such as `bos_token`, if the template writes it.
    pub fn writes(&self, variable: &str) -> Option<&str> {
        self.special_tokens.get(variable).filter(|_| self.reads(variable))?.as_str()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// Whether it has this word as a string, as it does the roles and the values that it knows.
    pub fn quotes(&self, word: &str) -> bool {
        self.strings.contains(word)
    }

    /// With `is_open`, the text ends where the content of the last message does.
    pub fn render(&self, mut messages: Vec<Json>, variables: JsonObject, is_open: bool) -> Result<String, String> {
        let last = messages.last_mut().filter(|_| is_open).map(|last| {
            match last["content"].as_array().and_then(|parts| parts.iter().rposition(|part| part["type"] == "text")) {
                Some(part) => &mut last["content"][part]["text"],
                None => &mut last["content"],
            }
        });
        let begun = last.map(|text| {
            let begun = text.as_str().unwrap_or_default().to_owned();
            *text = format!("{begun}{MARK}").into();
            begun
        });
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), Json::Null)));
        context.extend(variables);
        context.insert("messages".to_owned(), messages.into());
        context.entry("add_generation_prompt").or_insert((!is_open).into());
        let text = self.run(&context)?;
        match begun {
            Some(content) => cut_at_mark(&text, &content),
            None => Ok(text),
        }
    }

    pub fn run(&self, context: &JsonObject) -> Result<String, String> {
        let messages = context.get("messages").and_then(Json::as_array).map_or(0, Vec::len) as u64;
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(FUEL + FUEL_FOR_PAIR * messages.pow(2).min(MAX_PAIRS)));
        let template = environment.get_template(NAME).expect("it was added under this name");
        let mut text = BoundedText::default();
        match template.render_captured_to(Value::from(Serde(context)), &mut text).map(drop) {
            Ok(()) => Ok(String::from_utf8_lossy(&text.0).into_owned()),
            Err(error) => Err(match error.kind() {
                ErrorKind::OutOfFuel => format!("{TOO_MANY_STEPS}. Send fewer messages"),
                ErrorKind::WriteFailure => format!("{TOO_LONG} {MAX_TEXT_BYTES} bytes"),
                _ => error.to_string(),
            }),
        }
    }
}

/// Whether an error of `render` says that the chat is too large, so that no other shape of it would do.
pub fn is_too_much(error: &str) -> bool {
    error.starts_with(TOO_MANY_STEPS) || error.starts_with(TOO_LONG)
}

fn cut_at_mark(text: &str, content: &str) -> Result<String, String> {
    let Some(at) = text.rfind(MARK.trim_end()).filter(|_| text.contains(content.trim_matches(python::is_space))) else {
        return Err("the chat template alters the last message, so it cannot be continued. End with the user's".into());
    };
    let (before, after) = text.split_at(at);
    Ok(if after.starts_with(MARK) { before } else { before.trim_end_matches(python::is_space) }.to_owned())
}

#[derive(Default)]
struct BoundedText(Vec<u8>);

impl io::Write for BoundedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
