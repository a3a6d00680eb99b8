//! The grammar of values in the syntaxes that resemble JSON.
//!
//! The parser reads JSON wherever it reads those. So numbers, and whatever else is not spelled out here, are left to
//! llguidance's compiler of JSON.

use std::{collections::HashMap, ptr};

use serde_json::Value;

use super::rules::{Rules, SPACE, TEXT, either, text_without};
use crate::{
    chat::{
        answer::schema::{self, Case},
        format::{Calls, Syntax, write_key},
    },
    grammar::lark::literal,
};

pub const NUMBER: &str = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/";
const BARE_KEY: &str = r"/[\w$@.-]([\w$@. -]{0,100}[\w$@.-])?/";
/// Where no schema lists the keys, they are often paths, and templates write those bare too.
const ANY_BARE_KEY: &str = r#"/[^\s,:=\[\]{}()"'<]([^\n,:=\]})<]{0,200}[^\s,:=\]})<])?/"#;
/// Between single quotes, the parser takes one that a letter follows for an apostrophe.
const QUOTED: &str = r#"/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.)|' ?[a-zA-Z])*'/"#;
/// In an argument of a call in Python, only a comma or the call's end shows that a single quote was the last.
const SINGLE_QUOTED: &str = r"/'([^'\\]|\\(?s:.)|'+ ?[^\s,)'\\])*'/";
/// References can nest deeper than a schema's text.
const MAX_DEPTH: usize = 64;

pub struct Values<'a> {
    pub rules: &'a mut Rules,
    pub root: &'a Value,
    calls: &'a Calls,
    /// The rule of each schema, by its address.
    known: HashMap<(*const Value, &'a str), String>,
    depth: usize,
}

impl<'a> Values<'a> {
    pub fn new(rules: &'a mut Rules, calls: &'a Calls, root: &'a Value) -> Self {
        Self { rules, root, calls, known: HashMap::new(), depth: 0 }
    }

    pub fn value(&mut self, schema: &'a Value) -> Result<String, String> {
        self.rules.check_size()?;
        let (cases, delimiter) = (schema::cases(schema, self.root), self.delimiter());
        let is_python = self.calls.arguments == Syntax::Python;
        let is_own = |case: &Case| match *case {
            Case::Any | Case::Constant(_) | Case::Typed("boolean" | "null", _) => true,
            Case::Typed("string", schema) => {
                schema::string_patterns(schema).is_some_and(|all| delimiter.is_some() || all.is_empty() && is_python)
            }
            Case::Typed("object", _) => delimiter.is_some() && self.depth < MAX_DEPTH,
            Case::Typed("array", _) => (delimiter.is_some() || is_python) && self.depth < MAX_DEPTH,
            Case::Typed(..) | Case::Intricate(_) => false,
        };
        let (own, others): (Vec<_>, Vec<_>) = cases.into_iter().partition(is_own);
        // The lexer could not tell a list or an object in JSON from one that is spelled out here.
        let is_nested = |case: &Case| match *case {
            Case::Constant(value) => value.is_array() || value.is_object(),
            Case::Typed(name, _) => matches!(name, "object" | "array"),
            Case::Any | Case::Intricate(_) => true,
        };
        let is_mixed = own.iter().any(is_nested) && others.iter().any(is_nested);
        if own.is_empty() || is_mixed || own.iter().any(|it| matches!(it, Case::Constant(_)) && is_nested(it)) {
            return self.rules.json(&schema::detached(schema, self.root));
        }
        let (mut options, mut constants) = (Vec::new(), Vec::new());
        if is_python && self.depth == 0 && own.iter().any(|it| matches!(it, Case::Any | Case::Typed("string", _))) {
            options.push(self.rules.terminal(SINGLE_QUOTED.to_owned()));
        }
        for case in own {
            match case {
                Case::Constant(value @ Value::String(text)) if is_python && !text.contains(needs_escape) => {
                    constants.extend([literal(&value.to_string()), literal(&format!("'{text}'"))]);
                }
                Case::Constant(value) => constants.push(literal(&match self.calls.arguments {
                    Syntax::Tagged(_) => value.to_string(),
                    ref syntax => syntax.write_value(value),
                })),
                Case::Typed(name @ ("boolean" | "null"), _) => constants.push(keywords(name).to_owned()),
                Case::Typed("string", _) if delimiter.is_none() => options.push(self.rules.terminal(QUOTED.to_owned())),
                Case::Typed(name, schema) => options.push(self.spelled_out(name, schema)?),
                Case::Any | Case::Intricate(_) => options.push(any_literal(self.rules, delimiter)),
            }
        }
        options.extend((!constants.is_empty()).then(|| self.rules.terminal(either(constants))));
        for case in others {
            let (Case::Typed(_, schema) | Case::Intricate(schema)) = case else { continue };
            let mut schema = schema::detached(schema, self.root);
            if let Case::Typed(name, _) = case {
                schema["type"] = name.into();
            }
            options.push(self.rules.json(&schema)?);
        }
        Ok(self.rules.rule(either(options)))
    }

