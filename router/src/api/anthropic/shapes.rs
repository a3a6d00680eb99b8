//! What a reply of the Messages API is made of.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{chat::JsonObject, engine};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MessagesReply")]
pub struct Message {
    /// Ends with the `X-Request-Id`.
    pub id: String,
    #[schemars(extend("const" = "message"))]
    pub r#type: &'static str,
    #[schemars(extend("const" = "assistant"))]
    pub role: &'static str,
    pub model: String,
    pub content: Vec<Block>,
    #[serde(flatten)]
    pub stop: Stop,
    pub usage: Usage,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "MessagesReplyBlock")]
pub enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        signature: String,
    },
    ToolUse {
        id: String,
        name: String,
        #[schemars(with = "JsonObject")]
        input: Box<RawValue>,
    },
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Stop {
    #[schemars(extend("enum" = ["end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded", null]))]
    pub stop_reason: Option<&'static str>,
    pub stop_sequence: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MessagesUsage")]
pub struct Usage {
    /// Those of the prompt that the prefix cache did not have. In `message_start`, all of them.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct OutputDetails {
    thinking_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MessagesEvent")]
pub struct StreamEvent {
    pub r#type: &'static str,
    #[serde(flatten)]
    pub body: EventBody,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum EventBody {
    MessageStart { message: Message },
    BlockStart { index: usize, content_block: Block },
    BlockDelta { index: usize, delta: Delta },
    BlockStop { index: usize },
    MessageDelta { delta: Stop, usage: Usage },
    Empty {},
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
#[schemars(inline)]
pub enum Delta {
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "signature_delta")]
    Signature { signature: String },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: String },
}

impl From<engine::Usage> for Usage {
    fn from(usage: engine::Usage) -> Self {
        Self {
            input_tokens: usage.prompt - usage.cached,
            cache_read_input_tokens: usage.cached,
            cache_creation_input_tokens: 0,
            output_tokens: usage.generated,
            output_tokens_details: OutputDetails { thinking_tokens: usage.reasoning },
        }
    }
}
