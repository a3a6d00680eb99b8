//! What parameters become on the wire, and what chosen tokens become in replies.

use serde_json::{Value, json};
use text_gen_control::Limits;
use text_gen_proto::{Sampling, Watermark};

use crate::{
    client::Call,
    rig::{Rig, ask, flags},
};

async fn sampling_of(rig: &Rig, path: &str, body: Value) -> Sampling {
    let (status, reply) = rig.post(path, body).await;
    assert_eq!(status, 200, "{reply}");
    rig.shards[0].admissions().pop().unwrap().sampling.unwrap()
}

#[tokio::test]
async fn tgi_samples_when_tgi_would() {
    let rig = Rig::ready(flags()).await;
    let cases = [
        (json!(null), 1.0),
        (json!({}), 0.0),
        (json!({"seed": 1, "temperature": 1, "top_p": 1, "typical_p": 1, "stop": null, "details": null}), 0.0),
        (json!({"do_sample": true}), 1.0),
        (json!({"do_sample": true, "temperature": 0, "top_p": 0.5}), 0.0),
        (json!({"do_sample": false, "temperature": 0.5}), 0.5),
        (json!({"top_k": 1_000_000_000_000_u64}), 1.0),
        (json!({"top_p": 0.5}), 1.0),
        (json!({"typical_p": 0.5}), 1.0),
    ];
    for (parameters, temperature) in cases {
        let sampling = sampling_of(&rig, "/generate", json!({"inputs": "<eos>", "parameters": parameters})).await;
        assert_eq!((sampling.temperature, sampling.top_k), (temperature, 0), "{parameters}");
    }
}

#[tokio::test]
async fn every_sampling_parameter_reaches_the_shard() {
    let rig = Rig::ready(flags()).await;
    let mut body = json!({
        "temperature": 0.5, "top_k": 7, "top_p": 0.75, "typical_p": 0.25, "seed": u64::MAX,
        "repetition_penalty": 1.5, "frequency_penalty": -1, "top_n_tokens": 1.0, "watermark": true,
    });
    let common = Sampling {
        temperature: 0.5,
        top_k: 7,
        top_p: 0.75,
        typical_p: 0.25,
        seed: u64::MAX,
        repetition_penalty: 1.5,
        frequency_penalty: -1.0,
        ..Sampling::default()
    };
    let native = sampling_of(&rig, "/generate", json!({"inputs": "<eos>", "parameters": body})).await;
    assert_eq!(native, Sampling { top_n: 1, watermark: Some(Watermark { gamma: 0.5, delta: 2.0 }), ..common.clone() });

    let more = json!({
        "prompt": "a", "max_tokens": 3, "min_tokens": 2, "presence_penalty": 2, "min_p": 0.125, "logit_bias": {"9": -3},
        "watermark": null, "stop_token_ids": [5, 4], "allowed_token_ids": [97], "bad_words": ["ab"],
    });
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let logit_bias = [(9, -3.0)].into();
    let bad_words = [vec![97, 98], vec![32, 97, 98]].map(|ids| text_gen_proto::TokenSequence { ids }).into();
    let expected = Sampling {
        min_new_tokens: 2,
        presence_penalty: 2.0,
        min_p: 0.125,
        logit_bias,
        bad_words,
        stop_token_ids: vec![4, 5],
        allowed_token_ids: vec![97],
        raw_logprobs: true,
        ..common
    };
    assert_eq!(sampling_of(&rig, "/v1/completions", body).await, expected);
}

