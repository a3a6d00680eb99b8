//! Pieces of llguidance's Lark dialect. Whatever a client wrote goes through here, so it cannot add rules.

use serde_json::{Value, json};

use super::{references, size};

/// Any text.
pub const TEXT: &str = "/(?s:.*)/";
/// Whitespace is bounded everywhere, or a model could pad until its tokens ran out.
pub const SPACE: &str = r"/[ \n]{0,4}/";
const JSON_SPACE: &str = r" |\n{1,2}[ \t]{0,32}";

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn regex(pattern: &str) -> Result<String, String> {
    if pattern.is_empty() {
        return Err("the pattern is empty".to_owned());
    }
    if pattern.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
        return Err("the pattern ends in a lone backslash".to_owned());
    }
    // Nobody who writes `\d` wants the digits of every script.
    Ok(format!("/{}/", llguidance::regex_to_lark(pattern, "d")))
}

pub fn schema(schema: &Value) -> Result<String, String> {
    size::check(schema)?;
    references::check(schema)?;
    let mut fields = match schema {
        Value::Object(fields) => fields.clone(),
        Value::Bool(true) => serde_json::Map::new(),
        _ => return Err("a schema must be a JSON object".to_owned()),
    };
    // This also overwrites the client's own options, with which unsupported keywords would be dropped.
    fields.insert("x-guidance".to_owned(), json!({"whitespace_pattern": JSON_SPACE}));
    Ok(format!("%json {}", Value::Object(fields)))
}
