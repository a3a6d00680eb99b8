//! How requests share the router: queueing, leaving, failing and reading slowly.

use serde_json::json;
use text_gen_control::Limits;
use text_gen_proto::StartResponse;

use crate::{
    client::until,
    rig::{Rig, ask, flags},
    shard::{POISON, facts, words},
};

#[tokio::test]
async fn a_client_that_leaves_gets_no_step_beyond_those_in_flight() {
    for path in ["/generate", "/generate_stream"] {
        let rig = Rig::ready(Limits { max_batch_size: Some(1), max_concurrent_requests: 2, ..flags() }).await;
        let shard = &rig.shards[0];
        let brake = shard.brake.write().await;
        let before = shard.step_count();
        let running = rig.call(path, ask("running", 2000)).await;
        until(async || shard.step_count() == before + 2).await;
        let queued = rig.open("/generate_stream", ask("queued", 2000)).await;

        let (status, body) = rig.post(path, ask("one too many", 1)).await;
        assert_eq!((status, &body["error_type"]), (429, &json!("overloaded")));
        assert_eq!(rig.get("/health").await.0, 200);

        queued.leave().await;
        running.leave().await;
        let next = [rig.open("/generate_stream", ask("x", 1)).await, rig.open("/generate_stream", ask("y", 1)).await];
        drop(brake);
        for call in next {
            assert_eq!(call.remaining_events().await.len(), 1);
        }
        assert_eq!(shard.step_count(), before + 2 + 2, "{path}");
        assert!(shard.admissions().iter().all(|admit| words(&admit.tokens)[0] != u32::from(b'q')));
    }
}

#[tokio::test]
async fn every_rank_gets_one_step_for_each_token_and_no_more() {
    let rig = Rig::ready(Limits { max_concurrent_requests: 1, ..flags() }).await;
    let before = rig.shards[0].step_count();
    for _ in 0..20 {
        assert_eq!(rig.post("/generate", ask("abc", 5)).await, (200, json!({"generated_text": "abcab"})));
    }
    assert_eq!(rig.shards[0].step_count(), before + 100);
    until(async || *rig.shards[0].steps.lock().unwrap() == *rig.shards[1].steps.lock().unwrap()).await;
}

#[tokio::test]
async fn a_failed_row_fails_only_its_own_request() {
    let rig = Rig::ready(flags()).await;
    let brake = rig.shards[0].brake.write().await;
    let healthy = rig.open("/generate_stream", ask("ab", 10)).await;
    let doomed = rig.open("/generate_stream", ask(&format!("ab{POISON}"), 10)).await;
    drop(brake);
    let error = "Request failed during generation: the logits are not finite";
    assert_eq!(doomed.remaining_events().await[2..], [json!({"error": error, "error_type": "generation"})]);
    assert_eq!(healthy.remaining_events().await[9]["generated_text"], "ababababab");
    assert_eq!(rig.get("/health").await.0, 200);
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_up_nobody() {
    // Some 20 MB of events, which is more than the sockets buffer.
    const TOKENS: usize = 1500;
    let rig = Rig::ready(Limits { max_top_n_tokens: Some(255), ..flags() }).await;
    let parameters = json!({"max_new_tokens": TOKENS, "top_n_tokens": 255});
    let stalled = rig.open("/generate_stream", json!({"inputs": "\u{1}", "parameters": parameters})).await;
    until(async || rig.shards[0].step_count() >= TOKENS).await;
    assert_eq!(rig.post("/generate", ask("ab", 4)).await, (200, json!({"generated_text": "abab"})));
    assert_eq!(stalled.remaining_events().await.len(), TOKENS);
}

#[tokio::test]
async fn the_prefix_cache_needs_both_the_flag_and_the_shards_consent() {
    for (prefix_caching, can_share_blocks, start) in [(true, true, 32), (false, true, 0), (true, false, 0)] {
        let mut rig = Rig::new(Limits { prefix_caching, ..flags() }).await;
        rig.send_model().await;
        rig.send_group(vec![Ok(StartResponse { can_share_blocks, ..facts() })]).await;
        rig.report().await;
        for _ in 0..2 {
            assert_eq!(rig.post("/generate", ask(&"a".repeat(40), 1)).await.0, 200);
        }
        assert_eq!(words(&rig.shards[0].steps.lock().unwrap().last().unwrap().starts), [start]);
    }
}
