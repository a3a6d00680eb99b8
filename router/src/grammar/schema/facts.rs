//! What is sure about a value that fits some schemas, and whether two such sets of facts rule each other out.

use std::{collections::HashSet, slice};

use serde_json::Value;

use super::document::{Document, entries, list};

/// A set of JSON's types.
pub type Types = u8;

pub const BOOLEAN: Types = 2;
pub const INTEGER: Types = 4;
pub const NUMBER: Types = INTEGER | 8;
pub const STRING: Types = 16;
pub const ARRAY: Types = 32;
pub const OBJECT: Types = 64;
pub const ANY: Types = 127;
pub const TYPES: [(&str, Types); 7] = [
    ("null", 1),
    ("boolean", BOOLEAN),
    ("integer", INTEGER),
    ("number", NUMBER),
    ("string", STRING),
    ("array", ARRAY),
    ("object", OBJECT),
];
/// How far into properties and alternatives a proof may go.
pub const DEPTH: usize = 4;

/// Those that a `type` names. A name that is unknown stands for all.
pub fn named_types(given: &Value) -> Types {
    match given {
        Value::Array(names) => names.iter().fold(0, |all, name| all | named_types(name)),
        _ => TYPES.iter().find(|(name, _)| given == name).map_or(ANY, |(_, types)| *types),
    }
}

pub fn type_of(value: &Value) -> Types {
    match value {
        Value::Null => 1,
        Value::Bool(_) => BOOLEAN,
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => INTEGER,
        Value::Number(_) => NUMBER,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

/// What `const` or `enum` lists.
pub fn listed(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The same for values that JSON Schema counts as equal, such as 1 and 1.0.
pub fn canonical(value: &Value) -> String {
    match value {
        // Adding zero drops the sign of -0.
        Value::Number(number) => number.as_f64().map_or_else(|| number.to_string(), |it| (it + 0.0).to_string()),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(canonical)).join(",")),
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().map(|(key, it)| format!("{key:?}:{}", canonical(it))).collect();
            fields.sort();
            format!("{{{}}}", fields.join(","))
        }
        other => other.to_string(),
    }
}

/// The schemas of the first items of an array, and that of the others, in any draft.
pub fn item_schemas(schema: &Value) -> (&[Value], Option<&Value>) {
    match schema.get("items") {
        Some(Value::Array(first)) => (first, schema.get("additionalItems")),
        others => (list(&schema["prefixItems"]), others),
    }
}

/// A value fits each of these schemas.
pub struct Facts<'a>(pub Vec<&'a Value>);

impl<'a> Facts<'a> {
    pub fn types(&self) -> Types {
        self.0.iter().fold(ANY, |types, &schema| {
            let of_values = listed(schema).map_or(ANY, |values| values.iter().fold(0, |all, it| all | type_of(it)));
            if schema == false { 0 } else { types & of_values & named_types(&schema["type"]) }
        })
    }

    pub fn values(&self) -> Option<&'a [Value]> {
        self.0.iter().filter_map(|schema| listed(schema)).min_by_key(|values| values.len())
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.0.iter().flat_map(|schema| list(&schema["required"])).filter_map(Value::as_str)
    }

    pub fn declared(&self) -> impl Iterator<Item = &'a str> {
        self.0.iter().flat_map(|schema| entries(&schema["properties"])).map(|(name, _)| name.as_str())
    }

    pub fn property(&self, name: &str) -> Vec<&'a Value> {
        let others = |it: &'a Value| it.get("additionalProperties").filter(|_| it["patternProperties"].is_null());
        self.0.iter().filter_map(|&schema| schema["properties"].get(name).or_else(|| others(schema))).collect()
    }

    pub fn first_item(&self) -> Vec<&'a Value> {
        self.0
            .iter()
            .map(|schema| item_schemas(schema))
            .filter_map(|(first, others)| first.first().or(others))
            .collect()
    }

    fn numbers(&self, keyword: &'static str) -> impl Iterator<Item = f64> {
        self.0.iter().filter_map(move |schema| schema[keyword].as_f64())
    }

    /// Whether a maximum here is less than a minimum of the `other`.
    fn is_below(&self, other: &Self, [least, most]: [&'static str; 2]) -> bool {
        self.numbers(most).any(|most| other.numbers(least).any(|least| most < least))
    }

    fn alternatives(&self) -> impl Iterator<Item = &'a [Value]> {
        self.0.iter().flat_map(|schema| [list(&schema["anyOf"]), list(&schema["oneOf"])]).filter(|all| !all.is_empty())
    }
}

impl<'a> Document<'a> {
    pub fn facts(&self, schemas: &[&'a Value]) -> Result<Facts<'a>, String> {
        let all = self.conjuncts(schemas);
        let size = |it: &&Value| 4 + listed(it).map_or(0, <[_]>::len) + list(&it["required"]).len() / 4;
        self.work.spend(all.iter().map(size).sum())?;
        Ok(Facts(all))
    }

    /// True only if no value of these `types` fits both all of `these` and all of `those`.
    pub fn are_disjoint(
        &self,
        these: &[&'a Value],
        those: &[&'a Value],
        types: Types,
        depth: usize,
    ) -> Result<bool, String> {
        let (a, b) = (self.facts(these)?, self.facts(those)?);
        let mut open = types & a.types() & b.types();
        if let Some((a, b)) = a.values().zip(b.values()) {
            let taken: HashSet<_> = b.iter().map(canonical).collect();
            open &= a.iter().filter(|value| taken.contains(&canonical(value))).fold(0, |all, it| all | type_of(it));
        }
        let bounds =
            [(NUMBER, ["minimum", "maximum"]), (STRING, ["minLength", "maxLength"]), (ARRAY, ["minItems", "maxItems"])];
        for (types, keywords) in bounds {
            if open & types != 0 && (a.is_below(&b, keywords) || b.is_below(&a, keywords)) {
                open &= !types;
            }
        }
        let Some(depth) = depth.checked_sub(1) else { return Ok(open == 0) };
        for name in a.required().chain(b.required()) {
            if open & OBJECT != 0 && self.are_disjoint(&a.property(name), &b.property(name), ANY, depth)? {
                open &= !OBJECT;
            }
        }
        for (facts, others) in [(&b, these), (&a, those)] {
            for alternatives in facts.alternatives() {
                let mut are_all = open != 0;
                for alternative in alternatives {
                    are_all = are_all && self.are_disjoint(&[alternative], others, open, depth)?;
                }
                if are_all {
                    return Ok(true);
                }
            }
        }
        Ok(open == 0)
    }
}
