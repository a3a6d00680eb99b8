//! Masks on the wire, and answers that only a scripted model gives.

use std::fs;

use serde_json::{Value, json};
use text_gen_control::{Command, Limits};
use text_gen_proto::RowFlag;

use crate::{
    rig::{Rig, ask, flags},
    shard::facts,
};

const TEMPLATE: &str =
    "{{ tools | length if tools }}{# <tool_call> #}{{ messages[-1].content }}{{ '<think>' if opens }}";

fn constrained(inputs: &str, pattern: &str) -> Value {
    json!({"inputs": inputs, "parameters": {"grammar": {"type": "regex", "value": pattern}}})
}

async fn scripted(answer: &str) -> Rig {
    let mut rig = Rig::new(flags()).await;
    fs::write(rig.directory.join("chat_template.jinja"), TEMPLATE).unwrap();
    rig.send_model().await;
    rig.send_group(vec![Ok(facts())]).await;
    rig.report().await;
    *rig.shards[0].script.lock().unwrap() = Some(answer.to_owned());
    rig
}

#[tokio::test]
async fn each_row_gets_its_own_mask_with_two_steps_in_flight() {
    let rig = Rig::ready(flags()).await;
    let brake = rig.shards[0].brake.write().await;
    let mut calls = vec![(rig.open("/generate_stream", ask("free", 12)).await, "free".repeat(3))];
    for length in 1..9 {
        let call = rig.open("/generate_stream", constrained("x", &format!("{length}(ab){{{length}}}"))).await;
        calls.push((call, format!("{length}{}", "ab".repeat(length))));
    }
    let leaving = rig.open("/generate_stream", constrained("x", "z{100}")).await;
    drop(brake);
    leaving.leave().await;
    for (call, text) in calls {
        assert_eq!(call.remaining_events().await.pop().unwrap()["generated_text"], text);
    }
}

/// Each mask of a counted run of letters has to go through all of these, which takes some milliseconds.
async fn with_long_words(limits: Limits) -> Rig {
    let mut rig = Rig::new(limits).await;
    let word = |number: u32| number.to_string().bytes().map(|digit| char::from(digit + 49)).cycle().take(200).collect();
    rig.command(Command::Model(rig.write_model((10_000..25_000).map(word).collect()))).await;
    rig.revive().await;
    rig
}

#[tokio::test]
async fn slow_masks_hold_up_only_their_own_request_and_outlive_the_shards() {
    let mut rig = with_long_words(flags()).await;
    let brake = rig.shards[0].brake.clone().write_owned().await;
    let mut slow = rig.open("/generate_stream", constrained("xyz", "[a-z]{2000}")).await;
    let plain = rig.open("/generate_stream", ask("plain", 500)).await;
    drop(brake);
    assert_eq!(plain.remaining_events().await.pop().unwrap()["generated_text"], "plain".repeat(100));
    let steps = rig.shards[0].steps.lock().unwrap().clone();
    let masked = steps.iter().filter(|step| step.flags.iter().any(|flags| flags & RowFlag::Masked as u8 != 0)).count();
    assert!(masked < 250, "{masked} of the plain request's 500 steps waited for a mask");

    // Alone, it is nearly always waiting for a mask.
    rig.shards[0].crash.notify_one();
    rig.loss().await;
    rig.revive().await;
    for letter in "xyz".chars().cycle().take(masked + 10) {
        assert_eq!(slow.event().await.unwrap()["token"]["text"], letter.to_string());
    }
    assert_eq!(rig.shards[0].admissions().len(), 2, "it did not go on with the new shards");
}

#[tokio::test]
async fn a_slow_grammar_gets_no_drafts() {
    let rig = with_long_words(Limits { speculate: 8, ..flags() }).await;
    let ends_with_drafts =
        || rig.shards[0].steps.lock().unwrap().iter().rev().take(5).any(|step| !step.drafts.is_empty());
    let mut body = ask("xyz", 150);
    assert_eq!(rig.post("/generate", body.clone()).await.1["generated_text"], "xyz".repeat(50));
    assert!(ends_with_drafts());
    body["parameters"]["grammar"] = json!({"type": "regex", "value": "[a-z]{2000}"});
    assert_eq!(rig.post("/generate", body).await.1["generated_text"], "xyz".repeat(50));
    assert!(!ends_with_drafts());
}

#[tokio::test]
async fn a_grammar_at_a_dead_end_fails_only_its_own_request() {
    let rig = Rig::ready(flags()).await;
    let brake = rig.shards[0].brake.write().await;
    let healthy = rig.open("/generate_stream", constrained("x", "a{30}")).await;
    // The vocabulary has no token for this byte.
    let doomed = rig.open("/generate_stream", constrained("x", "ab\u{7f}")).await;
    drop(brake);
    let error = doomed.remaining_events().await.pop().unwrap();
    assert!(error["error"].as_str().is_some_and(|text| text.contains("the grammar cannot go on")), "{error}");
    assert_eq!(healthy.remaining_events().await.pop().unwrap()["generated_text"], "a".repeat(30));
}

#[tokio::test]
async fn grammars_can_be_turned_off() {
    let rig = Rig::ready(Limits { grammar_support: false, ..flags() }).await;
    let (status, body) = rig.post("/generate", constrained("x", "a")).await;
    assert!(status == 422 && body["error"].as_str().unwrap().contains("--disable-grammar-support"), "{body}");
}

#[tokio::test]
async fn thinking_words_and_calls_are_told_apart_streamed_or_not() {
    let call =
        |city| format!("\n<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"city\": \"{city}\"}}}}\n</tool_call>");
    for opens in [false, true] {
        let start = if opens { "" } else { "<think>" };
        let rig = scripted(&format!("{start}\nHm.\n</think>\n\nLooking.{}{}", call("Oslo"), call("Bern"))).await;
        let mut body = json!({
            "messages": [{"role": "user", "content": "hi"}],
            "tools": [{"type": "function", "function": {"name": "f"}}],
            "chat_template_kwargs": {"opens": opens},
        });
        let whole = rig.post("/v1/chat/completions", body.clone()).await.1["choices"][0].take();
        let (message, calls) = (&whole["message"], &whole["message"]["tool_calls"]);
        assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm.", "Looking."]);
        assert_eq!(calls[1]["function"], json!({"name": "f", "arguments": "{\"city\": \"Bern\"}"}));
        assert_ne!(calls[0]["id"], calls[1]["id"]);
        assert_eq!(whole["finish_reason"], "tool_calls");

        body["stream"] = true.into();
        let events = rig.open("/v1/chat/completions", body).await.remaining_events().await;
        let joined = |path: &str| -> String {
            events.iter().filter_map(|event| event["choices"][0].pointer(path)?.as_str()).collect()
        };
        assert_eq!([joined("/delta/reasoning_content"), joined("/delta/content")], ["Hm.", "Looking."]);
        assert_eq!(joined("/delta/tool_calls/0/function/arguments"), r#"{"city": "Oslo"}{"city": "Bern"}"#);
        assert_eq!([joined("/delta/tool_calls/0/function/name"), joined("/finish_reason")], ["ff", "tool_calls"]);
        let mut indexes: Vec<_> =
            events.iter().filter_map(|event| event.pointer("/choices/0/delta/tool_calls/0/index")).collect();
        indexes.dedup();
        assert_eq!(indexes, [0, 1]);
    }
}
