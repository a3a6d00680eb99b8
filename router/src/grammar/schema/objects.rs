//! The keywords for objects that llguidance lacks.

use serde_json::{Map, Value, json};

use super::{
    Rewriter, all_of, any_of,
    document::{entries, list},
    facts::STRING,
    formats::{self, Format},
    pattern, unenforceable,
};

/// Besides these, the schema of a name can have nothing that would rule a string out.
const UNREAD_IN_NAMES: [&str; 5] = ["anyOf", "oneOf", "not", "if", "$dynamicRef"];

impl<'a> Rewriter<'a> {
    /// An object that has only such names. The patterns among its own `keywords` are narrowed in place, since the
    /// engine cannot join two that overlap.
    pub(super) fn property_names(&self, names: &'a Value, keywords: &mut Map<String, Value>) -> Result<Value, String> {
        let facts = self.document.facts(&[names])?;
        let mut patterns = Vec::new();
        for &part in &facts.0 {
            let is_lost = part["$ref"].as_str().is_some_and(|reference| self.document.resolve(reference).is_none());
            if is_lost || UNREAD_IN_NAMES.iter().any(|keyword| part.get(keyword).is_some()) {
                return Err(unenforceable("propertyNames"));
            }
            patterns.extend(part["pattern"].as_str().map(String::from));
            match part["format"].as_str().map(formats::named) {
                Some(Some(Format::Pattern(pattern))) => patterns.push(pattern),
                Some(Some(Format::Known(_)) | None) if part["pattern"].is_null() => {
                    return Err(unenforceable("propertyNames"));
                }
                _ => {}
            }
            if let (least, most @ Some(_)) | (least @ Some(_), most) =
                (part["minLength"].as_u64(), part["maxLength"].as_u64())
            {
                let most = most.map_or_else(String::new, |most| most.to_string());
                patterns.push(format!("^(?s:.{{{},{most}}})$", least.unwrap_or(0)));
            }
        }
        let values = if facts.types() & STRING == 0 { Some(&[][..]) } else { facts.values() };
        if let Some(values) = values {
            if !patterns.is_empty() || facts.0.iter().filter_map(|part| super::facts::listed(part)).count() > 1 {
                return Err(unenforceable("propertyNames"));
            }
            // As a pattern, they may come in any order.
            let words: Vec<_> = values.iter().filter_map(Value::as_str).map(regex_syntax::escape).collect();
            if words.is_empty() {
                return Ok(json!({"additionalProperties": false}));
            }
            patterns.push(format!("^(?:{})$", words.join("|")));
        }
        if patterns.is_empty() {
            return Ok(true.into());
        }
        let work = &self.document.work;
        let Some(Value::Object(own)) = keywords.shift_remove("patternProperties") else {
            return Ok(
                json!({"patternProperties": {pattern::all(&patterns, work)?: true}, "additionalProperties": false}),
            );
        };
        if keywords.contains_key("properties") || keywords.contains_key("required") {
            return Err(unenforceable("propertyNames"));
        }
        let narrowed =
            own.into_iter().map(|(own, schema)| Ok((pattern::all(&[&patterns[..], &[own]].concat(), work)?, schema)));
        keywords.insert("patternProperties".to_owned(), Value::Object(narrowed.collect::<Result<_, String>>()?));
        keywords.insert("additionalProperties".to_owned(), false.into());
        Ok(true.into())
    }

    /// Each property is either absent, or comes with what it depends on.
    pub(super) fn dependencies(&mut self, given: &'a Value) -> Result<Value, String> {
        let mut each = Vec::new();
        for (name, needs) in entries(given) {
            let needs = match needs {
                Value::Array(names) => json!({"required": names}),
                Value::String(name) => json!({"required": [name]}),
                schema => self.nested(schema)?,
            };
            each.push(any_of([json!({"properties": {name: false}}), all_of([json!({"required": [name]}), needs])]));
        }
        Ok(all_of(each))
    }

    /// Holds every property to `others` but those that are sure to be evaluated.
    pub(super) fn unevaluated_properties(&mut self, parent: &'a Value, others: &'a Value) -> Result<Value, String> {
        let facts = self.document.facts(&[parent])?;
        let has = |keyword: &str| facts.0.iter().any(|part| part.get(keyword).is_some());
        if others == true || has("additionalProperties") {
            return Ok(true.into());
        }
        if ["anyOf", "oneOf", "if", "dependentSchemas", "patternProperties"].into_iter().any(has) {
            return Err(unenforceable("unevaluatedProperties"));
        }
        let names: Map<_, _> = facts.declared().map(|name| (name.to_owned(), true.into())).collect();
        Ok(json!({"properties": names, "additionalProperties": self.nested(others)?}))
    }
}

/// The engine counts optional properties only in an object that allows no others.
pub fn close_if_counted(keywords: &mut Map<String, Value>) {
    let required = keywords.get("required").map_or(&[][..], list);
    let names = keywords.get("properties").into_iter().flat_map(entries);
    let (required, optional) =
        (required.len(), names.filter(|(name, _)| !required.iter().any(|it| it == *name)).count());
    let count = |keyword| keywords.get(keyword).and_then(Value::as_u64).map(|count| count as usize);
    let (least, most) = (count("minProperties").unwrap_or(0), count("maxProperties"));
    if optional == 0 || least <= required && most.is_none() || keywords.contains_key("patternProperties") {
        return;
    }
    keywords.insert("additionalProperties".to_owned(), false.into());
    if most.is_some_and(|most| most >= required + optional) {
        keywords.shift_remove("maxProperties");
    }
}
