//! Builds messages for the APIs that list an assistant's thinking, words and calls one by one.

use std::mem;

use crate::chat::{Content, Message, NOT_TEXT, Piece, Role, ToolCall};

/// Goes between the texts that make up one message.
pub const GAP: &str = "\n\n";

/// What the assistant says without a break becomes one message, as its template would have written it.
#[derive(Default)]
pub struct Turns(pub Vec<Message>);

impl Turns {
    /// The error continues a sentence that names a part.
    pub fn say(&mut self, role: Role, pieces: Vec<Piece>) -> Result<(), String> {
        match (role, content(pieces)) {
            (Role::Assistant, Content::Text(text)) if text.is_empty() => {}
            (Role::Assistant, Content::Text(text)) => self.assistant().append(GAP, &text),
            (Role::Assistant, _) => return Err("is an image, which the assistant cannot have sent".to_owned()),
            (role, content) => self.0.push(Message { content, ..Message::new(role, "") }),
        }
        Ok(())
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

    pub fn result(&mut self, call_id: Option<String>, pieces: Vec<Piece>) {
        let (tool_call_id, content) = (call_id.map(Into::into), content(pieces));
        self.0.push(Message { tool_call_id, content, ..Message::new(Role::Tool, "") });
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

/// Texts that follow each other become one.
fn content(pieces: Vec<Piece>) -> Content {
    let mut joined = Vec::new();
    for piece in pieces {
        match (joined.last_mut(), piece) {
            (Some(Piece::Text(text)), Piece::Text(more)) => text.extend([GAP, &more]),
            (_, piece) => joined.push(piece),
        }
    }
    match &mut joined[..] {
        [] => Content::Text(String::new()),
        [Piece::Text(text)] => Content::Text(mem::take(text)),
        _ => Content::Parts(joined),
    }
}

/// For a part of a tool's result, which may be a file that no model can be shown.
pub fn or_note(piece: Option<Piece>) -> Piece {
    piece.unwrap_or_else(|| Piece::Text(NOT_TEXT.to_owned()))
}