    fn spelled_out(&mut self, name: &'a str, schema: &'a Value) -> Result<String, String> {
        if let Some(rule) = self.known.get(&(ptr::from_ref(schema), name)) {
            return Ok(rule.clone());
        }
        let rule = self.rules.declare();
        self.known.insert((schema, name), rule.clone());
        self.depth += 1;
        let body = match name {
            "object" => self.object(schema, false)?,
            "array" => self.array(schema)?,
            _ => {
                let (quote, text) =
                    (literal(self.delimiter().unwrap_or_default()), self.string(schema).unwrap_or_default());
                self.rules.terminal(format!(
                    "{quote} ({text} & {}) {quote}",
                    text_without(self.delimiter().unwrap_or_default())
                ))
            }
        };
        self.depth -= 1;
        self.rules.define(&rule, &body);
        Ok(rule)
    }

    /// The text of a string, with no quotes or escapes.
    pub fn string(&self, schema: &Value) -> Option<String> {
        let patterns = schema::string_patterns(schema)?;
        let patterns = patterns.iter().map(|pattern| format!(" & /{pattern}/"));
        Some(format!("{TEXT}{}", patterns.collect::<String>()))
    }

    fn array(&mut self, schema: &'a Value) -> Result<String, String> {
        let counts = schema::count(schema, "minItems").zip(schema::count(schema, "maxItems"));
        let counts = counts.filter(|&(least, most)| most.is_none() || least <= most);
        let (least, most) = counts.ok_or("`minItems` and `maxItems` must be counts, in that order")?;
        let (least, [open, comma, close]) = (least.unwrap_or(0), punctuation(self.rules, ["[", "]"]));
        if most == Some(0) {
            return Ok(format!("{open} {close}"));
        }
        let item = self.value(schema.get("items").unwrap_or(&Value::Bool(true)))?;
        let more = schema::repeats(least.saturating_sub(1), most.map(|most| most.saturating_sub(1)));
        Ok(format!("{open} ({item} ({comma} {item}){more}){} {close}", if least == 0 { "?" } else { "" }))
    }

