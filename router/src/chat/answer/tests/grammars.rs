//! What the grammars allow and bar.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::fuzzing::{EOS, allowed};

const SYNTAXES: [&str; 6] = ["JSON in tags", "padded XML", "keys and", "XML that marks", "delimited", "Python"];

#[test]
fn the_choice_and_the_number_of_calls_are_enforced() {
    let calls = [("time", json!({"city": "Oslo"})), ("get_time", json!({}))];
    for example in &EXAMPLES {
        let [auto, required] = [Choice::Auto, Choice::Required].map(|it| example.output(Some(tools(it, true))));
        let single = example.output(Some(Tools { parallel: false, ..tools(Choice::Auto, false) }));
        let (one, two) = (written(&auto, &calls[..1]), written(&auto, &calls));
        assert!(accepts(&single, None, &one) && !accepts(&single, None, &two), "{two:?}");
        assert_eq!(accepts(&required, None, &two), !auto.format.calls.next.is_never(), "{two:?}");
        for output in [&auto, &required] {
            assert!(accepts(output, None, &one) && !accepts(output, None, &one.replace("city", "town")), "{one:?}");
        }
        for words in ["Hello <tool_ [TOOL ", "{\"name\": \"Ann\"}", "time flies", "[time]", "{"] {
            let text = if auto.is_thinking { thought(&auto, "") } else { String::new() } + words;
            assert!(accepts(&auto, None, &text) && !accepts(&required, None, &text), "{}: {text:?}", example.name);
            assert_eq!(parse(&auto, &text), Answer { content: words.to_owned(), ..Answer::default() });
        }
    }
}

#[test]
fn a_strict_tool_is_held_to_its_schema_in_every_syntax() {
    let point = json!({"type": "object", "properties": {"x": {"type": "integer"}, "to": {"$ref": "#/$defs/point"}},
        "required": ["x"], "additionalProperties": false});
    let cases = [
        (json!({"enum": ["a", "b c", 3, null]}), json!(["a", "b c", 3, null]), json!(["b", 4])),
        (json!({"type": "string", "minLength": 2, "maxLength": 3}), json!(["éé", "a\nb"]), json!(["é", "abcd"])),
        (json!({"type": "string", "pattern": "^\\d+/$"}), json!(["12/"]), json!(["a12/", "12"])),
        (json!({"type": "string", "pattern": "b"}), json!(["abc"]), json!(["ac"])),
        (json!({"type": "string", "format": "date"}), json!(["2028-02-29"]), json!(["2027-02-29"])),
        (json!({"type": "integer", "minimum": 1, "maximum": 30}), json!([1, 30]), json!([0, 31, 1.5, "x"])),
        (json!({"type": ["string", "null"], "maxLength": 4}), json!([null, "nil"]), json!(["nothing"])),
        (json!({"type": ["integer", "string"], "maxLength": 2}), json!([123, "ab"]), json!(["abc", 1.25])),
        (json!({"type": ["boolean", "number"]}), json!([false, 1.5]), json!(["x", null])),
        (
            json!({"type": "array", "items": {"enum": ["a"]}, "minItems": 1, "maxItems": 2}),
            json!([["a", "a"]]),
            json!([[], ["b"], ["a", "a", "a"]]),
        ),
        (json!({"$ref": "#/$defs/point"}), json!([{"x": 1}]), json!([{}, {"x": 1, "y": 2}, {"x": "a"}])),
        (
            json!({"type": "object", "additionalProperties": {"type": "boolean"}}),
            json!([{}, {"a": true, "b": false}]),
            json!([{"a": 1}]),
        ),
        (json!({}), json!(["a", 1, [{"b": null}]]), json!([])),
    ];
    for example in SYNTAXES {
        for (schema, good, bad) in &cases {
            let parameters = json!({"properties": {"a": schema, "b": {"type": "boolean"}}, "required": ["a"], "$defs": {"point": point}});
            let output = named(example).output(one_tool(parameters, Choice::Auto, true));
            let start = guide(&output, None).unwrap();
            for (values, fits) in [(good, true), (bad, false)] {
                for value in values.as_array().unwrap() {
                    let call = [("f", json!({"a": value, "b": true}))];
                    let text = written(&output, &call);
                    assert_eq!(allows(start.clone(), &output, &text), fits, "{schema} {text:?}");
                    assert!(!fits || calls_of(&parse(&output, &text)) == call, "{schema} {text:?}");
                }
            }
            assert!(!allows(start, &output, &written(&output, &[("f", json!({"b": true}))])));
        }
    }
}

