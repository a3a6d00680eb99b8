//! Fits the calls of a history, and their results, to a template.

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    mem,
};

use rand::{
    SeedableRng,
    distr::{Alphanumeric, SampleString},
    rngs::StdRng,
};
use serde_json::{Value, json};

use super::repair::{Repair::*, Repairs, Speaker};
use crate::chat::{Content, Message, Role, ToolCall, format::Format, json};

/// Mistral's templates insist on ids of this many letters or digits.
const ID_LENGTH: usize = 9;
/// Without it, a model that was not trained on tools copies its own call from the history.
const AFTER_RESULT: &str = "\n\nIf that is enough, tell me the answer in a plain sentence, not in JSON.";

/// The id of a call that this number stands for.
pub fn call_id(number: u64) -> String {
    Alphanumeric.sample_string(&mut StdRng::seed_from_u64(number), ID_LENGTH)
}

/// The number of a message, and of one of its calls.
type CallIndex = (usize, usize);

/// For each message the call that it answers: the one with its id, or else the first that has no result yet.
fn answered_calls(messages: &[Message]) -> Vec<Option<CallIndex>> {
    let (mut by_id, mut waiting) = (HashMap::<String, VecDeque<CallIndex>>::new(), VecDeque::new());
    let mut answered = Vec::new();
    let key = |id: &Option<Value>| id.as_ref().map(Value::to_string);
    for (at, message) in messages.iter().enumerate() {
        if !message.tool_calls.is_empty() && at > 0 && messages[at - 1].role != Role::Assistant {
            (by_id, waiting) = Default::default();
        }
        for (number, call) in message.tool_calls.iter().enumerate() {
            by_id.entry(key(&call.id).unwrap_or_default()).or_default().push_back((at, number));
            waiting.push_back((at, number));
        }
        answered.push(match key(&message.tool_call_id) {
            _ if message.role != Role::Tool => None,
            Some(id) => [id, String::new()].iter().find_map(|id| by_id.get_mut(id)?.pop_front()),
            None => waiting.pop_front(),
        });
    }
    answered
}

/// Gives each call, and each result, the fields that the template needs. Results may become the user's words.
pub fn fit_fields(messages: &mut [Message], repairs: &Repairs, format: &Format) {
    let answered = answered_calls(messages);
    for (number, call) in messages.iter_mut().flat_map(|message| &mut message.tool_calls).enumerate() {
        call.id = fitted_id(call.id.take(), &call.name, number, repairs);
        if repairs.has(AddCallType) {
            call.extra.insert("type".to_owned(), "function".into());
        }
    }
    for (at, answered) in answered.into_iter().enumerate() {
        let call =
            answered.map(|(at, number)| &messages[at].tool_calls[number]).map(|it| (it.id.clone(), it.name.clone()));
        let result = &mut messages[at];
        if result.role != Role::Tool {
            continue;
        }
        if repairs.has(if call.is_some() { ResultsAsUser } else { OrphansAsUser }) {
            let advice = if call.is_some() && format.is_plain() { AFTER_RESULT } else { "" };
            let name = call.map_or_else(String::new, |(_, name)| format!(" {name}"));
            *result = Message::new(Role::User, format!("The function{name} returned: {}{advice}", result.text()));
            continue;
        }
        let (id, name) =
            call.unwrap_or_else(|| (fitted_id(result.tool_call_id.clone(), "", at, repairs), String::new()));
        if [AddIds, IdsAsText, NineLetterIds, NamesInIds].into_iter().any(|repair| repairs.has(repair)) {
            result.tool_call_id = id;
        }
        if repairs.has(NameResults) {
            result.extra.entry("name").or_insert(name.into());
        }
    }
}

