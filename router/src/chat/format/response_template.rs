//! Reads a format off the `response_template` of a tokenizer's config, with which transformers parses a model's output.

use regex_syntax::{
    ParserBuilder,
    hir::{Class, Hir, HirKind},
};
use serde_json::Value;

use super::{ArgumentTags, Calls, Pattern, Syntax, Tags, pattern::KEY_ENDS};
use crate::chat::REASONING_NAMES;

/// Each choice in a regular expression multiplies the forms of a pattern.
const MAX_CHOICES: usize = 6;

pub fn thinking(template: &Value) -> Option<Tags> {
    REASONING_NAMES.iter().find_map(|name| tags(&template["fields"][name]))
}

pub fn answer(template: &Value) -> Option<Tags> {
    tags(&template["fields"]["content"])
}

/// The fields for thinking and calls that it has, but that cannot be used.
pub fn unusable(template: &Value) -> Vec<&'static str> {
    let thoughts = REASONING_NAMES.into_iter().filter(|_| thinking(template).is_none());
    let names = thoughts.chain(calls(template).is_none().then_some("tool_calls"));
    names.filter(|name| !template["fields"][name].is_null()).collect()
}

fn tags(field: &Value) -> Option<Tags> {
    let tags = Tags::new(&anchor(field, "open")?, &anchor(field, "close")?);
    (!tags.open.is_never() && !tags.close.is_never()).then_some(tags)
}

/// Nothing if it has no calls, or describes them in a way that cannot be streamed.
pub fn calls(template: &Value) -> Option<Calls> {
    let field = &template["fields"]["tool_calls"];
    let (open, close, options) =
        (anchor(field, "open")?, anchor(field, "close").unwrap_or_default(), &field["content_args"]);
    let repeated = |first: &str, last: &str, syntax| {
        let next = (field["repeats"] == true).then(|| format!("{last}\n{first}"));
        Some(Calls::new(first, next.as_deref(), last, syntax))
    };
    match (field["content"].as_str()?, open.contains("«name»")) {
        ("json", true) => match options["string_delims"][0][0].as_str().filter(|quote| !quote.is_empty()) {
            Some(quote) => repeated(&open, &close, Syntax::Delimited(quote.to_owned())),
            None => repeated(&open, &close, Syntax::Json),
        },
        ("json", false) => {
            let key = |name: &'static str| {
                let path = field["transform"]["function"][name].as_str().unwrap_or(name);
                Value::from(path.trim_matches(['{', '}']).trim_start_matches("content."))
            };
            let head = format!("{{{}: \"«name»\", {}: ", key("name"), key("arguments"));
            if field["transform_each"] == true {
                let (first, next, last) = (format!("{open}[{head}"), format!("}}, {head}"), format!("}}]{close}"));
                return Some(Calls::new(&first, Some(&next), &last, Syntax::Json));
            }
            repeated(&format!("{open}{head}"), &format!("}}{close}"), Syntax::Json)
        }
        ("python-call-list", false) => {
            Some(Calls::new(&format!("{open}[«name»"), Some(", «name»"), &format!("]{close}"), Syntax::Python))
        }
        ("xml-inline", true) => {
            let tags = argument_tags(&example(options["tag_pattern"].as_str()?)?, &open, &close)?;
            let next = (field["repeats"] == true).then(|| format!("\n{open}"));
            Some(Calls::new(&open, next.as_deref(), "", Syntax::Tagged(tags.into())))
        }
        _ => None,
    }
}

fn argument_tags(example: &str, open: &str, close: &str) -> Option<ArgumentTags> {
    let (before_key, rest) = example.split_once("«key»")?;
    let (between, after) = rest.split_once("«value»")?;
    if !between.starts_with(KEY_ENDS) || [before_key, after, close].iter().any(|text| text.trim().is_empty()) {
        return None;
    }
    // transformers passes over the end of the element that holds the name, so a template need not mention it.
    let element = open.split("«name»").next()?.rsplit('<').next()?.split([' ', '=', '>']).next()?;
    let end = format!("</{element}>");
    let padding = [between.ends_with('\n'), after.starts_with('\n')].map(|is_padded| "\n".repeat(is_padded.into()));
    Some(ArgumentTags {
        before_key: Pattern::new(before_key),
        before_string: Pattern::new(between).trimmed(),
        before_other: Pattern::new(between).trimmed(),
        padding,
        after_value: Pattern::new(after).trimmed(),
        close: Pattern::new(&if close.contains(&end) { close.to_owned() } else { format!("«{end}¦»{close}") }),
    })
}

/// As `Pattern::new` takes it.
fn anchor(field: &Value, name: &str) -> Option<String> {
    match &field[name] {
        Value::String(text) => Some(text.clone()),
        Value::Array(texts) => {
            Some(format!("«{}»", texts.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("¦")))
        }
        _ => example(field[format!("{name}_pattern")].as_str()?).map(|text| text.trim_start().to_owned()),
    }
}

fn example(regex: &str) -> Option<String> {
    let parsed = ParserBuilder::new().dot_matches_new_line(true).build().parse(regex).ok()?;
    Some(example_of(&parsed)).filter(|text| text.matches('¦').count() <= MAX_CHOICES)
}

fn example_of(hir: &Hir) -> String {
    let is_space = |hir: &Hir| match hir.kind() {
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().all(|it| it.start().is_whitespace() && it.end().is_whitespace())
        }
        HirKind::Literal(literal) => literal.0.iter().all(u8::is_ascii_whitespace),
        _ => false,
    };
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => String::new(),
        HirKind::Literal(literal) => String::from_utf8_lossy(&literal.0).into_owned(),
        HirKind::Capture(group) => match group.name.as_deref() {
            Some(name @ ("name" | "key" | "value")) => format!("«{name}»"),
            _ => example_of(&group.sub),
        },
        HirKind::Concat(parts) => parts.iter().map(example_of).collect(),
        HirKind::Alternation(parts) => format!("«{}»", parts.iter().map(example_of).collect::<Vec<_>>().join("¦")),
        HirKind::Repetition(repeated) if is_space(&repeated.sub) => "\n".to_owned(),
        HirKind::Repetition(repeated) if repeated.max == Some(1) => format!("«{}¦»", example_of(&repeated.sub)),
        HirKind::Repetition(repeated) if repeated.min == 0 => "«¦«id»»".to_owned(),
        HirKind::Class(_) if is_space(hir) => " ".to_owned(),
        HirKind::Repetition(_) | HirKind::Class(_) => "«id»".to_owned(),
    }
}
