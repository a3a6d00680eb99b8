//! Escapes the control tokens in a conversation, so that only the template can begin or end a turn.

use std::mem;

use serde_json::Value;

use super::{Content, Conversation, ImageSpelling, JsonObject, Message, Piece, Rendered, Role, Template, ToolCall};
use crate::text::{ControlTokens, EscapeScope, unescape};

/// Escapes a text, but for the control tokens given.
type Escape<'a> = &'a dyn Fn(&mut String, &[&str]);

impl Template {
    /// As `render`, with a mark in each control token that the template did not write itself.
    pub fn render_escaped(
        &self,
        chat: Conversation,
        control: &ControlTokens,
        images: Option<&ImageSpelling>,
    ) -> Result<Rendered, String> {
        let markers = self.markers();
        let exact = chat.clone().escaped(control, &markers, EscapeScope::Spellings);
        let safe = chat.escaped(control, &markers, EscapeScope::Brackets);
        if exact == safe {
            return self.render(safe, images);
        }
        // Marks change what a template writes if it measures or slices a text. Then fewer are used, if that is safe.
        let (exact, safe) = (self.render(exact, images)?, self.render(safe, images)?);
        let is_forged = control.count(&exact.text) > control.count(&safe.text);
        Ok(if is_forged || unescape(&exact.text).0 == unescape(&safe.text).0 { safe } else { exact })
    }
}

impl Conversation {
    fn escaped(mut self, control: &ControlTokens, markers: &[&str], scope: EscapeScope) -> Self {
        let escape: Escape = &|text, kept| control.escape(text, kept, scope);
        self.messages.iter_mut().for_each(|message| escape_message(message, markers, escape));
        for variable in self.variables.values_mut() {
            match variable {
                // It may be what the template opens the answer with.
                Value::String(text) => escape(text, markers),
                other => escape_value(other, escape),
            }
        }
        if let Some(tool_config) = &mut self.tool_config {
            tool_config.listed.iter_mut().for_each(|tool| escape_value(tool, escape));
            tool_config.prompt.iter_mut().for_each(|prompt| escape(prompt, markers));
        }
        self
    }
}

fn escape_message(message: &mut Message, markers: &[&str], escape: Escape) {
    let Message { role, content, reasoning, tool_calls, tool_call_id, extra } = message;
    // The model writes the tags of thinking and of calls itself, and a system prompt may teach them.
    let may_tag = matches!(role, Role::Assistant | Role::System | Role::Developer);
    let kept = if may_tag { markers } else { &[] };
    match content {
        Content::Null => {}
        Content::Text(text) => escape(text, kept),
        Content::Parts(parts) => {
            for part in parts {
                if let Piece::Text(text) = part {
                    escape(text, kept);
                }
            }
        }
    }
    reasoning.iter_mut().for_each(|text| escape(text, &[]));
    if let Role::Other(name) = role
        && !is_word(name)
    {
        escape(name, &[]);
    }
    for ToolCall { id, name, arguments, arguments_text, extra, function_extra } in tool_calls {
        arguments_text.iter_mut().for_each(|text| escape(text, &[]));
        escape(name, &[]);
        id.iter_mut().chain([arguments]).for_each(|value| escape_value(value, escape));
        [extra, function_extra].into_iter().for_each(|fields| escape_fields(fields, escape));
    }
    tool_call_id.iter_mut().for_each(|id| escape_value(id, escape));
    escape_fields(extra, escape);
}

fn escape_value(value: &mut Value, escape: Escape) {
    match value {
        Value::String(text) => escape(text, &[]),
        Value::Array(items) => items.iter_mut().for_each(|item| escape_value(item, escape)),
        Value::Object(fields) => escape_fields(fields, escape),
        _ => {}
    }
}

fn escape_fields(fields: &mut JsonObject, escape: Escape) {
    for (mut name, mut value) in mem::take(fields) {
        if !(name == "role" && value.as_str().is_some_and(is_word)) {
            escape_value(&mut value, escape);
        }
        if !is_word(&name) {
            escape(&mut name, &[]);
        }
        fields.insert(name, value);
    }
}

/// Templates compare names and roles with words of their own, and a tokenizer may have made one of those special.
fn is_word(text: &str) -> bool {
    text.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
}