fn fitted_id(id: Option<Value>, name: &str, number: usize, repairs: &Repairs) -> Option<Value> {
    let text = id.as_ref().and_then(Value::as_str);
    let is_short = |text: &str| text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    // A random id may spell a short name by chance, among its other letters.
    let has_name = |text: &str| {
        let stands_apart = |(before, after): (&str, &str)| {
            !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric)
        };
        text.match_indices(name).any(|(at, _)| stands_apart((&text[..at], &text[at + name.len()..])))
    };
    if repairs.has(NamesInIds) && !text.is_some_and(has_name) {
        Some(format!("functions.{name}:{number}").into())
    } else if repairs.has(NineLetterIds) && !text.is_some_and(is_short)
        || repairs.has(if id.is_some() { IdsAsText } else { AddIds }) && text.is_none()
    {
        let mut hasher = DefaultHasher::new();
        (id.map(|id| id.to_string()), number).hash(&mut hasher);
        Some(call_id(hasher.finish()).into())
    } else {
        id
    }
}

/// Gives each call a turn of its own, followed by its result.
pub fn one_in_each_turn(messages: Vec<Message>) -> Vec<Message> {
    let answered = answered_calls(&messages);
    let is_moved = |call: &CallIndex| call.1 + 1 < messages[call.0].tool_calls.len();
    let answered: Vec<_> = answered.iter().map(|call| call.filter(is_moved)).collect();
    let mut turns = Vec::new();
    for (at, (mut message, answered)) in messages.into_iter().zip(answered).enumerate() {
        let others = message.tool_calls.split_off(message.tool_calls.len().min(1));
        turns.push((answered.unwrap_or((at, 0)), message));
        turns.extend(others.into_iter().enumerate().map(|(number, call)| ((at, number + 1), calling(vec![call]))));
    }
    // The sort is stable, so a result stays behind its call.
    turns.sort_by_key(|(place, _)| *place);
    turns.into_iter().map(|(_, message)| message).collect()
}

pub fn calling(tool_calls: Vec<ToolCall>) -> Message {
    Message { content: Content::Null, tool_calls, ..Message::new(Role::Assistant, "") }
}

/// Moves the calls that the template would drop into the content, as the model would have written them.
pub fn write_as_text(messages: &mut [Message], repairs: &Repairs, format: &Format) {
    for message in messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
        if repairs.has(CallsAsText) || repairs.has(CallsBesideWordsAsText) && !message.text().is_empty() {
            let calls = format.write_calls(&mem::take(&mut message.tool_calls));
            message.append(if message.text().ends_with('\n') { "" } else { "\n" }, &calls);
            message.extra.shift_remove("tool_calls");
        }
    }
}

/// Takes the words beside calls to where the template shows them.
pub fn move_words(messages: Vec<Message>, repairs: &Repairs) -> Vec<Message> {
    let last_answer = messages.iter().rposition(|message| Speaker::of(message) == Speaker::Answer);
    let mut moved = Vec::new();
    for (at, mut message) in messages.into_iter().enumerate() {
        if !message.tool_calls.is_empty() && !message.text().is_empty() {
            if repairs.has(WordsBeforeCalls) || repairs.has(WordsBeforeEarlierCalls) && Some(at) < last_answer {
                let content = mem::replace(&mut message.content, Content::Null);
                moved.push(Message { content, ..Message::new(Role::Assistant, "") });
            } else if let Some(thinking) =
                message.reasoning.take_if(|it| repairs.has(WordsIntoThinking) && !it.is_empty())
            {
                message.reasoning = Some(format!("{thinking}\n\n{}", message.text()));
                message.content = Content::Null;
            }
        }
        moved.push(message);
    }
    moved
}

pub fn fit_arguments(call: &mut ToolCall, repairs: &Repairs) {
    // Escapes are the work of a client's JSON library. The model wrote the letters themselves.
    let sent = call.arguments_text.take().filter(|text| !text.contains("\\u") || repairs.has(ArgumentsAsText));
    if !call.arguments.is_object() && repairs.has(WrapArguments) {
        call.arguments = json!({"arguments": call.arguments.take()});
    } else if let Some(sent) = sent.filter(|_| repairs.has(ArgumentsAsText) || repairs.has(ArgumentsAsSent)) {
        call.arguments = sent.into();
    }
    if repairs.has(ArgumentsAsText) && !call.arguments.is_string() {
        call.arguments = json::line(&call.arguments).into();
    }
}
