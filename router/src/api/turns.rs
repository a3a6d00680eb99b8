//! Builds messages for the APIs that list an assistant's thinking, words and calls one by one.

use crate::chat::{Content, Message, Role, ToolCall};

/// Goes between the texts that make up one message.
pub const GAP: &str = "\n\n";
/// The model has asked for it, so the model is told. A refusal would fail every later turn too.
const NOT_TEXT: &str = "[Left out: an image or a file. Only text can be shown here.]";

/// What the assistant says without a break becomes one message, as its template would have written it.
#[derive(Default)]
pub struct Turns(pub Vec<Message>);

impl Turns {
    pub fn say(&mut self, role: Role, text: &str) {
        match role {
            Role::Assistant if text.is_empty() => {}
            Role::Assistant => self.assistant().append(GAP, text),
            role => self.0.push(Message::new(role, text)),
        }
    }

    pub fn think(&mut self, text: &str) {
        if !text.is_empty() {
            let reasoning = self.assistant().reasoning.get_or_insert_default();
            reasoning.extend([if reasoning.is_empty() { "" } else { GAP }, text]);
        }
    }

    pub fn call(&mut self, call: ToolCall) {
        self.assistant().tool_calls.push(call);
    }

    pub fn result(&mut self, call_id: Option<String>, text: String) {
        self.0.push(Message { tool_call_id: call_id.map(Into::into), ..Message::new(Role::Tool, text) });
    }

    pub fn finish(mut self) -> Vec<Message> {
        for message in self.0.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
            if message.text().is_empty() {
                message.content = Content::Null;
            }
        }
        self.0
    }

    fn assistant(&mut self) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != Role::Assistant) {
            self.0.push(Message::new(Role::Assistant, ""));
        }
        self.0.last_mut().expect("there is one now")
    }
}

/// The text of a tool's result, some of whose parts may be no text.
pub fn result_text(parts: impl Iterator<Item = Option<String>>) -> String {
    parts.map(|part| part.unwrap_or_else(|| NOT_TEXT.to_owned())).collect::<Vec<_>>().join(GAP)
}

/// Continues a sentence that names the part.
pub fn not_text(kind: &str) -> String {
    format!("has the type `{kind}`, which is not supported. Send only text")
}
