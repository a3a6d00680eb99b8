//! Where a chat template comes from, and requests of several sequences.

use std::fs;

use serde_json::{Value, json};
use text_gen_control::Limits;

use crate::{
    rig::{Rig, ask, flags},
    shard::{POISON, facts},
};

/// What `/chat_tokenize` says with these files beside the tokenizer, each saved with a BOM. Plain prompts still work.
async fn render_with(files: &[(&str, &str)]) -> Value {
    let mut rig = Rig::new(flags()).await;
    for (name, text) in files {
        fs::write(rig.directory.join(name), format!("\u{feff}{text}")).unwrap();
    }
    rig.send_model().await;
    rig.send_group(vec![Ok(facts())]).await;
    rig.report().await;
    assert_eq!(rig.post("/generate", ask("a", 1)).await.0, 200);
    rig.post("/chat_tokenize", json!({"messages": [{"role": "user", "content": "hi"}]})).await.1
}

#[tokio::test]
async fn a_template_is_found_wherever_it_was_saved() {
    let files = [
        ("chat_template.jinja", "jinja {{ bos_token }}{{ eos_token }}\r\n"),
        ("chat_template.json", r#"{"chat_template": "json {{ bos_token }}"}"#),
        ("special_tokens_map.json", r#"{"bos_token": {"content": "<map>"}}"#),
        (
            "tokenizer_config.json",
            r#"{"bos_token": "<s>", "eos_token": "</s>", "chat_template": [
                {"name": "tool_use", "template": ""}, {"name": "default", "template": "config {{ bos_token }}"}]}"#,
        ),
    ];
    for (first, text) in ["jinja <map></s>", "json <map>", "config <map>", "config <s>"].into_iter().enumerate() {
        assert_eq!(render_with(&files[first..]).await["templated_text"], text);
    }
}

#[tokio::test]
async fn the_older_map_of_tokens_does_not_count_beside_a_newer_config() {
    let files = [
        ("special_tokens_map.json", r#"{"bos_token": "<map>"}"#),
        ("tokenizer_config.json", r#"{"added_tokens_decoder": {}, "chat_template": "a{{ bos_token }}"}"#),
    ];
    assert_eq!(render_with(&files).await["templated_text"], "a");
}

#[tokio::test]
async fn a_model_without_a_working_template_refuses_only_chat() {
    let cases: [(&[_], _); 3] = [
        (&[], "has no chat template"),
        (&[("chat_template.jinja", "{% if %}")], "chat_template.jinja does not compile"),
        (&[("tokenizer_config.json", "{")], "tokenizer_config.json is not a JSON object"),
    ];
    for (files, cause) in cases {
        let reply = render_with(files).await;
        assert_eq!(reply["error_type"], "template_error");
        assert!(reply["error"].as_str().unwrap().contains(cause), "{reply}");
    }
}

#[tokio::test]
async fn the_sequences_of_a_request_are_queued_all_or_none() {
    let rig = Rig::ready(Limits { max_concurrent_requests: 4, ..flags() }).await;
    let before = rig.shards[0].admissions().len();
    let brake = rig.shards[0].brake.write().await;
    let running = rig.open("/generate_stream", ask("a", 1)).await;
    let four = json!({"prompt": ["a", "b"], "n": 2, "max_tokens": 1, "stream": true});
    assert_eq!(rig.post("/v1/completions", json!({"prompt": "a", "n": 5})).await.0, 400);
    assert_eq!(rig.post("/v1/completions", json!({"prompt": [[1], [999]]})).await.0, 400);
    // Three permits are free, and it borrows the fourth.
    let large = rig.open("/v1/completions", four).await;
    assert_eq!(rig.post("/generate", ask("a", 1)).await.0, 429);
    drop(brake);
    running.remaining_events().await;
    assert_eq!(large.remaining_events().await.len(), 4 + 1);
    assert_eq!(rig.shards[0].admissions().len(), before + 1 + 4);
}

#[tokio::test]
async fn one_failed_choice_ends_the_whole_stream_once() {
    let rig = Rig::ready(Limits { max_concurrent_requests: 2, ..flags() }).await;
    let request = json!({"prompt": ["ab", format!("a{POISON}")], "stream": true});
    let events = rig.open("/v1/completions", request).await.remaining_events().await;
    let [chunks @ .., error, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&error["error"]["code"], done), (&json!("generation"), &json!("[DONE]")));
    assert!(chunks.iter().all(|chunk| chunk["choices"][0]["text"].is_string()));
    assert_eq!(rig.post("/v1/completions", json!({"prompt": "a", "n": 2, "max_tokens": 1})).await.0, 200);
}
