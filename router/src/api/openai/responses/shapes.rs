//! What a reply of the Responses API is made of.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::store::Item;
use crate::{api::openai::reply::OutputDetails, chat::JsonObject, engine};

/// A response as it stands. It also repeats the request's `instructions`, `tools` and other settings.
#[derive(Clone, Serialize, JsonSchema)]
#[schemars(rename = "Response")]
pub struct Snapshot {
    pub id: String,
    #[schemars(extend("const" = "response"))]
    pub object: &'static str,
    /// Seconds since 1970.
    pub created_at: u64,
    pub completed_at: Option<u64>,
    pub status: Status,
    pub error: Option<Failure>,
    pub incomplete_details: Option<Incomplete>,
    pub model: String,
    #[schemars(with = "Vec<OutputItem>")]
    pub output: Vec<Item>,
    pub usage: Option<Usage>,
    /// Whether later requests can refer to it.
    pub store: bool,
    #[serde(flatten)]
    #[schemars(with = "JsonObject")]
    pub echo: Echo,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ResponseStatus")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Failure {
    pub code: &'static str,
    pub message: String,
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Incomplete {
    #[schemars(extend("const" = "max_output_tokens"))]
    pub reason: &'static str,
}

/// The fields that a response repeats. They are kept as JSON, which takes a tenth of the memory of parsed values.
#[derive(Clone)]
pub struct Echo(Arc<[(&'static str, Box<RawValue>)]>);

impl Echo {
    pub fn new(fields: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        Self(fields.into_iter().map(|(name, value)| (name, to_raw_value(&value).expect("it is JSON"))).collect())
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, json)| json.get().len()).sum()
    }
}

impl Serialize for Echo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, json)| (name, json)))
    }
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(rename = "ResponseUsage")]
pub struct Usage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(inline)]
struct InputDetails {
    /// Those that the prefix cache had.
    cached_tokens: usize,
    /// Always 0.
    cache_write_tokens: usize,
}

impl From<engine::Usage> for Usage {
    fn from(usage: engine::Usage) -> Self {
        Self {
            input_tokens: usage.prompt,
            input_tokens_details: InputDetails { cached_tokens: usage.cached, cache_write_tokens: 0 },
            output_tokens: usage.generated,
            output_tokens_details: OutputDetails { reasoning_tokens: usage.reasoning },
            total_tokens: usage.prompt + usage.generated,
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct OutputItem {
    #[serde(flatten)]
    pub body: ItemBody,
    pub id: String,
    pub status: Status,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemBody {
    Message {
        role: &'static str,
        content: Vec<ContentPart>,
    },
    Reasoning {
        summary: [String; 0],
        content: Vec<ContentPart>,
        #[serde(skip_serializing_if = "Option::is_none")]
        encrypted_content: Option<String>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: Call,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: Call,
        input: String,
    },
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Call {
    pub call_id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "OutputPart")]
pub enum ContentPart {
    OutputText { text: String, annotations: [String; 0], logprobs: [String; 0] },
    ReasoningText { text: String },
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ResponseEvent")]
pub struct StreamEvent {
    #[schemars(example = &"response.output_text.delta")]
    pub r#type: &'static str,
    pub sequence_number: u64,
    #[serde(flatten)]
    pub body: EventBody,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum EventBody {
    Response {
        response: Box<Snapshot>,
    },
    Item {
        output_index: usize,
        #[schemars(with = "OutputItem")]
        item: Item,
    },
    InItem {
        item_id: String,
        output_index: usize,
        /// Calls have none.
        #[serde(skip_serializing_if = "Option::is_none")]
        content_index: Option<usize>,
        #[serde(flatten)]
        change: Change,
        /// Only words have them.
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<[String; 0]>,
    },
}

/// What an event says of its item.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Change {
    Part { part: ContentPart },
    Delta { delta: String },
    Text { text: String },
    Arguments { name: String, arguments: String },
    Input { input: String },
}
