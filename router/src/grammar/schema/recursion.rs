//! llguidance cannot join conditions to a reference that leads back to where it stands, as in a recursive `oneOf`.
//!
//! So there the definition is copied, and the place where that happens becomes a definition itself, which ends it.

use std::{
    collections::{HashMap, HashSet},
    ptr,
};

use serde_json::Value;

use super::{
    Rewriter, all_of,
    document::{entries, list},
};

const MAX_NESTED_COPIES: usize = 8;

#[derive(Default)]
pub struct Recursion<'a> {
    known: HashMap<*const Value, bool>,
    /// The definitions that are being copied.
    copying: Vec<&'a Value>,
}

impl<'a> Rewriter<'a> {
    /// Rewrites a schema that stands inside another.
    pub(super) fn nested(&mut self, schema: &'a Value) -> Result<Value, String> {
        let members = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| list(&schema[keyword]));
        let has_siblings = entries(schema).any(|(key, _)| !["$ref", "title", "description"].contains(&key.as_str()));
        for part in members.chain(has_siblings.then_some(schema)) {
            if let Some(target) = part["$ref"].as_str().and_then(|reference| self.document.resolve(reference))
                && self.is_recursive(target)?
            {
                return Ok(self.definitions.refer_to(schema));
            }
        }
        self.schema(schema)
    }

    /// Of schemas that have been rewritten.
    pub(super) fn intersection(&mut self, mut parts: Vec<Value>) -> Result<Value, String> {
        parts.retain(|part| part != true);
        if parts.len() > 1 {
            parts.iter_mut().try_for_each(|part| self.copy_definitions(part))?;
        }
        Ok(all_of(parts))
    }

    fn copy_definitions(&mut self, rewritten: &mut Value) -> Result<(), String> {
        if let Some(original) = self.definitions.original(rewritten) {
            let copying = &self.recursion.copying;
            let is_free = copying.len() < MAX_NESTED_COPIES && !copying.iter().any(|it| ptr::eq(*it, original));
            if is_free && self.is_recursive(original)? {
                self.recursion.copying.push(original);
                *rewritten = self.schema(original)?;
                self.copy_definitions(rewritten)?;
                self.recursion.copying.pop();
            }
            return Ok(());
        }
        let joins =
            rewritten.as_object_mut().into_iter().flatten().filter(|(key, _)| *key == "allOf" || *key == "anyOf");
        joins.filter_map(|(_, members)| members.as_array_mut()).flatten().try_for_each(|it| self.copy_definitions(it))
    }

    /// Whether what is inside it, or what that refers to, leads back to it.
    fn is_recursive(&mut self, schema: &'a Value) -> Result<bool, String> {
        if let Some(&known) = self.recursion.known.get(&ptr::from_ref(schema)) {
            return Ok(known);
        }
        let (mut open, mut seen, mut is_found) = (vec![schema], HashSet::new(), false);
        while let Some(value) = open.pop().filter(|_| !is_found) {
            self.document.work.spend(1)?;
            let target = value["$ref"].as_str().and_then(|reference| self.document.resolve(reference));
            let inner = entries(value).filter(|(key, _)| *key != "$defs" && *key != "definitions").map(|(_, it)| it);
            for next in inner.chain(list(value)).chain(target).filter(|it| it.is_object() || it.is_array()) {
                is_found |= ptr::eq(next, schema);
                open.extend(seen.insert(ptr::from_ref(next)).then_some(next));
            }
        }
        self.recursion.known.insert(ptr::from_ref(schema), is_found);
        Ok(is_found)
    }
}
