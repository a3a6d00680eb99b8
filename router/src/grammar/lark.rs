//! Pieces of llguidance's Lark dialect. Whatever a client wrote goes through here, so it cannot add rules.

use serde_json::{Deserializer, Map, Value, json};

use super::{
    references,
    schema::{UniqueItems, entries, list, rewrite},
    size,
};

/// Any text.
pub const TEXT: &str = "/(?s:.*)/";
/// Whitespace is bounded, or a model could pad until its tokens ran out.
const JSON_SPACE: &str = r" |\n{1,2}[ \t]{0,32}";
/// A key that llguidance passes over. It carries a schema with `uniqueItems` to the guide.
const TRACKED: &str = "x-tracked";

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

/// For JSON anywhere in an answer, such as a call's arguments.
pub fn schema(schema: &Value) -> Result<String, String> {
    // Some models have learnt to spell each letter beyond ASCII as `\u00e9` in their calls.
    json_rule(schema, UniqueItems::Refused, true)
}

/// For the JSON that is the answer itself, of which a grammar has one. Only there can the guide follow `uniqueItems`.
pub(super) fn answer_schema(schema: &Value) -> Result<String, String> {
    json_rule(schema, if has_unique_items(schema) { UniqueItems::Tracked } else { UniqueItems::Refused }, false)
}

/// The schema that `answer_schema` has left in a grammar for the guide.
pub(super) fn tracked_schema(source: &str) -> Option<Value> {
    let (_, rest) = source.split_once(&format!("%json {{\"{TRACKED}\":"))?;
    Deserializer::from_str(rest).into_iter().next()?.ok()
}

fn json_rule(schema: &Value, unique_items: UniqueItems, escapes_any: bool) -> Result<String, String> {
    size::check(schema)?;
    references::check(schema)?;
    let mut fields =
        Map::from_iter((unique_items == UniqueItems::Tracked).then(|| (TRACKED.to_owned(), schema.clone())));
    fields.extend(rewrite(schema, unique_items)?);
    let options = json!({"whitespace_pattern": JSON_SPACE, "json_allow_general_unicode_escapes": escapes_any});
    fields.insert("x-guidance".to_owned(), options);
    Ok(format!("%json {}", Value::Object(fields)))
}

fn has_unique_items(value: &Value) -> bool {
    value["uniqueItems"] == true || list(value).iter().chain(entries(value).map(|(_, it)| it)).any(has_unique_items)
}
