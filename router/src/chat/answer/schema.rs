//! What the parser and the grammars of formats other than JSON need to know of a tool's schema.

use serde_json::Value;

use super::Tool;
use crate::grammar::{StringFormat, string_format};

/// How many schemas one question may visit. References can loop, or multiply.
const FUEL: usize = 512;
const MAX_NAMES: usize = 5000;
/// Keywords that tie a value to several schemas.
const COMBINING: [&str; 9] = ["$ref", "anyOf", "allOf", "oneOf", "not", "if", "$dynamicRef", "enum", "const"];
/// Keywords that only the compiler of JSON can enforce or refuse.
const INTRICATE: [&str; 12] = [
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
    "unevaluatedProperties",
    "prefixItems",
    "contains",
    "uniqueItems",
    "unevaluatedItems",
];
pub const NUMBER_LIMITS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const STRING_LIMITS: [&str; 4] = ["pattern", "format", "minLength", "maxLength"];
const OTHER_LIMITS: [&str; 6] = ["properties", "required", "additionalProperties", "items", "minItems", "maxItems"];

/// A set of JSON's types.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Types(u8);

impl Types {
    pub const STRING: Self = Self(1);
    pub const NUMBER: Self = Self(2);
    pub const BOOLEAN: Self = Self(4);
    pub const NULL: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const NESTED: Self = Self(48);
    const ALL: Self = Self(63);

    /// Whether the two have one in common.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// All that the argument may be, and perhaps more.
    pub fn of_argument(parameters: &Value, key: &str) -> Self {
        let of_key = |object: &Value, fuel: &mut usize| match &object["properties"][key] {
            Value::Null if object.get("patternProperties").is_some() => Self::ALL,
            Value::Null => Self::combined(&object["additionalProperties"], parameters, fuel, &Self::own),
            schema => Self::combined(schema, parameters, fuel, &Self::own),
        };
        Some(Self::combined(parameters, parameters, &mut { FUEL }, &of_key)).filter(|it| it.0 != 0).unwrap_or(Self::ALL)
    }

    /// What a value without quotes looks like.
    pub fn of_text(text: &str) -> Self {
        let is_in_number = |byte: u8| byte.is_ascii_digit() || b"+-.eE".contains(&byte);
        match text.trim() {
            "true" | "True" | "false" | "False" => Self::BOOLEAN,
            "null" | "None" => Self::NULL,
            text => match text.as_bytes() {
                [b'[', ..] => Self::ARRAY,
                [b'{', ..] => Self::OBJECT,
                [b'-' | b'0'..=b'9', ..] if text.bytes().all(is_in_number) => Self::NUMBER,
                _ => Self::STRING,
            },
        }
    }

    fn named(name: &str) -> Self {
        let names = ["string", "number", "boolean", "null", "array", "object"];
        let index = names.iter().position(|known| *known == if name == "integer" { "number" } else { name });
        index.map_or(Self::ALL, |index| Self(1 << index))
    }

    fn own(schema: &Value, _: &mut usize) -> Self {
        let union = |names: Vec<&str>| names.into_iter().fold(0, |all, name| all | Self::named(name).0);
        let listed = constants(schema)
            .filter(|values| values.len() <= FUEL)
            .map(|values| union(values.iter().map(type_name).collect()));
        let nullable = if schema["nullable"] == true { Self::NULL.0 } else { 0 };
        Self(type_names(schema).map_or(Self::ALL.0, union) & listed.unwrap_or(Self::ALL.0) | nullable)
    }

    /// Follows references and combinations, and asks `own` about each schema on the way.
    fn combined(schema: &Value, root: &Value, fuel: &mut usize, own: &dyn Fn(&Value, &mut usize) -> Self) -> Self {
        // Many arguments can refer to one schema, so its long lists and references cost fuel too.
        let listed = constants(schema).map(<[_]>::len).filter(|&count| count <= FUEL).unwrap_or(0);
        let length = listed + members(schema, "type").len() + schema["$ref"].as_str().map_or(0, |path| path.len() / 8);
        *fuel = fuel.saturating_sub(1 + length / 16);
        if *fuel == 0 {
            return Self::ALL;
        }
        let mut types = own(schema, fuel).0;
        for part in target(schema, root).into_iter().chain(members(schema, "allOf")) {
            types &= Self::combined(part, root, fuel, own).0;
            if *fuel == 0 {
                break;
            }
        }
        for options in ["anyOf", "oneOf"].map(|keyword| members(schema, keyword)) {
            if (1..FUEL).contains(&options.len()) {
                let add =
                    |all, option| Some(all | Self::combined(option, root, fuel, own).0).filter(|&it| it != Self::ALL.0);
                types &= options.iter().try_fold(0, add).unwrap_or(Self::ALL.0);
            }
        }
        Self(types)
    }
}

