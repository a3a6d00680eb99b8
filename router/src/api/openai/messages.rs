//! The part of a chat request that decides the prompt.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::tools::ToolFields;
use crate::{
    api::{ApiError, body::fields, shapes, unsupported::thinking_switches},
    chat::{Conversation, Ending, Fields},
    engine::Error,
};

/// What transformers takes as arguments of its own, and not as variables.
const RESERVED: [&str; 5] = ["messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"];

/// A chat is copied several times on its way through the template, at some hundred bytes a value.
const MAX_VALUES: usize = 131_072;

#[derive(Deserialize, JsonSchema)]
pub struct PromptFields {
    /// By default, a last one from the assistant is continued.
    #[schemars(with = "Vec<shapes::Message>", length(min = 1))]
    messages: Vec<Fields>,
    /// Variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Option<Fields>,
    /// The template's variable of this name.
    enable_thinking: Option<bool>,
    /// Sources for the answer, if the template takes them.
    documents: Option<Vec<Fields>>,
    /// Whether the prompt ends by opening a new turn of the assistant.
    add_generation_prompt: Option<bool>,
    /// Whether the prompt ends inside the last message.
    continue_final_message: Option<bool>,
}

pub fn conversation(body: &Value) -> Result<Conversation, ApiError> {
    let values: usize =
        ["messages", "tools", "documents", "chat_template_kwargs"].iter().map(|name| count(&body[name])).sum();
    if values > MAX_VALUES {
        let problem =
            format!("must have at most {MAX_VALUES} JSON values, with the tools and variables. Given: {values}");
        return Err(Error::invalid("messages", problem).into());
    }
    let given: PromptFields = fields(body)?;
    let mut variables = given.chat_template_kwargs.unwrap_or_default();
    let switches =
        thinking_switches(body)?.into_iter().chain(given.enable_thinking.map(|is_on| ("enable_thinking", is_on)));
    let switches = switches.map(|(field, is_on)| (field, "enable_thinking", Value::from(is_on)));
    for (field, name, value) in switches.chain(given.documents.map(|all| ("documents", "documents", all.into()))) {
        if *variables.entry(name).or_insert_with(|| value.clone()) != value {
            return Err(Error::invalid(field, "has another value elsewhere in the request. Leave one out").into());
        }
    }
    if let Some(name) = RESERVED.iter().find(|name| variables.contains_key(**name)) {
        return Err(Error::invalid("chat_template_kwargs", format!("cannot set `{name}`. Leave it out")).into());
    }
    let mut messages = given.messages;
    if messages.is_empty() {
        return Err(Error::invalid("messages", "must hold at least one message").into());
    }
    for (index, message) in messages.iter_mut().enumerate() {
        normalize(message).map_err(|problem| Error::invalid("messages", format!("item {index}: {problem}")))?;
    }
    let is_begun = messages.last().is_some_and(|last| last["role"] == "assistant" && !last.contains_key("tool_calls"));
    let ending = match (given.continue_final_message, given.add_generation_prompt) {
        (Some(true), Some(true)) => {
            let problem = "cannot go with `add_generation_prompt`. Set one of them to false";
            return Err(Error::invalid("continue_final_message", problem).into());
        }
        (Some(true), _) => Ending::Open,
        (None, None) if is_begun => Ending::Open,
        (_, Some(false)) => Ending::Closed,
        _ => Ending::NewTurn,
    };
    Ok(Conversation { messages, ending, variables, tool_config: fields::<ToolFields>(body)?.tool_config()? })
}

fn count(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count).sum::<usize>(),
        _ => 1,
    }
}

/// Leaves a message as templates expect it: with no nulls, and with its content as one string.
fn normalize(message: &mut Fields) -> Result<(), String> {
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
        Some(Value::Array(calls)) => calls.iter_mut().try_for_each(normalize_call)?,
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
fn normalize_call(call: &mut Value) -> Result<(), String> {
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
