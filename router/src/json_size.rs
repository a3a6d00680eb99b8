//! Estimates the memory that JSON takes once it is parsed, which can be a hundred times its length.

use serde_json::{Map, Value};

/// What the allocator takes for even the shortest string.
pub const ALLOCATION: usize = 32;
/// A list's capacity doubles as it grows.
const ITEM: usize = 2 * size_of::<Value>();
/// A field's hash, name and index, beside its value.
const KEY: usize = 2 * 40 + ALLOCATION;
/// A list or an object starts with room for four items.
const CONTAINER: usize = ITEM + 2 * KEY;
/// Lists that are nested in each other take the most for their length.
pub const MOST_PER_BYTE: usize = (ITEM + CONTAINER) / 2;

/// What a text of JSON holds, counted without parsing it.
#[derive(Default)]
pub struct Counts {
    pub values: usize,
    pub containers: usize,
    /// Once it is parsed.
    pub bytes: usize,
}

impl Counts {
    pub fn of(json: &[u8]) -> Self {
        let (mut counts, mut is_in_string, mut rest) = (Self::default(), false, json.iter());
        while let Some(byte) = rest.next() {
            match byte {
                b'"' => (is_in_string, counts.bytes) = (!is_in_string, counts.bytes + ALLOCATION / 2),
                b'\\' => _ = rest.next(),
                _ if is_in_string => {}
                b',' => counts.values += 1,
                b':' => counts.bytes += KEY,
                b'[' | b'{' => (counts.values, counts.containers) = (counts.values + 1, counts.containers + 1),
                _ => {}
            }
        }
        counts.bytes += json.len() + counts.values * ITEM + counts.containers * CONTAINER;
        counts
    }
}

pub fn of_value(value: &Value) -> usize {
    match value {
        Value::String(text) => ALLOCATION + text.len(),
        Value::Array(items) => CONTAINER + items.iter().map(|item| ITEM + of_value(item)).sum::<usize>(),
        Value::Object(fields) => of_object(fields),
        _ => 0,
    }
}

pub fn of_object(fields: &Map<String, Value>) -> usize {
    let each = fields.iter().map(|(name, value)| KEY + name.len() + ITEM + of_value(value));
    if fields.is_empty() { 0 } else { CONTAINER + each.sum::<usize>() }
}
