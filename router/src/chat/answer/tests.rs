//! Each shape's grammar against its parser: what the one allows, the other has to take apart.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::{
    fuzzing::{Answer, EOS, FORMATS, THINKS, TOKENIZER, accepts_ids, allowed, check_calls, guide, parse, shape},
    grammar::{Grammar, Guide},
};

fn accepts(guide: Guide, text: &str) -> bool {
    accepts_ids(guide, &TOKENIZER.encode(text, false).unwrap())
}

fn two_calls(format: ToolCallFormat) -> &'static str {
    match format {
        ToolCallFormat::Hermes => {
            "<tool_call>\n{\"name\": \"time\", \"arguments\": {\"city\": \"}\\\"é\"}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"get_time\", \"arguments\": {}}\n</tool_call>"
        }
        ToolCallFormat::Llama3 => {
            r#"<|python_tag|>{"name": "time", "parameters": {"city": "}\"é"}}; {"name": "get_time", "parameters": {}}"#
        }
        ToolCallFormat::Mistral => {
            r#"[TOOL_CALLS] [{"name": "time", "arguments": {"city": "}\"é"}}, {"name": "get_time", "arguments": {}}]"#
        }
        ToolCallFormat::MistralArgs => r#"[TOOL_CALLS]time[ARGS]{"city": "}\"é"}[TOOL_CALLS]get_time[ARGS]{}"#,
        ToolCallFormat::Plain => {
            "{\"name\": \"time\", \"arguments\": {\"city\": \"}\\\"é\"}}\n{\"name\": \"get_time\", \"arguments\": {}}"
        }
    }
}

#[test]
fn calls_as_models_write_them_are_allowed_and_parsed() {
    let calls = vec![("time".to_owned(), r#"{"city": "}\"é"}"#.to_owned()), ("get_time".to_owned(), "{}".to_owned())];
    for format in FORMATS {
        for choice in [Choice::Auto, Choice::Required] {
            let doubt = format!("A {}?", format.markers().concat());
            let (closed, open) = (format!("<think>\n{doubt}\n</think>\n\n"), format!("{doubt}</think>"));
            let thoughts = ["", &closed, &open];
            for (thinking, thought) in THINKS.into_iter().zip(thoughts).chain([(THINKS[1], "")]) {
                let (several, text) =
                    (shape(format, choice, thinking, true), format!("{thought}{}", two_calls(format)));
                assert!(accepts(guide(&several, None).unwrap(), &text), "{choice:?} {text:?}");
                let reasoning = if thought.is_empty() { "" } else { &doubt }.to_owned();
                assert_eq!(parse(&several, &text), Answer { reasoning, content: String::new(), calls: calls.clone() });

                let single = guide(&shape(format, choice, thinking, false), None).unwrap();
                assert!(!accepts(single, &text), "{choice:?} {text:?}");
                let misspelt = guide(&several, None).unwrap();
                assert!(!accepts(misspelt, &text.replace("city", "town")), "{choice:?} {text:?}");
            }
        }
    }
}

#[test]
fn words_are_allowed_only_where_the_model_may_choose() {
    for format in FORMATS {
        for text in ["Hello <tool_ [TOOL ", "{\"name\": \"Ann\"}", "{", " \n", ""] {
            let auto = shape(format, Choice::Auto, None, true);
            assert!(accepts(guide(&auto, None).unwrap(), text), "{format:?} {text:?}");
            assert_eq!(parse(&auto, text), Answer { content: text.to_owned(), ..Answer::default() });
            assert!(!accepts(guide(&shape(format, Choice::Required, None, true), None).unwrap(), text));
        }
        if format.trigger().is_some() {
            let (auto, text) = (shape(format, Choice::Auto, None, true), format!("Let me see.\n{}", two_calls(format)));
            assert!(accepts(guide(&auto, None).unwrap(), &text), "{text:?}");
            let answer = parse(&auto, &text);
            assert_eq!((&*answer.content, answer.calls.len()), ("Let me see.", 2));
        }
    }
}

#[test]
fn a_clients_grammar_begins_after_the_thinking() {
    let digits = Grammar::Regex(r"\d+/\d".to_owned());
    let cases = [
        (THINKS[0], "12/3", true),
        (THINKS[0], "<think>a</think>12/3", false),
        (THINKS[1], "12/3", true),
        (THINKS[1], "<think>not 4/x</think>\n\n12/3", true),
        (THINKS[1], "<think>a</think>b</think>12/3", false),
        (THINKS[2], "a</think>12/3", true),
        (THINKS[2], "12/3", false),
    ];
    for (thinking, text, is_allowed) in cases {
        let shape = OutputFormat { thinking, calls: None };
        assert_eq!(accepts(guide(&shape, Some(&digits)).unwrap(), text), is_allowed, "{text:?}");
        assert!(!is_allowed || parse(&shape, text).content == "12/3", "{text:?}");
    }
}

#[test]
fn every_walk_through_a_grammar_parses_into_valid_calls() {
    let (mut random, mut calls) = (StdRng::seed_from_u64(4), 0);
    for format in FORMATS {
        for (choice, thinking) in [Choice::Auto, Choice::Required].into_iter().flat_map(|c| THINKS.map(|t| (c, t))) {
            let shape = shape(format, choice, thinking, true);
            let start = guide(&shape, None).unwrap();
            for _ in 0..12 {
                let (mut guide, mut bytes) = (start.clone(), Vec::new());
                loop {
                    let allowed = allowed(&mut guide);
                    let telling: Vec<_> =
                        allowed.iter().filter(|&&id| id >= EOS || b"{\"".contains(&(id as u8))).collect();
                    let telling = telling.choose(&mut random).filter(|_| random.random_bool(0.4));
                    let id = *telling.copied().or(allowed.choose(&mut random)).unwrap();
                    if id == EOS {
                        break;
                    }
                    bytes.extend_from_slice(&TOKENIZER.piece(id).bytes);
                    guide.push(id);
                }
                calls += check_calls(&shape, &String::from_utf8(bytes).unwrap());
            }
        }
    }
    assert!(calls > 200);
}

#[test]
fn an_answer_that_is_cut_off_keeps_all_its_text() {
    let shape = shape(ToolCallFormat::Hermes, Choice::Auto, THINKS[1], true);
    assert_eq!(parse(&shape, "<thi").content, "<thi");
    assert_eq!(parse(&shape, "<think>a </thi").reasoning, "a </thi");
    assert_eq!(parse(&shape, "<tool_call>{\"na").content, "<tool_call>{\"na");
    assert_eq!(parse(&shape, "<tool_call>{\"name\":\"time\",\"arguments\":{\"ci").calls[0].1, "{\"ci");
}
