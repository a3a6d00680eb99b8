//! The grammar of a call's arguments, in each syntax.

use serde_json::{Value, json};

use super::{
    rules::{Rules, SPACE, TEXT, WIDE_SPACE, class_member, either, text_without},
    values::{NUMBER, Values, any_literal, keywords, sequence},
};
use crate::{
    chat::{
        answer::{
            Tool,
            schema::{self, Case, Types},
        },
        format::{ArgumentTags, Calls, Syntax, pattern::KEY_ENDS},
    },
    grammar::{
        self,
        lark::{self, literal},
    },
};

/// A key between tags: the parser trims it.
const KEY: &str = r#"/[^\s<>"]([^<>"\n]{0,100}[^\s<>"])?/"#;

/// The arguments of a tool that is not strict are held to its schema only with `holds_all`, and as far as that can be.
pub fn rule(rules: &mut Rules, calls: &Calls, tool: &Tool, holds_all: bool) -> Result<String, String> {
    if tool.strict {
        return held(rules, calls, tool, &closed(tool.parameters.clone()));
    }
    let schema = holds_all.then(|| closed(grammar::lenient(&tool.parameters)));
    // A failed attempt may leave rules that nothing refers to, and that are therefore never read.
    match (schema.and_then(|schema| held(rules, calls, tool, &schema).ok()), &calls.arguments) {
        (Some(rule), _) => Ok(rule),
        (None, Syntax::Json) => rules.json(&json!({"type": "object"})),
        (None, Syntax::Tagged(tags)) => Ok(any_tagged(rules, tags, tool)),
        (None, syntax) => Values::new(rules, calls, &Value::Null).object(&json!({}), *syntax == Syntax::Python),
    }
}

/// A function would choke on an argument that it did not declare.
fn closed(mut schema: Value) -> Value {
    if let Some(fields) = schema.as_object_mut() {
        fields.insert("type".to_owned(), fields.get("type").cloned().unwrap_or("object".into()));
        let is_composed =
            ["allOf", "anyOf", "oneOf", "$ref", "patternProperties"].iter().any(|key| fields.contains_key(*key));
        if fields.contains_key("properties") && !is_composed {
            fields.entry("additionalProperties").or_insert(false.into());
        }
    }
    schema
}

fn held(rules: &mut Rules, calls: &Calls, tool: &Tool, root: &Value) -> Result<String, String> {
    let list = match (&calls.arguments, schema::argument_list(root)) {
        (Syntax::Json, _) | (Syntax::Delimited(_), None) => return rules.json(root),
        (_, Some(list)) => list,
        (_, None) => {
            return Err("in this model's format, `parameters` has to list its `properties` and say nothing else of \
                        the whole. Simplify it, or leave out `strict`"
                .to_owned());
        }
    };
    // For its limits on size and references.
    lark::schema(root)?;
    let mut values = Values::new(rules, calls, root);
    let Syntax::Tagged(tags) = &calls.arguments else { return values.object(list, calls.arguments == Syntax::Python) };
    let mut pairs = Vec::new();
    for (key, schema, is_required) in values.properties(list) {
        if key.is_empty() || key.contains(KEY_ENDS) || key.trim() != key {
            return Err(format!("this model's format cannot name the argument {}. Rename it", literal(key)));
        }
        pairs.push((tagged_pair(&mut values, tags, tool, (&literal(key), key), schema)?, is_required));
    }
    let others = values.other_properties(list, KEY, literal);
    // No property has the empty name, so it stands for all that the schema does not list.
    let others = others.map(|(key, schema)| tagged_pair(&mut values, tags, tool, (&key, ""), schema)).transpose()?;
    let close = rules.marker(&tags.close.trimmed(), SPACE);
    let (pairs, close) = (sequence(rules, pairs, others, ""), rules.terminal(format!("{SPACE} {close}")));
    Ok(rules.rule(format!("{pairs} {close}")))
}