    /// With `is_call`, it is written as Python's keyword arguments.
    pub fn object(&mut self, schema: &'a Value, is_call: bool) -> Result<String, String> {
        let (brackets, between) = if is_call { (["(", ")"], r#""=""#) } else { (["{", "}"], r#"":" " "?"#) };
        let pair = |values: &mut Self, key: &str, schema| {
            let value = values.value(schema)?;
            Ok::<_, String>(format!("({} {value})", values.rules.terminal(format!("{key} {between}"))))
        };
        let mut pairs = Vec::new();
        for (key, schema, is_required) in self.properties(schema) {
            pairs.push((pair(self, &literal(&write_key(key)), schema)?, is_required));
        }
        let others = self.other_properties(schema, BARE_KEY, |key| literal(&write_key(key)));
        let others = others.map(|(key, schema)| pair(self, &key, schema)).transpose()?;
        let [open, comma, close] = punctuation(self.rules, brackets);
        let pairs = sequence(self.rules, pairs, others, &comma);
        Ok(self.rules.rule(format!("{open} {pairs} {close}")))
    }

    /// Each one's name and schema, and whether it is required, in the order in which the model writes them.
    pub fn properties(&self, object: &'a Value) -> Vec<(&'a str, &'a Value, bool)> {
        let required: Vec<_> = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let listed = object["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
        let other = object.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let unlisted = required.iter().filter(|key| object["properties"].get(key).is_none()).map(|key| (*key, other));
        let all = listed.chain(unlisted).map(|(key, schema)| (key, schema, required.contains(&key)));
        let mut all: Vec<_> = all.filter(|&(_, schema, is_required)| is_required || *schema != false).collect();
        if self.calls.sorts_keys {
            all.sort_by_key(|(key, ..)| key.to_lowercase());
        }
        all
    }

    /// The keys and the schema of the properties that an object may have beside those.
    pub fn other_properties(
        &self,
        object: &'a Value,
        any_key: &str,
        spell: impl Fn(&str) -> String,
    ) -> Option<(String, &'a Value)> {
        let schema =
            Some(object.get("additionalProperties").unwrap_or(&Value::Bool(true))).filter(|it| **it != false)?;
        let listed = object["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str());
        let known: Vec<_> = listed.chain(self.properties(object).into_iter().map(|(key, ..)| key)).map(spell).collect();
        Some((if known.is_empty() { any_key.to_owned() } else { format!("({any_key} & ~{})", either(known)) }, schema))
    }

    fn delimiter(&self) -> Option<&'a str> {
        if let Syntax::Delimited(delimiter) = &self.calls.arguments { Some(delimiter) } else { None }
    }
}

fn needs_escape(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\'' | '\\')
}

/// The constants of a type, in JSON and in Python.
pub fn keywords(name: &str) -> &'static str {
    if name == "null" { "/null|None/" } else { "/true|false|True|False/" }
}

/// The items in their order, of which those that are not required may be missing, and then any number of `others`.
pub fn sequence(rules: &mut Rules, items: Vec<(String, bool)>, others: Option<String>, comma: &str) -> String {
    let others = others.map(|other| (rules.rule(format!("{other} ({comma} {other})*")), false));
    // The rule for at least one of the items so far.
    let (mut some, mut may_be_empty) = (None, true);
    for (item, is_required) in items.into_iter().chain(others) {
        let joined = some.map(|some| format!("{some} ({comma} {item}){}", if is_required { "" } else { "?" }));
        some = Some(rules.rule(either(joined.into_iter().chain(may_be_empty.then_some(item)))));
        may_be_empty &= !is_required;
    }
    some.map(|some| format!("{some}{}", if may_be_empty { "?" } else { "" })).unwrap_or_default()
}

/// Any value that the parser turns into valid JSON.
pub fn any_literal(rules: &mut Rules, delimiter: Option<&str>) -> String {
    let (value, is_new) = rules.declare_once("literal");
    if is_new {
        let mut strings = vec![rules.terminal(QUOTED.to_owned())];
        strings.extend(delimiter.map(literal).map(|quote| rules.lazy(format!("{quote} {TEXT} {quote}"))));
        let scalar = rules.terminal(format!("{NUMBER} | {} | {}", keywords("boolean"), keywords("null")));
        let (string, colon) = (either(strings), rules.terminal(format!("\":\" {SPACE}")));
        let pair = format!("({string} | {}) {colon} {value}", rules.terminal(ANY_BARE_KEY.to_owned()));
        let [list, object] = [(["[", "]"], &value), (["{", "}"], &pair)].map(|(brackets, item)| {
            let [open, comma, close] = punctuation(rules, brackets);
            format!("{open} ({item} ({comma} {item})*)? {close}")
        });
        rules.define(&value, &format!("{string} | {scalar} | {list} | {object}"));
    }
    value
}

/// The opening, the comma and the closing, each with the whitespace that indented JSON has beside it.
fn punctuation(rules: &mut Rules, [open, close]: [&str; 2]) -> [String; 3] {
    let space = r"/( |\n[ \t]{0,32})?/";
    [format!("{} {space}", literal(open)), format!("\",\" {space}"), format!("{space} {}", literal(close))]
        .map(|body| rules.terminal(body))
}
