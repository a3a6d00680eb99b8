//! What decides a chat's prompt besides its messages and tools. Every API for chats takes these fields.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{
    ApiError,
    body::fields,
    reasoning::{self, ReasoningFields},
};
use crate::{
    chat::{Conversation, Ending, JsonObject, Message, Role, ToolConfig},
    engine::Error,
};

/// What transformers takes as arguments of its own, and not as variables.
const RESERVED: [&str; 5] = ["messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"];

/// A chat is copied several times on its way through the template, at some hundred bytes a value.
pub const MAX_VALUES: usize = 131_072;

#[derive(JsonSchema)]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct TemplateFields {
    #[serde(flatten)]
    arguments: Arguments,
    #[serde(flatten)]
    reasoning: ReasoningFields,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// Variables for the chat template.
    chat_template_kwargs: Option<JsonObject>,
    /// Sources for the answer, if the template takes them.
    documents: Option<Vec<JsonObject>>,
    /// Whether the prompt ends by opening a new turn of the assistant.
    add_generation_prompt: Option<bool>,
    /// Whether the prompt ends inside the last message.
    continue_final_message: Option<bool>,
}

/// Call it before the messages, which are in `field`, are read. Returns the number of values.
pub fn check_size(body: &Value, field: &'static str) -> Result<usize, Error> {
    let names = [field, "system", "tools", "documents", "chat_template_kwargs"];
    let values: usize = names.iter().filter_map(|name| body.get(name)).map(count_values).sum();
    if values > MAX_VALUES {
        let problem =
            format!("must have at most {MAX_VALUES} JSON values, with the tools and variables. Given: {values}");
        return Err(Error::invalid(field, problem));
    }
    Ok(values)
}

pub fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}

/// For an API in which the model continues a last message from the assistant.
pub fn prefill_ending(messages: &[Message]) -> Ending {
    let is_begun = messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    if is_begun { Ending::Open } else { Ending::NewTurn }
}

/// `usual_ending` holds unless the body asks for another.
pub fn read(
    body: &Value,
    field: &'static str,
    messages: Vec<Message>,
    usual_ending: Ending,
    tool_config: Option<ToolConfig>,
) -> Result<Conversation, ApiError> {
    if messages.is_empty() {
        return Err(Error::invalid(field, "must hold at least one message").into());
    }
    let given: Arguments = fields(body)?;
    let mut variables = given.chat_template_kwargs.unwrap_or_default();
    if let Some(name) = RESERVED.iter().find(|name| variables.contains_key(**name)) {
        return Err(Error::invalid("chat_template_kwargs", format!("cannot set `{name}`. Leave it out")).into());
    }
    if let Some(documents) = given.documents.map(Value::from)
        && *variables.entry("documents").or_insert_with(|| documents.clone()) != documents
    {
        return Err(Error::repeated("documents").into());
    }
    let ending = match (given.continue_final_message, given.add_generation_prompt) {
        (Some(true), Some(true)) => {
            let problem = "cannot go with `add_generation_prompt`. Set one of them to false";
            return Err(Error::invalid("continue_final_message", problem).into());
        }
        (Some(true), _) => Ending::Open,
        (None, None) => usual_ending,
        (_, Some(false)) => Ending::Closed,
        _ => Ending::NewTurn,
    };
    let reasoning = reasoning::read(body, variables.get("enable_thinking").and_then(Value::as_bool))?;
    Ok(Conversation { messages, ending, variables, tool_config, reasoning })
}
