//! Which adapter answers a request, with more adapters than slots, and through failures and restarts.

use std::time::Duration;

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use text_gen_control::{Adapter, Command, Model, Report, Timeouts};
use text_gen_proto::StartResponse;

use crate::{
    client::until,
    rig::{Rig, TIMEOUTS, flags},
    shard::facts,
};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// A fake shard answers with the source of the adapter that is in a row's slot at that step.
async fn serving(slots: u32) -> Rig {
    serving_within(slots, TIMEOUTS).await
}

async fn serving_within(slots: u32, timeouts: Timeouts) -> Rig {
    let mut rig = Rig::with_timeouts(flags(), timeouts).await;
    let adapter = |name: &str| Adapter { name: name.to_owned(), source: name.repeat(40), fingerprint: String::new() };
    let model = Model { adapters: NAMES.map(adapter).into(), ..rig.write_model(Vec::new()) };
    rig.command(Command::Model(model)).await;
    start(&mut rig, 0, slots).await;
    rig
}

async fn start(rig: &mut Rig, replica: u32, adapter_slots: u32) {
    rig.send_replica(replica, vec![Ok(StartResponse { adapter_slots, ..facts() }); 2]).await;
    assert!(matches!(rig.report().await, Report::Ready(_)));
}

fn body(model: &str, tokens: usize) -> Value {
    json!({"model": model, "prompt": "-", "max_tokens": tokens})
}

async fn text(rig: &Rig, model: &str, tokens: usize) -> String {
    let (_, reply) = rig.post("/v1/completions", body(model, tokens)).await;
    reply["choices"][0]["text"].as_str().unwrap_or_else(|| panic!("{reply}")).to_owned()
}

#[tokio::test]
async fn only_a_known_name_or_a_placeholder_is_answered() {
    let rig = serving(2).await;
    for (model, answer, name) in [("c", "c", "c"), ("parrot", "-", "parrot"), ("tgi", "-", "parrot")] {
        let (_, reply) = rig.post("/v1/completions", body(model, 1)).await;
        assert_eq!((&reply["choices"][0]["text"], &reply["model"]), (&json!(answer), &json!(name)));
    }
    let (status, reply) = rig.post("/v1/completions", body("C", 1)).await;
    assert_eq!((status, &reply["error"]["code"]), (404, &json!("model_not_found")));
    assert_eq!(rig.post("/v1/completions", json!({"model": "a", "adapter_id": "b", "prompt": "-"})).await.0, 400);
    assert_eq!(rig.post("/generate", json!({"inputs": "-", "parameters": {"adapter_id": "tgi"}})).await.0, 422);
    assert_eq!(rig.post("/v1/unload_lora_adapter", json!({"lora_name": "a"})).await.0, 403);
    assert_eq!(rig.get("/info").await.1["adapters"], json!(NAMES));
    assert_eq!(rig.get("/v1/models/e").await.1["parent"], "parrot");
}

#[tokio::test]
async fn every_token_is_its_own_adapters_on_any_replica_and_through_restarts() {
    for seed in 0..6 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (slots, replicas) = (rng.random_range(1..4), rng.random_range(1..3));
        let mut rig = serving(slots).await;
        // Stopped for a while, so that a second replica is sure to get its share.
        let mut brake = None;
        if replicas == 2 {
            brake = Some(rig.shards[0].brake.clone().write_owned().await);
            start(&mut rig, 1, slots).await;
        }
        let asked = Vec::from_iter((0..30).map(|_| (NAMES[rng.random_range(0..5)], rng.random_range(10..30))));
        let shard = rig.shards[0].clone();
        let last = shard.steps.lock().unwrap().last().unwrap().id + rng.random_range(0..9);
        *shard.last_step.lock().unwrap() = Some(last);
        let calls = join_all(asked.iter().map(|(name, tokens)| rig.call("/v1/completions", body(name, *tokens)))).await;
        until(async || shard.steps.lock().unwrap().last().unwrap().id > last).await;
        drop(brake);
        shard.crash.notify_one();
        rig.loss().await;
        start(&mut rig, replicas - 1, slots).await;
        for (call, (name, tokens)) in calls.into_iter().zip(asked) {
            assert_eq!(call.reply().await.1["choices"][0]["text"], name.repeat(tokens), "seed {seed}");
        }
    }
}

#[tokio::test]
async fn a_load_that_one_rank_refuses_fails_only_its_requests_and_is_tried_again() {
    let rig = serving(1).await;
    *rig.shards[1].refusal.lock().unwrap() = Some("its files have changed");
    let (status, reply) = rig.post("/v1/completions", body("b", 2)).await;
    assert!(status == 424 && reply.to_string().contains("its files have changed"), "{reply}");
    assert_eq!(text(&rig, "parrot", 2).await, "--");
    *rig.shards[1].refusal.lock().unwrap() = None;
    assert_eq!([text(&rig, "a", 2).await, text(&rig, "b", 2).await], ["aa", "bb"]);
}

#[tokio::test]
async fn steps_go_on_while_an_adapter_loads_and_a_loss_meanwhile_loses_no_request() {
    let mut rig = serving(2).await;
    let shard = rig.shards[0].clone();
    let _slow = shard.call_brake.write().await;
    let waiting = rig.call("/v1/completions", body("e", 3)).await;
    until(async || shard.calls.lock().unwrap().len() == 3).await;
    assert_eq!([text(&rig, "parrot", 2).await, text(&rig, "b", 2).await], ["--", "bb"]);
    shard.crash.notify_one();
    rig.loss().await;
    start(&mut rig, 0, 2).await;
    assert_eq!(waiting.reply().await.1["choices"][0]["text"], "eee");
}

#[tokio::test]
async fn a_load_that_hangs_fails_its_requests_and_frees_its_slot() {
    let rig = serving_within(1, Timeouts { call: Duration::from_secs(2), ..TIMEOUTS }).await;
    let hung = rig.shards[1].call_brake.clone().write_owned().await;
    let (status, reply) = rig.post("/v1/completions", body("b", 2)).await;
    assert!(status == 424 && reply.to_string().contains("not read within 2 s"), "{reply}");
    drop(hung);
    assert_eq!(text(&rig, "c", 2).await, "cc");
}
