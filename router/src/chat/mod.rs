//! Chat templates, rendered as transformers renders them.

mod files;
mod json;
mod python;

use std::{io, path::Path};

use minijinja::{Environment, ErrorKind, Value, value::Serde};
use serde_json::Map;

/// One unit is an instruction, or 64 bytes of a new value. So this bounds both time and memory.
const FUEL: u64 = 5_000_000;
const MAX_TEXT_BYTES: usize = 16 << 20;
const NAME: &str = "chat_template";
/// Marks the end of a message that is to be continued. Its space shows whether the template trims.
const MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub type Fields = Map<String, serde_json::Value>;

#[derive(Debug)]
pub struct Conversation {
    /// Each has a `role`, and its `content`, if any, is a string. A last one from the assistant is continued.
    pub messages: Vec<Fields>,
    /// More variables for the template.
    pub variables: Fields,
}

/// A model's template, or the reason why it has none that works.
pub struct Template(Result<Compiled, String>);

struct Compiled {
    environment: Environment<'static>,
    special_tokens: Fields,
    knows_developer: bool,
}

impl Template {
    /// Reads the files beside a `tokenizer.json`.
    pub fn load(folder: &Path) -> Self {
        Self(files::read(folder).and_then(Compiled::new))
    }

    /// Why every chat will be refused.
    pub fn fault(&self) -> Option<&str> {
        self.0.as_ref().err().map(String::as_str)
    }

    /// The prompt, with all the special tokens that it needs. Call it off the I/O threads.
    pub fn render(&self, conversation: Conversation) -> Result<String, String> {
        self.0.as_ref()?.render(conversation)
    }
}

impl Compiled {
    fn new(files::Source { file, text, special_tokens }: files::Source) -> Result<Self, String> {
        let mut environment = python::environment();
        environment.set_fuel(Some(FUEL));
        environment
            .add_template_owned(NAME, python::adapt_source(&text))
            .map_err(|error| format!("the chat template in {file} does not compile: {error}. Correct it"))?;
        let knows_developer = text.contains("'developer'") || text.contains("\"developer\"");
        Ok(Self { environment, special_tokens, knows_developer })
    }

    fn render(&self, Conversation { mut messages, variables }: Conversation) -> Result<String, String> {
        for message in &mut messages {
            if message["role"] == "developer" && !self.knows_developer {
                message["role"] = "system".into();
            }
            alias_reasoning(message);
        }
        let mut unfinished = None;
        if let Some(last) = messages.last_mut().filter(|last| last["role"] == "assistant") {
            let content = last.get("content").and_then(|content| content.as_str()).unwrap_or_default().to_owned();
            last.insert("content".to_owned(), format!("{content}{MARK}").into());
            unfinished = Some(content);
        }
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), serde_json::Value::Null)));
        context.extend(variables);
        context.insert("messages".to_owned(), messages.into());
        context.insert("add_generation_prompt".to_owned(), unfinished.is_none().into());
        let text = self.run(&context)?;
        match unfinished {
            Some(content) => cut_at_mark(&text, &content),
            None => Ok(text),
        }
    }

    fn run(&self, context: &Fields) -> Result<String, String> {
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

/// Templates read earlier reasoning under different names.
fn alias_reasoning(message: &mut Fields) {
    let names = ["reasoning_content", "thinking", "reasoning"];
    if let Some(reasoning) = names.iter().find_map(|name| message.get(*name)).cloned() {
        let thinking = message.get("thinking").unwrap_or(&reasoning).clone();
        message.shift_insert(0, "thinking".to_owned(), thinking);
        message.insert("reasoning_content".to_owned(), reasoning);
    }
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