/// One of the things that a schema allows.
#[derive(Clone, Copy)]
pub enum Case<'a> {
    Any,
    Constant(&'a Value),
    /// A value of the named type, within the schema's simple limits.
    Typed(&'a str, &'a Value),
    /// Only the compiler of JSON can tell.
    Intricate(&'a Value),
}

pub fn cases<'a>(schema: &'a Value, root: &'a Value) -> Vec<Case<'a>> {
    let (mut cases, mut pending) = (Vec::new(), vec![schema]);
    for _ in 0..FUEL {
        let Some(schema) = pending.pop() else { return cases };
        let has = |keywords: &[&str]| keywords.iter().filter(|keyword| schema.get(keyword).is_some()).count();
        let (limits, names) = (has(&NUMBER_LIMITS) + has(&STRING_LIMITS) + has(&OTHER_LIMITS), type_names(schema));
        let is_alone = has(&COMBINING) == 1 && limits == 0;
        let inner = match (target(schema, root), members(schema, "anyOf"), members(schema, "allOf")) {
            (Some(target), ..) | (.., [target]) => vec![target],
            (_, options, _) => options.iter().rev().collect(),
        };
        match (constants(schema), names) {
            _ if *schema == false => {}
            _ if has(&INTRICATE) > 0 || schema["items"].is_array() => cases.push(Case::Intricate(schema)),
            (Some(values), names) if is_alone => {
                let is_named = |value: &&Value| {
                    let names = names.as_deref().unwrap_or_default();
                    names.is_empty()
                        || names.contains(&type_name(value))
                        || value.is_number() && names.contains(&"number")
                };
                cases.extend(values.iter().filter(is_named).map(Case::Constant));
            }
            (_, None) if is_alone && !inner.is_empty() => pending.extend(inner),
            (_, None) if has(&COMBINING) + limits == 0 => cases.push(Case::Any),
            (_, Some(names)) if has(&COMBINING) == 0 => {
                cases.extend(names.iter().map(|name| Case::Typed(name, schema)))
            }
            _ => cases.push(Case::Intricate(schema)),
        }
    }
    vec![Case::Intricate(schema)]
}

/// The one schema that lists a tool's arguments, if there is one.
pub fn argument_list(parameters: &Value) -> Option<&Value> {
    let has = |keywords: &[&str]| keywords.iter().any(|keyword| parameters.get(keyword).is_some());
    if !has(&COMBINING) && !has(&INTRICATE) {
        return Some(parameters);
    }
    let is_reference = !has(&COMBINING[1..]) && !has(&INTRICATE) && !has(&OTHER_LIMITS);
    match cases(target(parameters, parameters).filter(|_| is_reference)?, parameters)[..] {
        [Case::Typed("object", schema)] => Some(schema),
        _ => None,
    }
}

/// The names that a tool's schema gives its arguments, also through references and combinations.
pub fn argument_names(parameters: &Value) -> Vec<&str> {
    let (mut names, mut pending) = (Vec::new(), vec![parameters]);
    for _ in 0..FUEL {
        let Some(schema) = pending.pop() else { break };
        names.extend(schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str()));
        pending.extend(["allOf", "anyOf", "oneOf"].iter().flat_map(|keyword| members(schema, keyword)).take(FUEL));
        pending.extend(target(schema, parameters));
        if names.len() > MAX_NAMES {
            break;
        }
    }
    names
}

/// Whether an argument between tags is written as JSON or Python would write it, with quotes around a string.
///
/// So are lists and objects, and strings of a strict tool that cannot be held to their schema without the quotes.
pub fn is_literal(tool: &Tool, key: &str) -> bool {
    let types = Types::of_argument(&tool.parameters, key);
    if !types.has(Types::STRING) {
        return types.has(Types::NESTED);
    }
    let Some(list) = argument_list(&tool.parameters).filter(|_| tool.strict) else { return false };
    let schema = list["properties"].get(key).unwrap_or(&list["additionalProperties"]);
    !fits_bare(&cases(schema, &tool.parameters), types)
}

