//! Pieces of llguidance's Lark dialect. Whatever a client wrote goes through here, so it cannot add rules.

use serde_json::{Value, json};

/// Any text.
pub const TEXT: &str = "/(?s:.*)/";
/// Whitespace is bounded everywhere, or a model could pad until its tokens ran out.
pub const SPACE: &str = r"/[ \n]{0,4}/";
const JSON_SPACE: &str = r" |\n{1,2}[ \t]{0,32}";
/// llguidance has no bound of its own here. For an object it recurses once for each property, and its work grows with
/// their square, or their cube if their number is limited. `allOf` can join all of a schema's into one object.
const MAX_PROPERTIES: usize = 5000;
const MAX_IN_OBJECT: usize = 1000;
const MAX_IN_COUNTED_OBJECT: usize = 128;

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
    let properties = count_properties(schema, false)?;
    if properties > MAX_PROPERTIES {
        return Err(format!("a schema must have at most {MAX_PROPERTIES} properties in all. Given: {properties}"));
    }
    let mut fields = match schema {
        Value::Object(fields) => fields.clone(),
        Value::Bool(true) => serde_json::Map::new(),
        _ => return Err("a schema must be a JSON object".to_owned()),
    };
    // This also overwrites the client's own options, with which unsupported keywords would be dropped.
    fields.insert("x-guidance".to_owned(), json!({"whitespace_pattern": JSON_SPACE}));
    Ok(format!("%json {}", Value::Object(fields)))
}

/// Refuses an object that has too many. A literal is what `const` or `enum` holds, where every key is a property.
fn count_properties(value: &Value, is_literal: bool) -> Result<usize, String> {
    let fields = match value {
        Value::Object(fields) => fields,
        Value::Array(items) => return items.iter().map(|item| count_properties(item, is_literal)).sum(),
        _ => return Ok(0),
    };
    let declared = if is_literal { Some(fields) } else { value["properties"].as_object() };
    let required = value["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let undeclared = required.filter(|name| !declared.is_some_and(|declared| declared.contains_key(*name)));
    let own = declared.map_or(0, |declared| declared.len()) + undeclared.count();
    let (most, kind) = if value["minProperties"].is_number() || value["maxProperties"].is_number() {
        (MAX_IN_COUNTED_OBJECT, " with `minProperties` or `maxProperties`")
    } else {
        (MAX_IN_OBJECT, "")
    };
    if own > most {
        return Err(format!("an object{kind} must have at most {most} properties. Given: {own}"));
    }
    fields.iter().try_fold(own, |count, (name, field)| {
        Ok(count + count_properties(field, is_literal || matches!(name.as_str(), "const" | "enum"))?)
    })
}
