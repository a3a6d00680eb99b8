//! The items of a request, with those that it refers to, as messages.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    store::{self, Id, Store},
    tools::{self, CUSTOM_ARGUMENT},
};
use crate::{
    api::{
        ApiError,
        body::peak_bytes,
        conversation::{MAX_VALUES, count_values},
        opaque,
        text_or::TextOr,
        turns::{self, GAP, Turns},
    },
    chat::{Piece, Role, ToolCall},
    engine::{Error, check_fits},
    memory_limit::Use,
};

/// A message or a reference may leave out its `type`.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object")]
#[schemars(rename = "InputItem")]
pub enum Item {
    Message(Message),
    /// Its text is the first that it has of `content`, `encrypted_content`, a stored item with its id, and `summary`.
    Reasoning {
        content: Option<Vec<Part>>,
        encrypted_content: Option<String>,
        summary: Option<Vec<Part>>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        arguments: String,
    },
    FunctionCallOutput {
        call_id: Option<String>,
        output: TextOr<Part>,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    CustomToolCallOutput {
        call_id: Option<String>,
        output: TextOr<Part>,
    },
    /// More for `tools`.
    AdditionalTools {
        tools: Vec<Value>,
    },
    /// An item of a stored response's output.
    #[serde(rename = "item_reference")]
    Reference {
        id: String,
    },
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "InputMessage")]
pub struct Message {
    role: Speaker,
    content: TextOr<Part>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Speaker {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a part with a `type`")]
#[schemars(rename = "InputPart")]
pub struct Part {
    #[serde(rename = "type")]
    #[schemars(extend("examples" = ["input_text", "input_image", "output_text", "reasoning_text"]))]
    kind: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    /// Of an `input_image`: a `data:` URL, or a public `https` one.
    image_url: Option<String>,
}

/// Whether a body may bring items from the store.
pub fn refers_to(body: &Value, store: &Store) -> bool {
    let mut ids = body["input"].as_array().into_iter().flatten().filter_map(|item| item["id"].as_str());
    !body["previous_response_id"].is_null() || ids.any(|id| store.item(id).is_some())
}

/// Reads a conversation's items in their order.
pub struct Reader<'a> {
    store: &'a Store,
    pub turns: Turns,
    pub tools: Vec<Value>,
    /// Set if the response is to be stored.
    pub items: Option<Vec<store::Item>>,
    /// A small request can refer to a large item many times, so stored items are held to the limits on a body.
    bytes_left: usize,
    values_left: usize,
    peak_bytes: usize,
}

impl<'a> Reader<'a> {
    /// `values` is how many the body has.
    pub fn new(store: &'a Store, is_stored: bool, max_bytes: usize, values: usize) -> Self {
        let (turns, items) = (Turns::default(), is_stored.then(Vec::new));
        Self {
            store,
            turns,
            tools: Vec::new(),
            items,
            bytes_left: max_bytes,
            values_left: MAX_VALUES - values,
            peak_bytes: 0,
        }
    }

    pub fn read_previous(&mut self, id: &str) -> Result<(), ApiError> {
        const FIELD: &str = "previous_response_id";
        let Some(items) = self.store.conversation(id) else {
            let problem = format!("is not found: {}. Send the whole conversation as `input`", self.store.why_absent());
            return Err(ApiError {
                code: Some("previous_response_not_found"),
                ..Error::invalid(FIELD, problem).into()
            });
        };
        Ok(items.into_iter().try_for_each(|item| self.read_stored(item, FIELD))?)
    }

    pub fn read_input(&mut self, input: Value) -> Result<(), Error> {
        let items = match input {
            Value::Null => Vec::new(),
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            Value::Array(items) => items,
            _ => return Err(Error::invalid("input", "must be a string or a list of items")),
        };
        for (index, mut given) in items.into_iter().enumerate() {
            let invalid = |problem: String| Error::invalid("input", format!("item {index}: {problem}"));
            if given.is_object() && given["type"].is_null() {
                let is_reference = given["role"].is_null() && given["id"].is_string();
                given["type"] = if is_reference { "item_reference" } else { "message" }.into();
            }
            let item = Item::deserialize(&given).map_err(|error| invalid(error.to_string()))?;
            let stored = match &item {
                Item::Reference { id } => {
                    let absent = || invalid(format!("the item is not found: {}", self.store.why_absent()));
                    Some(self.store.item(id).ok_or_else(absent)?)
                }
                Item::Reasoning { content, encrypted_content, .. }
                    if thinking(content, encrypted_content).is_none() =>
                {
                    given["id"].as_str().and_then(|id| self.store.item(id))
                }
                _ => None,
            };
            if let Some(stored) = stored {
                self.read_stored(stored, "input")?;
                continue;
            }
            self.add(item).map_err(invalid)?;
            if let Some(items) = &mut self.items {
                items.push(store::Item::new(Id::random(), &given));
            }
        }
        Ok(())
    }

