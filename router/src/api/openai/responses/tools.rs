//! The tools of a Responses request, as plain functions. That is all that a chat template knows.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{
        hosted_tools::{self, HostedTools},
        openai::{Function, ToolFields},
    },
    chat::{JsonObject, ToolConfig},
    engine::Error,
};

/// A custom tool becomes a function with this one argument.
pub const CUSTOM_ARGUMENT: &str = "input";
const SEPARATOR: &str = "__";
/// Each tool of a namespace gets a copy of its name.
const MAX_NAMESPACE_BYTES: usize = 128;
const SERVED_TYPES: [&str; 3] = ["function", "custom", "namespace"];

/// A tool of any other type is OpenAI's own, and is left out.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
#[schemars(rename = "ResponsesTool")]
pub enum Tool {
    Function {
        name: String,
        description: Option<String>,
        #[schemars(with = "Option<JsonObject>")]
        parameters: Option<Value>,
        strict: Option<bool>,
    },
    /// Takes free text.
    Custom { name: String, description: Option<String>, format: Option<Format> },
    /// The model knows its tools as `NAMESPACE__NAME`.
    Namespace { name: String, description: Option<String>, tools: Vec<Tool> },
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(inline)]
pub enum Format {
    Text,
    /// The model is shown it. A regex is enforced too.
    Grammar {
        syntax: Syntax,
        definition: String,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum Syntax {
    Lark,
    Regex,
}

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Original {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    functions: Vec<(usize, Function)>,
    /// By the name that the model knows.
    pub originals: HashMap<String, Original>,
    pub hosted: HostedTools,
}

pub fn is_served(tool: &Value) -> bool {
    tool["type"].as_str().is_none_or(|kind| SERVED_TYPES.contains(&kind))
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace.filter(|namespace| !namespace.is_empty()) {
        Some(namespace) => [namespace.strip_suffix(SEPARATOR).unwrap_or(namespace), name].join(SEPARATOR),
        None => name.to_owned(),
    }
}

impl Tools {
    /// The `additional` ones come from the history, where a tool may be defined again.
    pub fn read(listed: &[Value], additional: &[Value]) -> Result<Self, Error> {
        let mut tools = Self::default();
        for (index, tool) in listed.iter().chain(additional).enumerate() {
            if !is_served(tool) {
                tools.hosted.leave_out(tool["type"].as_str().unwrap_or_default());
                continue;
            }
            let tool = Tool::deserialize(tool).map_err(|error| error.to_string());
            let added = tool.and_then(|tool| tools.add(index, tool, None));
            added.map_err(|problem| Error::invalid("tools", format!("item {index}: {problem}")))?;
        }
        // The later definition takes the earlier one's place, so that a mere repeat leaves the prompt as it was.
        let mut places = HashMap::new();
        for (index, function) in std::mem::take(&mut tools.functions) {
            let place = *places.entry(function.name.clone()).or_insert(tools.functions.len());
            match tools.functions.get_mut(place).filter(|_| index >= listed.len()) {
                Some(earlier) => *earlier = (index, function),
                None => tools.functions.push((index, function)),
            }
        }
        Ok(tools)
    }

    /// Takes the functions.
    pub fn config(&mut self, choice: &Value, is_parallel: bool) -> Result<Option<ToolConfig>, Error> {
        let choice = match (choice.as_str(), choice["tools"].as_array()) {
            (Some("auto" | "none" | "required"), _) => choice.clone(),
            (_, Some(allowed)) if choice["type"] == "allowed_tools" => {
                let tools: Vec<_> = allowed.iter().map(chosen).collect::<Result<_, _>>()?;
                json!({"type": "allowed_tools", "allowed_tools": {"mode": choice["mode"], "tools": tools}})
            }
            _ => chosen(choice)?,
        };
        ToolFields::translated(std::mem::take(&mut self.functions), choice, is_parallel).tool_config()
    }

    fn add(&mut self, index: usize, tool: Tool, namespace: Option<&str>) -> Result<(), String> {
        let (name, description, parameters, strict, is_custom) = match tool {
            Tool::Function { name, description, parameters, strict } => {
                (name, description, parameters, strict == Some(true), false)
            }
            Tool::Custom { name, description, format } => (name, description, Some(custom_schema(format)), true, true),
            Tool::Namespace { .. } if namespace.is_some() => return Err("a namespace cannot hold another".to_owned()),
            Tool::Namespace { name, description, tools } => {
                return self.add_namespace(index, &name, description, tools);
            }
        };
        let flat = flat_name(namespace, &name);
        self.originals.insert(flat.clone(), Original { name, namespace: namespace.map(String::from), is_custom });
        self.functions.push((index, Function { name: flat, description, parameters, strict }));
        Ok(())
    }

    fn add_namespace(
        &mut self,
        index: usize,
        name: &str,
        about: Option<String>,
        tools: Vec<Tool>,
    ) -> Result<(), String> {
        if name.len() > MAX_NAMESPACE_BYTES {
            return Err(format!("`name` must be at most {MAX_NAMESPACE_BYTES} bytes"));
        }
        let first = self.functions.len();
        tools.into_iter().try_for_each(|tool| self.add(index, tool, Some(name)))?;
        // Once is enough for the model to read it.
        if let Some(((_, function), about)) = self.functions.get_mut(first).zip(about.filter(|about| !about.is_empty()))
        {
            let own = function.description.take().unwrap_or_default();
            function.description = Some(format!("About the {name} tools: {about}\n\n{own}"));
        }
        Ok(())
    }
}

fn chosen(tool: &Value) -> Result<Value, Error> {
    match (tool["type"].as_str(), tool["name"].as_str()) {
        (Some("function" | "custom"), Some(name)) => Ok(json!({"name": flat_name(tool["namespace"].as_str(), name)})),
        (Some(kind), _) if !is_served(tool) && kind != "allowed_tools" => Err(hosted_tools::refuse_choice(kind)),
        _ => {
            let problem = "must be none, auto, required, `allowed_tools`, or a tool's `type` and `name`";
            Err(Error::invalid("tool_choice", problem))
        }
    }
}

fn custom_schema(format: Option<Format>) -> Value {
    let input = match format {
        None | Some(Format::Text) => json!({"type": "string"}),
        Some(Format::Grammar { syntax: Syntax::Regex, definition }) => {
            json!({"type": "string", "pattern": format!("^({definition})$")})
        }
        Some(Format::Grammar { syntax: Syntax::Lark, definition }) => {
            json!({"type": "string", "description": format!("Text that follows this Lark grammar:\n{definition}")})
        }
    };
    json!({"type": "object", "properties": {CUSTOM_ARGUMENT: input}, "required": [CUSTOM_ARGUMENT], "additionalProperties": false})
}

/// The text in the arguments of a custom tool, as far as they go.
pub fn custom_input(arguments: &str) -> String {
    // The longest escape is a surrogate pair.
    let ends = (arguments.len().saturating_sub(12)..=arguments.len()).rev().filter_map(|end| arguments.get(..end));
    let mut closed = ends.flat_map(|begun| ["", "}", "\"}"].map(|rest| format!("{begun}{rest}")));
    let input =
        closed.find_map(|json| Some(serde_json::from_str::<Value>(&json).ok()?[CUSTOM_ARGUMENT].as_str()?.to_owned()));
    input.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_input_that_was_cut_off_keeps_its_whole_characters() {
        let arguments = r#"{"input": "é\"\n\ud83d\ude00."}"#;
        let mut inputs: Vec<_> =
            (0..=arguments.len()).filter_map(|end| arguments.get(..end)).map(custom_input).collect();
        inputs.dedup();
        assert_eq!(inputs, ["", "é", "é\"", "é\"\n", "é\"\n😀", "é\"\n😀."]);
    }
}
