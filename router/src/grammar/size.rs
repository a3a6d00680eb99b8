//! Refuses the schemas that llguidance would take too long to compile, or would compile and then fail to follow.
//!
//! It recurses once for each property of an object, and its work grows with their square, or their cube if their
//! number is limited. What only a `$ref` or an `anyOf` joins is not seen here; the sandbox covers that.

use std::collections::HashSet;

use serde_json::Value;

/// All of a schema's can end up in one object.
const MAX_PROPERTIES: usize = 5000;
const MAX_IN_OBJECT: usize = 1000;
const MAX_IN_COUNTED_OBJECT: usize = 128;
/// With twice as many, a mask can pass llguidance's bound on its work.
const MAX_OPTIONAL: usize = 500;
/// With `minProperties`, the parser follows one alternative for each optional property.
const MAX_OPTIONAL_WITH_MINIMUM: usize = 44;
/// What the parser has to follow at once: about four items for each optional property, or their square.
pub const MAX_ITEMS_IN_ROW: usize = 4096;

/// What a schema and the members of its `allOf` say together.
#[derive(Default)]
struct Object<'a> {
    names: HashSet<&'a str>,
    required: HashSet<&'a str>,
    minimum: u64,
    has_maximum: bool,
}

pub fn check(schema: &Value) -> Result<(), String> {
    let mut objects = Vec::new();
    gather(schema, false, &mut objects);
    let total: usize = objects.iter().map(|object| object.names.len()).sum();
    let excess = (total > MAX_PROPERTIES)
        .then(|| format!("a schema must have at most {MAX_PROPERTIES} properties in all. Given: {total}"));
    // Both, so that fixing one does not only bring up the other.
    let faults: Vec<_> = objects.iter().find_map(Object::fault).into_iter().chain(excess).collect();
    if faults.is_empty() { Ok(()) } else { Err(faults.join("; and ")) }
}

/// A literal is what `const` or `enum` holds, where every key is a required property.
fn gather<'a>(value: &'a Value, is_literal: bool, objects: &mut Vec<Object<'a>>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| gather(item, is_literal, objects)),
        Value::Object(_) => {
            let mut object = Object::default();
            object.join(value, is_literal, objects);
            if !object.names.is_empty() {
                objects.push(object);
            }
        }
        _ => {}
    }
}

impl<'a> Object<'a> {
    /// Adds what `schema` says of this object. The objects inside it go to `others`.
    fn join(&mut self, schema: &'a Value, is_literal: bool, others: &mut Vec<Self>) {
        for (key, value) in schema.as_object().into_iter().flatten() {
            match (key.as_str(), value) {
                _ if is_literal => {
                    self.require(key);
                    gather(value, true, others);
                }
                ("allOf", Value::Array(members)) => members.iter().for_each(|member| self.join(member, false, others)),
                ("properties", Value::Object(properties)) => {
                    self.names.extend(properties.keys().map(String::as_str));
                    properties.values().for_each(|property| gather(property, false, others));
                }
                ("required", Value::Array(names)) => {
                    names.iter().filter_map(Value::as_str).for_each(|name| self.require(name));
                }
                ("minProperties", Value::Number(count)) => self.minimum = self.minimum.max(count.as_u64().unwrap_or(0)),
                ("maxProperties", Value::Number(_)) => self.has_maximum = true,
                (key, _) => gather(value, matches!(key, "const" | "enum"), others),
            }
        }
    }

    fn require(&mut self, name: &'a str) {
        self.names.insert(name);
        self.required.insert(name);
    }

    fn fault(&self) -> Option<String> {
        let (all, optional) = (self.names.len(), self.names.len() - self.required.len());
        let is_counted = self.minimum > 0 || self.has_maximum;
        let needs_an_optional = self.minimum > self.required.len() as u64 && !self.has_maximum;
        let limits = [
            (is_counted, " with `minProperties` or `maxProperties`", MAX_IN_COUNTED_OBJECT, "", all),
            (true, "", MAX_IN_OBJECT, "", all),
            (needs_an_optional, " with `minProperties`", MAX_OPTIONAL_WITH_MINIMUM, " optional", optional),
            (true, "", MAX_OPTIONAL, " optional", optional),
        ];
        let (_, with, most, kind, count) =
            limits.into_iter().find(|&(applies, _, most, _, count)| applies && count > most)?;
        Some(format!("an object{with} must have at most {most}{kind} properties. Given: {count}"))
    }
}
