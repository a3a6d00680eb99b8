//! Refuses a `$ref` that leads only back to itself. llguidance takes one, and fails when the output gets there.

use std::collections::HashMap;

use serde_json::Value;

/// How much of a reference an error quotes.
const MAX_QUOTED: usize = 100;

pub fn check(schema: &Value) -> Result<(), String> {
    let mut starts = Vec::new();
    gather(schema, &mut starts);
    // For each reference, the walk that met it first. Those that an earlier walk has met are known to end.
    let mut walks = HashMap::new();
    for (walk, start) in starts.into_iter().enumerate() {
        let mut next = Some(start);
        while let Some(reference) = next {
            match walks.insert(reference, walk) {
                None => next = reference.strip_prefix('#').and_then(|path| schema.pointer(path)?["$ref"].as_str()),
                Some(earlier) if earlier < walk => break,
                Some(_) => {
                    let reference: String = reference.chars().take(MAX_QUOTED).collect();
                    return Err(format!(
                        "the `$ref` {reference:?} leads only back to itself, so it describes no value. Point it at a \
                         schema that has a type"
                    ));
                }
            }
        }
    }
    Ok(())
}

fn gather<'a>(value: &'a Value, references: &mut Vec<&'a str>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| gather(item, references)),
        Value::Object(fields) => {
            references.extend(value["$ref"].as_str());
            fields.values().for_each(|field| gather(field, references));
        }
        _ => {}
    }
}