#[tokio::test]
async fn details_list_every_token_of_a_chunked_prompt_and_of_the_output() {
    let rig = Rig::ready(Limits { max_batch_prefill_tokens: Some(2), ..flags() }).await;
    let parameters = json!({"decoder_input_details": true, "top_n_tokens": 1, "truncate": 3, "return_full_text": true});
    let (_, reply) = rig.post("/generate", json!({"inputs": "cut a<eos>b", "parameters": parameters})).await;
    let tokens = [
        json!({"id": 97, "text": "a", "logprob": -3.0, "special": false}),
        json!({"id": 256, "text": "<eos>", "logprob": -4.0, "special": true}),
    ];
    let details = json!({
        "finish_reason": "eos_token",
        "generated_tokens": 2,
        "seed": null,
        "prefill": [
            {"id": 97, "text": "a", "logprob": null},
            {"id": 256, "text": "<eos>", "logprob": -1.0},
            {"id": 98, "text": "b", "logprob": -2.0},
        ],
        "tokens": tokens,
        "top_tokens": [[tokens[0]], [tokens[1]]],
    });
    assert_eq!(reply, json!({"generated_text": "cut a<eos>ba", "details": details}));
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[tokio::test]
async fn streams_join_to_the_whole_text_wherever_they_are_cut() {
    let rig = Rig::ready(flags()).await;
    let prompt = "😀한\u{2028}é\u{85}\r\n\u{2029}";
    for length in 1..=prompt.len() {
        let expected = String::from_utf8_lossy(&prompt.as_bytes()[..length]);
        let request = ask(prompt, length as u32);
        assert_eq!(rig.post("/generate", request.clone()).await.1["generated_text"], *expected);
        let events = rig.open("/generate_stream", request).await.remaining_events().await;
        assert_eq!(joined(&events, "/token/text"), expected);
        assert_eq!(joined(&events, "/generated_text"), expected);
        let request = json!({"prompt": prompt, "max_tokens": length, "stream": true, "stop": "한x"});
        let events = rig.open("/v1/completions", request).await.remaining_events().await;
        assert_eq!(joined(&events, "/choices/0/text"), expected);
    }
}

#[tokio::test]
async fn completions_end_for_the_right_reason() {
    let rig = Rig::ready(flags()).await;
    let cases = [
        (json!({"prompt": "ab<eos>"}), "ab", "stop", 3),
        (json!({"prompt": "ab<eos>", "ignore_eos": true}), "ababab", "length", 8),
        (json!({"prompt": "ab<eos>", "ignore_eos": true, "stop": "<eos>"}), "ab", "stop", 3),
        (json!({"prompt": "ab<eos>", "stop": "bc"}), "ab", "stop", 3),
        (json!({"prompt": [[97, 98, 99]], "stop": ["cb", "ca"]}), "ab", "stop", 4),
        (json!({"prompt": ["abcdefgh"], "stop": "gh"}), "abcdef", "stop", 8),
        (json!({"prompt": "abcdefgh", "stop": "ghi"}), "abcdefgh", "length", 8),
    ];
    for (mut request, text, reason, tokens) in cases {
        request["max_tokens"] = json!(8);
        let (_, reply) = rig.post("/v1/completions", request.clone()).await;
        let choice = json!({"index": 0, "text": text, "logprobs": null, "finish_reason": reason});
        assert_eq!((&reply["choices"], &reply["usage"]["completion_tokens"]), (&json!([choice]), &json!(tokens)));
        request["stream"] = json!(true);
        let events = rig.open("/v1/completions", request).await.remaining_events().await;
        assert_eq!([joined(&events, "/choices/0/text"), joined(&events, "/choices/0/finish_reason")], [text, reason]);
    }
}

#[tokio::test]
async fn output_is_cut_to_the_room_only_when_much_was_asked_for() {
    let rig = Rig::ready(Limits { max_total_tokens: Some(1030), ..flags() }).await;
    let (_, reply) = rig.post("/generate", ask("abcdef", u32::MAX)).await;
    assert_eq!(reply["generated_text"].as_str().unwrap().len(), 1024);
    let message = "Input validation error: `max_new_tokens` must be at most 1023: `inputs` has 7 tokens, and together \
                   they must be at most 1030. Given: 1024";
    let refusal = json!({"error": message, "error_type": "validation"});
    assert_eq!(rig.post("/generate", ask("abcdefg", 1024)).await, (422, refusal));
}

#[tokio::test]
async fn a_body_is_read_as_people_send_it_or_refused_with_the_cause() {
    let rig = Rig::ready(flags()).await;
    let (good, json) = (ask("a", 1).to_string(), "application/json");
    let cases = [
        ("Application/JSON; charset=utf-8", format!("\u{feff}{good}\r\n"), 200, ""),
        ("application/x-www-form-urlencoded", good.clone(), 415, "must be application/json"),
        (json, format!("{good}}}"), 400, "not valid JSON"),
        (json, String::new(), 400, "not valid JSON"),
        (json, "[]".to_owned(), 422, "must be a JSON object"),
        (json, r#"{"inputs": "a", "parameters": {"top_k": 1.5}}"#.to_owned(), 422, "`parameters.top_k`"),
        (json, "{}".to_owned(), 422, "missing field `inputs`"),
        (json, r#"{"inputs": "a", "parameters": {"seed": "1"}}"#.to_owned(), 422, "`parameters.seed`"),
        (json, " ".repeat(2_000_001), 413, "at most 2000000 bytes"),
        (json, " ".repeat(30_000_000), 413, "at most 2000000 bytes"),
    ];
    for (content_type, body, expected, cause) in cases {
        let (status, reply) = Call::send(rig.address, "POST /generate", content_type, &body).await.reply().await;
        assert_eq!(status, expected, "{reply}");
        assert!(reply["error"].as_str().unwrap_or_default().contains(cause), "{reply}");
    }
}