/// One argument between tags. `key` is its terminal and its name.
fn tagged_pair<'a>(
    values: &mut Values<'a>,
    tags: &ArgumentTags,
    tool: &Tool,
    (key, name): (&str, &str),
    schema: &'a Value,
) -> Result<String, String> {
    let [open, before_string, before_other, after] =
        [&tags.before_key, &tags.before_string, &tags.before_other, &tags.after_value]
            .map(|pattern| values.rules.marker(&pattern.trimmed(), SPACE));
    let ([left, right], types) =
        (tags.padding.each_ref().map(|text| literal(text)), Types::of_argument(&tool.parameters, name));
    let head = |rules: &mut Rules, between: &str| rules.terminal(format!("{SPACE} {open} {key} {between} {left}"));
    let (string_head, other_head) = (head(values.rules, &before_string), head(values.rules, &before_other));
    if schema::is_literal(tool, name) || !types.has(Types::STRING) {
        let (value, end) = (values.value(schema)?, values.rules.terminal(format!("{SPACE} {after}")));
        return Ok(values.rules.rule(format!("{other_head} {value} {end}")));
    }
    values.rules.check_size()?;
    let mut cases = schema::cases(schema, values.root);
    if !schema::fits_bare(&cases, types) {
        cases = vec![Case::Any];
    }
    // The parser would take these for values of another type.
    let lookalikes = [
        (Types::NUMBER, r"/[-0-9][-+.eE0-9]*/"),
        (Types::BOOLEAN, keywords("boolean")),
        (Types::NULL, keywords("null")),
    ];
    let lookalikes = lookalikes.iter().filter(|(kind, _)| types.has(*kind));
    let unlike: String = lookalikes.map(|(_, text)| format!(r" & ~(/\s*/ {text} /\s*/)")).collect();
    let mut options = Vec::new();
    for case in cases {
        let (head, text) = match case {
            Case::Constant(Value::String(text)) => (&string_head, literal(text)),
            Case::Constant(value) => (&other_head, literal(&value.to_string())),
            Case::Typed("string", schema) => (&string_head, values.string(schema).unwrap_or_default() + &unlike),
            Case::Typed("integer", _) => (&other_head, "/-?(0|[1-9][0-9]*)/".to_owned()),
            Case::Typed("number", _) => (&other_head, NUMBER.to_owned()),
            Case::Typed(name, _) => (&other_head, keywords(name).to_owned()),
            Case::Any | Case::Intricate(_) => {
                options.push((&other_head, TEXT.to_owned()));
                (&string_head, TEXT.to_owned())
            }
        };
        options.push((head, text));
    }
    // A terminal for each head, since a long `enum` would otherwise be a lexeme for each value.
    let mut pairs = Vec::new();
    let closing = tags.after_value.text().split_whitespace().next().unwrap_or_default().to_owned();
    for head in if string_head == other_head { vec![&string_head] } else { vec![&string_head, &other_head] } {
        let texts: Vec<_> =
            options.iter().filter(|(own, _)| *own == head).map(|(_, text)| format!("({text})")).collect();
        if !texts.is_empty() {
            let text = values.rules.terminal(format!("{} & {}", either(texts), text_without(&closing)));
            // A model that leaves out the padding would otherwise find its closing tag barred.
            let last = tags.padding[1].chars().last().map(class_member);
            let unpadded = last.map(|last| format!(" | ({text} & /((?s:.*)[^{last}])?/)")).unwrap_or_default();
            let value = format!("({text} {right}{unpadded}) {after}");
            pairs.push(format!("{head} {}", values.rules.terminal(value)));
        }
    }
    if pairs.is_empty() {
        return Err(format!("no value fits the schema of {}", literal(name)));
    }
    Ok(values.rules.rule(either(pairs)))
}

/// Any arguments between tags. Those that the parser passes on as they come have to be well formed.
fn any_tagged(rules: &mut Rules, tags: &ArgumentTags, tool: &Tool) -> String {
    let between = tags.before_string.clone().or(&tags.before_other);
    let [between, after] = [&between, &tags.after_value].map(|pattern| rules.marker(&pattern.trimmed(), SPACE));
    let [open, close] = [&tags.before_key, &tags.close].map(|pattern| rules.marker(&pattern.trimmed(), WIDE_SPACE));
    let names = schema::argument_names(&tool.parameters);
    let (nested, bare): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| schema::is_literal(tool, name));
    let [nested, bare] =
        [nested, bare].map(|names| (!names.is_empty()).then(|| either(names.into_iter().map(literal))));
    let unlike = |names: String| format!("({KEY} & ~{names})");
    let (nested, bare) = match schema::is_literal(tool, "") {
        true => (Some(bare.clone().map_or(KEY.to_owned(), unlike)), bare),
        false => (nested.clone(), Some(nested.map_or(KEY.to_owned(), unlike))),
    };
    // Each argument comes with the tag that follows it, which the parser looks ahead to.
    let [more, last] = [&open, &close].map(|next| {
        let mut options = Vec::new();
        if let Some(keys) = &bare {
            let value = rules.lazy(format!("{TEXT} {after} {WIDE_SPACE} {next}"));
            options.push(format!("{} {value}", rules.terminal(format!("{keys} {between}"))));
        }
        if let Some(keys) = &nested {
            let (value, end) = (any_literal(rules, None), rules.terminal(format!("{SPACE} {after} {SPACE} {next}")));
            options.push(format!("{} {value} {end}", rules.terminal(format!("{keys} {between} {SPACE}"))));
        }
        either(options)
    });
    rules.rule(format!("{close} | {open} {more}* {last}"))
}