    fn read_stored(&mut self, stored: store::Item, field: &'static str) -> Result<(), Error> {
        let too_much = |what| Error::invalid(field, format!("brings more {what}. Start from a shorter conversation"));
        let bytes_left = self.bytes_left.checked_sub(stored.json().len());
        self.bytes_left = bytes_left.ok_or_else(|| too_much("stored bytes than --payload-limit allows"))?;
        let value: Value = serde_json::from_str(stored.json()).expect("it was written from a value that was parsed");
        let values_left = self.values_left.checked_sub(count_values(&value));
        self.values_left = values_left.ok_or_else(|| too_much("JSON values than a request may have"))?;
        self.peak_bytes += peak_bytes(&value);
        check_fits(Use::Parsing, self.peak_bytes)?;
        let item = Item::deserialize(&value).map_err(|error| error.to_string());
        item.and_then(|item| self.add(item)).map_err(|problem| Error::invalid(field, problem))?;
        if let Some(items) = &mut self.items {
            items.push(stored);
        }
        Ok(())
    }

    fn add(&mut self, item: Item) -> Result<(), String> {
        let call = |id: String, namespace: Option<String>, name: String, arguments| {
            ToolCall::new(Some(id.into()), tools::flat_name(namespace.as_deref(), &name), arguments)
        };
        match item {
            Item::Message(Message { role, content }) => {
                let pieces: Result<_, _> = content.into_list(Part::of_text).into_iter().map(Part::into_piece).collect();
                let said = pieces.and_then(|pieces| self.turns.say(role.into(), pieces));
                said.map_err(|problem| format!("a part {problem}"))?;
            }
            Item::Reasoning { content, encrypted_content, summary } => {
                self.turns
                    .think(&thinking(&content, &encrypted_content).or_else(|| joined(&summary)).unwrap_or_default());
            }
            Item::FunctionCall { call_id, name, namespace, arguments } => {
                self.turns.call(call(call_id, namespace, name, arguments.into()));
            }
            Item::CustomToolCall { call_id, name, namespace, input } => {
                self.turns.call(call(call_id, namespace, name, json!({CUSTOM_ARGUMENT: input})));
            }
            Item::FunctionCallOutput { call_id, output } | Item::CustomToolCallOutput { call_id, output } => {
                let parts = output.into_list(Part::of_text).into_iter().map(|part| part.into_piece().ok());
                self.turns.result(call_id, parts.map(turns::or_note).collect());
            }
            Item::AdditionalTools { tools } => self.tools.extend(tools),
            Item::Reference { .. } => unreachable!("the item itself is read and stored in its place"),
        }
        Ok(())
    }
}

impl Part {
    fn of_text(text: String) -> Self {
        Self { kind: "input_text".to_owned(), text: Some(text), image_url: None }
    }

    /// The error continues a sentence that names the part.
    fn into_piece(self) -> Result<Piece, String> {
        let Self { kind, text, image_url } = self;
        if kind == "input_image" {
            let no_url = || "is an `input_image` with no `image_url`. The server keeps no files".to_owned();
            return image_url.map(Piece::Image).ok_or_else(no_url);
        }
        let other = || format!("has the type `{kind}`, which is not supported. Send only text and images");
        text.map(Piece::Text).ok_or_else(other)
    }
}

impl From<Speaker> for Role {
    fn from(speaker: Speaker) -> Self {
        match speaker {
            Speaker::System => Self::System,
            Speaker::Developer => Self::Developer,
            Speaker::User => Self::User,
            Speaker::Assistant => Self::Assistant,
        }
    }
}

fn thinking(content: &Option<Vec<Part>>, encrypted_content: &Option<String>) -> Option<String> {
    joined(content).or_else(|| opaque::decode(encrypted_content.as_ref()?))
}

fn joined(parts: &Option<Vec<Part>>) -> Option<String> {
    let texts: Vec<_> = parts.iter().flatten().filter_map(|part| part.text.as_deref()).collect();
    Some(texts.join(GAP)).filter(|text| !text.is_empty())
}
