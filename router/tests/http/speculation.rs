//! Drafts, on shards that claim whole seconds for a step. Beside those the real time is nothing, so a busy machine
//! changes no decision.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use text_gen_control::{Cause, Limits, Verdict};
use text_gen_proto::{StartResponse, Step};

use crate::{
    client::until,
    rig::{Rig, ask, flags},
    shard::{FATAL, POISON, facts, words},
};

const PROMPT: &str = "the quick brown fox jumps over the lazy dog, and runs far away into the woods";
const EDITED: &str = "the quick brown fox jumps over the idle cat, and runs far away into the hills. The end";
/// A step costs as much as 20 tokens.
const MEMORY_BOUND: (u64, u64) = (20, 1);

async fn rig_with(speculate: u32, response: StartResponse, script: &str, cost: (u64, u64)) -> Rig {
    let mut rig = Rig::new(Limits { speculate, ..flags() }).await;
    rig.send_model().await;
    rig.send_group(vec![Ok(response)]).await;
    prepare(&rig, script, cost);
    rig.report().await;
    rig
}

fn prepare(rig: &Rig, script: &str, cost: (u64, u64)) {
    *rig.shards[0].script.lock().unwrap() = Some(script.to_owned());
    *rig.shards[0].cost.lock().unwrap() = cost;
}

async fn rig(speculate: u32, script: &str) -> Rig {
    rig_with(speculate, facts(), script, MEMORY_BOUND).await
}

fn steps(rig: &Rig) -> Vec<Step> {
    rig.shards[0].steps.lock().unwrap().clone()
}

/// The longest draft, and how many of the drafts were the script's tokens, and how many were not.
fn drafts(rig: &Rig, script: &str) -> (usize, usize, usize) {
    let (mut longest, mut right, mut wrong) = (0, 0, 0);
    for step in steps(rig).iter().filter(|step| !step.drafts.is_empty()) {
        let mut drafts = words(&step.drafts).into_iter();
        for (start, count) in words(&step.starts).into_iter().zip(words(&step.draft_counts)) {
            let expected = script.bytes().skip((start as usize + 1).saturating_sub(PROMPT.len())).map(u32::from);
            let own: Vec<_> = drafts.by_ref().take(count as usize).collect();
            let kept = own.iter().zip(expected).take_while(|(draft, token)| *draft == token).count();
            (longest, right, wrong) = (longest.max(own.len()), right + kept, wrong + own.len() - kept);
        }
    }
    (longest, right, wrong)
}

async fn events(rig: &Rig, parameters: &Value) -> Vec<Value> {
    rig.open("/generate_stream", json!({"inputs": PROMPT, "parameters": parameters})).await.remaining_events().await
}

#[tokio::test]
async fn a_stream_is_the_same_with_drafts_wherever_it_ends() {
    let regex = |pattern| json!({"grammar": {"type": "regex", "value": pattern}});
    for mut parameters in [
        json!({}),
        json!({"max_new_tokens": 70}),
        json!({"stop": ["far aw"]}),
        json!({"stop_token_ids": [b'y']}),
        regex("[a-z ,]*\\. The end"),
        // The vocabulary has no token for this byte, so a draft leads into a dead end.
        regex("the quick brown fox jumps over the idle cat, and runs far\u{7f}"),
    ] {
        (parameters["details"], parameters["top_n_tokens"]) = (true.into(), 2.into());
        let (off, on) = (rig(0, EDITED).await, rig(5, EDITED).await);
        assert_eq!(events(&on, &parameters).await, events(&off, &parameters).await, "{parameters}");
        let (longest, right, wrong) = drafts(&on, EDITED);
        assert!(longest == 5 && right > 20 && wrong > 0, "{parameters}: {longest}, {right}, {wrong}");
        assert_eq!(drafts(&off, EDITED), (0, 0, 0));
    }
}

#[tokio::test]
async fn a_draft_that_the_grammar_bars_is_rejected_and_leaves_no_trace() {
    let parameters = json!({"grammar": {"type": "regex", "value": "[a-z ]{30}[0-9]{3}[a-z ,]{30}"}});
    let (off, on) = (rig(0, PROMPT).await, rig(8, PROMPT).await);
    let mut with_drafts = events(&on, &parameters).await;
    assert_eq!(with_drafts, events(&off, &parameters).await);
    let text = format!("{}000{}", &PROMPT[..30], &PROMPT[33..63]);
    assert_eq!(with_drafts.pop().unwrap()["generated_text"], text);
    let (_, right, wrong) = drafts(&on, &text);
    assert!(right > 20 && wrong > 0, "{right}, {wrong}");
}

