//! Fits a conversation's tools and earlier calls to what its template can show.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::{Fields, json};

/// Mistral's templates insist on ids of this many letters or digits.
const ID_LENGTH: usize = 9;
const ALPHABET: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

const HOW_TO_CALL: &str = "To call a function, answer with nothing but a line of JSON for each call: \
    {\"name\": \"the function's name\", \"arguments\": {its arguments}}. If no function is needed, answer in words.";

/// The id of a call that this number stands for.
pub fn call_id(number: u64) -> String {
    let digits = std::iter::successors(Some(number), |rest| Some(rest / ALPHABET.len() as u64));
    digits.take(ID_LENGTH).map(|rest| char::from(ALPHABET[rest as usize % ALPHABET.len()])).collect()
}

/// Replaces the ids that another server made. Equal ones stay equal.
pub fn shorten_ids(message: &mut Fields) {
    let shorten = |id: &mut Value| {
        let is_fit = |text: &str| text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !id.as_str().is_some_and(is_fit) {
            let mut hasher = DefaultHasher::new();
            id.to_string().hash(&mut hasher);
            *id = call_id(hasher.finish()).into();
        }
    };
    message.get_mut("tool_call_id").map(shorten);
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    calls.into_iter().flatten().filter_map(|call| call.get_mut("id")).for_each(shorten);
}

/// For a template that knows nothing of tools: calls become the assistant's words, and results the user's.
pub fn spell_out_calls(messages: Vec<Fields>) -> Vec<Fields> {
    let mut spelled: Vec<Fields> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        for call in message.shift_remove("tool_calls").as_ref().and_then(Value::as_array).into_iter().flatten() {
            let function = &call["function"];
            append(
                &mut message,
                &json::line(&json!({"name": function["name"], "arguments": function["arguments"]})),
                "\n",
            );
        }
        let is_result = message["role"] == "tool";
        if is_result {
            message["role"] = "user".into();
            message.insert("content".to_owned(), format!("The function returned: {}", content(&message)).into());
        }
        // Many templates demand that roles alternate.
        match spelled.last_mut().filter(|_| follows_result && message["role"] == "user") {
            Some(last) => append(last, content(&message), "\n"),
            None => spelled.push(message),
        }
        follows_result = is_result;
    }
    spelled
}

/// Lists the tools in the first message, since not every template has a system role.
pub fn describe_tools(messages: &mut [Fields], tools: &[Value]) {
    let lines: Vec<_> = tools.iter().map(|tool| json::line(&tool["function"])).collect();
    let text = format!("You can call these functions:\n{}\n{HOW_TO_CALL}", lines.join("\n"));
    if let Some(first) = messages.first_mut() {
        first.insert("content".to_owned(), format!("{text}\n\n{}", content(first)).into());
    }
}

pub fn append(message: &mut Fields, text: &str, gap: &str) {
    let before = content(message);
    let joined = if before.is_empty() { text.to_owned() } else { format!("{before}{gap}{text}") };
    message.insert("content".to_owned(), joined.into());
}

pub fn content(message: &Fields) -> &str {
    message.get("content").and_then(Value::as_str).unwrap_or_default()
}
