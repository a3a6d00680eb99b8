//! Leaves out of a schema what cannot be enforced exactly, for tools that are not strict.

use serde_json::{Map, Value, json};

use super::{
    document::{Definitions, Document, entries, list},
    facts::{ANY, item_schemas, named_types},
    pattern,
};
use crate::grammar::lark;

/// The formats of which a grammar allows all usual values.
const FORMATS: [&str; 8] = ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];
/// Where these are left out, so are properties that they may declare.
const MAY_DECLARE: [&str; 6] = ["patternProperties", "$ref", "then", "else", "dependencies", "dependentSchemas"];
/// The engine spells out each repetition.
const MAX_COUNT: f64 = 10_000.0;

/// A schema that `lark::schema` takes, and that allows whatever this one does.
pub fn lenient(schema: &Value) -> Value {
    let mut loosener = Loosener { document: Document::new(schema), definitions: Definitions::default() };
    let root = loosener.schema(schema);
    while let Some(pending) = loosener.definitions.pending() {
        let loosened = loosener.schema(pending);
        loosener.definitions.push(loosened);
    }
    let loosened = Value::Object(loosener.definitions.add_to(root));
    match loosener.document.work.spend(0).and_then(|()| lark::schema(&loosened)) {
        Ok(_) => loosened,
        Err(_) if named_types(&schema["type"]) == ANY => json!({}),
        Err(_) => json!({"type": schema["type"]}),
    }
}

struct Loosener<'a> {
    document: Document<'a>,
    definitions: Definitions<'a>,
}

impl<'a> Loosener<'a> {
    fn each(&mut self, schemas: &'a [Value]) -> Value {
        schemas.iter().map(|schema| self.schema(schema)).collect()
    }

    fn schema(&mut self, schema: &'a Value) -> Value {
        let Value::Object(fields) = schema else { return json!(schema != false) };
        if self.document.work.spend(4 + fields.len()).is_err() {
            return true.into();
        }
        let target = schema["$ref"].as_str().and_then(|reference| self.document.resolve(reference));
        if let Some(target) = target.filter(|_| !fields.contains_key("properties")) {
            // A chain of references may lead back to its start.
            let ends = self.document.conjuncts(&[target]).iter().any(|part| part["$ref"].is_null());
            return if ends { self.definitions.refer_to(target) } else { true.into() };
        }
        let mut kept = Map::new();
        for (keyword, value) in fields {
            let has_members = !list(value).is_empty();
            let (keyword, value) = match keyword.as_str() {
                "properties" if value.is_object() => {
                    (&**keyword, entries(value).map(|(name, schema)| (name.clone(), self.schema(schema))).collect())
                }
                "additionalProperties" if !fields.contains_key("patternProperties") => (&**keyword, self.schema(value)),
                "allOf" | "anyOf" if has_members => (&**keyword, self.each(list(value))),
                "oneOf" if has_members => ("anyOf", self.each(list(value))),
                _ if self.is_exact(keyword, schema) => (&**keyword, value.clone()),
                _ => continue,
            };
            kept.insert(keyword.to_owned(), value);
        }
        let (first, others) = item_schemas(schema);
        kept.extend((!first.is_empty()).then(|| ("prefixItems".to_owned(), self.each(first))));
        kept.extend(others.map(|others| ("items".to_owned(), self.schema(others))));
        if MAY_DECLARE.iter().any(|keyword| fields.contains_key(*keyword)) {
            kept.entry("additionalProperties").or_insert(true.into());
        }
        // OpenAPI's way to allow null.
        if schema["nullable"] == true { json!({"anyOf": [kept, {"type": "null"}]}) } else { kept.into() }
    }

    /// Whether a keyword that holds no schema is well formed, and can stay as it is.
    fn is_exact(&self, keyword: &str, schema: &Value) -> bool {
        let value = &schema[keyword];
        let are_ordered = |least: &[&str], most: &[&str]| {
            let numbers = |names: &[&str]| Vec::from_iter(names.iter().filter_map(|name| schema[name].as_f64()));
            numbers(least).iter().all(|least| numbers(most).iter().all(|most| least <= most))
        };
        let is_count = value.is_u64() && value.as_f64() <= Some(MAX_COUNT);
        match keyword {
            "type" => !matches!(named_types(value), 0 | ANY),
            "const" => true,
            "enum" => list(value).iter().any(|it| super::facts::type_of(it) & named_types(&schema["type"]) != 0),
            "required" => value.is_array() && list(value).iter().all(Value::is_string),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                value.is_number() && are_ordered(&["minimum", "exclusiveMinimum"], &["maximum", "exclusiveMaximum"])
            }
            "multipleOf" => is_count && value != 0,
            "minLength" | "maxLength" => is_count && are_ordered(&["minLength"], &["maxLength"]),
            "minItems" | "maxItems" => is_count && are_ordered(&["minItems"], &["maxItems"]),
            "format" => schema["pattern"].is_null() && FORMATS.iter().any(|format| value == format),
            "pattern" => value.as_str().is_some_and(|given| pattern::plain(given, &self.document.work).is_ok()),
            _ => false,
        }
    }
}
