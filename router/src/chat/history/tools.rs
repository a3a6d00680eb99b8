//! Shows the tools of a request to a model, whether or not its template takes them.

use serde_json::{Value, json};

use crate::chat::{JsonObject, Message, Role, ToolCall, format::Format, json};

const PLAIN_CALLS: &str = "To call a function, answer with nothing but a line of JSON for each call: \
    {\"name\": \"the function's name\", \"arguments\": {its arguments}}.";
const WHEN_TO_ANSWER: &str = "If no function is needed, or once it has returned, answer in words.";

/// Where a template takes tools.
#[derive(Debug, Clone, PartialEq)]
pub enum ToolsPlace {
    Variable {
        name: String,
        as_text: bool,
    },
    /// The field `tools` of the system's message.
    SystemField {
        as_text: bool,
    },
    /// Nowhere, so they are listed in our own words.
    Described,
}

impl ToolsPlace {
    pub fn put(&self, tools: &[Value], messages: &mut Vec<Message>, variables: &mut JsonObject, format: &Format) {
        let value = |as_text: bool| match as_text {
            true => json::line(&tools.iter().map(|tool| tool["function"].clone()).collect()).into(),
            false => Value::from(tools),
        };
        let first = messages.first().map(|message| &message.role);
        match self {
            Self::Variable { name, as_text } => drop(variables.insert(name.clone(), value(*as_text))),
            Self::SystemField { as_text } => {
                if !matches!(first, Some(Role::System | Role::Developer)) {
                    messages.insert(0, Message::new(Role::System, ""));
                }
                messages[0].extra.insert("tools".to_owned(), value(*as_text));
            }
            // Not every template has a system role, and a new system message would replace the template's own.
            Self::Described if matches!(first, Some(Role::System | Role::Developer | Role::User)) => {
                messages[0].text_mut().insert_str(0, &format!("{}\n\n", description(tools, format)));
            }
            Self::Described => messages.insert(0, Message::new(Role::User, description(tools, format))),
        }
    }
}

fn description(tools: &[Value], format: &Format) -> String {
    let lines: Vec<_> = tools.iter().map(|tool| json::line(&tool["function"])).collect();
    let how = if !format.is_plain() {
        let example = ToolCall::new(None, "function_name", json!({"argument_name": "value"}));
        format!("To call a function, write:\n{}\n", format.write_calls(&[example]))
    } else {
        format!("{PLAIN_CALLS} ")
    };
    format!("You can call these functions:\n{}\n{how}{WHEN_TO_ANSWER}", lines.join("\n"))
}

/// A tool with the fields that are optional in the API, and that some templates cannot do without.
pub fn completed(tool: &Value) -> Value {
    let mut tool = tool.clone();
    if let Some(fields) = tool.as_object_mut() {
        fields.entry("type").or_insert("function".into());
    }
    if let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) {
        function.entry("description").or_insert("".into());
        let parameters = function.entry("parameters").or_insert(json!({"type": "object"}));
        if let Some(parameters) = parameters.as_object_mut() {
            parameters.entry("required").or_insert(json!([]));
            let properties = parameters.entry("properties").or_insert(json!({})).as_object_mut();
            for property in properties.into_iter().flat_map(|all| all.values_mut()).filter_map(Value::as_object_mut) {
                property.entry("description").or_insert("".into());
            }
        }
    }
    tool
}
