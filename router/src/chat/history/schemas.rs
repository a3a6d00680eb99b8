//! Shows a model the parts of a tool's schema that its template leaves out.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::chat::json;

const KEYWORDS: [&str; 5] = ["description", "type", "properties", "required", "nullable"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SchemaPart {
    /// What a `$ref` points to, which is how pydantic writes every nested model.
    Reference,
    /// A property whose name is also a keyword of schemas.
    KeywordName,
}

impl SchemaPart {
    pub const ALL: [Self; 2] = [Self::Reference, Self::KeywordName];

    /// A schema that has `text` only inside this part.
    pub fn example(self, text: &str) -> Value {
        let object = |name: &str, schema| json!({"type": "object", "properties": {name: schema}, "required": [name]});
        match self {
            Self::Reference => {
                let mut schema = object("key", json!({"$ref": "#/$defs/Inner", "description": "A key"}));
                schema["$defs"] = json!({"Inner": object(text, json!({"type": "string"}))});
                schema
            }
            Self::KeywordName => {
                let mut schema = object("description", json!({"type": "string", "description": text}));
                // Some templates show no property's description, whatever its name.
                schema["properties"]["description"]["enum"] = json!([text]);
                schema
            }
        }
    }

    fn is_in(self, schema: &Value) -> bool {
        let is_here = match self {
            Self::Reference => schema["$ref"].is_string(),
            Self::KeywordName => KEYWORDS.iter().any(|name| schema["properties"][name].is_object()),
        };
        is_here
            || match schema {
                Value::Object(fields) => fields.values().any(|inner| self.is_in(inner)),
                Value::Array(items) => items.iter().any(|inner| self.is_in(inner)),
                _ => false,
            }
    }
}

/// Adds the whole schema to the description of each tool that has one of the `dropped` parts.
pub fn describe<'a>(tools: &'a [Value], dropped: &[SchemaPart]) -> Cow<'a, [Value]> {
    let mut described = Cow::Borrowed(tools);
    for (index, tool) in tools.iter().enumerate() {
        let (own, schema) = (tool["function"]["description"].as_str(), &tool["function"]["parameters"]);
        if dropped.iter().any(|part| part.is_in(schema)) {
            let text = format!("{} The JSON schema of its arguments: {}", own.unwrap_or_default(), json::line(schema));
            described.to_mut()[index]["function"]["description"] = text.trim_start().into();
        }
    }
    described
}