#[tokio::test]
async fn usage_counts_no_token_past_a_stop_string() {
    let rig = rig(8, PROMPT).await;
    let body = json!({"prompt": PROMPT, "stop": "dog", "n": 2, "logprobs": 0});
    let (_, reply) = rig.post("/v1/completions", body).await;
    assert_eq!(reply["usage"]["completion_tokens"], 2 * 43);
    assert_eq!(reply["choices"][1]["text"], PROMPT[..40]);
    assert_eq!(reply["choices"][1]["logprobs"]["tokens"].as_array().unwrap().len(), 43);
    assert!(steps(&rig).len() < 30);
}

#[tokio::test]
async fn a_fault_after_accepted_drafts_comes_after_their_tokens() {
    let script = format!("{}{POISON}", &PROMPT[..40]);
    let (off, on) = (rig(0, &script).await, rig(8, &script).await);
    let with_drafts = events(&on, &json!({})).await;
    assert_eq!(with_drafts, events(&off, &json!({})).await);
    assert!(with_drafts[40]["error"].is_string() && drafts(&on, &script).1 > 20);
}

#[tokio::test]
async fn one_step_is_in_flight_while_drafts_pay_and_two_otherwise() {
    let unrelated: String = ('A'..='Z').chain('0'..='9').collect();
    for (script, in_flight) in [(PROMPT, 1), (&unrelated, 2)] {
        let rig = rig(2, script).await;
        let (shard, answered) = (&rig.shards[0], rig.shards[0].step_count() + 10);
        *shard.last_step.lock().unwrap() = Some(answered as u64 - 1);
        let _call = rig.open("/generate_stream", ask(PROMPT, 100)).await;
        until(async || shard.step_count() >= answered + in_flight).await;
        assert_eq!(rig.get("/health").await.0, 200);
        assert_eq!(shard.step_count(), answered + in_flight);
    }
}

/// The seconds that the shard claims for a batch.
async fn seconds(speculate: u32, script: &str, streams: usize, (each_step, each_token): (u64, u64)) -> f64 {
    let rig = rig_with(speculate, facts(), script, (each_step, each_token)).await;
    let body = json!({"prompt": vec![PROMPT; streams], "max_tokens": script.len()});
    assert_eq!(rig.post("/v1/completions", body).await.1["choices"][streams - 1]["text"], script);
    let tokens: u32 = steps(&rig).iter().flat_map(|step| words(&step.counts)).sum();
    (each_step * steps(&rig).len() as u64 + each_token * u64::from(tokens)) as f64
}

#[tokio::test]
async fn drafts_gain_where_they_are_cheap_and_right_and_lose_next_to_nothing_elsewhere() {
    let random = &mut StdRng::seed_from_u64(0);
    let mut copy_with_errors = |share| -> String {
        let letter = |letter| if random.random_bool(share) { random.random_range('a'..='z') } else { letter };
        PROMPT.chars().cycle().take(600).map(letter).collect()
    };
    for (errors, streams, cost, least_speedup) in [
        (0.02, 1, (6, 1), 2.0),
        (0.02, 16, (200, 1), 2.0),
        (0.7, 1, (6, 1), 0.97),
        (0.2, 16, (6, 1), 0.97),
        (0.05, 16, (0, 1), 0.97),
    ] {
        let script = copy_with_errors(errors);
        let speedup = seconds(0, &script, streams, cost).await / seconds(8, &script, streams, cost).await;
        assert!(speedup > least_speedup, "{speedup} with {errors} errors, {streams} streams and {cost:?}");
    }
}

#[tokio::test]
async fn shards_that_cannot_verify_drafts_get_none() {
    for (can_verify_drafts, shown) in [(true, 3), (false, 0)] {
        let rig = rig_with(3, StartResponse { can_verify_drafts, ..facts() }, PROMPT, MEMORY_BOUND).await;
        events(&rig, &json!({})).await;
        assert_eq!(drafts(&rig, PROMPT).0, shown);
        assert_eq!(rig.get("/info").await.1["speculate"], shown);
    }
}

#[tokio::test]
async fn a_crash_among_drafts_is_blamed_after_no_more_restarts_than_any_other() {
    for fatal_at in 36..45 {
        let script = format!("{}{FATAL}", &PROMPT[..fatal_at]);
        let mut rig = rig(8, &script).await;
        let call = rig.open("/generate_stream", ask(PROMPT, 100)).await;
        for expected in [Verdict::Unexplained, Verdict::Suspected, Verdict::Suspected, Verdict::Blamed] {
            let (_, verdict) = rig.loss_by(Cause::Crash).await;
            assert_eq!((verdict, drafts(&rig, &script).0 > 0), (expected, expected == Verdict::Unexplained));
            rig.send_group(vec![Ok(facts())]).await;
            // The warm-up's two tokens come before the fatal one.
            prepare(&rig, &script, MEMORY_BOUND);
            rig.report().await;
        }
        let events = call.remaining_events().await;
        let text: String = events.iter().filter_map(|event| event["token"]["text"].as_str()).collect();
        assert_eq!(text, PROMPT[..fatal_at]);
    }
}
