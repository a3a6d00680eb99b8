//! The ways in which clients write a grammar: TGI's `{type, value}`, and OpenAI's `response_format`.

use serde_json::{Value, json};

use crate::{engine::Error, grammar::Grammar};

/// What OpenAI's wrapper around a schema may hold besides the schema.
const WRAPPER_FIELDS: [&str; 4] = ["name", "description", "strict", "schema"];

pub fn read(field: &'static str, given: Option<&Value>) -> Result<Option<Grammar>, Error> {
    given.map_or(Ok(None), of_value).map_err(|problem| Error::invalid(field, problem))
}

fn of_value(given: &Value) -> Result<Option<Grammar>, String> {
    let value = ["value", "json_schema", "schema"].iter().map(|name| &given[name]).find(|value| !value.is_null());
    let schema = match (given["type"].as_str(), value) {
        (Some("text"), _) => return Ok(None),
        (Some("regex"), Some(Value::String(pattern))) => return Ok(Some(Grammar::Regex(pattern.clone()))),
        (Some("regex"), _) => return Err("of type `regex` needs a pattern as its `value`".to_owned()),
        (Some("json" | "json_object"), None) => any_object(),
        (Some("json" | "json_object"), Some(schema)) => parsed(schema)?,
        (Some("json_schema"), Some(wrapper)) => unwrapped(parsed(wrapper)?)?,
        (Some("json_schema"), None) => return Err("of type `json_schema` needs `json_schema` or `value`".to_owned()),
        _ => return Err("must be an object whose `type` is text, json, json_object, json_schema or regex".to_owned()),
    };
    Ok(Some(Grammar::Schema(schema)))
}

/// Some clients leave the wrapper out.
fn unwrapped(wrapper: Value) -> Result<Value, String> {
    let is_wrapper =
        |fields: &serde_json::Map<_, _>| fields.keys().all(|key: &String| WRAPPER_FIELDS.contains(&&**key));
    match &wrapper["schema"] {
        Value::Null if wrapper.as_object().is_some_and(is_wrapper) => Ok(any_object()),
        Value::Null => Ok(wrapper),
        schema => parsed(schema),
    }
}

fn parsed(schema: &Value) -> Result<Value, String> {
    match schema {
        Value::String(text) => {
            serde_json::from_str(text).map_err(|error| format!("has a schema that is not JSON: {error}"))
        }
        schema => Ok(schema.clone()),
    }
}

fn any_object() -> Value {
    json!({"type": "object"})
}
