//! Reads JSON a byte at a time, and notices an item that comes twice in an array with `uniqueItems`.

use std::{collections::HashSet, ptr, sync::Arc};

use serde_json::Value;

use crate::grammar::schema::{Document, canonical, entries, item_schemas, list};

/// The grammar has kept the text well formed, so this only has to find where its parts lie.
#[derive(Clone, Default)]
pub struct Scanner {
    /// The arrays and objects that have begun, the outermost first.
    open: Vec<Container>,
    is_in_string: bool,
    is_escaped: bool,
    /// Whether whitespace has followed the last byte that counts.
    follows_space: bool,
}

#[derive(Clone, Default)]
struct Container {
    is_array: bool,
    /// In an array, the number of the item.
    index: usize,
    /// In an object, the name of the property as JSON, and whether its colon has come.
    name: Vec<u8>,
    is_named: bool,
    unique: Option<Items>,
}

#[derive(Clone, Default)]
struct Items {
    earlier: Arc<Vec<Arc<Item>>>,
    /// The text of the current one so far, without whitespace.
    current: Vec<u8>,
}

struct Item {
    text: Vec<u8>,
    canonical: String,
}

/// Where a reader stands, as far as it decides what can still follow.
pub type Position = (Vec<(usize, Vec<u8>)>, bool);

impl Scanner {
    /// False if the bytes complete an item for the second time.
    pub fn push(&mut self, bytes: &[u8], schema: &Value) -> bool {
        bytes.iter().all(|&byte| self.push_byte(byte, schema))
    }

    pub fn is_in_string(&self) -> bool {
        self.is_in_string
    }

    /// The rest of each earlier item that the current one may still turn into.
    pub fn rests(&self) -> impl Iterator<Item = &[u8]> {
        let arrays = self.open.iter().filter_map(|container| container.unique.as_ref());
        arrays.flat_map(|items| items.earlier.iter().filter_map(|item| item.text.strip_prefix(&items.current[..])))
    }

    pub fn position(&self) -> Position {
        let arrays = self.open.iter().filter_map(|container| container.unique.as_ref());
        (arrays.map(|items| (items.earlier.len(), items.current.clone())).collect(), self.follows_space)
    }

    fn push_byte(&mut self, byte: u8, schema: &Value) -> bool {
        let was_in_string = self.is_in_string;
        if was_in_string {
            self.is_in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
        } else if self.open.is_empty() && !matches!(byte, b'{' | b'[') {
            return true;
        } else {
            self.follows_space = byte.is_ascii_whitespace();
            self.is_in_string = byte == b'"';
            if self.follows_space {
                return !self.is_repeated();
            }
        }
        let (structure, depth) = (if was_in_string { b'"' } else { byte }, self.open.len());
        let ends_item = matches!(structure, b',' | b']');
        for (level, container) in self.open.iter_mut().enumerate() {
            let Some(items) = &mut container.unique else { continue };
            if !ends_item || level + 1 != depth {
                items.current.push(byte);
            } else if !items.finish() {
                return false;
            }
        }
        match (structure, self.open.last_mut()) {
            (b'{' | b'[', _) => {
                let is_array = byte == b'[';
                let unique = (is_array && self.is_unique_here(schema)).then(Items::default);
                self.open.push(Container { is_array, unique, ..Container::default() });
            }
            (b'}' | b']', _) => drop(self.open.pop()),
            (b',', Some(last)) => (last.index, last.name, last.is_named) = (last.index + 1, Vec::new(), false),
            (b':', Some(last)) => last.is_named = true,
            (b'"', Some(last)) if !last.is_array && !last.is_named => last.name.push(byte),
            _ => {}
        }
        // A string or a container is over with its last byte. A number may still grow.
        let is_over = was_in_string && !self.is_in_string || matches!(structure, b'}' | b']');
        !(is_over && self.is_repeated())
    }

    fn is_repeated(&self) -> bool {
        self.open.last().and_then(|last| last.unique.as_ref()).is_some_and(Items::is_repeated)
    }

    /// Whether any schema that may apply to the value that begins here has `uniqueItems`.
    fn is_unique_here(&self, schema: &Value) -> bool {
        let document = Document::new(schema);
        let mut schemas = that_may_apply(&document, vec![schema]);
        for container in &self.open {
            let name: String = serde_json::from_slice(&container.name).unwrap_or_default();
            let mut inner = Vec::new();
            for schema in schemas {
                if container.is_array {
                    let (first, others) = item_schemas(schema);
                    inner.extend(first.get(container.index).or(others).into_iter().chain(schema.get("contains")));
                } else {
                    let others = schema.get("additionalProperties").or(schema.get("unevaluatedProperties"));
                    inner.extend(schema["properties"].get(&name).or(others));
                    inner.extend(entries(&schema["patternProperties"]).map(|(_, schema)| schema));
                }
            }
            schemas = that_may_apply(&document, inner);
        }
        schemas.iter().any(|schema| schema["uniqueItems"] == true)
    }
}

impl Items {
    /// Numbers that are too large to read all count as the same, as they do for a reader that makes them infinite.
    fn canonical(&self) -> Option<String> {
        let read = || serde_json::from_slice(&self.current).as_ref().map(canonical).unwrap_or_default();
        (!self.current.is_empty()).then(read)
    }

    fn is_repeated(&self) -> bool {
        self.canonical().is_some_and(|current| self.earlier.iter().any(|item| item.canonical == current))
    }

    /// False if it is a repetition.
    fn finish(&mut self) -> bool {
        if self.is_repeated() {
            return false;
        }
        let (canonical, text) = (self.canonical().unwrap_or_default(), std::mem::take(&mut self.current));
        Arc::make_mut(&mut self.earlier).push(Arc::new(Item { text, canonical }));
        true
    }
}

/// These, and all that they refer to or choose among.
fn that_may_apply<'a>(document: &Document<'a>, mut open: Vec<&'a Value>) -> Vec<&'a Value> {
    let (mut all, mut seen) = (Vec::new(), HashSet::new());
    while let Some(schema) = open.pop() {
        if seen.insert(ptr::from_ref(schema)) {
            all.push(schema);
            open.extend(schema["$ref"].as_str().and_then(|reference| document.resolve(reference)));
            open.extend(["allOf", "anyOf", "oneOf"].iter().flat_map(|keyword| list(&schema[keyword])));
            open.extend(["if", "then", "else", "not"].iter().filter_map(|keyword| schema.get(keyword)));
            let dependent =
                ["dependencies", "dependentSchemas"].into_iter().flat_map(|keyword| entries(&schema[keyword]));
            open.extend(dependent.map(|(_, schema)| schema));
        }
    }
    all
}
