//! Escapes the control tokens in a conversation, so that only the template can begin or end a turn.

use std::mem;

use serde_json::Value;

use super::{Conversation, Fields, answer::MARKERS};
use crate::text::ControlTokens;

impl Conversation {
    pub fn escape(&mut self, control: &ControlTokens) {
        for message in &mut self.messages {
            // The model writes the tags of thinking and of calls itself, and a system prompt may teach them.
            let may_tag = matches!(message["role"].as_str(), Some("assistant" | "system" | "developer"));
            escape_fields(message, control, if may_tag { &MARKERS } else { &[] });
        }
        escape_fields(&mut self.variables, control, &[]);
        if let Some(offer) = &mut self.offer {
            offer.listed.iter_mut().for_each(|tool| escape(tool, control));
            offer.prompt.iter_mut().for_each(|prompt| control.escape(prompt, &MARKERS));
        }
    }
}

fn escape(value: &mut Value, control: &ControlTokens) {
    match value {
        Value::String(text) => control.escape(text, &[]),
        Value::Array(items) => items.iter_mut().for_each(|item| escape(item, control)),
        Value::Object(fields) => escape_fields(fields, control, &[]),
        _ => {}
    }
}

fn escape_fields(fields: &mut Fields, control: &ControlTokens, kept_in_content: &[&str]) {
    // Templates compare names and roles with words of their own, and a tokenizer may have made one of those special.
    let is_word = |text: &str| text.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    for (mut name, mut value) in mem::take(fields) {
        match (name.as_str(), &mut value) {
            ("role", Value::String(role)) if is_word(role) => {}
            ("content", Value::String(text)) => control.escape(text, kept_in_content),
            (_, value) => escape(value, control),
        }
        if !is_word(&name) {
            control.escape(&mut name, &[]);
        }
        fields.insert(name, value);
    }
}
