//! The one conversation that every API translates onto.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{JsonObject, Message, answer::Tools};
use crate::json_size;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub ending: Ending,
    /// More variables for the template.
    pub variables: JsonObject,
    pub tool_config: Option<ToolConfig>,
    pub reasoning: Reasoning,
}

/// Where the prompt stops.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Ending {
    /// After the opening of the assistant's turn.
    #[default]
    NewTurn,
    /// Inside the last message, which the model continues.
    Open,
    /// After the last message.
    Closed,
}

impl Conversation {
    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        let tools = self.tool_config.iter().flat_map(|config| &config.listed);
        // The grammar has a copy of each tool's schema.
        let tools: usize = tools.map(|tool| 2 * json_size::of_value(tool)).sum();
        let prompt = self.tool_config.as_ref().and_then(|config| config.prompt.as_ref()).map_or(0, String::len);
        self.messages.iter().map(Message::size).sum::<usize>() + json_size::of_object(&self.variables) + tools + prompt
    }
}

/// The tools of a request.
#[derive(Debug, Clone, PartialEq)]
pub struct ToolConfig {
    /// As the template gets them.
    pub listed: Vec<Value>,
    /// Goes after the user's last words.
    pub prompt: Option<String>,
    pub tools: Tools,
}

/// What a request says about thinking. Whatever it leaves unset is up to the template.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Reasoning {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// The most tokens that the model may think for.
    pub budget: Option<u32>,
}

/// How hard a model is to think.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ReasoningEffort")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}
