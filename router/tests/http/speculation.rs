//! Drafts, on shards that claim whole seconds for a step. Beside those the real time is nothing, so a busy machine
//! changes no decision.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use text_gen_control::{Cause, Limits, Verdict};
use text_gen_proto::{DraftSource, StartResponse, Step};

use crate::{
    client::until,
    rig::{Rig, ask, flags},
    shard::{DraftModel, FATAL, POISON, facts, words},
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
async fn seconds(speculate: u32, script: &str, streams: usize, cost: (u64, u64)) -> f64 {
    seconds_on(&rig_with(speculate, facts(), script, cost).await, script, streams).await
}

async fn seconds_on(rig: &Rig, script: &str, streams: usize) -> f64 {
    let (each_step, each_token) = *rig.shards[0].cost.lock().unwrap();
    let body = json!({"prompt": vec![PROMPT; streams], "max_tokens": script.len()});
    assert_eq!(rig.post("/v1/completions", body).await.1["choices"][streams - 1]["text"], script);
    let tokens: u32 = steps(rig).iter().flat_map(|step| words(&step.counts)).sum();
    let drafting = rig.shards[0].draft_model.lock().unwrap().seconds;
    (each_step * steps(rig).len() as u64 + each_token * u64::from(tokens)) as f64 + drafting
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

async fn rig_with_draft_model(script: &str, cost: (u64, u64), accuracy: f64, size: f64) -> Rig {
    let rig =
        rig_with(8, StartResponse { draft_source: DraftSource::DraftModel.into(), ..facts() }, script, cost).await;
    *rig.shards[0].draft_model.lock().unwrap() = DraftModel { accuracy, size, seconds: 0.0 };
    rig
}

/// No n-gram helps with it.
fn random_text(length: usize) -> String {
    let random = &mut StdRng::seed_from_u64(0);
    (0..length).map(|_| random.random_range('!'..='~')).collect()
}

#[tokio::test]
async fn a_draft_model_gains_where_it_is_cheap_and_right_and_loses_next_to_nothing_elsewhere() {
    let script = random_text(600);
    for (accuracy, size, streams, cost, least_speedup) in [
        (0.7, 0.05, 1, (30, 1), 1.9),
        (0.7, 0.05, 16, (400, 1), 1.8),
        (0.0, 0.1, 1, (30, 1), 0.97),
        (0.7, 1.0, 1, (30, 1), 0.97),
        (0.7, 0.1, 16, (4, 1), 0.97),
    ] {
        let with_drafts =
            seconds_on(&rig_with_draft_model(&script, cost, accuracy, size).await, &script, streams).await;
        let speedup = seconds(0, &script, streams, cost).await / with_drafts;
        assert!(speedup > least_speedup, "{speedup} at {accuracy} and size {size}, {streams} streams and {cost:?}");
    }
}

#[tokio::test]
async fn a_stream_is_the_same_with_a_draft_model_also_under_a_grammar() {
    let script = random_text(80);
    for parameters in [json!({}), json!({"grammar": {"type": "regex", "value": "[^a-d]{70}"}})] {
        let (off, on) = (rig(0, &script).await, rig_with_draft_model(&script, MEMORY_BOUND, 0.8, 0.05).await);
        assert_eq!(events(&on, &parameters).await, events(&off, &parameters).await, "{parameters}");
        let (_, right, wrong) = drafts(&on, &script);
        assert!(right > 20 && wrong > 0, "{parameters}: {right}, {wrong}");
        assert_eq!(on.get("/info").await.1["draft_source"], "draft_model");
    }
}

#[tokio::test]
async fn a_draft_model_is_left_out_where_n_grams_match_or_the_output_is_too_short_to_repay_the_prompt() {
    let asked = |rig: &Rig| steps(rig).iter().filter(|step| !step.lookaheads.is_empty()).count();
    let copy = PROMPT.repeat(8);
    let rig = rig_with_draft_model(&copy, MEMORY_BOUND, 0.8, 0.05).await;
    seconds_on(&rig, &copy, 1).await;
    assert!((1..20).contains(&asked(&rig)), "{}", asked(&rig));

    for (new_tokens, is_asked) in [(10, false), (200, true)] {
        let rig = rig_with_draft_model(&random_text(200), MEMORY_BOUND, 0.8, 0.05).await;
        rig.post("/generate", ask(&PROMPT.repeat(20), new_tokens)).await;
        assert_eq!(asked(&rig) > 0, is_asked);
    }
}
