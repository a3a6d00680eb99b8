use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde_json::{Map, Value, json};

use super::*;
use crate::{
    chat::answer::OutputFormat,
    fuzzing::{EOS, TOKENIZER, accepts_ids, guide},
};

fn properties(prefix: &str, count: usize) -> Map<String, Value> {
    (0..count).map(|number| (format!("{prefix}{number}"), json!({}))).collect()
}

fn compile(schema: Value) -> Result<Guide, String> {
    guide(&OutputFormat::default(), Some(&Grammar::Schema(schema)))
}

#[test]
fn the_most_optional_properties_that_are_allowed_can_be_followed() {
    let plain = |count| json!({"properties": properties("p", count)});
    let at_least_one =
        |count| json!({"properties": properties("p", count), "minProperties": 1, "additionalProperties": false});
    let ids: Vec<_> = r#"{"p0": 1, "p5": "b", "p43": []}"#.bytes().map(u32::from).collect();
    for (widest, wider, most) in [(plain(500), plain(501), 500), (at_least_one(44), at_least_one(45), 44)] {
        assert!(accepts_ids(compile(widest).unwrap(), &ids), "{most}");
        let problem = compile(wider).err().unwrap();
        assert!(problem.contains(&format!("at most {most} optional properties")), "{problem}");
    }
}

#[test]
fn the_members_of_all_of_count_as_one_object() {
    let part = |prefix, count| json!({"properties": properties(prefix, count)});
    let required = json!({"required": Vec::from_iter(properties("a", 600).keys())});
    assert!(compile(json!({"allOf": [part("a", 600), required]})).is_ok());
    for (members, cause) in [
        (json!([part("a", 600), {"allOf": [part("b", 600)]}]), "at most 1000 properties. Given: 1200"),
        (json!([part("a", 400), {"minProperties": 1}]), "at most 128 properties. Given: 400"),
    ] {
        let problem = compile(json!({"allOf": members})).err().unwrap();
        assert!(problem.contains(cause), "{problem}");
    }
}

#[tokio::test]
async fn a_slow_grammar_is_refused_and_one_behind_it_is_told_to_try_again() {
    let compiler = Arc::new(Compiler::new(TOKENIZER.clone(), &[EOS], &[], None));
    // The `$ref` hides from the check of sizes that the count applies to all these. It takes about a second.
    let wide = json!({"properties": properties("p", 300), "additionalProperties": false});
    let schema = json!({"$defs": {"wide": wide}, "$ref": "#/$defs/wide", "minProperties": 1});
    let slow = format!("start: {}", lark::schema(&schema).unwrap());
    let outcomes = join_all([(); 3].map(|()| compiler.compile(slow.clone(), &[], 1, Duration::from_millis(1)))).await;
    let late = || Some(NotCompiled::Unusable("it takes more than 1ms to compile. Make it smaller".to_owned()));
    assert_eq!(Vec::from_iter(outcomes.into_iter().map(Result::err)), [late(), late(), Some(NotCompiled::Busy)]);
    assert!(compiler.compile(r#"start: "a""#.to_owned(), &[], 1, Duration::MAX).await.is_ok());
}

fn with_sandbox(command: &[&str]) -> Arc<Compiler> {
    let sandbox = sandbox::CompileSandbox::new(command.iter().map(Into::into).collect());
    Arc::new(Compiler::new(TOKENIZER.clone(), &[EOS], &[], Some(sandbox)))
}

#[tokio::test]
async fn a_sandbox_that_never_answers_gives_up_its_permit() {
    // It answers the greeting, and nothing after it.
    let compiler = with_sandbox(&["sh", "-c", r"printf '\377'; exec sleep 600"]);
    for _ in 0..3 {
        let outcome = compiler.compile(r#"start: "a""#.to_owned(), &[], 1, Duration::from_millis(30)).await;
        let late = NotCompiled::Unusable("it takes more than 10ms to compile. Make it smaller".to_owned());
        assert_eq!(outcome.err(), Some(late));
    }
}

#[tokio::test]
async fn a_grammar_is_not_blamed_when_no_process_can_try_it() {
    for command in ["/absent", "false"] {
        assert!(with_sandbox(&[command]).compile(r#"start: "a""#.to_owned(), &[], 1, Duration::MAX).await.is_ok());
    }
}

#[test]
fn a_grammar_past_the_engines_own_bounds_is_said_to_be_too_large() {
    // The `$ref` hides from the check of sizes that the count applies to all these.
    let wide = json!({"properties": properties("p", 300), "additionalProperties": false});
    let problem = compile(json!({"$defs": {"wide": wide}, "$ref": "#/$defs/wide", "minProperties": 1})).err();
    assert_eq!(problem.unwrap(), "it is too large for the grammar engine. Make it smaller");
}

#[test]
fn a_reference_that_leads_only_to_itself_is_named_and_real_recursion_is_followed() {
    let to = |path: &str| json!({"$ref": path});
    for schema in [
        to("#"),
        json!({"$defs": {"a": to("#/$defs/b"), "b": to("#/$defs/a")}, "$ref": "#/$defs/a"}),
        json!({"properties": {"a": to("#/properties/a")}, "required": ["a"]}),
        json!({"anyOf": [to("#"), to("#")]}),
        json!({"allOf": [to("#")]}),
    ] {
        let problem = compile(schema.clone()).err().unwrap();
        assert!(problem.contains("`$ref`") && problem.contains("back to itself"), "{schema}: {problem}");
    }
    let tree = json!({"type": "object", "properties": {"left": to("#"), "right": to("#/properties/left")}});
    let ids: Vec<_> = r#"{"left": {}, "right": {"left": {}}}"#.bytes().map(u32::from).collect();
    assert!(accepts_ids(compile(tree).unwrap(), &ids));
}
