//! The tools of a Messages request, and the choice among them.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{
        hosted_tools::{self, HostedTools},
        openai::{self, Function},
    },
    chat::{JsonObject, ToolConfig},
    engine::Error,
};

#[derive(Deserialize, JsonSchema)]
pub struct ToolFields {
    tools: Option<Vec<Tool>>,
    /// Default: `auto`.
    tool_choice: Option<ToolChoice>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a tool")]
#[schemars(rename = "MessagesTool")]
struct Tool {
    /// A tool of any type but `custom` is Anthropic's own, and is left out.
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    name: String,
    description: Option<String>,
    /// A JSON schema of type object.
    #[schemars(with = "Option<JsonObject>")]
    input_schema: Option<Value>,
    /// They are added to the description.
    input_examples: Option<Vec<JsonObject>>,
    /// Holds the input to the schema.
    strict: Option<bool>,
    /// Keeps the tool out of the prompt until a block refers to it.
    defer_loading: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
#[schemars(rename = "MessagesToolChoice")]
struct ToolChoice {
    #[serde(rename = "type")]
    mode: Mode,
    /// For the type `tool`.
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Mode {
    #[default]
    Auto,
    Any,
    Tool,
    None,
}

/// What a block in the conversation does to the list of tools.
pub enum ToolChange {
    Load(String),
    Define(Value),
    Remove(String),
}

impl ToolChange {
    pub fn addition(mut tool: Value) -> Self {
        match tool.get_mut("definition") {
            Some(definition) => Self::Define(definition.take()),
            None => Self::Load(tool["name"].as_str().unwrap_or_default().to_owned()),
        }
    }

    pub fn removal(tool: &Value) -> Self {
        Self::Remove(tool["name"].as_str().unwrap_or_default().to_owned())
    }
}

impl ToolFields {
    pub fn tool_config(self, changes: Vec<ToolChange>) -> Result<(Option<ToolConfig>, HostedTools), Error> {
        let (mut tools, choice) = (self.tools.unwrap_or_default(), self.tool_choice.unwrap_or_default());
        let mut is_shown = apply(changes, &mut tools)?;
        let chosen = match (choice.mode, choice.name) {
            (Mode::Auto, _) => json!("auto"),
            (Mode::Any, _) => json!("required"),
            (Mode::None, _) => json!("none"),
            (Mode::Tool, None) => return Err(Error::invalid("tool_choice", "of type `tool` needs a `name`")),
            (Mode::Tool, Some(name)) => {
                if tools.iter().any(|tool| tool.name == name && tool.hosted_type().is_some()) {
                    return Err(hosted_tools::refuse_choice(&name));
                }
                is_shown.entry(name.clone()).or_insert(true);
                json!({"name": name})
            }
        };
        // Without Anthropic's search for them, the model could never find the deferred ones.
        let defers = !tools.iter().any(|tool| tool.hosted_type().is_some_and(|kind| kind.starts_with("tool_search")));
        let (mut functions, mut hosted) = (Vec::new(), HostedTools::default());
        for (index, tool) in tools.into_iter().enumerate() {
            if let Some(kind) = tool.hosted_type() {
                hosted.leave_out(kind);
            } else if is_shown.get(&tool.name).copied().unwrap_or(!(defers && tool.defer_loading == Some(true))) {
                functions.push((index, tool.into_function(index)?));
            }
        }
        let is_parallel = choice.disable_parallel_tool_use != Some(true);
        Ok((openai::ToolFields::translated(functions, chosen, is_parallel).tool_config()?, hosted))
    }
}

/// Adds the tools that the changes define, and returns whether each one that they name is to be shown.
fn apply(changes: Vec<ToolChange>, tools: &mut Vec<Tool>) -> Result<HashMap<String, bool>, Error> {
    let mut positions: HashMap<_, _> = tools.iter().map(|tool| tool.name.clone()).zip(0..).collect();
    let mut is_shown = HashMap::new();
    for change in changes {
        match change {
            ToolChange::Load(name) => is_shown.insert(name, true),
            ToolChange::Remove(name) => is_shown.insert(name, false),
            ToolChange::Define(definition) => {
                let wrong = |error| Error::invalid("messages", format!("has a wrong `tool_addition`: {error}"));
                let tool = Tool::deserialize(&definition).map_err(wrong)?;
                let name = tool.name.clone();
                let position = *positions.entry(name.clone()).or_insert(tools.len());
                match tools.get_mut(position) {
                    Some(earlier) => *earlier = tool,
                    None => tools.push(tool),
                }
                is_shown.insert(name, true)
            }
        };
    }
    Ok(is_shown)
}

impl Tool {
    fn hosted_type(&self) -> Option<&str> {
        self.kind.as_deref().filter(|kind| *kind != "custom")
    }

    fn into_function(self, index: usize) -> Result<Function, Error> {
        let problem = || format!("item {index}: `input_schema` is missing. Send a JSON schema of type object");
        let parameters = Some(self.input_schema.ok_or_else(|| Error::invalid("tools", problem()))?);
        let mut description = self.description;
        for example in self.input_examples.into_iter().flatten() {
            *description.get_or_insert_default() += &format!("\nExample input: {}", Value::from(example));
        }
        Ok(Function { name: self.name, description, parameters, strict: self.strict == Some(true) })
    }
}
