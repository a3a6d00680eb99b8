//! Each shape's grammar against its parser: what the one allows, the other has to take apart.

use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Map, Value, json};

use super::*;
use crate::{
    grammar::{Compiler, Grammar, Guide},
    text::Tokenizer,
};

const EOS: u32 = 256;
const FORMATS: [CallFormat; 5] =
    [CallFormat::Hermes, CallFormat::Llama3, CallFormat::Mistral, CallFormat::MistralArgs, CallFormat::Plain];
const THINKS: [Option<Thinking>; 3] =
    [None, Some(Thinking { tags: Tags::ALL[0], is_open: false }), Some(Thinking { tags: Tags::ALL[0], is_open: true })];

/// A token is a byte, the end, or a marker as a special token.
fn tokenizer() -> Arc<Tokenizer> {
    let vocab: Map<_, _> = (0..EOS).map(|byte| (format!("<0x{byte:02X}>"), json!(byte))).collect();
    let added = ["<eos>"].iter().chain(&MARKERS).zip(EOS..).map(|(name, id)| {
        json!({"id": id, "content": name, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let file = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "decoder": {"type": "ByteFallback"},
        "added_tokens": added.collect::<Vec<_>>(),
    });
    Arc::new(Tokenizer::new(file.to_string().parse().unwrap()).unwrap())
}

async fn guide(shape: &Shape, given: Option<&Grammar>) -> Result<Guide, String> {
    Arc::new(Compiler::new(tokenizer(), &[EOS], &MARKERS)).compile(shape.grammar(given)?, &shape.markers()).await
}

fn shape(format: CallFormat, choice: Choice, thinking: Option<Thinking>, parallel: bool) -> Shape {
    let tool = |name: &str, parameters| Tool { name: name.to_owned(), parameters, strict: true };
    let city = json!({"properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]});
    let callable = vec![tool("get_time", json!({"properties": {}})), tool("time", city)];
    Shape { thinking, calls: Some((format, Tools { callable, choice, parallel })) }
}

fn allowed(guide: &mut Guide) -> Vec<u32> {
    let mask = guide.mask().unwrap();
    (0..mask.len() as u32 * 8).filter(|id| mask[*id as usize / 8] >> (id % 8) & 1 == 1).collect()
}

fn accepts(mut guide: Guide, text: &str) -> bool {
    tokenizer().encode(text, false).unwrap().into_iter().chain([EOS]).all(|id| {
        let is_allowed = allowed(&mut guide).contains(&id);
        guide.push(id);
        is_allowed
    })
}

#[derive(Debug, Default, PartialEq)]
struct Answer {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
}

/// Whole and a letter at a time, which have to agree.
fn parse(shape: &Shape, text: &str) -> Answer {
    let read = |pieces: Vec<String>| {
        let (mut parser, mut answer) = (shape.parser(), Answer::default());
        let parts: Vec<_> = pieces.iter().flat_map(|piece| parser.push(piece, false)).collect();
        for part in parts.into_iter().chain(parser.push("", true)) {
            match part {
                Part::Reasoning(text) => answer.reasoning += &text,
                Part::Content(text) => answer.content += &text,
                Part::Call(name) => answer.calls.push((name, String::new())),
                Part::Arguments(text) => answer.calls.last_mut().unwrap().1 += &text,
            }
        }
        answer
    };
    let whole = read(vec![text.to_owned()]);
    assert_eq!(whole, read(text.chars().map(String::from).collect()), "{text:?}");
    whole
}

fn two_calls(format: CallFormat) -> &'static str {
    match format {
        CallFormat::Hermes => {
            "<tool_call>\n{\"name\": \"time\", \"arguments\": {\"city\": \"}\\\"é\"}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"get_time\", \"arguments\": {}}\n</tool_call>"
        }
        CallFormat::Llama3 => {
            r#"<|python_tag|>{"name": "time", "parameters": {"city": "}\"é"}}; {"name": "get_time", "parameters": {}}"#
        }
        CallFormat::Mistral => {
            r#"[TOOL_CALLS] [{"name": "time", "arguments": {"city": "}\"é"}}, {"name": "get_time", "arguments": {}}]"#
        }
        CallFormat::MistralArgs => r#"[TOOL_CALLS]time[ARGS]{"city": "}\"é"}[TOOL_CALLS]get_time[ARGS]{}"#,
        CallFormat::Plain => {
            "{\"name\": \"time\", \"arguments\": {\"city\": \"}\\\"é\"}}\n{\"name\": \"get_time\", \"arguments\": {}}"
        }
    }
}

#[tokio::test]
async fn calls_as_models_write_them_are_allowed_and_parsed() {
    let calls = vec![("time".to_owned(), r#"{"city": "}\"é"}"#.to_owned()), ("get_time".to_owned(), "{}".to_owned())];
    for format in FORMATS {
        for choice in [Choice::Auto, Choice::Required] {
            let doubt = format!("A {}?", format.markers().concat());
            let (closed, open) = (format!("<think>\n{doubt}\n</think>\n\n"), format!("{doubt}</think>"));
            let thoughts = ["", &closed, &open];
            for (thinking, thought) in THINKS.into_iter().zip(thoughts).chain([(THINKS[1], "")]) {
                let (several, text) =
                    (shape(format, choice, thinking, true), format!("{thought}{}", two_calls(format)));
                assert!(accepts(guide(&several, None).await.unwrap(), &text), "{choice:?} {text:?}");
                let reasoning = if thought.is_empty() { "" } else { &doubt }.to_owned();
                assert_eq!(parse(&several, &text), Answer { reasoning, content: String::new(), calls: calls.clone() });

                let single = guide(&shape(format, choice, thinking, false), None).await.unwrap();
                assert!(!accepts(single, &text), "{choice:?} {text:?}");
                let misspelt = guide(&several, None).await.unwrap();
                assert!(!accepts(misspelt, &text.replace("city", "town")), "{choice:?} {text:?}");
            }
        }
    }
}

#[tokio::test]
async fn words_are_allowed_only_where_the_model_may_choose() {
    for format in FORMATS {
        for text in ["Hello <tool_ [TOOL ", "{\"name\": \"Ann\"}", "{", " \n", ""] {
            let auto = shape(format, Choice::Auto, None, true);
            assert!(accepts(guide(&auto, None).await.unwrap(), text), "{format:?} {text:?}");
            assert_eq!(parse(&auto, text), Answer { content: text.to_owned(), ..Answer::default() });
            assert!(!accepts(guide(&shape(format, Choice::Required, None, true), None).await.unwrap(), text));
        }
        if format.trigger().is_some() {
            let (auto, text) = (shape(format, Choice::Auto, None, true), format!("Let me see.\n{}", two_calls(format)));
            assert!(accepts(guide(&auto, None).await.unwrap(), &text), "{text:?}");
            let answer = parse(&auto, &text);
            assert_eq!((&*answer.content, answer.calls.len()), ("Let me see.", 2));
        }
    }
}

#[tokio::test]
async fn a_clients_grammar_begins_after_the_thinking() {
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
        let shape = Shape { thinking, calls: None };
        assert_eq!(accepts(guide(&shape, Some(&digits)).await.unwrap(), text), is_allowed, "{text:?}");
        assert!(!is_allowed || parse(&shape, text).content == "12/3", "{text:?}");
    }
}

#[tokio::test]
async fn every_walk_through_a_grammar_parses_into_valid_calls() {
    let (tokenizer, mut random, mut calls) = (tokenizer(), StdRng::seed_from_u64(4), 0);
    for format in FORMATS {
        for (choice, thinking) in [Choice::Auto, Choice::Required].into_iter().flat_map(|c| THINKS.map(|t| (c, t))) {
            let shape = shape(format, choice, thinking, true);
            let start = guide(&shape, None).await.unwrap();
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
                    bytes.extend_from_slice(&tokenizer.piece(id).bytes);
                    guide.push(id);
                }
                let text = String::from_utf8(bytes).unwrap();
                let answer = parse(&shape, &text);
                assert!(choice == Choice::Auto || !answer.calls.is_empty() && answer.content.is_empty(), "{text:?}");
                assert!(format.trigger().is_none_or(|trigger| !answer.content.contains(trigger)), "{text:?}");
                for (name, arguments) in answer.calls {
                    let arguments: Value = serde_json::from_str(&arguments).expect(&text);
                    assert_eq!(arguments["city"].is_string(), name == "time", "{text:?}");
                    calls += 1;
                }
            }
        }
    }
    assert!(calls > 200);
}

#[test]
fn an_answer_that_is_cut_off_keeps_all_its_text() {
    let shape = shape(CallFormat::Hermes, Choice::Auto, THINKS[1], true);
    assert_eq!(parse(&shape, "<thi").content, "<thi");
    assert_eq!(parse(&shape, "<think>a </thi").reasoning, "a </thi");
    assert_eq!(parse(&shape, "<tool_call>{\"na").content, "<tool_call>{\"na");
    assert_eq!(parse(&shape, "<tool_call>{\"name\":\"time\",\"arguments\":{\"ci").calls[0].1, "{\"ci");
}
