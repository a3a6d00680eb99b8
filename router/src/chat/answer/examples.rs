//! A small chat template for each kind of format, and what the tests and the fuzzer do with answers.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::{Choice, OutputFormat, Part, Tool, Tools};
use crate::chat::{
    Compiled, JsonObject,
    format::{Format, Pattern},
};

/// The special tokens of the tests' tokenizer.
pub const TOKENS: &[&str] = &[
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|channel>",
    "<channel|>",
    "<|\"|>",
];

const TURNS: &str = "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}\
    {% if m.role == 'user' %}:{{ m.content }}<|end|>{% else %}ANSWER{% endif %}{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistantOPENING{% endif %}";
const THINKS: &str = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}";

pub struct Example {
    pub name: &'static str,
    /// What the prompt writes of the assistant's turn.
    opening: &'static str,
    /// An assistant's turn. `THINKS` stands for the usual thought, and `EACH` and `END` for a loop over the calls.
    answer: &'static str,
    format: OnceLock<Arc<Format>>,
}

const fn example(name: &'static str, opening: &'static str, answer: &'static str) -> Example {
    Example { name, opening, answer, format: OnceLock::new() }
}

pub static EXAMPLES: [Example; 16] = [
    example("JSON in tags", "", "THINKS{{ m.content }}EACH\n<tool_call>\n{{ f | tojson }}\n</tool_call>END<|end|>"),
    example("no format", "", "{{ m.content }}<|end|>"),
    example(
        "bare JSON, one call",
        "",
        r#"{% if m.tool_calls | length > 1 %}{{ raise_exception('One') }}{% endif %}{{ m.content if not m.tool_calls
        }}EACH{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}END<|end|>"#,
    ),
    example(
        "a list with ids",
        "",
        r#"{{ m.content }}EACH{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (f | tojson)[:-1] }}, "id": "{{ c.id
        }}"}{{ ']' if loop.last }}END<|end|>"#,
    ),
    example(
        "name and JSON",
        "",
        "{{ m.content }}EACH[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}END<|end|>",
    ),
    example(
        "numbered calls in a section, with arguments as a string",
        "",
        "THINKS{{ m.content }}EACH{{ '<|section|>' if loop.first }}<|one|>functions.{{ f.name }}:{{ loop.index0 }}\
        <|with|>{{ '```json\n' + f.arguments }}\n```<|done|>{{ '<|/section|>' if loop.last }}END<|end|>",
    ),
    example(
        "words and actions in tags",
        "",
        r#"{% if m.thinking %}<|PLAN|>{{ m.thinking }}<|/PLAN|>{% endif %}{% if m.content %}<|SAY|>{{ m.content
        }}<|/SAY|>{% endif %}EACH{{ '<|ACT|>[' if loop.first else ',' }}
    {"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{{
        '\n]<|/ACT|>' if loop.last }}END<|end|>"#,
    ),
    example(
        "recipients",
        ">>>",
        "{% if m.content %}>>>all\n{{ m.content }}{% endif %}EACH>>>{{ f.name ~ '\n' }}{{ f.arguments | tojson }}END<|end|>",
    ),
    example(
        "padded XML, with the thought opened",
        "<think>\n",
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}EACH{{ '\n' }}<tool_call>\n<function={{ f.name }}>\n\
        {% for k, v in f.arguments | items %}<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n\
        {% endfor %}</function>\n</tool_call>END<|end|>",
    ),
    example(
        "keys and values in tags",
        "",
        "THINKS{{ m.content }}EACH<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<key>{{ k }}</key>\
        <value>{{ v if v is string else v | tojson }}</value>{% endfor %}</tool_call>END<|end|>",
    ),
    example(
        "XML that marks strings",
        "",
        r#"THINKS{{ m.content }}EACH{{ '<calls>' if loop.first }}
<invoke name="{{ f.name }}">{% for k, v in f.arguments | items %}{{ '\n' }}<arg name="{{ k }}" string="{{ (v is string)
        | tojson }}">{{ v if v is string else v | tojson }}</arg>{% endfor %}{{ '\n' }}</invoke>{{ '\n</calls>' if loop.last
        }}END<|end|>"#,
    ),
    example(
        "delimited strings and sorted keys",
        "",
        r#"{% macro w(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort
        %}{{ k }}:{{ w(x) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ w(x) }}{{ ','
        if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{% if m.reasoning
        %}<|channel>thought
{{ m.reasoning }}<channel|>{% endif %}{{ m.content }}EACH<|tool_call>call:{{ f.name }}{{ w(f.arguments) }}<tool_call|>END{{
        '<|tool_response>' if m.tool_calls else '<|end|>' }}"#,
    ),
    example(
        "Python",
        "",
        "THINKS{{ m.content }}EACH{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ f.name }}(\
        {% for k, v in f.arguments | items %}{{ k }}={{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}\
        {% endfor %}){{ ']<|tool_call_end|>' if loop.last }}END<|end|>",
    ),
    example(
        "channels",
        "",
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}\
        {% if m.content %}<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>{{ m.content }}\
        {{ '<|end|><|start|>assistant' if m.tool_calls else '<|return|>' }}{% endif %}EACH{% if loop.first %} \
        to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% endif %}END",
    ),
    example(
        "channels of another kind",
        "",
        "{% if m.reasoning %}<|muse|>{{ m.reasoning }}<|end|><|start|>assistant{% endif %}{% if m.content %}<|say|>\
        {{ m.content }}<|end|>{{ '<|start|>assistant' if m.tool_calls }}{% endif %}EACH{{ '<|calls|>' if loop.first }}\
        <|id|>{{ c.id }}<|name|>{{ f.name }}<|args|>{{ f.arguments | tojson }}<|done|>{{ '<|wait|>' if loop.last }}END",
    ),
    example(
        "a word before a list, and the name as a key",
        "",
        r#"{{ m.content }}EACH{{ '\nAction: [' if loop.first else ', ' }}{"{{ f.name }}": {{ f.arguments | tojson }}}{{ ']'
        if loop.last }}END<|end|>"#,
    ),
];

