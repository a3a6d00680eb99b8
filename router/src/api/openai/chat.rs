//! `/v1/chat/completions`.

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    options::{self, Delivery, Options},
    reply::Writer,
};
use crate::{
    api::{ApiError, body::fields},
    chat::{Conversation, Fields},
    engine::{Dialect, Error, Generation, Output, Prompt, Request},
    text::Token,
};

const DIALECT: Dialect = Dialect { prompt: "messages", top_n: "top_logprobs", ..options::DIALECT };
const NEWER_DIALECT: Dialect = Dialect { max_new_tokens: "max_completion_tokens", ..DIALECT };
/// What transformers takes as arguments of its own, and not as variables.
const RESERVED: [&str; 5] = ["messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"];

/// All that decides the prompt.
#[derive(Deserialize)]
struct PromptFields {
    messages: Vec<Fields>,
    chat_template_kwargs: Option<Fields>,
    tools: Option<Vec<IgnoredAny>>,
    functions: Option<Vec<IgnoredAny>>,
    tool_choice: Option<Value>,
    chat_template: Option<IgnoredAny>,
    reasoning_effort: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct OutputFields {
    max_completion_tokens: Option<i64>,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
}

pub fn translate(body: &Value) -> Result<(Request, Delivery, MessageWriter), ApiError> {
    let given: OutputFields = fields(body)?;
    let wants_logprobs = given.logprobs == Some(true);
    if !wants_logprobs && given.top_logprobs.is_some_and(|count| count != 0) {
        return Err(Error::invalid("top_logprobs", "needs `logprobs` to be true").into());
    }
    let dialect = if given.max_completion_tokens.is_some() { &NEWER_DIALECT } else { &DIALECT };
    let (mut request, delivery) = fields::<Options>(body)?.translate(dialect, vec![prompt(body)?])?;
    request.max_new_tokens = given.max_completion_tokens.or(request.max_new_tokens);
    request.sampling.top_n = given.top_logprobs;
    Ok((request, delivery, MessageWriter { wants_logprobs, role: Some("assistant") }))
}

pub fn prompt(body: &Value) -> Result<Prompt, ApiError> {
    let given: PromptFields = fields(body)?;
    Error::refuse_any([
        ("tools", given.tools.is_some_and(|tools| !tools.is_empty())),
        ("functions", given.functions.is_some_and(|functions| !functions.is_empty())),
        ("tool_choice", given.tool_choice.is_some_and(|choice| choice != "none" && choice != "auto")),
        ("chat_template", given.chat_template.is_some()),
        ("reasoning_effort", given.reasoning_effort.is_some()),
    ])?;
    let variables = given.chat_template_kwargs.unwrap_or_default();
    if let Some(name) = RESERVED.iter().find(|name| variables.contains_key(**name)) {
        return Err(Error::invalid("chat_template_kwargs", format!("cannot set `{name}`. Leave it out")).into());
    }
    let mut messages = given.messages;
    if messages.is_empty() {
        return Err(Error::invalid("messages", "must hold at least one message").into());
    }
    for (index, message) in messages.iter_mut().enumerate() {
        tidy(message).map_err(|problem| Error::invalid("messages", format!("item {index}: {problem}")))?;
    }
    Ok(Prompt::Chat(Conversation { messages, variables }))
}

/// Leaves a message as templates expect it: with no nulls, and with its content as one string.
fn tidy(message: &mut Fields) -> Result<(), String> {
    message.retain(|_, value| !value.is_null());
    for name in ["tool_calls", "function_call"] {
        if message.shift_remove(name).is_some_and(|calls| calls != Value::Array(Vec::new())) {
            return Err(format!("`{name}` is not supported. Leave it out"));
        }
    }
    if !message.get("role").is_some_and(Value::is_string) {
        return Err("`role` must be a string".to_owned());
    }
    match message.get("content") {
        None | Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let text: String = parts.iter().map(text_of_part).collect::<Result<_, _>>()?;
            message["content"] = text.into();
        }
        Some(_) => return Err("`content` must be a string or a list of parts".to_owned()),
    }
    Ok(())
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("text") | None, _) => Err("a part of `content` must have a `type` and a `text`".to_owned()),
        (Some(kind), _) => Err(format!("a part of type `{kind}` is not supported. Send only text")),
    }
}

#[derive(Clone)]
pub struct MessageWriter {
    wants_logprobs: bool,
    /// Taken when it has been written, since clients join the strings of all deltas.
    role: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Content {
    Whole { message: Message, logprobs: Option<Logprobs> },
    Chunk { delta: Message, logprobs: Option<Logprobs> },
}

#[derive(Serialize)]
pub struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

#[derive(Serialize)]
pub struct Logprobs {
    content: Vec<Position>,
}

#[derive(Serialize)]
struct Position {
    #[serde(flatten)]
    chosen: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Serialize)]
struct Candidate {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl Writer for MessageWriter {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Content = Content;

    fn write(&mut self, generation: &Generation, outputs: &[Output], is_chunk: bool) -> Content {
        let candidate = |token: &Token, logprob: f32| Candidate {
            token: token.text.clone(),
            logprob,
            bytes: generation.bytes_of(token.id).to_vec(),
        };
        let positions = outputs.iter().filter(|output| !output.token.special).map(|output| Position {
            chosen: candidate(&output.token, output.logprob),
            top_logprobs: output.top.iter().map(|(token, logprob)| candidate(token, *logprob)).collect(),
        });
        let logprobs = self.wants_logprobs.then(|| Logprobs { content: positions.collect() });
        let content = outputs.iter().map(|output| output.text.as_str()).collect();
        let message = Message { role: self.role.take(), content };
        if is_chunk { Content::Chunk { delta: message, logprobs } } else { Content::Whole { message, logprobs } }
    }
}
