//! One chat template, rendered as transformers renders it.

use std::{collections::HashSet, io};

use minijinja::{Environment, ErrorKind, Value, value::Serde};

use super::{JsonObject, Message, Role, json::MAX_TEXT_BYTES, python};

/// One unit is an instruction, or 64 bytes of a new value. So this bounds both time and memory.
const FUEL: u64 = 5_000_000;
const NAME: &str = "chat_template";
/// Marks the end of a message that is to be continued. Its space shows whether the template trims.
const MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub struct Compiled {
    pub source: String,
    environment: Environment<'static>,
    pub special_tokens: JsonObject,
    /// The words inside its tags.
    names: HashSet<String>,
}

impl Compiled {
    pub fn new(file: &str, source: &str, special_tokens: JsonObject) -> Result<Self, String> {
        let mut environment = python::environment();
        environment.set_fuel(Some(FUEL));
        environment
            .add_template_owned(NAME, python::adapt_source(source))
            .map_err(|error| format!("the chat template in {file} does not compile: {error}. Correct it"))?;
        let tags = [("{{", "}}"), ("{%", "%}")].into_iter().flat_map(|(open, close)| {
            source.split(open).skip(1).map(move |rest| rest.split_once(close).map_or(rest, |(tag, _)| tag))
        });
        // Every second piece between quotes is a string.
        let code = tags.flat_map(|tag| tag.split(['"', '\'']).step_by(2));
        let names = code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_')).map(String::from);
        Ok(Self { source: source.to_owned(), environment, special_tokens, names: names.collect() })
    }

    /// minijinja's own list would leave out a variable that the template also sets, as most do with `tools`.
    pub fn reads(&self, variable: &str) -> bool {
        self.names.contains(variable)
    }

    /// The text of a special token such as `bos_token`, if the template writes it.
    pub fn writes(&self, variable: &str) -> Option<&str> {
        self.special_tokens.get(variable).filter(|_| self.reads(variable))?.as_str()
    }

    /// With `begun`, the content of the last message, the text ends where that does.
    pub fn render(
        &self,
        mut messages: Vec<Message>,
        variables: JsonObject,
        begun: Option<&str>,
    ) -> Result<String, String> {
        let knows_developer = self.source.contains("'developer'") || self.source.contains("\"developer\"");
        for message in messages.iter_mut().filter(|message| message.role == Role::Developer && !knows_developer) {
            message.role = Role::System;
        }
        if let Some((last, begun)) = messages.last_mut().zip(begun) {
            *last.text_mut() = format!("{begun}{MARK}");
        }
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), serde_json::Value::Null)));
        context.extend(variables);
        context.insert("messages".to_owned(), messages.into());
        context.entry("add_generation_prompt").or_insert(begun.is_none().into());
        let text = match self.run(&context) {
            Err(_) if fill_missing_content(&mut context["messages"]) => self.run(&context)?,
            outcome => outcome?,
        };
        match begun {
            Some(content) => cut_at_mark(&text, content),
            None => Ok(text),
        }
    }

    /// What transformers renders for these variables, among which is `messages`. Nothing is reshaped.
    pub fn render_json(&self, variables: JsonObject) -> Result<String, String> {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), serde_json::Value::Null)));
        context.extend(variables);
        self.run(&context)
    }

    pub fn run(&self, context: &JsonObject) -> Result<String, String> {
        let template = self.environment.get_template(NAME).expect("it was added under this name");
        let mut text = BoundedText::default();
        match template.render_captured_to(Value::from(Serde(context)), &mut text).map(drop) {
            Ok(()) => Ok(String::from_utf8_lossy(&text.0).into_owned()),
            Err(error) => Err(match error.kind() {
                ErrorKind::OutOfFuel => "the chat template takes too many steps. Send fewer messages".to_owned(),
                ErrorKind::WriteFailure => format!("the chat template writes more than {MAX_TEXT_BYTES} bytes"),
                _ => error.to_string(),
            }),
        }
    }
}

/// OpenAI's clients send a call with no content, which many templates cannot take. Says whether there was one.
fn fill_missing_content(messages: &mut serde_json::Value) -> bool {
    let lacking = messages.as_array_mut().into_iter().flatten().filter(|message| message["content"].is_null());
    lacking.map(|message| message["content"] = "".into()).count() > 0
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