impl Example {
    pub fn template(&self) -> Compiled {
        let answer = self.answer.replace("THINKS", THINKS).replace("END", "{% endfor %}");
        let answer = answer.replace("EACH", "{% for c in m.tool_calls or [] %}{% set f = c.function %}");
        let source = TURNS.replace("ANSWER", &answer).replace("OPENING", self.opening);
        Compiled::new(self.name, &source, JsonObject::new()).unwrap()
    }

    pub fn format(&self) -> &Arc<Format> {
        self.format.get_or_init(|| {
            let template = self.template();
            // A tokenizer with all of them would give a format to the model that has none.
            let added: Vec<_> = TOKENS.iter().copied().filter(|token| template.source.contains(token)).collect();
            let added = [&added[..], &["<|constrain|>"]].concat();
            Arc::new(Format::detect(&template, &Value::Null, &added))
        })
    }

    pub fn output(&self, tools: Option<Tools>) -> OutputFormat {
        OutputFormat::new(self.format(), self.opening, "", tools, None)
    }
}

/// Each name is the start or the end of another.
pub fn tools(choice: Choice, strict: bool) -> Tools {
    let city = json!({"type": "string", "maxLength": 40});
    let days = json!({"type": "array", "items": {"type": "integer"}, "maxItems": 2});
    let note = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let properties = json!({"city": city, "days": days, "exact": {"type": "boolean"}, "note": note});
    let all = [
        ("get_time", json!({"properties": {}})),
        ("time", json!({"properties": properties, "required": ["city"]})),
        ("time_zone", json!({"properties": {}})),
    ];
    let callable = all.map(|(name, parameters)| Tool { name: name.to_owned(), parameters, strict }).into();
    Tools { callable, choice, parallel: true }
}

impl OutputFormat {
    /// Each marker in full, for texts that are made to confuse the parser.
    pub fn example_markers(&self) -> Vec<String> {
        let format = &self.format;
        let thinking = format.thinking.iter().flat_map(|tags| [tags.open.clone(), tags.close.clone()]);
        let patterns = thinking.chain([format.answer.open.clone(), format.answer.close.clone()]);
        let patterns: Vec<Pattern> = patterns.chain(format.calls.patterns()).collect();
        let texts = patterns.iter().map(|pattern| pattern.write("time", "a1", 0));
        texts.chain(["city", "days", "note"].map(String::from)).filter(|text| !text.is_empty()).collect()
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<(String, String)>,
}

/// Whole and a letter at a time, which have to agree.
pub fn parse(output: &OutputFormat, text: &str) -> Answer {
    let whole = parse_pieces(output, [text]);
    assert_eq!(whole, parse_pieces(output, text.split_inclusive(|_| true)), "{text:?}");
    whole
}

pub fn parse_pieces<'a>(output: &OutputFormat, pieces: impl IntoIterator<Item = &'a str>) -> Answer {
    let (mut parser, mut answer) = (output.parser(), Answer::default());
    let parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece, false)).collect();
    for part in parts.into_iter().chain(parser.push("", true)) {
        match part {
            Part::Reasoning(text) => answer.reasoning += &text,
            Part::Content(text) => answer.content += &text,
            Part::Call(name) => answer.calls.push((name, String::new())),
            Part::Arguments(text) => answer.calls.last_mut().unwrap().1 += &text,
        }
    }
    answer
}

/// For a whole answer that the grammar for `tools` has allowed. Returns the number of calls.
pub fn check_calls(output: &OutputFormat, text: &str) -> usize {
    let (answer, tools) = (parse(output, text), output.tools.as_ref().unwrap());
    assert!(tools.choice == Choice::Auto || !answer.calls.is_empty() && answer.content.is_empty(), "{text:?}");
    for (name, arguments) in &answer.calls {
        let arguments: JsonObject = serde_json::from_str(arguments).unwrap_or_else(|error| {
            // JSON's syntax allows these, and Python reads them.
            assert!(
                ["out of range", "surrogate", "hex escape"].iter().any(|it| error.to_string().contains(it)),
                "{text:?}"
            );
            json!({"city": ""}).as_object().cloned().unwrap()
        });
        if tools.choice == Choice::Required || tools.callable[0].strict {
            let fits = |(key, value): (&String, &Value)| match key.as_str() {
                "city" => value.as_str().is_some_and(|city| city.chars().count() <= 40),
                "days" => value.as_array().is_some_and(|days| days.len() <= 2 && days.iter().all(Value::is_number)),
                "exact" => value.is_boolean(),
                _ => key == "note" && (value.is_string() || value.is_null()),
            };
            assert!(arguments.iter().all(fits) && arguments.contains_key("city") == (name == "time"), "{text:?}");
        }
    }
    answer.calls.len()
}
