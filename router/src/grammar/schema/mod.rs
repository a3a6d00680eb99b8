//! Rewrites a JSON schema with only the keywords that llguidance enforces.
//!
//! Every value that fits the result fits the original. Where no grammar can say exactly the same, the result allows
//! less, and never more. Where that cannot be done either, the keyword is refused by name.

mod automaton;
mod document;
mod elimination;
mod facts;
mod formats;
mod lenient;
mod negation;
mod objects;
mod pattern;
mod product;
mod recursion;

use document::Definitions;
pub use document::{Document, entries, list};
use facts::{ARRAY, OBJECT, STRING, named_types};
pub use facts::{canonical, item_schemas};
use formats::Format;
pub use formats::{Format as StringFormat, named as string_format};
pub use lenient::lenient;
use recursion::Recursion;
use serde_json::{Map, Value, json};

/// llguidance enforces these as they are, and says what is wrong with their values.
const BOUNDS: [&str; 11] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
];
const MAX_CONTAINED: u64 = 100;

/// What becomes of `uniqueItems`, which no grammar can express.
#[derive(Clone, Copy, PartialEq)]
pub enum UniqueItems {
    /// The guide will enforce it.
    Tracked,
    Refused,
}

pub fn rewrite(schema: &Value, unique_items: UniqueItems) -> Result<Map<String, Value>, String> {
    let mut rewriter = Rewriter {
        document: Document::new(schema),
        definitions: Definitions::default(),
        unique_items,
        recursion: Recursion::default(),
    };
    let root = rewriter.schema(schema)?;
    while let Some(pending) = rewriter.definitions.pending() {
        let rewritten = rewriter.schema(pending)?;
        rewriter.definitions.push(rewritten);
    }
    Ok(rewriter.definitions.add_to(root))
}

struct Rewriter<'a> {
    document: Document<'a>,
    definitions: Definitions<'a>,
    unique_items: UniqueItems,
    recursion: Recursion<'a>,
}

impl<'a> Rewriter<'a> {
    fn each(&mut self, schemas: &'a [Value]) -> Result<Vec<Value>, String> {
        schemas.iter().map(|schema| self.nested(schema)).collect()
    }

    fn schema(&mut self, schema: &'a Value) -> Result<Value, String> {
        let fields = match schema {
            Value::Object(fields) => fields,
            Value::Bool(_) => return Ok(schema.clone()),
            _ => return Err("a schema must be a JSON object".to_owned()),
        };
        self.document.work.spend(4 + fields.len() + facts::listed(schema).map_or(0, <[_]>::len))?;
        let types = named_types(&schema["type"]);
        let is_alone = self.document.is_only_a_reference(schema);
        let mut keywords = if is_alone { Map::new() } else { self.own_keywords(schema)? };
        // Properties are written in the order in which the schema comes to them.
        let (mut parts, mut own_position) = (Vec::new(), 0);
        for (keyword, value) in fields.iter().filter(|(keyword, _)| !is_alone || *keyword == "$ref") {
            let members = || value.as_array().ok_or_else(|| format!("`{keyword}` must be a list"));
            let part = match keyword.as_str() {
                "properties" => {
                    own_position = parts.len();
                    continue;
                }
                "$ref" => match value.as_str().and_then(|reference| self.document.resolve(reference)) {
                    Some(target) if target.is_boolean() => target.clone(),
                    Some(target) => self.definitions.refer_to(target),
                    None => {
                        return Err(format!("the `$ref` {value} leads to no part of the schema. Put that in `$defs`"));
                    }
                },
                "const" | "enum" => json!({keyword: value}),
                "allOf" => {
                    let members = self.each(members()?)?;
                    self.intersection(members)?
                }
                "anyOf" => any_of(self.each(members()?)?),
                _ => continue,
            };
            parts.push(part);
        }
        for (keyword, value) in fields.iter().filter(|_| !is_alone) {
            let is_for = |kind| types & kind != 0;
            parts.push(match keyword.as_str() {
                "oneOf" => self.one_of(schema, value.as_array().ok_or("`oneOf` must be a list")?)?,
                "not" => self.not(schema, value)?,
                "if" if fields.contains_key("then") || fields.contains_key("else") => self.conditional(schema)?,
                "pattern" if is_for(STRING) => {
                    let plain =
                        pattern::plain(value.as_str().ok_or("`pattern` must be a string")?, &self.document.work)?;
                    all_of(plain.into_iter().map(|pattern| json!({"pattern": pattern})))
                }
                "format" if is_for(STRING) => format_of(schema)?,
                "propertyNames" if is_for(OBJECT) => self.property_names(value, &mut keywords)?,
                "dependencies" | "dependentRequired" | "dependentSchemas" if is_for(OBJECT) => {
                    self.dependencies(value)?
                }
                "unevaluatedProperties" if is_for(OBJECT) => self.unevaluated_properties(schema, value)?,
                "contains" if is_for(ARRAY) => self.contains(schema)?,
                "uniqueItems" if is_for(ARRAY) && value == true && self.unique_items == UniqueItems::Refused => {
                    return Err(unenforceable(keyword));
                }
                "unevaluatedItems" if is_for(ARRAY) && value != true && item_schemas(schema).1.is_none() => {
                    return Err(unenforceable(keyword));
                }
                "$dynamicRef" | "$recursiveRef" => return Err(unenforceable(keyword)),
                _ => continue,
            });
        }
        parts.insert(own_position, if keywords.is_empty() { true.into() } else { keywords.into() });
        product::pruned(self.intersection(parts)?, &self.document.work)
    }

