//! The part of a chat request that decides the prompt.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::tools::ToolFields;
use crate::{
    api::{ApiError, body::fields, shapes, unsupported::thinking_switches},
    chat::{Content, Conversation, Ending, JsonObject, Message, REASONING_NAMES, Reasoning, Role, ToolCall},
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
    messages: Vec<JsonObject>,
    /// Variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Option<JsonObject>,
    /// The template's variable of this name.
    enable_thinking: Option<bool>,
    /// Sources for the answer, if the template takes them.
    documents: Option<Vec<JsonObject>>,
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
    let read = |(index, fields)| message(fields).map_err(|problem| format!("item {index}: {problem}"));
    let messages: Result<Vec<_>, _> = given.messages.into_iter().enumerate().map(read).collect();
    let messages = messages.map_err(|problem| Error::invalid("messages", problem))?;
    let last = messages.last().ok_or_else(|| Error::invalid("messages", "must hold at least one message"))?;
    let is_begun = last.role == Role::Assistant && last.tool_calls.is_empty();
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
    let tool_config = fields::<ToolFields>(body)?.tool_config()?;
    Ok(Conversation { messages, ending, variables, tool_config, reasoning: Reasoning::default() })
}

fn count(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count).sum::<usize>(),
        _ => 1,
    }
}

/// A null is as good as no field.
fn message(mut extra: JsonObject) -> Result<Message, String> {
    extra.retain(|_, value| !value.is_null());
    if extra.contains_key("function_call") {
        return Err("`function_call` is not supported. Use `tool_calls`".to_owned());
    }
    let role = Role::named(take_text(&mut extra, "role").ok_or("`role` must be a string")?);
    let tool_calls: Vec<_> = match take(&mut extra, "tool_calls") {
        None => Vec::new(),
        Some(Value::Array(calls)) => calls
            .into_iter()
            .map(tool_call)
            .collect::<Option<_>>()
            .ok_or("each of `tool_calls` must have `function.name`")?,
        Some(_) => return Err("`tool_calls` must be a list".to_owned()),
    };
    let content = match take(&mut extra, "content") {
        None if tool_calls.is_empty() => Content::Text(String::new()),
        None => Content::Null,
        Some(Value::String(text)) => Content::Text(text),
        Some(Value::Array(parts)) => {
            Content::Parts(parts.iter().map(|part| text_of_part(part).map(String::from)).collect::<Result<_, _>>()?)
        }
        Some(_) => return Err("`content` must be a string or a list of parts".to_owned()),
    };
    let reasoning = REASONING_NAMES.into_iter().find(|name| extra.contains_key(*name));
    let reasoning = reasoning.and_then(|name| take_text(&mut extra, name));
    // That is the order anyway, and a long chat takes a third of the memory without the marks.
    if extra.keys().eq(["role", "content"]) {
        extra = JsonObject::new();
    }
    Ok(Message { role, content, reasoning, tool_calls, tool_call_id: take(&mut extra, "tool_call_id"), extra })
}

fn tool_call(call: Value) -> Option<ToolCall> {
    let Value::Object(mut extra) = call else { return None };
    let Value::Object(mut function_extra) = take(&mut extra, "function")? else { return None };
    let name = take_text(&mut function_extra, "name")?;
    let call = ToolCall::new(take(&mut extra, "id"), name, take(&mut function_extra, "arguments").unwrap_or_default());
    Some(ToolCall { extra, function_extra, ..call })
}

/// Leaves a null, which keeps the field's position.
fn take(fields: &mut JsonObject, name: &str) -> Option<Value> {
    fields.get_mut(name).map(Value::take)
}

fn take_text(fields: &mut JsonObject, name: &str) -> Option<String> {
    String::deserialize(fields.get_mut(name).filter(|value| value.is_string())?.take()).ok()
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("text") | None, _) => Err("a part of `content` must have a `type` and a `text`".to_owned()),
        (Some(kind), _) => Err(format!("a part of type `{kind}` is not supported. Send only text")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_gets_unknown_fields_and_the_order_of_all() {
        let call = r#"{"function":{"x":null,"arguments":{"b":1,"a":2},"name":"f"},"type":"function","id":7}"#;
        let sent = format!(r#"{{"z":[1],"tool_calls":[{call}],"content":"hi","name":"n","role":"critic"}}"#);
        assert_eq!(Value::from(message(serde_json::from_str(&sent).unwrap()).unwrap()).to_string(), sent);
    }
}
