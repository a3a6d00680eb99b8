//! The system prompt and the turns of a Messages request.

use std::mem;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{request::OutputConfig, tools::ToolChange};
use crate::{
    api::{
        opaque,
        text_or::TextOr,
        turns::{self, GAP, Turns},
    },
    chat::{Effort, JsonObject, Message, Piece, Role, ToolCall},
    engine::Error,
};

/// Claude Code starts its system prompt with this line. The line varies, so it would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// Goes before a result that `is_error`.
const ERROR: &str = "Error: ";

#[derive(Deserialize, JsonSchema)]
pub struct MessageFields {
    system: Option<TextOr<Part>>,
    /// A last one from the assistant is continued.
    #[schemars(length(min = 1))]
    messages: Vec<Turn>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message")]
#[schemars(rename = "MessagesTurn")]
struct Turn {
    role: Speaker,
    content: Option<TextOr<Block>>,
    /// `next_user_message` leaves a system message out once a message from the user follows it.
    clear_at: Option<String>,
    /// Changes the effort from here on.
    output_config: Option<OutputConfig>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Speaker {
    System,
    User,
    Assistant,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a block with a `type`")]
#[schemars(rename = "MessagesBlock")]
enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        signature: Option<String>,
    },
    /// Only the server that made it can read it.
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: JsonObject,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<TextOr<Part>>,
        is_error: Option<bool>,
    },
    ToolAddition {
        tool: Value,
    },
    ToolRemoval {
        tool: Value,
    },
    /// Only one whose `source` is plain text.
    Document {
        source: Value,
        title: Option<String>,
        context: Option<String>,
        citations: Option<Value>,
    },
    /// Its `source` has the type `base64` with `data`, or `url` with a public https `url`.
    Image {
        source: Value,
    },
}

/// A block of the system prompt, or of a tool's result.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "a block with a `type`")]
#[schemars(rename = "MessagesPart")]
struct Part {
    #[serde(rename = "type")]
    #[schemars(extend("examples" = ["text", "image", "tool_reference"]))]
    kind: String,
    text: Option<String>,
    /// The deferred tool that a `tool_reference` loads.
    tool_name: Option<String>,
    /// With the next three, what an `image`, a `document` or a `search_result` holds.
    #[serde(default)]
    source: Value,
    title: Option<String>,
    context: Option<String>,
    #[serde(default)]
    content: Value,
}

pub struct History {
    pub messages: Vec<Message>,
    pub tool_changes: Vec<ToolChange>,
    pub effort: Option<Effort>,
}

#[derive(Default)]
struct Reader {
    turns: Turns,
    tool_changes: Vec<ToolChange>,
}

impl MessageFields {
    pub fn history(self) -> Result<History, Error> {
        if self.messages.is_empty() {
            return Err(Error::invalid("messages", "must hold at least one message"));
        }
        let (mut reader, mut effort) = (Reader::default(), None);
        let system = self.system.map(system_texts).transpose()?.unwrap_or_default();
        reader.turns.0.extend((!system.is_empty()).then(|| Message::new(Role::System, system.join(GAP))));
        let last_user = self.messages.iter().rposition(|turn| turn.role == Speaker::User);
        for (index, turn) in self.messages.into_iter().enumerate() {
            effort = turn.output_config.and_then(|config| config.effort).or(effort);
            if turn.clear_at.as_deref() == Some("next_user_message") && Some(index) < last_user {
                continue;
            }
            let blocks = turn.content.map(|content| content.into_list(|text| Block::Text { text }));
            let read = reader.turn(turn.role, blocks.unwrap_or_default());
            read.map_err(|problem| Error::invalid("messages", format!("item {index}: a block {problem}")))?;
        }
        Ok(History { messages: reader.turns.finish(), tool_changes: reader.tool_changes, effort })
    }
}