    /// Those that keep their names.
    fn own_keywords(&mut self, schema: &'a Value) -> Result<Map<String, Value>, String> {
        let mut keywords = Map::new();
        for (keyword, value) in entries(schema) {
            let rewritten = match keyword.as_str() {
                "properties" | "patternProperties" => {
                    let mut all = Map::new();
                    for (name, schema) in value.as_object().ok_or_else(|| format!("`{keyword}` must be an object"))? {
                        let name = name.clone();
                        let name =
                            if keyword == "properties" { name } else { pattern::all(&[name], &self.document.work)? };
                        let schema = self.nested(schema)?;
                        let earlier = all.entry(name).or_insert(true.into());
                        *earlier = all_of([earlier.take(), schema]);
                    }
                    all.into()
                }
                "additionalProperties" => self.nested(value)?,
                name if name == "type" || name == "required" || BOUNDS.contains(&name) => value.clone(),
                _ => continue,
            };
            keywords.insert(keyword.clone(), rewritten);
        }
        let (first, others) = item_schemas(schema);
        if !first.is_empty() {
            keywords.insert("prefixItems".to_owned(), self.each(first)?.into());
        }
        if let Some(others) = others {
            keywords.insert("items".to_owned(), self.nested(others)?);
        }
        objects::close_if_counted(&mut keywords);
        Ok(keywords)
    }

    /// The items that are asked for come first.
    fn contains(&mut self, schema: &'a Value) -> Result<Value, String> {
        let count = schema["minContains"].as_u64().unwrap_or(1);
        if count > MAX_CONTAINED || !schema["maxContains"].is_null() {
            return Err(unenforceable(if count > MAX_CONTAINED { "minContains" } else { "maxContains" }));
        }
        let item = self.definitions.refer_to(&schema["contains"]);
        Ok(json!({"minItems": count, "prefixItems": vec![item; count as usize]}))
    }
}

fn format_of(schema: &Value) -> Result<Value, String> {
    let (name, has_pattern) =
        (schema["format"].as_str().ok_or("`format` must be a string")?, schema["pattern"].is_string());
    Ok(match formats::named(name) {
        // zod spells out each of its formats in a pattern, and its times have no zone.
        _ if has_pattern && name == "time" => true.into(),
        None if has_pattern => true.into(),
        None => return Err(format!("the `format` {} is unknown. Give a `pattern` with it", schema["format"])),
        Some(Format::Free) => true.into(),
        Some(Format::Known(name)) => json!({"format": name}),
        Some(Format::Pattern(pattern)) => json!({"pattern": pattern}),
    })
}

fn unenforceable(keyword: &str) -> String {
    format!("`{keyword}` cannot be enforced here. Leave it out")
}

fn all_of(parts: impl IntoIterator<Item = Value>) -> Value {
    joined("allOf", true, parts)
}

fn any_of(parts: impl IntoIterator<Item = Value>) -> Value {
    joined("anyOf", false, parts)
}

fn joined(keyword: &str, neutral: bool, parts: impl IntoIterator<Item = Value>) -> Value {
    let mut parts: Vec<_> = parts.into_iter().filter(|part| *part != neutral).collect();
    match parts.len() {
        0 => neutral.into(),
        1 => parts.remove(0),
        _ if parts.contains(&Value::Bool(!neutral)) => (!neutral).into(),
        _ => Value::Object(Map::from_iter([(keyword.to_owned(), parts.into())])),
    }
}
