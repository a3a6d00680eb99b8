//! One message of a conversation, whichever API it came by.
//!
//! A template may print a message whole, or read a field that only its model knows. So each type here keeps the
//! client's other fields, and the order of all of them.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{JsonObject, images};
use crate::json_size::{self, ALLOCATION};

/// Templates and clients have several names for the assistant's earlier thinking.
pub const REASONING_NAMES: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Debug, Clone, PartialEq)]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
    /// Templates may have roles of their own.
    Other(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: Content,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The `id` of the call that this message answers.
    pub tool_call_id: Option<Value>,
    /// The fields as the client ordered them. A null marks where one of those above stood.
    pub extra: JsonObject,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Content {
    Null,
    Text(String),
    /// They are joined unless the template takes parts.
    Parts(Vec<Piece>),
}

/// A part of a message's content.
#[derive(Debug, Clone, PartialEq)]
pub enum Piece {
    Text(String),
    /// Its URL, as the client gave it.
    Image(String),
    /// Takes an image's place before a prompt is rendered. It has the image's index.
    Placeholder(usize),
}

impl Piece {
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::Image(_) => "".into(),
            Self::Placeholder(index) => images::marker(*index).into(),
        }
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        if let Self::Text(text) | Self::Image(text) = self { text.len() } else { 0 }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct ToolCall {
    /// Most clients send a string.
    pub id: Option<Value>,
    pub name: String,
    /// An object, or the text of one that was cut off.
    pub arguments: Value,
    /// The JSON of that object, if the client sent it so.
    pub arguments_text: Option<String>,
    /// As `Message::extra`, for the call and for its `function`.
    pub extra: JsonObject,
    pub function_extra: JsonObject,
}

impl Role {
    pub fn named(name: String) -> Self {
        let known = [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool];
        known.into_iter().find(|role| role.name() == name).unwrap_or(Self::Other(name))
    }

    fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Other(name) => name,
        }
    }
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        let (content, extra) = (Content::Text(text.into()), JsonObject::new());
        Self { role, content, reasoning: None, tool_calls: Vec::new(), tool_call_id: None, extra }
    }

    pub fn tool_result(call_id: impl Into<Value>, text: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, text) }
    }

    pub fn text(&self) -> Cow<'_, str> {
        match &self.content {
            Content::Null => "".into(),
            Content::Text(text) => text.into(),
            Content::Parts(parts) => parts.iter().map(Piece::text).collect::<String>().into(),
        }
    }

    /// The content as one text, which it stays.
    pub fn text_mut(&mut self) -> &mut String {
        if !matches!(self.content, Content::Text(_)) {
            self.content = Content::Text(self.text().into_owned());
        }
        let Content::Text(text) = &mut self.content else { unreachable!("it was just made one") };
        text
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        let values =
            |values: &[Option<&Value>]| values.iter().flatten().map(|value| json_size::of_value(value)).sum::<usize>();
        let calls = self.tool_calls.iter().map(|call| {
            let extras = json_size::of_object(&call.extra) + json_size::of_object(&call.function_extra);
            let texts = call.name.len() + call.arguments_text.as_ref().map_or(0, String::len);
            size_of::<ToolCall>() + texts + values(&[call.id.as_ref(), Some(&call.arguments)]) + extras
        });
        let content = match &self.content {
            Content::Parts(parts) => parts.iter().map(Piece::size).sum(),
            _ => self.text().len(),
        };
        let texts = self.role.name().len() + content + self.reasoning.as_ref().map_or(0, String::len);
        let extras = values(&[self.tool_call_id.as_ref()]) + json_size::of_object(&self.extra);
        size_of::<Self>() + ALLOCATION + texts + extras + calls.sum::<usize>()
    }

    /// `gap` goes between the content so far, if there is any, and `text`.
    pub fn append(&mut self, gap: &str, text: &str) {
        let content = self.text_mut();
        content.extend([if content.is_empty() { "" } else { gap }, text]);
    }
}

impl ToolCall {
    /// Clients send `arguments` as an object or as its JSON. Any other text is kept as it is.
    pub fn new(id: Option<Value>, name: impl Into<String>, arguments: Value) -> Self {
        let (arguments, arguments_text) = match arguments {
            Value::Null => (json!({}), None),
            Value::String(text) if text.is_empty() => (json!({}), None),
            Value::String(text) => match serde_json::from_str(&text) {
                Ok(fields) => (Value::Object(fields), Some(text)),
                Err(_) => (text.into(), None),
            },
            other => (other, None),
        };
        let fields = [("id", Value::Null), ("type", "function".into())];
        let extra =
            fields.into_iter().skip(id.is_none().into()).map(|(name, value)| (name.to_owned(), value)).collect();
        Self { id, name: name.into(), arguments, arguments_text, extra, function_extra: JsonObject::new() }
    }
}

impl From<Content> for Value {
    fn from(content: Content) -> Self {
        match content {
            Content::Null => Self::Null,
            Content::Text(text) => text.into(),
            Content::Parts(parts) => {
                let part = |part| match part {
                    Piece::Text(text) => json!({"type": "text", "text": text}),
                    Piece::Image(_) | Piece::Placeholder(_) => json!({"type": "image"}),
                };
                parts.into_iter().map(part).collect()
            }
        }
    }
}

/// As a template gets it.
impl From<Message> for Value {
    fn from(Message { role, content, reasoning, tool_calls, tool_call_id, mut extra }: Message) -> Self {
        let sent_as = REASONING_NAMES.into_iter().find(|name| extra.contains_key(*name)).unwrap_or(REASONING_NAMES[0]);
        let known = [
            ("role", Some(role.name().into())),
            ("content", Some(content.into())),
            ("tool_calls", (!tool_calls.is_empty()).then(|| tool_calls.into())),
            ("tool_call_id", tool_call_id),
            (sent_as, reasoning.map(Value::from)),
        ];
        extra = merged(extra, known);
        extra.retain(|_, value| !value.is_null());
        if let Some(reasoning) = extra.get(sent_as).cloned() {
            let thinking = extra.get("thinking").unwrap_or(&reasoning).clone();
            extra.shift_insert(0, "thinking".to_owned(), thinking);
            extra.insert("reasoning_content".to_owned(), reasoning);
        }
        extra.into()
    }
}

impl From<ToolCall> for Value {
    fn from(ToolCall { id, name, arguments, extra, function_extra, .. }: ToolCall) -> Self {
        let function = merged(function_extra, [("name", Some(name.into())), ("arguments", Some(arguments))]);
        merged(extra, [("id", id), ("function", Some(function.into()))]).into()
    }
}

/// A field that is there already keeps its position.
fn merged<const N: usize>(mut extra: JsonObject, known: [(&str, Option<Value>); N]) -> JsonObject {
    extra.extend(known.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    extra
}
