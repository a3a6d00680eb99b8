//! Fits a conversation's tools and earlier calls to what its template can show.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    mem,
};

use rand::{
    SeedableRng,
    distr::{Alphanumeric, SampleString},
    rngs::StdRng,
};
use serde_json::{Value, json};

use super::{Message, Role, ToolCall, format::Format, json};

/// Mistral's templates insist on ids of this many letters or digits.
const ID_LENGTH: usize = 9;

const HOW_TO_CALL: &str = "To call a function, answer with nothing but a line of JSON for each call: \
    {\"name\": \"the function's name\", \"arguments\": {its arguments}}. If no function is needed, answer in words.";

/// The id of a call that this number stands for.
pub fn call_id(number: u64) -> String {
    Alphanumeric.sample_string(&mut StdRng::seed_from_u64(number), ID_LENGTH)
}

/// Replaces the ids that another server made. Equal ones stay equal.
pub fn shorten_ids(message: &mut Message) {
    let shorten = |id: &mut Value| {
        let is_fit = |text: &str| text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !id.as_str().is_some_and(is_fit) {
            let mut hasher = DefaultHasher::new();
            id.to_string().hash(&mut hasher);
            *id = call_id(hasher.finish()).into();
        }
    };
    let calls = message.tool_calls.iter_mut().flat_map(|call| &mut call.id);
    calls.chain(&mut message.tool_call_id).for_each(shorten);
}

/// For a template that knows nothing of tools: calls become the assistant's words, and results the user's.
pub fn spell_out_calls(messages: Vec<Message>, format: &Format) -> Vec<Message> {
    let mut spelled: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        if !message.tool_calls.is_empty() {
            let calls = format.write_calls(&mem::take(&mut message.tool_calls));
            message.append("\n", &calls);
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message.role = Role::User;
            message.text_mut().insert_str(0, "The function returned: ");
        }
        // Many templates demand that roles alternate.
        match spelled.last_mut().filter(|_| follows_result && message.role == Role::User) {
            Some(last) => last.append("\n", &message.text()),
            None => spelled.push(message),
        }
        follows_result = is_result;
    }
    spelled
}

/// Lists the tools in the first message, since not every template has a system role.
pub fn describe_tools(messages: &mut [Message], tools: &[Value], format: &Format) {
    let lines: Vec<_> = tools.iter().map(|tool| json::line(&tool["function"])).collect();
    let example = format.write_calls(&[ToolCall::new(None, "function_name", json!({"argument_name": "value"}))]);
    let own = format!("To call a function, write:\n{example}\nIf no function is needed, answer in words.");
    let how = if format.is_plain() { HOW_TO_CALL } else { &own };
    let text = format!("You can call these functions:\n{}\n{how}", lines.join("\n"));
    if let Some(first) = messages.first_mut() {
        first.text_mut().insert_str(0, &format!("{text}\n\n"));
    }
}
