//! The part of a chat request that decides the prompt.

use schemars::JsonSchema;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::tools::ToolFields;
use crate::{
    api::{ApiError, body::fields, shapes},
    chat::{Conversation, Fields},
    engine::Error,
};

/// What transformers takes as arguments of its own, and not as variables.
const RESERVED: [&str; 5] = ["messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"];

#[derive(Deserialize, JsonSchema)]
pub struct PromptFields {
    /// A last one from the assistant is continued.
    #[schemars(with = "Vec<shapes::Message>", length(min = 1))]
    messages: Vec<Fields>,
    /// Variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Option<Fields>,
    #[schemars(skip)]
    functions: Option<Vec<IgnoredAny>>,
    #[schemars(skip)]
    chat_template: Option<IgnoredAny>,
    #[schemars(skip)]
    reasoning_effort: Option<IgnoredAny>,
}

pub fn conversation(body: &Value) -> Result<Conversation, ApiError> {
    let given: PromptFields = fields(body)?;
    Error::refuse_any([("chat_template", given.chat_template.is_some())])?;
    if given.functions.is_some_and(|functions| !functions.is_empty()) {
        return Err(Error::replaced("functions", "tools").into());
    }
    if given.reasoning_effort.is_some() {
        return Err(Error::replaced("reasoning_effort", "chat_template_kwargs").into());
    }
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
    Ok(Conversation { messages, variables, offer: fields::<ToolFields>(body)?.offer()? })
}

/// Leaves a message as templates expect it: with no nulls, and with its content as one string.
fn tidy(message: &mut Fields) -> Result<(), String> {
    message.retain(|_, value| !value.is_null());
    if message.contains_key("function_call") {
        return Err("`function_call` is not supported. Use `tool_calls`".to_owned());
    }
    if !message.get("role").is_some_and(Value::is_string) {
        return Err("`role` must be a string".to_owned());
    }
    match message.get_mut("tool_calls") {
        None => {}
        Some(Value::Array(calls)) if calls.is_empty() => drop(message.shift_remove("tool_calls")),
        Some(Value::Array(calls)) => calls.iter_mut().try_for_each(tidy_call)?,
        Some(_) => return Err("`tool_calls` must be a list".to_owned()),
    }
    match message.get("content") {
        Some(Value::String(_)) => {}
        None if !message.contains_key("tool_calls") => drop(message.insert("content".to_owned(), "".into())),
        None => {}
        Some(Value::Array(parts)) => {
            let text: String = parts.iter().map(text_of_part).collect::<Result<_, _>>()?;
            message["content"] = text.into();
        }
        Some(_) => return Err("`content` must be a string or a list of parts".to_owned()),
    }
    Ok(())
}

/// Clients send arguments as a string of JSON, and templates expect the object. One that was cut off stays a string.
fn tidy_call(call: &mut Value) -> Result<(), String> {
    let function = call.get_mut("function").and_then(Value::as_object_mut);
    let function = function.filter(|function| function.get("name").is_some_and(Value::is_string));
    let arguments = function.ok_or("each of `tool_calls` must have `function.name`")?.entry("arguments");
    let arguments = arguments.or_insert(Value::Null);
    if arguments.is_null() || arguments == "" {
        *arguments = Fields::new().into();
    } else if let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str::<Fields>) {
        *arguments = object.into();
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
