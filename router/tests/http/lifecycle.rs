//! Starting, refusing to start, breaking and stopping.

use serde_json::json;
use text_gen_control::{Command, Group, Limits, Model, Ready, Report, VERSION};
use text_gen_proto::{CacheGroup, StartResponse, cache_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tonic::Status;

use crate::{
    client::{in_time, until},
    rig::{Rig, ask, flags},
    shard::facts,
};

#[tokio::test]
async fn it_reports_the_stage_until_a_step_has_run() {
    let mut rig = Rig::new(flags()).await;
    rig.command(Command::Stage("downloading".to_owned())).await;
    let unhealthy = json!({"error": "unhealthy", "error_type": "healthcheck", "stage": "downloading"});
    until(async || rig.get("/health").await == (503, unhealthy.clone())).await;
    let (status, body) = rig.post("/generate", ask("a", 1)).await;
    assert_eq!((status, &body["error"]), (503, &json!("Model is not available: downloading")));

    rig.send_model().await;
    rig.send_group(vec![Ok(facts()), Ok(StartResponse { pool_blocks: vec![10], ..facts() })]).await;
    let brake = rig.shards[0].brake.clone().try_write_owned().unwrap();
    until(async || rig.shards.iter().all(|shard| shard.step_count() > 0)).await;
    assert_eq!(rig.get("/health").await.0, 503);
    drop(brake);

    let (device, dtype) = ("cpu".to_owned(), "float32".to_owned());
    let ready = Ready { group: 0, device, dtype, max_input_tokens: 159, max_total_tokens: 160, cache_tokens: 160 };
    assert_eq!(rig.report().await, Report::Ready(ready));
    assert_eq!(rig.get("/health").await, (200, json!(null)));
}

#[tokio::test]
async fn the_default_budget_follows_the_device() {
    let whole_prompts = StartResponse { can_chunk: false, context_length: 8192, ..facts() };
    let gpu = StartResponse { device: "cuda:0".to_owned(), ..facts() };
    for (facts, budget, input) in [(facts(), 512, 4095), (gpu, 4096, 4095), (whole_prompts, 8192, 8191)] {
        let mut rig = Rig::new(flags()).await;
        rig.send_model().await;
        rig.send_group(vec![Ok(facts)]).await;
        rig.report().await;
        let (_, info) = rig.get("/info").await;
        assert_eq!([&info["max_batch_prefill_tokens"], &info["max_input_tokens"]], [budget, input]);
    }
}

#[tokio::test]
async fn a_window_lets_a_request_be_longer_than_the_cache() {
    let full = CacheGroup::default();
    let window = CacheGroup { kind: cache_group::Kind::Window.into(), window: 64, pool: 0 };
    let state = CacheGroup { kind: cache_group::Kind::State.into(), window: 0, pool: 1 };
    // A window of 64 tokens can touch 5 blocks of 16.
    let cases = [
        (vec![window], vec![5], 80, 4096),
        (vec![window], vec![4], 64, 64),
        (vec![full, window], vec![40], 320, 35 * 16),
        (vec![full, state], vec![40, 2], 640, 640),
    ];
    for (cache_groups, pool_blocks, cache, total) in cases {
        let mut rig = Rig::new(flags()).await;
        rig.send_model().await;
        rig.send_group(vec![Ok(StartResponse { cache_groups, pool_blocks, ..facts() })]).await;
        let Report::Ready(ready) = rig.report().await else { panic!("the router did not start") };
        assert_eq!((ready.cache_tokens, ready.max_total_tokens), (cache, total));
    }
}

#[tokio::test]
async fn cache_groups_that_break_the_contract_are_refused() {
    let group = |kind: cache_group::Kind, pool| CacheGroup { kind: kind.into(), window: 0, pool };
    let (full, window, state) = (cache_group::Kind::Full, cache_group::Kind::Window, cache_group::Kind::State);
    for cache_groups in [vec![], vec![group(full, 1)], vec![group(window, 0)], vec![group(full, 0), group(state, 0)]] {
        let mut rig = Rig::new(flags()).await;
        rig.send_model().await;
        rig.send_group(vec![Ok(StartResponse { cache_groups, ..facts() })]).await;
        assert_eq!(rig.failure().await.what, "The shards broke the protocol");
    }
}

#[tokio::test]
async fn impossible_limits_are_refused_with_flags_and_numbers() {
    let total = |total| Limits { max_total_tokens: Some(total), ..flags() };
    let cases = [
        (total(5000), facts(), "--max-total-tokens is 5000, but the model's context is 4096 tokens."),
        (
            total(200),
            StartResponse { pool_blocks: vec![10], ..facts() },
            "--max-total-tokens is 200, but the KV cache holds only 160 tokens of one request.",
        ),
        (
            Limits { max_input_tokens: Some(200), ..total(200) },
            facts(),
            "--max-input-tokens is 200, but prompt and output must fit 200 (--max-total-tokens).",
        ),
        (
            Limits { max_input_tokens: Some(200), max_batch_prefill_tokens: Some(100), ..flags() },
            StartResponse { can_chunk: false, ..facts() },
            "This model computes a prompt in one step. --max-input-tokens is 200, but a step holds only 100.",
        ),
    ];
    for (limits, facts, why) in cases {
        let mut rig = Rig::new(limits).await;
        rig.send_model().await;
        rig.send_group(vec![Ok(facts)]).await;
        let failure = rig.failure().await;
        assert_eq!(failure.why, why);
        assert!(failure.remedy.contains("--max-"), "{failure:?}");
        assert_eq!(rig.get("/health").await.0, 503);
    }
}

#[tokio::test]
async fn a_shard_that_refuses_is_quoted() {
    let mut rig = Rig::new(flags()).await;
    rig.send_model().await;
    rig.send_group(vec![Ok(facts()), Err(Status::failed_precondition("The cache needs 9 GiB."))]).await;
    let failure = rig.failure().await;
    assert_eq!((&*failure.what, &*failure.why), ("Shard 1 refused to start", "The cache needs 9 GiB."));
}

#[tokio::test]
async fn a_remote_shard_that_resets_the_call_is_not_said_to_be_silent() {
    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const CANCEL_STREAM_1: [u8; 13] = [0, 0, 4, 3, 0, 0, 0, 0, 1, 0, 0, 0, 8];
    let mut rig = Rig::new(flags()).await;
    rig.send_model().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addresses = vec![format!("http://{}", listener.local_addr().unwrap())];
    rig.command(Command::Group(Group { id: 0, addresses, tls: None })).await;
    let (mut socket, _) = in_time(listener.accept()).await.unwrap();
    socket.write_all(&SETTINGS).await.unwrap();
    // The body of the call holds the release.
    let mut received = Vec::new();
    while !String::from_utf8_lossy(&received).contains(VERSION) {
        assert_ne!(in_time(socket.read_buf(&mut received)).await.unwrap(), 0);
    }
    socket.write_all(&CANCEL_STREAM_1).await.unwrap();
    let why = rig.failure().await.why;
    assert!(why.starts_with("The connection broke: stream error received"), "{why}");
}

#[tokio::test]
async fn a_broken_tokenizer_is_named() {
    let mut rig = Rig::new(flags()).await;
    let tokenizer = rig.directory.join("tokenizer.json");
    std::fs::write(&tokenizer, "version https://git-lfs").unwrap();
    rig.command(Command::Model(Model { id: "parrot".to_owned(), tokenizer, ..Model::default() })).await;
    assert!(rig.failure().await.why.contains("tokenizer.json: "));
}

#[tokio::test]
async fn draining_refuses_new_requests_and_finishes_open_ones() {
    let mut rig = Rig::ready(flags()).await;
    let brake = rig.shards[0].brake.clone().write_owned().await;
    let stream = rig.open("/generate_stream", ask("ab", 50)).await;
    rig.command(Command::Drain).await;
    until(async || rig.get("/health").await.1["stage"] == "draining").await;
    assert_eq!(rig.post("/generate", ask("a", 1)).await.0, 503);
    assert!(!rig.router.is_finished());
    drop(brake);
    in_time(&mut rig.router).await.unwrap().unwrap();
    assert_eq!(stream.remaining_events().await[49]["generated_text"], "ab".repeat(25));
}

#[tokio::test]
async fn it_cleans_up_and_exits_when_the_launcher_has_gone() {
    let mut rig = Rig::ready(flags()).await;
    let _brake = rig.shards[0].brake.clone().write_owned().await;
    let _stream = rig.open("/generate_stream", ask("ab", 50)).await;
    rig.commands = None;
    in_time(&mut rig.router).await.unwrap().unwrap();
    assert!(!rig.directory.exists());
}