#[test]
fn a_list_in_python_may_have_either_kind_of_quotes() {
    let cases = [
        (json!({"type": "string"}), "['a', \"it's\", 'b]']", Some(json!(["a", "it's", "b]"]))),
        (json!({"type": "string"}), "['a', 1]", None),
        (json!({"enum": ["a", "b c"]}), "['b c', \"a\"]", Some(json!(["b c", "a"]))),
        (json!({"enum": ["a", "b c"]}), "['b']", None),
        (json!({"type": "array", "items": {"type": "boolean"}}), "[[True], []]", Some(json!([[true], []]))),
        (json!({"type": "object", "required": ["x"]}), r#"[{"x": 1}]"#, Some(json!([{"x": 1}]))),
        (json!({"type": "object", "required": ["x"]}), "[{}]", None),
    ];
    for (items, list, expected) in cases {
        let parameters = json!({"properties": {"a": {"type": "array", "items": items}}});
        let output = named("Python").output(one_tool(parameters, Choice::Required, true));
        let text = written(&output, &[("f", json!({"a": 7}))]).replace("=7", &format!("={list}"));
        assert_eq!(accepts(&output, None, &text), expected.is_some(), "{text}");
        if let Some(value) = expected {
            assert_eq!(calls_of(&parse(&output, &text)), [("f", json!({"a": value}))]);
        }
    }
}

#[test]
fn a_string_that_only_json_can_hold_to_its_schema_gets_quotes() {
    let parameters = json!({"properties": {"a": {"type": "string", "pattern": "^(?=.*1)\\w+$"}}});
    let output = named("keys and").output(one_tool(parameters.clone(), Choice::Required, true));
    let call = |value: &str| written(&output, &[("f", json!({"a": value}))]);
    assert_eq!([r#""a1""#, r#""ab""#, "a1"].map(|value| accepts(&output, None, &call(value))), [true, false, false]);
    assert_eq!(calls_of(&parse(&output, &call(r#""a1""#))), [("f", json!({"a": "a1"}))]);
    assert!(accepts(&named("keys and").output(one_tool(parameters, Choice::Required, false)), None, &call("a1")));
}

#[test]
fn a_long_limit_on_a_string_can_be_followed() {
    let text = json!({"type": "string", "minLength": 3, "maxLength": 5000});
    let word = json!({"type": ["string", "null"], "pattern": "^[a-z ]+$", "maxLength": 2000});
    for example in SYNTAXES {
        let output =
            named(example).output(one_tool(json!({"properties": {"a": text, "b": word}}), Choice::Required, true));
        let call = |a: &str| written(&output, &[("f", json!({"a": a, "b": "nul or not"}))]);
        assert!(accepts(&output, None, &call("a << b </p> <|\n")) && !accepts(&output, None, &call("ab")), "{example}");
    }
    let output = named("keys and").output(one_tool(json!({"properties": {"a": text}}), Choice::Required, true));
    assert!(!accepts(&output, None, &written(&output, &[("f", json!({"a": "a <</value> b"}))])));
}

#[test]
fn a_value_may_lack_the_padding_after_it() {
    let output = named("padded XML").output(Some(tools(Choice::Required, true)));
    let text = written(&output, &[("time", json!({"city": "Oslo"}))]).replace("Oslo\n", "Oslo");
    assert!(accepts(&output, None, &text));
    assert_eq!(calls_of(&parse(&output, &text)), [("time", json!({"city": "Oslo"}))]);
}

#[test]
fn many_references_to_a_large_schema_are_refused_before_they_are_all_written() {
    let properties: JsonObject = (0..400).map(|it| (format!("p{it}"), json!({"$ref": "#/$defs/long"}))).collect();
    let parameters = json!({"properties": properties, "$defs": {"long": {"const": "a".repeat(200_000)}}});
    for example in ["padded XML", "delimited"] {
        let sources = named(example).output(one_tool(parameters.clone(), Choice::Auto, true)).constrain(None);
        assert!(matches!(&sources[..], [Err(why)] if why.contains("too large")));
    }
}

#[test]
fn many_references_to_long_lists_of_types_are_not_followed_to_the_end() {
    let properties: JsonObject = (0..2000).map(|it| (format!("p{it}"), json!({"$ref": "#/$defs/any"}))).collect();
    let any = json!({"anyOf": vec![json!({"$ref": "#/$defs/long"}); 250]});
    let parameters = json!({"properties": properties, "$defs": {"any": any, "long": {"type": vec!["string"; 50_000]}}});
    let output = named("padded XML").output(one_tool(parameters, Choice::Auto, false));
    let call = [("f", json!({"p7": "Oslo"}))];
    assert!(accepts(&output, None, &written(&output, &call)));
    assert_eq!(calls_of(&parse(&output, &written(&output, &call))), call);
}

#[test]
fn only_a_strict_tool_is_refused_for_its_schema() {
    let unique = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    for parameters in
        [unique, json!({"properties": {"a": {"type": "str"}}}), json!({"properties": {"a": {"$ref": "#/no"}}})]
    {
        for example in SYNTAXES {
            let output = |strict| named(example).output(one_tool(parameters.clone(), Choice::Required, strict));
            assert!(guide(&output(true), None).is_err(), "{example} {parameters}");
            assert!(
                accepts(&output(false), None, &written(&output(false), &[("f", json!({"a": [1, 1]}))])),
                "{example} {parameters}"
            );
        }
    }
}

#[test]
fn a_clients_grammar_binds_the_final_words_and_leaves_room_for_calls() {
    let schema =
        Grammar::Schema(json!({"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}));
    for example in &EXAMPLES {
        for tools in [None, Some(tools(Choice::Auto, true))] {
            let mut output = example.output(tools.clone());
            output.constrain(Some(&schema));
            let lead = format!("{}{}", thought(&output, "Not {yet"), output.format.answer.open.text());
            for json in [r#"{"name": "time"}"#, "{\n  \"name\": \"a <tool_call><|end|><|/SAY|>\"\n}"] {
                assert!(accepts(&output, Some(&schema), &format!("{lead}{json}")), "{}: {lead}{json}", example.name);
                assert_eq!(parse(&output, &format!("{lead}{json}")).content, json);
            }
            assert!(!accepts(&output, Some(&schema), &format!("{lead}Four")));
            let call = written(&output, &[("time", json!({"city": "Oslo"}))]);
            if tools.is_some() {
                assert!(accepts(&output, Some(&schema), &call), "{call:?}");
                assert!(!accepts(&output, Some(&schema), &call.replace("city", "town")), "{call:?}");
                assert_eq!(calls_of(&parse(&output, &call)), [("time", json!({"city": "Oslo"}))]);
            }
        }
    }
    let (digits, output) = (Grammar::Regex(r"\d+/\d".to_owned()), named("JSON in tags").output(None));
    let texts = ["12/3", "<think>not 4/x</think>\n\n12/3", "<think>a</think>b</think>12/3"];
    assert_eq!(texts.map(|text| accepts(&output, Some(&digits), text)), [true, true, false]);
    assert!(!accepts(&named("padded XML").output(None), Some(&digits), "12/3"));
}

#[test]
fn a_budget_closes_the_thought() {
    for (example, prompt) in [("JSON in tags", ""), ("padded XML", "<think>"), ("channels", ""), ("words and", "")] {
        for budget in [0, 3] {
            let output = OutputFormat::new(named(example).format(), prompt, "", None, Some(budget));
            let (tags, encode) =
                (output.thinking.clone().unwrap(), |text: &str| TOKENIZER.encode(text, false).unwrap());
            let mut guide = guide(&output, None).unwrap();
            guide.limit_thinking(output.thinking_budget(encode));
            // The last character straddles the budget.
            let own =
                if prompt.is_empty() { tags.open.text() } else { String::new() } + ["", "abé"][usize::from(budget > 0)];
            for id in encode(&own) {
                assert!(allowed(&mut guide).len() > 1);
                guide.push(id);
            }
            for id in encode(&tags.close.text()) {
                assert_eq!(allowed(&mut guide), [id], "{example} {budget}");
                guide.push(id);
            }
            assert!(accepts_ids(guide, &encode("A long answer")));
        }
    }
}

#[test]
fn every_walk_through_a_grammar_parses_into_valid_calls() {
    let (mut random, mut calls) = (StdRng::seed_from_u64(4), 0);
    for example in &EXAMPLES {
        for (choice, strict) in [(Choice::Auto, false), (Choice::Auto, true), (Choice::Required, false)] {
            let output = example.output(Some(tools(choice, strict)));
            let (start, mut pieces) = (guide(&output, None).unwrap(), output.example_markers());
            pieces.extend(["\"", "'", "}", "]", ")", ",", "{", "[", "(", ":", "=", "null", "<eos>"].map(String::from));
            for _ in 0..5 {
                let (mut guide, mut bytes, mut wanted) = (start.clone(), Vec::new(), Vec::new());
                while bytes.len() < 600 {
                    let allowed = allowed(&mut guide);
                    // It follows a marker for as long as it may, and tries a few others before it takes any byte.
                    for _ in 0..8 {
                        if wanted.last().is_none_or(|id| !allowed.contains(id)) && random.random_bool(0.9) {
                            let piece = pieces.choose(&mut random).unwrap();
                            wanted =
                                if piece == "<eos>" { vec![EOS] } else { piece.bytes().rev().map(u32::from).collect() };
                        }
                    }
                    let id =
                        wanted.pop().filter(|id| allowed.contains(id)).unwrap_or(*allowed.choose(&mut random).unwrap());
                    if id == EOS {
                        calls += check_calls(&output, str::from_utf8(&bytes).unwrap());
                        break;
                    }
                    bytes.extend_from_slice(&TOKENIZER.piece(id).bytes);
                    guide.push(id);
                }
            }
        }
    }
    assert!(calls > 100, "{calls}");
}
