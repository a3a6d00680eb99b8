//! The parser on answers that are hard, cut off or malformed.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;

fn free(name: &str) -> OutputFormat {
    named(name).output(Some(tools(Choice::Auto, false)))
}

#[test]
fn thinking_words_and_calls_are_told_apart_in_every_format() {
    for example in &EXAMPLES {
        let (output, calls) = (example.output(Some(tools(Choice::Auto, false))), [("time", json!({"city": "Oslo"}))]);
        let (format, call) = (&output.format, written(&OutputFormat { is_thinking: false, ..output.clone() }, &calls));
        let doubt = format!("Is {call} right?");
        let reasoning = if output.thinking.is_some() { doubt.as_str() } else { "" };
        let words = format!("{}{}Four < five.", thought(&output, &doubt), format.answer.open.text());
        assert_eq!(
            parse(&output, &words),
            Answer { reasoning: reasoning.into(), content: "Four < five.".into(), calls: vec![] }
        );
        assert!(accepts(&output, None, &words), "{words:?}");

        let later = format.calls_after_words();
        if later.is_never() && !format.has_channels {
            continue;
        }
        let call = call.replacen(
            &format.calls.first.write("time", "0", 0),
            &later.or(&format.calls.first).write("time", "0", 0),
            1,
        );
        let mut text = format!("{words}{}\n{call}", format.answer.close.text());
        let mut content = "Four < five.".to_owned();
        if format.has_words_after_calls() {
            (text, content) = (format!("{text}\nAnd again:\n{call} Done."), content + "\nAnd again: Done.");
        }
        let answer = parse(&output, &text);
        assert_eq!((&*answer.reasoning, &answer.content), (reasoning, &content), "{text:?}");
        assert_eq!(
            calls_of(&answer),
            vec![calls[0].clone(); 1 + usize::from(format.has_words_after_calls())],
            "{text:?}"
        );
        assert!(accepts(&output, None, &text), "{text:?}");
    }
}

#[test]
fn random_values_come_back_as_they_were_written_however_they_are_cut() {
    let random = &mut StdRng::seed_from_u64(1);
    for example in &EXAMPLES {
        let output = example.output(Some(tools(Choice::Auto, false)));
        let mut pieces = output.example_markers();
        pieces.extend(["\"", "'", "\\", "\n", " ", "é😀", "}", "]", ")", ",", "7", "true", "\u{1}"].map(String::from));
        for _ in 0..25 {
            // The letter keeps two markers from ending a string together, which no parser could tell from its end.
            let mut text = || -> String {
                (0..random.random_range(0..5)).map(|_| format!("{}z", pieces.choose(random).unwrap())).collect()
            };
            let calls = [("time", json!({"city": text(), "days": [1, text(), {"a b": null}], "note": text()}))];
            let text = written(&output, &calls);
            let answer = parse(&output, &text);
            assert_eq!((calls_of(&answer), &*answer.content), (calls.to_vec(), ""), "{text:?}");
            assert_eq!(parse_pieces(&output, text.split_inclusive(|_| random.random_bool(0.3))), answer, "{text:?}");
        }
    }
}

#[test]
fn any_mix_of_markers_parses_the_same_however_it_is_cut_and_keeps_its_other_text() {
    let random = &mut StdRng::seed_from_u64(2);
    for example in &EXAMPLES {
        let output = example.output(Some(tools(Choice::Auto, false)));
        let mut pieces = output.example_markers();
        pieces.extend(["Ω", "Ω", "{", "}", "(", "\"", "'", ":", ",", " ", "\n", "\\", "<"].map(String::from));
        for _ in 0..80 {
            // The full stop leaves no marker undecided.
            let text: String = (0..random.random_range(0..14)).map(|_| &**pieces.choose(random).unwrap()).collect();
            let Answer { reasoning, content, calls } = parse(&output, &format!("{text}\n."));
            let kept =
                calls.into_iter().map(|(_, arguments)| arguments).chain([reasoning, content]).collect::<String>();
            assert_eq!(kept.matches('Ω').count(), text.matches('Ω').count(), "{text:?}");
        }
    }
}

