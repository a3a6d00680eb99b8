//! Finds what the parts of a schema refer to.

use std::{
    cell::{Cell, OnceCell},
    collections::HashMap,
    ptr,
};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

/// Rewriting runs outside the sandbox, so it has a bound of its own. This many steps take about a second.
const MAX_STEPS: usize = 4_000_000;
/// Schemas past this many are left out of what is known about a value.
const MAX_CONJUNCTS: usize = 256;

/// What is left of the steps for one schema.
pub struct Work(Cell<usize>);

impl Default for Work {
    fn default() -> Self {
        Self(Cell::new(MAX_STEPS))
    }
}

impl Work {
    pub fn spend(&self, steps: usize) -> Result<(), String> {
        self.0.set(self.0.get().saturating_sub(steps));
        if self.0.get() == 0 { Err("it is too large for the grammar engine. Make it smaller".into()) } else { Ok(()) }
    }
}

pub struct Document<'a> {
    root: &'a Value,
    /// Up to draft 7, the keywords beside a `$ref` mean nothing.
    is_old_draft: bool,
    /// The schemas that have an `$id` or an `$anchor`.
    named: OnceCell<HashMap<&'a str, &'a Value>>,
    pub work: Work,
}

impl<'a> Document<'a> {
    pub fn new(root: &'a Value) -> Self {
        let is_old_draft = root["$schema"].as_str().is_some_and(|address| address.contains("draft-0"));
        Self { root, is_old_draft, named: OnceCell::new(), work: Work::default() }
    }

    /// Nothing is fetched: a reference has to lead to a part of this document.
    pub fn resolve(&self, reference: &str) -> Option<&'a Value> {
        let named = |name: &str| self.named.get_or_init(|| names_in(self.root)).get(name).copied();
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let base = if address.is_empty() { self.root } else { named(address)? };
        match &*percent_decode_str(fragment).decode_utf8_lossy() {
            "" | "/" => Some(base),
            path if path.starts_with('/') => base.pointer(path).or_else(|| base.pointer(fragment)),
            anchor => named(anchor),
        }
    }

    pub fn is_only_a_reference(&self, schema: &Value) -> bool {
        self.is_old_draft && schema["$ref"].is_string()
    }

    /// The schemas that a value fits if it fits all of `schemas`: those, and what `$ref` and `allOf` add.
    pub fn conjuncts(&self, schemas: &[&'a Value]) -> Vec<&'a Value> {
        let (mut all, mut next) = (schemas.to_vec(), 0);
        while let Some(&schema) = all.get(next) {
            let members = if self.is_only_a_reference(schema) { &[] } else { list(&schema["allOf"]) };
            let target = schema["$ref"].as_str().and_then(|reference| self.resolve(reference));
            for more in target.into_iter().chain(members).take(MAX_CONJUNCTS.saturating_sub(all.len())) {
                if !all.iter().any(|known| ptr::eq(*known, more)) {
                    all.push(more);
                }
            }
            next += 1;
        }
        all.retain(|schema| !self.is_only_a_reference(schema));
        all
    }
}

fn names_in(root: &Value) -> HashMap<&str, &Value> {
    let (mut named, mut open) = (HashMap::new(), vec![root]);
    while let Some(value) = open.pop() {
        for name in ["$id", "id", "$anchor"].iter().filter_map(|key| value[key].as_str()) {
            named.entry(name.trim_matches('#')).or_insert(value);
        }
        open.extend(list(value).iter().chain(entries(value).map(|(_, field)| field)));
    }
    named
}

/// The `$defs` of a rewritten schema. Each is rewritten once, which is what ends a recursion.
#[derive(Default)]
pub struct Definitions<'a> {
    numbers: HashMap<*const Value, usize>,
    originals: Vec<&'a Value>,
    rewritten: Map<String, Value>,
}

impl<'a> Definitions<'a> {
    pub fn refer_to(&mut self, schema: &'a Value) -> Value {
        let number = *self.numbers.entry(ptr::from_ref(schema)).or_insert_with(|| {
            self.originals.push(schema);
            self.originals.len() - 1
        });
        json!({"$ref": format!("#/$defs/{number}")})
    }

    /// The schema that a result of `refer_to` stands for.
    pub fn original(&self, reference: &Value) -> Option<&'a Value> {
        self.originals.get(reference["$ref"].as_str()?.rsplit('/').next()?.parse::<usize>().ok()?).copied()
    }

    /// The first that has not been given to `push` yet.
    pub fn pending(&self) -> Option<&'a Value> {
        self.originals.get(self.rewritten.len()).copied()
    }

    pub fn push(&mut self, rewritten: Value) {
        self.rewritten.insert(self.rewritten.len().to_string(), rewritten);
    }

    pub fn add_to(self, root: Value) -> Map<String, Value> {
        let mut fields = match root {
            Value::Object(fields) => fields,
            Value::Bool(true) => Map::new(),
            other => Map::from_iter([("allOf".to_owned(), json!([other]))]),
        };
        if !self.rewritten.is_empty() {
            fields.insert("$defs".to_owned(), self.rewritten.into());
        }
        fields
    }
}

/// The items, if it is an array.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The fields, if it is an object.
pub fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}
