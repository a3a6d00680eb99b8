//! The grammar of an answer.
//!
//! llguidance's lexer is greedy and never goes back. So whatever competes with free text has to be one terminal,
//! and the free text has to exclude it.

use serde_json::{Value, json};

use super::{Choice, OutputFormat, Thinking, Tool, ToolCallFormat, Tools};
use crate::grammar::{
    Grammar,
    lark::{self, SPACE, TEXT, literal},
};

/// For what free text must not be mistaken for: the parsers skip any amount of it.
const ANY_SPACE: &str = r"/\s*/";

impl OutputFormat {
    /// The Lark text that holds an answer to this shape and to the client's own grammar.
    pub fn grammar(&self, given: Option<&Grammar>) -> Result<String, String> {
        let mut rules = match (&self.calls, given) {
            (Some((format, tools)), _) => call_rules(*format, tools, self.thinking)?,
            (None, Some(grammar)) => vec![format!("answer: {}", grammar.to_lark()?)],
            (None, None) => vec![format!("answer: {TEXT}")],
        };
        rules.push(match self.thinking {
            None => "start: answer".to_owned(),
            Some(Thinking { tags, is_open }) => {
                let (open, close) = (literal(tags.open), literal(tags.close));
                let (opening, optional) = if is_open { (String::new(), "") } else { (format!("{SPACE} {open}"), "?") };
                // After the tag comes a fixed gap or none: a terminal of any length could swallow the answer's start.
                format!(
                    "start: (thought (\"\\n\" | \"\\n\\n\")?){optional} answer\nthought[lazy]: {opening} {TEXT} {close}"
                )
            }
        });
        Ok(rules.join("\n"))
    }
}

fn call_rules(format: ToolCallFormat, tools: &Tools, thinking: Option<Thinking>) -> Result<Vec<String>, String> {
    let mut rules = Vec::new();
    let (mut calls, mut heads) = (Vec::new(), Vec::new());
    for (index, tool) in tools.callable.iter().enumerate() {
        let words: Vec<_> = format.head(&tool.name).iter().map(|word| literal(word)).collect();
        let lead = match format {
            ToolCallFormat::MistralArgs => String::new(),
            ToolCallFormat::Llama3 => format!("({SPACE} \"<|python_tag|>\")? {SPACE}"),
            _ => SPACE.to_owned(),
        };
        rules.push(format!("HEAD_{index}: {lead} {} {SPACE}", words.join(&format!(" {SPACE} "))));
        let schema = lark::schema(&arguments_schema(tool, format, tools.choice));
        rules.push(format!("arguments_{index}: {}", schema.map_err(|problem| format!("`{}`: {problem}", tool.name))?));
        calls.push(format!("HEAD_{index} arguments_{index}"));
        heads.push(words.join(&format!(" {ANY_SPACE} ")));
    }
    rules.push(format!("call: {}", calls.join(" | ")));

    // What follows the trigger: `end` closes a call, `again` leads to the next one, and `last` closes them all.
    let (first, end, again, last) = match format {
        ToolCallFormat::Hermes => ("", r"/\s?\}\s?<\/tool_call>/", r"/\s?<tool_call>/", ""),
        ToolCallFormat::Mistral => (r"/ ?\[/", r"/\s?\}/", r#"",""#, r#""]""#),
        ToolCallFormat::MistralArgs => ("", "", r#""[TOOL_CALLS]""#, ""),
        ToolCallFormat::Llama3 => ("", r"/\s?\}/", r#"";""#, ""),
        ToolCallFormat::Plain => ("", r"/\s?\}/", r#""\n""#, ""),
    };
    let more = if tools.parallel { format!("({again} call {end})*") } else { String::new() };
    rules.push(format!("calls: {first} call {end} {more} {last}"));

    let not_thinking =
        thinking.map_or_else(String::new, |it| format!("& ~({ANY_SPACE} {} {TEXT})", literal(it.tags.open)));
    rules.push(match (format.trigger().map(literal), tools.choice) {
        (Some(trigger), Choice::Required) => format!("answer: {trigger} calls"),
        (None, Choice::Required) => "answer: calls".to_owned(),
        (Some(trigger), Choice::Auto) => format!(
            "answer: WORDS | words_before calls\nWORDS: {TEXT} {not_thinking}\n\
             words_before[lazy]: ({TEXT} {trigger}) {not_thinking}"
        ),
        (None, Choice::Auto) => {
            let heads = heads.join(" | ");
            let not_tagged = if format == ToolCallFormat::Llama3 {
                format!("& ~({ANY_SPACE} \"<|python_tag|>\" {TEXT})")
            } else {
                String::new()
            };
            format!(
                "answer: WORDS | calls\nWORDS: {TEXT} & ~({ANY_SPACE} ({heads}) {TEXT}) {not_tagged} {not_thinking}"
            )
        }
    });
    Ok(rules)
}

/// A model that chooses for itself, in a format that it was trained on, is held only to an object, as by OpenAI.
fn arguments_schema(tool: &Tool, format: ToolCallFormat, choice: Choice) -> Value {
    if choice == Choice::Auto && !tool.strict && format != ToolCallFormat::Plain {
        return json!({"type": "object"});
    }
    let mut schema = tool.parameters.clone();
    if let Some(fields) = schema.as_object_mut() {
        fields.insert("type".to_owned(), fields.get("type").cloned().unwrap_or("object".into()));
        // A function would choke on an argument that it did not declare.
        let is_composed =
            ["allOf", "anyOf", "oneOf", "$ref", "patternProperties"].iter().any(|key| fields.contains_key(*key));
        if fields.contains_key("properties") && !is_composed {
            fields.entry("additionalProperties").or_insert(false.into());
        }
    }
    schema
}
