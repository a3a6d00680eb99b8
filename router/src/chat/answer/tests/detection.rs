//! Formats that come from a `response_template`, or from markers alone.

use super::*;

const WORDS_ONLY: &str = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant:{% endif %}";

fn detected(more: &str, described: Value, added: &[&str]) -> OutputFormat {
    let template = Compiled::new("", &format!("{{# {more} #}}{WORDS_ONLY}"), JsonObject::new()).unwrap();
    OutputFormat::new(
        &Arc::new(Format::detect(&template, &described, added)),
        "",
        "",
        Some(tools(Choice::Auto, false)),
        None,
    )
}

fn check(output: &OutputFormat, text: &str, [reasoning, content]: [&str; 2]) {
    let answer = parse(output, text);
    assert_eq!(calls_of(&answer), [("time", json!({"city": "7"}))], "{text:?}");
    assert_eq!([&answer.reasoning, &answer.content], [reasoning, content], "{text:?}");
    assert!(accepts(output, None, text), "{text:?}");
}

#[test]
fn a_response_template_gives_the_format() {
    let named = json!({"type": "function", "function": {"name": "{name}", "arguments": "{content}"}});
    let listed = json!({"function": {"name": "{tool}", "arguments": "{input}"}});
    let pairs = r"<arg=(?P<key>\w+)>\s*(?P<value>.*?)\s*</arg>";
    let cases = [
        (
            json!({"open_pattern": r"\s*<do>", "close": "</do>", "content": "json", "transform": {"function": "{content}"}}),
            r#"<do> {"name": "time", "arguments": {"city": "7"}}</do>"#,
        ),
        (
            json!({"open": ["<do>", "<act>"], "close": "</do>", "content": "json", "transform_each": true, "transform": listed}),
            r#"<act>[{"tool": "time", "input": {"city": "7"}}]</do>"#,
        ),
        (
            json!({"open_pattern": r"<do>call:(?P<name>\w+)", "close": "</do>", "content": "json", "transform": named,
                "content_args": {"unquoted_keys": true, "string_delims": [["<q>", "<q>"]]}}),
            "<do>call:time{city:<q>7<q>}</do>",
        ),
        (
            json!({"open_pattern": r"<do>\s*<fn=(?P<name>[^>\n]+)>", "close": "</do>", "content": "xml-inline",
                "repeats": true, "transform": named, "content_args": {"tag_pattern": pairs}}),
            "<do>\n<fn=time>\n<arg=city>\n7\n</arg>\n</fn>\n</do>",
        ),
        (json!({"open": "<do>", "close": "</do>", "content": "python-call-list"}), "<do>[time(city='7')]</do>"),
    ];
    for (calls, text) in cases {
        let fields = json!({"tool_calls": calls, "content": {"open": "<say>\n", "close_pattern": r"\n?</say>"},
            "thinking": {"open_pattern": r"(?:^|<muse>\s*)", "close": "</muse>"}});
        // It outranks the markers.
        let output = detected("<tool_call> <think>", json!({"start_anchor": "assistant:", "fields": fields}), &[]);
        check(&output, &format!("<muse>Hm.</muse>\n<say>\nWait.\n</say>\n{text}"), ["Hm.", "Wait."]);
        assert!(output.format.to_string().contains("its response template"));
    }
}

#[test]
fn a_response_template_that_cannot_be_used_leaves_the_other_sources() {
    let unusable = [json!(3), json!({"fields": {"tool_calls": {"open_pattern": "(?<=a", "content": "json"}}})];
    for described in unusable {
        assert_eq!(detected("<tool_call>", described, &[]).format, detected("<tool_call>", Value::Null, &[]).format);
    }
}

#[test]
fn markers_in_the_instructions_or_the_tokenizer_give_the_format() {
    let hermes = r#"<think>Hm.</think><tool_call>{"name": "time", "arguments": {"city": "7"}}</tool_call>"#;
    check(&detected("Call within <tool_call></tool_call>, after <think>", Value::Null, &[]), hermes, ["Hm.", ""]);
    check(&detected("", Value::Null, &["<think>", "<tool_call>"]), hermes, ["Hm.", ""]);
    let python = r#"<|tool_call_start|>[time(city="7")]<|tool_call_end|>Checking."#;
    check(&detected("", Value::Null, &["<|tool_call_start|>"]), python, ["", "Checking."]);
    let inner = r#"<|inner_prefix|>Hm.<|tool_call|>[{"name": "time", "arguments": {"city": "7"}}]"#;
    check(&detected("<|inner_prefix|> <|tool_call|>", Value::Null, &["<tool_call>"]), inner, ["Hm.", ""]);
    let plain = detected("", Value::Null, &["<|start|>"]);
    check(&plain, r#"{"name": "time", "arguments": {"city": "7"}}"#, ["", ""]);
    assert!(plain.format.is_plain() && plain.thinking.is_none());
}

#[test]
fn the_prompt_says_whether_the_model_may_think() {
    let state = |example, prompt, begun| {
        let mut output = OutputFormat::new(named(example).format(), prompt, begun, None, None);
        output.constrain(Some(&Grammar::Regex("a".to_owned())));
        output.thinking.map(|_| output.is_thinking)
    };
    assert_eq!(state("JSON in tags", "assistant", ""), Some(false));
    assert_eq!(state("JSON in tags", "assistant<think>\n", ""), Some(true));
    assert_eq!(state("JSON in tags", "assistant<think>\n</think>\n", ""), None);
    assert_eq!(state("JSON in tags", "assistant<think>So", "<think>So"), Some(true));
    assert_eq!(state("JSON in tags", "assistantSo", "So"), None);
    assert_eq!(state("no format", "assistant<think>", ""), Some(true));
    assert_eq!(state("channels of", "Hi<|end|><|start|>assistant", ""), Some(false));
    assert_eq!(state("channels of", "<|muse|><|end|><|start|>assistant", ""), None);
}

#[test]
fn a_thought_is_no_part_of_the_words_though_the_prompt_has_turned_thinking_off() {
    let output = OutputFormat::new(named("delimited").format(), "<|channel>thought\n<channel|>", "", None, None);
    let answer = parse(&output, "<|channel>thought\nAdd them.\n<channel|>four");
    assert_eq!([answer.reasoning, answer.content], ["Add them.", "four"]);
}

#[test]
fn no_marker_that_a_message_may_hold_begins_or_ends_a_turn() {
    for example in &EXAMPLES {
        assert!(
            example.format().markers().iter().all(|marker| ![
                "<|start|>",
                "<|end|>",
                "<|message|>",
                "<|tool_response>"
            ]
            .contains(&&**marker))
        );
    }
    assert!(named("padded XML").format().markers().contains(&"<tool_call>".to_owned()));
}
