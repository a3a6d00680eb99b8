//! The tools of a chat request, and the choice among them.

use std::collections::{BTreeSet, HashSet};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::shapes,
    chat::{
        JsonObject, ToolConfig,
        answer::{Choice, Tool, Tools},
    },
    engine::Error,
};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;

#[derive(Deserialize, JsonSchema)]
pub struct ToolFields {
    /// Functions that the model may call.
    #[schemars(with = "Option<Vec<shapes::Tool>>")]
    tools: Option<Vec<JsonObject>>,
    /// Default: `auto`.
    #[schemars(with = "Option<shapes::ToolChoice>")]
    tool_choice: Option<Value>,
    /// Is appended to the last message of the user.
    tool_prompt: Option<String>,
    /// False allows one call at most.
    parallel_tool_calls: Option<bool>,
    /// Where each tool stood in the request of another API, for errors.
    #[serde(skip)]
    positions: Vec<usize>,
}

impl ToolFields {
    /// For another API, which has put its tools and its choice into the shape that chat completions have.
    pub fn translated(functions: Vec<(usize, Function)>, tool_choice: Value, is_parallel: bool) -> Self {
        let (positions, tools) = functions.into_iter().map(|(position, function)| (position, function.into())).unzip();
        let (tool_choice, parallel_tool_calls) = (Some(tool_choice), Some(is_parallel));
        Self { tools: Some(tools), tool_choice, tool_prompt: None, parallel_tool_calls, positions }
    }

    /// Nothing if the model is not to call any.
    pub fn tool_config(self) -> Result<Option<ToolConfig>, Error> {
        let given = self.tools.unwrap_or_default();
        if given.len() > MAX_TOOLS {
            return Err(Error::invalid(
                "tools",
                format!("must have at most {MAX_TOOLS} items. Given: {}", given.len()),
            ));
        }
        let (mut listed, mut callable, mut names) = (Vec::new(), Vec::new(), HashSet::new());
        for (index, mut fields) in given.into_iter().enumerate() {
            let index = self.positions.get(index).copied().unwrap_or(index);
            let invalid = |problem| Error::invalid("tools", format!("item {index}: {problem}"));
            let tool = normalize(&mut fields).map_err(invalid)?;
            if !names.insert(tool.name.clone()) {
                return Err(invalid(format!("an earlier tool is named `{}` too", tool.name)));
            }
            listed.push(fields.into());
            callable.push(tool);
        }
        let Some(chosen) = ToolChoice::read(self.tool_choice.as_ref())? else { return Ok(None) };
        if let Some(only) = &chosen.only {
            if let Some(name) = only.iter().find(|name| !names.contains(**name)) {
                return Err(Error::Tool(format!("`tool_choice` names `{name}`, which is not among `tools`")));
            }
            callable.retain(|tool| only.contains(&*tool.name));
        }
        match (callable.is_empty(), chosen.choice) {
            (true, Choice::Auto) => Ok(None),
            (true, Choice::Required) => Err(Error::Tool("`tool_choice` requires a call, but there is no tool".into())),
            (false, choice) => {
                let parallel = !chosen.is_one_call && self.parallel_tool_calls != Some(false);
                let prompt = self.tool_prompt.filter(|prompt| !prompt.is_empty());
                Ok(Some(ToolConfig { listed, prompt, tools: Tools { callable, choice, parallel } }))
            }
        }
    }
}

/// A tool of another API.
pub struct Function {
    pub name: String,
    pub description: Option<String>,
    pub parameters: Option<Value>,
    pub strict: bool,
}

impl From<Function> for JsonObject {
    fn from(Function { name, description, parameters, strict }: Function) -> Self {
        let function = Value::from_iter([
            ("name", Value::from(name)),
            ("description", description.into()),
            ("parameters", parameters.into()),
            ("strict", strict.then_some(true).into()),
        ]);
        Self::from_iter([("type".to_owned(), "function".into()), ("function".to_owned(), function)])
    }
}

/// What `tool_choice` asks for.
struct ToolChoice<'a> {
    choice: Choice,
    only: Option<BTreeSet<&'a str>>,
    is_one_call: bool,
}

impl<'a> ToolChoice<'a> {
    fn read(given: Option<&'a Value>) -> Result<Option<Self>, Error> {
        let any = |choice| Self { choice, only: None, is_one_call: false };
        let one = |name| Self { choice: Choice::Required, only: Some([name].into()), is_one_call: true };
        let Some(given) = given else { return Ok(Some(any(Choice::Auto))) };
        let chosen = match given.as_str() {
            Some("none") => return Ok(None),
            Some("auto") => Some(any(Choice::Auto)),
            Some("required") => Some(any(Choice::Required)),
            Some(name) => Some(one(name)),
            None if given["type"] == "allowed_tools" => {
                let allowed = &given["allowed_tools"];
                let choice = if allowed["mode"] == "required" { Choice::Required } else { Choice::Auto };
                let names = allowed["tools"].as_array().and_then(|tools| tools.iter().map(name_in).collect());
                names.map(|names| Self { only: Some(names), ..any(choice) })
            }
            None => name_in(given).map(one),
        };
        let problem = "must be none, auto, required, a tool's name, or an object that has `function.name`";
        chosen.map(Some).ok_or_else(|| Error::invalid("tool_choice", problem))
    }
}

fn name_in(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().or(tool["name"].as_str())
}

/// Whether a schema can be that of a call's arguments. Clients also write its type as `dict`, `OBJECT` or a list.
fn lists_arguments(schema: &Value) -> bool {
    const OTHER_TYPES: [&str; 6] = ["string", "number", "integer", "boolean", "array", "null"];
    schema.is_object() && OTHER_TYPES.iter().all(|kind| schema["type"] != *kind)
}

/// Leaves a tool as templates expect it: with no null fields, and with its schema under `parameters`.
fn normalize(tool: &mut JsonObject) -> Result<Tool, String> {
    tool.retain(|_, value| !value.is_null());
    if let Some(kind) = tool.get("type").filter(|kind| *kind != "function") {
        return Err(format!("a tool of type {kind} is not supported. Send only functions"));
    }
    let function = tool.get_mut("function").and_then(Value::as_object_mut).ok_or("`function` must be an object")?;
    function.retain(|_, value| !value.is_null());
    if let Some(schema) = function.shift_remove("arguments") {
        function.entry("parameters").or_insert(schema);
    }
    let is_plain = |letter: char| !(letter.is_whitespace() || letter.is_control() || matches!(letter, '"' | '\\'));
    let name = function.get("name").and_then(Value::as_str);
    let name = name.filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain));
    let name = name.ok_or(format!("`name` must be 1 to {MAX_NAME_BYTES} bytes with no space, quote or backslash"))?;
    let mut parameters = function.get("parameters").cloned().unwrap_or_else(|| json!({"properties": {}}));
    let strict = function.get("strict") == Some(&true.into());
    if !lists_arguments(&parameters) {
        if strict {
            return Err("the schema of a `strict` tool must be of type object, since arguments have names".to_owned());
        }
        // No call could fit it, so any arguments will do.
        parameters = json!({"type": "object"});
    }
    let name = name.to_owned();
    // Templates look into a schema, which `true` does not allow.
    function.retain(|key, value| key != "parameters" || value.is_object());
    if let Some(kind) = parameters.get_mut("type") {
        *kind = "object".into();
    }
    Ok(Tool { name, parameters, strict })
}
