//! Stop strings in a chat that thinks or calls.

use std::fs;

use serde_json::{Value, json};

use crate::rig::{Rig, flags};

/// The message and the finish reason, when the model says `script`.
async fn answer(script: &str, mut request: Value) -> (Value, Value) {
    let mut rig = Rig::new(flags()).await;
    let template = "{{ tools | length if tools }}{# <think> <tool_call> #}{{ messages[0].content }}";
    fs::write(rig.directory.join("chat_template.jinja"), template).unwrap();
    rig.send_model().await;
    rig.revive().await;
    rig.shards.iter().for_each(|shard| *shard.script.lock().unwrap() = Some(script.to_owned()));
    request["messages"] = json!([{"role": "user", "content": "hi"}]);
    let (status, reply) = rig.post("/v1/chat/completions", request).await;
    assert_eq!(status, 200, "{reply}");
    (reply["choices"][0]["message"].clone(), reply["choices"][0]["finish_reason"].clone())
}

#[tokio::test]
async fn a_stop_string_passes_over_thinking_and_ends_the_words() {
    let script = "<think>End it.\n\nNow.</think>\n\nFour. End of story";
    for (include, content) in [(false, "Four. "), (true, "Four. End")] {
        let request = json!({"stop": ["End", "\n\n", "</think>"], "include_stop_str_in_output": include});
        let (message, finish) = answer(script, request).await;
        assert_eq!([&message["reasoning_content"], &message["content"], &finish], ["End it.\n\nNow.", content, "stop"]);
    }
}

#[tokio::test]
async fn a_stop_string_does_not_cut_a_call() {
    let script = r#"One En<tool_call>{"name": "go", "arguments": {"to": "West End Bay"}}</tool_call>"#;
    let tools = json!([{"type": "function", "function": {"name": "go"}}]);
    let (message, finish) = answer(script, json!({"stop": ["End", "}"], "tools": tools})).await;
    let arguments = &message["tool_calls"][0]["function"]["arguments"];
    assert_eq!([&message["content"], arguments, &finish], ["One En", r#"{"to": "West End Bay"}"#, "tool_calls"]);
}