impl Reader {
    fn turn(&mut self, speaker: Speaker, blocks: Vec<Block>) -> Result<(), String> {
        let role = match speaker {
            Speaker::System => Role::System,
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
        };
        let mut pieces = Vec::new();
        for block in blocks {
            match (block, speaker) {
                (Block::Text { text }, _) => pieces.push(Piece::Text(text)),
                (Block::Document { source, title, context, citations }, _) => {
                    if citations.is_some_and(|citations| citations["enabled"] == true) {
                        return Err("asks for `citations`, which are not supported. Leave them out".to_owned());
                    }
                    let text =
                        Part { kind: "document".to_owned(), source, title, context, ..Part::default() }.into_text();
                    pieces.push(Piece::Text(text.ok_or("is a `document` that is not plain text. Send its text")?));
                }
                (Block::Thinking { thinking, signature }, Speaker::Assistant) => {
                    let omitted = signature.filter(|_| thinking.is_empty()).and_then(|given| opaque::decode(&given));
                    self.turns.think(&omitted.unwrap_or(thinking));
                }
                (Block::RedactedThinking, Speaker::Assistant) => {}
                (Block::ToolUse { id, name, input }, Speaker::Assistant) => {
                    self.turns.call(ToolCall::new(Some(id.into()), name, input.into()));
                }
                (Block::ToolResult { tool_use_id, content, is_error }, Speaker::User) => {
                    self.say(Role::User, mem::take(&mut pieces))?;
                    let mut result = content.map(|content| self.result(content)).unwrap_or_default();
                    match result.first_mut() {
                        _ if is_error != Some(true) => {}
                        Some(Piece::Text(text)) => text.insert_str(0, ERROR),
                        _ => result.insert(0, Piece::Text(ERROR.to_owned())),
                    }
                    self.turns.result(Some(tool_use_id), result);
                }
                (Block::ToolAddition { tool }, _) => self.tool_changes.push(ToolChange::addition(tool)),
                (Block::ToolRemoval { tool }, _) => self.tool_changes.push(ToolChange::removal(&tool)),
                (Block::Image { source }, _) => {
                    pieces.push(image(&source).ok_or("is an `image` whose `source` is neither `base64` nor `url`")?);
                }
                (Block::ToolResult { .. }, _) => return Err("of type `tool_result` must be the user's".to_owned()),
                _ => return Err("of thinking or of `tool_use` must be the assistant's".to_owned()),
            }
        }
        self.say(role, pieces)
    }

    fn say(&mut self, role: Role, pieces: Vec<Piece>) -> Result<(), String> {
        if pieces.is_empty() { Ok(()) } else { self.turns.say(role, pieces) }
    }

    fn result(&mut self, content: TextOr<Part>) -> Vec<Piece> {
        let piece = |part: Part| {
            if part.kind == "image" {
                return image(&part.source);
            }
            let Some(name) = part.tool_name else { return part.into_text().map(Piece::Text) };
            let text = format!("The tool {name} can now be called.");
            self.tool_changes.push(ToolChange::Load(name));
            Some(Piece::Text(text))
        };
        content.into_list(Part::of_text).into_iter().map(piece).map(turns::or_note).collect()
    }
}

fn image(source: &Value) -> Option<Piece> {
    let url = match source["type"].as_str()? {
        "base64" => format!("data:;base64,{}", source["data"].as_str()?),
        "url" => source["url"].as_str()?.to_owned(),
        _ => return None,
    };
    Some(Piece::Image(url))
}

impl Part {
    fn of_text(text: String) -> Self {
        Self { kind: "text".to_owned(), text: Some(text), ..Self::default() }
    }

    /// Nothing for an image or a PDF.
    fn into_text(self) -> Option<String> {
        let texts: Vec<_> = match &*self.kind {
            "document" => vec![self.source["data"].as_str().filter(|_| self.source["type"] == "text")?],
            "search_result" => {
                let blocks = self.content.as_array()?.iter().map(|block| &block["text"]);
                [&self.source].into_iter().chain(blocks).filter_map(Value::as_str).collect()
            }
            _ => return self.text,
        };
        let headings = [&self.title, &self.context].into_iter().flatten().map(String::as_str);
        Some(headings.chain(texts).collect::<Vec<_>>().join(GAP))
    }
}

fn system_texts(system: TextOr<Part>) -> Result<Vec<String>, Error> {
    let mut texts = Vec::new();
    for Part { kind, text, .. } in system.into_list(Part::of_text) {
        let problem = || format!("has a block of type `{kind}` with no `text`. Send only text");
        let mut text = text.ok_or_else(|| Error::invalid("system", problem()))?;
        if text.starts_with(BILLING_HEADER) {
            text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).to_owned();
        }
        texts.extend((!text.is_empty()).then_some(text));
    }
    Ok(texts)
}
