//! The part of a chat request that decides the prompt.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::tools::ToolFields;
use crate::{
    api::{ApiError, body::fields, conversation, shapes},
    chat::{Content, Conversation, JsonObject, Message, Piece, REASONING_NAMES, Role, ToolCall},
    engine::Error,
};

#[derive(Deserialize, JsonSchema)]
pub struct PromptFields {
    /// By default, a last one from the assistant is continued.
    #[schemars(with = "Vec<shapes::Message>", length(min = 1))]
    messages: Vec<JsonObject>,
}

pub fn conversation(body: &Value) -> Result<Conversation, ApiError> {
    conversation::check_size(body, "messages")?;
    let given: PromptFields = fields(body)?;
    let read = |(index, fields)| message(fields).map_err(|problem| format!("item {index}: {problem}"));
    let messages: Result<Vec<_>, _> = given.messages.into_iter().enumerate().map(read).collect();
    let messages = messages.map_err(|problem| Error::invalid("messages", problem))?;
    let ending = conversation::prefill_ending(&messages);
    conversation::read(body, "messages", messages, ending, fields::<ToolFields>(body)?.tool_config()?)
}

/// A null is as good as no field.
fn message(mut extra: JsonObject) -> Result<Message, String> {
    extra.retain(|_, value| !value.is_null());
    if extra.contains_key("function_call") {
        return Err("`function_call` is not supported. Use `tool_calls`".to_owned());
    }
    // Ollama's spelling. No template shows these, so the model would answer without them.
    if extra.get("images").and_then(Value::as_array).is_some_and(|images| !images.is_empty()) {
        return Err("`images` is not supported. Put each into `content`, as a part of type `image_url`".to_owned());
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
        None => Content::Null,
        Some(Value::String(text)) => Content::Text(text),
        Some(Value::Array(parts)) => Content::Parts(parts.into_iter().map(piece).collect::<Result<_, _>>()?),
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

fn piece(mut part: Value) -> Result<Piece, String> {
    let kind = part["type"].as_str().map(String::from);
    let mut first_text = |pointers: &[&str]| {
        let pointer = pointers.iter().find(|pointer| part.pointer(pointer).is_some_and(Value::is_string))?;
        String::deserialize(part.pointer_mut(pointer)?.take()).ok()
    };
    let no_text = || "a part of `content` must have a `type` and a `text`".to_owned();
    match kind.ok_or_else(no_text)?.as_str() {
        "text" => first_text(&["/text"]).map(Piece::Text).ok_or_else(no_text),
        // The second is how transformers spells it.
        "image_url" | "image" => first_text(&["/image_url/url", "/image_url", "/url", "/image"])
            .map(Piece::Image)
            .ok_or_else(|| "an image must have its URL in `image_url.url`".to_owned()),
        kind => Err(format!("a part of type `{kind}` is not supported. Send only text and images")),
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