/// Whether a grammar can spell out each case with no quotes around strings, and the parser can tell them apart.
pub fn fits_bare(cases: &[Case], types: Types) -> bool {
    cases.iter().all(|case| match *case {
        Case::Any => true,
        Case::Constant(Value::String(text)) => {
            Types::of_text(text) == Types::STRING || !types.has(Types::of_text(text))
        }
        Case::Constant(value) => !value.is_array() && !value.is_object(),
        Case::Typed("string", schema) => string_patterns(schema).is_some(),
        Case::Typed("integer" | "number", schema) => NUMBER_LIMITS.iter().all(|limit| schema.get(limit).is_none()),
        Case::Typed(name, _) => matches!(name, "boolean" | "null"),
        Case::Intricate(_) => false,
    })
}

/// Regular expressions that a whole string has to match, unless its schema asks for more than these can say.
pub fn string_patterns(schema: &Value) -> Option<Vec<String>> {
    let mut patterns = Vec::new();
    if let Some(pattern) = schema.get("pattern") {
        patterns.push(whole_match(pattern.as_str()?)?);
    }
    if let Some(format) = schema.get("format") {
        match string_format(format.as_str()?)? {
            StringFormat::Free => {}
            StringFormat::Pattern(pattern) => patterns.push(whole_match(&pattern)?),
            StringFormat::Known(_) => return None,
        }
    }
    match (count(schema, "minLength")?, count(schema, "maxLength")?) {
        (None, None) => {}
        (least, most) => patterns.push(format!("(?s:.){}", repeats(least.unwrap_or(0), most))),
    }
    Some(patterns)
}

/// A schema's pattern may match anywhere, unless it has anchors, and a grammar's has none.
fn whole_match(pattern: &str) -> Option<String> {
    let (before, inner) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |inner| ("", inner));
    let (inner, after) = inner.strip_suffix('$').map_or((inner, "(?s:.*)"), |inner| (inner, ""));
    // With one anchor, only one side of a `|` has it.
    if before != after && inner.contains('|') {
        return None;
    }
    // As in JavaScript, `\d` and `\w` are ASCII.
    let inner = llguidance::regex_to_lark(inner, "dw");
    let is_plain = regex_syntax::parse(&inner).is_ok_and(|parsed| parsed.properties().look_set().is_empty());
    is_plain.then(|| format!("{before}(?:{inner}){after}"))
}

/// A limit, if the schema has it. Nothing if it is not a count.
pub fn count(schema: &Value, keyword: &str) -> Option<Option<u64>> {
    schema.get(keyword).map_or(Some(None), |count| count.as_u64().filter(|&count| count < 1 << 30).map(Some))
}

pub fn repeats(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}

/// A part of `root` as a schema of its own, with those that it refers to.
pub fn detached(schema: &Value, root: &Value) -> Value {
    fn rename(value: &mut Value, root: &Value, paths: &mut Vec<String>) {
        if target(value, root).is_some() {
            let path = value["$ref"].as_str().unwrap_or_default();
            let index = paths.iter().position(|known| known == path).unwrap_or(paths.len());
            paths.extend((index == paths.len()).then(|| path.to_owned()));
            value["$ref"] = format!("#/$defs/{index}").into();
        }
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| rename(item, root, paths)),
            Value::Object(fields) => fields.values_mut().for_each(|field| rename(field, root, paths)),
            _ => {}
        }
    }
    let copy = |schema: &Value, paths: &mut Vec<String>| {
        let mut copy = schema.clone();
        if let Some(fields) = copy.as_object_mut() {
            fields.retain(|keyword, _| !["$defs", "definitions", "$id"].contains(&keyword.as_str()));
        }
        rename(&mut copy, root, paths);
        copy
    };
    let mut paths = Vec::new();
    let (mut schema, mut index) = (copy(schema, &mut paths), 0);
    while let Some(target) = paths.get(index).and_then(|path| root.pointer(&path[1..])) {
        schema["$defs"][index.to_string()] = copy(target, &mut paths);
        index += 1;
    }
    schema
}

fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

fn members<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

fn type_names(schema: &Value) -> Option<Vec<&str>> {
    match &schema["type"] {
        Value::Array(names) => Some(names.iter().filter_map(Value::as_str).collect()),
        name => Some(vec![name.as_str()?]),
    }
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