#[test]
fn arguments_get_the_types_of_their_schemas() {
    let either = |a: &str, b: &str| json!({"anyOf": [{"type": a}, {"type": b}]});
    let cases = [
        (json!({"type": "string"}), "12", json!("12")),
        (json!({"type": "string"}), "\"a\"", json!("\"a\"")),
        (json!({"type": "string"}), "\n a \n", json!("\n a \n")),
        (json!({"type": "integer"}), " 12", json!(12)),
        (json!({"type": "integer"}), "twelve", json!("twelve")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"$ref": "#/$defs/text"}), "true", json!("true")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"type": "object"}), "{'a': (1, None), 'b': 'it\\'s \\xe9'}", json!({"a": [1, null], "b": "it's é"})),
        (either("string", "null"), "None", json!(null)),
        (either("string", "null"), "12", json!("12")),
        (either("string", "null"), "nullify it", json!("nullify it")),
        (either("string", "array"), "[1]", json!([1])),
        (either("string", "array"), "[1] says so", json!("[1] says so")),
        (json!({}), "1.5e3", json!(1500.0)),
        (json!({}), "1.2.3", json!("1.2.3")),
    ];
    for (schema, text, value) in cases {
        let parameters = json!({"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}});
        let output = named("padded XML").output(one_tool(parameters, Choice::Auto, false));
        let call = written(&output, &[("f", json!({"a": text}))]);
        assert_eq!(calls_of(&parse(&output, &call)), [("f", json!({"a": value}))], "{schema} {text:?}");
    }
    for example in ["JSON in tags", "Python", "delimited"] {
        let given = json!({"city": 12, "days": "[1]", "exact": "true", "note": null, "other": "1"});
        let answer = parse(&free(example), &written(&free(example), &[("time", given)]));
        assert_eq!(
            calls_of(&answer)[0].1,
            json!({"city": "12", "days": [1], "exact": true, "note": null, "other": "1"})
        );
    }
}

#[test]
fn arguments_are_passed_on_as_they_come() {
    for example in &EXAMPLES {
        let output = example.output(Some(tools(Choice::Auto, false)));
        let text =
            written(&output, &[("time", json!({"city": "Oslo fjord", "days": ["one day"], "note": "plenty more"}))]);
        for word in ["Oslo fj", "one d", "plenty mo"] {
            let parts = output.parser().push(&text[..text.find(word).unwrap() + word.len()], false);
            assert!(matches!(parts.last(), Some(Part::Arguments(json)) if json.ends_with(word)), "{parts:?}");
        }
    }
}

#[test]
fn a_call_that_is_cut_off_is_a_start_of_the_whole_one() {
    for example in &EXAMPLES {
        let output = example.output(Some(tools(Choice::Auto, false)));
        let text = written(&output, &[("time", json!({"city": "Oslo", "days": [12]}))]);
        let [(_, whole)] = &parse(&output, &text).calls[..] else { panic!("{text:?}") };
        for end in (0..text.len()).filter(|&end| !output.is_thinking || end > 12) {
            let answer = parse(&output, &text[..end]);
            match &answer.calls[..] {
                [] => assert!(text[..end].contains(&answer.content) && !text[..end].contains("Oslo")),
                // Half a delimiter or half a tag may be the end of a string.
                [(_, cut)] => {
                    assert!(whole.starts_with(cut.split('<').next().unwrap().trim_end_matches("\\n")), "{cut:?}")
                }
                _ => panic!("{answer:?}"),
            }
            assert!(answer.calls.is_empty() || answer.content.is_empty(), "{:?}: {answer:?}", &text[..end]);
        }
    }
    let output = free("JSON in tags");
    assert_eq!(parse(&output, "<thi").content, "<thi");
    assert_eq!(parse(&output, "<think>a </thi").reasoning, "a </thi");
    assert_eq!(parse(&output, "<tool_call>{\"na").content, "<tool_call>{\"na");
}

#[test]
fn a_malformed_call_is_text_or_is_followed_by_it() {
    for text in ["<tool_call>no</tool_call>", r#"<tool_call>{"name": "timer", "arguments": {}}</tool_call>"#] {
        assert_eq!(parse(&free("JSON in tags"), text), Answer { content: text.to_owned(), ..Answer::default() });
    }
    let answer = parse(&free("keys and"), "<tool_call>time<key>days</key><value>[1] or so</value></tool_call>");
    assert_eq!(
        (calls_of(&answer), &*answer.content),
        (vec![("time", json!({"days": [1]}))], "or so</value></tool_call>")
    );
}

#[test]
fn the_forms_that_templates_do_not_show_are_read_too() {
    let arguments = r#"<|message|>{"city":"Oslo"}<|call|>"#;
    for (example, text) in [
        ("channels", format!("<|channel|>commentary to=functions.time <|constrain|>json{arguments}")),
        ("channels", format!("<|channel|>analysis to=functions.time{arguments}")),
        ("channels", format!(" to=functions.time<|channel|>commentary{arguments}")),
        ("bare JSON", r#"<|python_tag|>{"type": "function", "name": "time", "parameters": {"city": "Oslo"}}"#.into()),
        ("a list with", r#"[TOOL_CALLS] [{"name":"time","arguments":{"city":"Oslo"}}]"#.into()),
        ("Python", r#"[time(city="Oslo")]"#.into()),
    ] {
        let answer = parse(&free(example), &text);
        assert_eq!((calls_of(&answer), &*answer.content), (vec![("time", json!({"city": "Oslo"}))], ""), "{text:?}");
        assert!(accepts(&free(example), None, &text), "{text:?}");
        assert!(accepts(&named(example).output(Some(tools(Choice::Required, true))), None, &text), "{text:?}");
    }
}

#[test]
fn a_special_token_that_is_no_marker_is_dropped_and_its_spelling_is_kept() {
    let mut parser = free("JSON in tags").parser();
    let mut parts = parser.push("Write <think> or", false);
    parser.expect_special("</think>");
    [parser.push("</think>", false), parser.push(" not", true)]
        .concat()
        .into_iter()
        .for_each(|part| part.append_to(&mut parts));
    assert_eq!(parts, [Part::Content("Write <think> or not".to_owned())]);

    let mut parser = named("channels").output(None).parser();
    parser.expect_special("<|channel|>");
    assert_eq!(parser.push("<|channel|>fin", true), []);
}

#[test]
fn long_runs_of_what_could_begin_a_marker_pass_through() {
    for example in ["JSON in tags", "padded XML", "delimited", "Python"] {
        let output = free(example);
        for filler in [" ", "<", "\n</parameter>x"] {
            let long = filler.repeat(15_000 / filler.len());
            let text = written(&output, &[("time", json!({"city": long, "note": long}))]);
            assert_eq!(calls_of(&parse(&output, &text))[0].1["note"], long);
            let Answer { reasoning, content, .. } = parse(&output, &format!("a{long}b"));
            assert_eq!(reasoning.len() + content.len(), long.len() + 2);
        }
    }
}
