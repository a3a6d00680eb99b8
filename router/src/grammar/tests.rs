use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde_json::{Map, Value, json};

use super::*;
use crate::{
    chat::answer::Shape,
    fuzzing::{EOS, TOKENIZER, accepts_ids, guide},
};

fn properties(prefix: &str, count: usize) -> Map<String, Value> {
    (0..count).map(|number| (format!("{prefix}{number}"), json!({}))).collect()
}

fn compile(schema: Value) -> Result<Guide, String> {
    guide(&Shape::default(), Some(&Grammar::Schema(schema)))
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
    let compiler = Arc::new(Compiler::new(TOKENIZER.clone(), &[EOS], &[]));
    // The `$ref` hides from the check of sizes that the count applies to all these. It takes about a second.
    let wide = json!({"properties": properties("p", 300), "additionalProperties": false});
    let schema = json!({"$defs": {"wide": wide}, "$ref": "#/$defs/wide", "minProperties": 1});
    let slow = format!("start: {}", lark::schema(&schema).unwrap());
    let outcomes = join_all([(); 3].map(|()| compiler.compile(slow.clone(), &[], 1, Duration::from_millis(1)))).await;
    let late = || Some(NotCompiled::Unusable("it takes more than 1ms to compile. Make it smaller".to_owned()));
    assert_eq!(Vec::from_iter(outcomes.into_iter().map(Result::err)), [late(), late(), Some(NotCompiled::Busy)]);
    assert!(compiler.compile(r#"start: "a""#.to_owned(), &[], 1, Duration::MAX).await.is_ok());
}
