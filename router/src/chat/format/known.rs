//! Formats for models whose files name a marker, but whose templates do not show how it is used.

use super::{ArgumentTags, Calls, Format, Pattern, Syntax, Tags};

/// The markers that give a format away, and its `first`, `next` and `last`. More specific markers come first.
const JSON_CALLS: [(&[&str], [&str; 3]); 9] = [
    (
        &["<|tool_call_argument_begin|>"],
        [
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.«name»:«index»<|tool_call_argument_begin|>",
            "<|tool_call_end|><|tool_call_begin|>functions.«name»:«index»<|tool_call_argument_begin|>",
            "<|tool_call_end|><|tool_calls_section_end|>",
        ],
    ),
    (
        &["<|START_ACTION|>"],
        [
            "<|START_ACTION|>[\n    {\"tool_call_id\": \"«index»\", \"tool_name\": \"«name»\", \"parameters\": ",
            "},\n    {\"tool_call_id\": \"«index»\", \"tool_name\": \"«name»\", \"parameters\": ",
            "}\n]<|END_ACTION|>",
        ],
    ),
    (
        &["<tool_call>"],
        [
            "<tool_call>\n{\"name\": \"«name»\", \"arguments\": ",
            "}\n</tool_call>\n<tool_call>\n{\"name\": \"«name»\", \"arguments\": ",
            "}\n</tool_call>",
        ],
    ),
    (&["[TOOL_CALLS]", "[ARGS]"], ["[TOOL_CALLS]«name»[ARGS]", "[TOOL_CALLS]«name»[ARGS]", ""]),
    (&["[TOOL_CALLS]"], [r#"[TOOL_CALLS][{"name": "«name»", "arguments": "#, NEXT_IN_LIST, "}]"]),
    (&["<|/tool_call|>"], [r#"<|tool_call|>[{"name": "«name»", "arguments": "#, NEXT_IN_LIST, "}]<|/tool_call|>"]),
    (&["<|tool_call|>"], [r#"<|tool_call|>[{"name": "«name»", "arguments": "#, NEXT_IN_LIST, "}]"]),
    (&["functools["], [r#"functools[{"name": "«name»", "arguments": "#, NEXT_IN_LIST, "}]"]),
    (&["<|python_tag|>"], [r#"{"name": "«name»", "parameters": "#, r#"}; {"name": "«name»", "parameters": "#, "}"]),
];
const NEXT_IN_LIST: &str = r#"}, {"name": "«name»", "arguments": "#;

/// The opening and the closing of a thought. The one that is a tag gives the format away.
pub const THINKING: [[&str; 2]; 7] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<seed:think>", "</seed:think>"],
    ["<|channel>thought\n", "<channel|>"],
    ["<|START_THINKING|>", "<|END_THINKING|>"],
    ["<|inner_prefix|>", "<|inner_suffix|>"],
    ["Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"],
];

/// `has` says whether the model's files name a marker.
pub fn calls(has: &dyn Fn(&str) -> bool) -> Option<Calls> {
    if ["<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["].into_iter().any(has) {
        return Some(Calls::new("<|tool_call_start|>[«name»", Some(", «name»"), "]<|tool_call_end|>", Syntax::Python));
    }
    if ["<tool_call>", "<function=", "<parameter="].into_iter().all(has) {
        let tags = ArgumentTags {
            before_key: Pattern::new("\n<parameter="),
            before_string: Pattern::new(">"),
            before_other: Pattern::new(">"),
            padding: ["\n", "\n"].map(String::from),
            after_value: Pattern::new("</parameter>"),
            close: Pattern::new("\n</function>"),
        };
        let (first, last) = ("<tool_call>\n<function=«name»>", "\n</tool_call>");
        return Some(Calls::new(first, Some(&format!("{last}\n{first}")), last, Syntax::Tagged(tags.into())));
    }
    let (_, [first, next, last]) = JSON_CALLS.iter().find(|(markers, _)| markers.iter().all(|marker| has(marker)))?;
    Some(Calls::new(first, Some(next), last, Syntax::Json))
}

/// For a model that has no format: a line of JSON for each call, as the whole answer.
pub fn plain_calls() -> Calls {
    let head = r#"{"name": "«name»", "arguments": "#;
    Calls::new(head, Some(&format!("}}\n{head}")), "}", Syntax::Json)
}

pub fn thinking(has: &dyn Fn(&str) -> bool) -> Option<Tags> {
    THINKING.iter().find(|tags| tags.iter().any(|tag| has(tag))).map(|[open, close]| Tags::new(open, close))
}

/// Adds what a model writes although no template of it shows that.
pub fn complete(format: &mut Format, has: &dyn Fn(&str) -> bool) {
    match format.thinking.as_ref().map(|tags| tags.close.text()).as_deref() {
        Some("[BEGIN FINAL RESPONSE]") => format.answer.close = Pattern::exact("[END FINAL RESPONSE]"),
        Some("<|inner_suffix|>") => format.calls_end_thought = true,
        Some("</think>") if has("<response></response>") => format.answer = Tags::new("<response>", "</response>"),
        _ => {}
    }
    if has("<|channel|>") && has("<|message|>") {
        harmony(format);
    }
}

/// gpt-oss's channels. Its template puts the recipient before the channel, and the model mostly puts it after.
fn harmony(format: &mut Format) {
    const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";
    const JSON: &str = "« json¦ <|constrain|>json¦»<|message|>";
    let first = format!(
        "« to=functions.«name»<|channel|>«commentary¦analysis»¦<|channel|>«commentary¦analysis» to=functions.«name»»{JSON}"
    );
    format.thinking = Some(Tags::new("<|channel|>analysis<|message|>", NEXT_MESSAGE));
    format.answer =
        Tags::new("<|channel|>final«¦ json¦ <|constrain|>json¦ <|constrain|>JSON»<|message|>", NEXT_MESSAGE);
    format.preamble = Pattern::new("<|channel|>commentary<|message|>").trimmed();
    format.has_channels = true;
    format.calls = Calls { end: Pattern::exact("<|call|>"), ..Calls::new(&first, None, "", Syntax::Json) };
    format.source = format.source.or(Some("its markers"));
}
