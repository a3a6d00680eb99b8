//! Chats of several turns, sent to one router that has all the replicas, and then in turn to routers with one each.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    client::{Client, message},
    load::percentile,
    model::words,
    rig::Rig,
    shard::Device,
};

const REPLICAS: usize = 4;
const DEVICE: Device = Device { prompt_token: Duration::from_micros(50), ..Device::stepping_in(10) };
const CHATS: usize = 32;
const TURNS: usize = 8;
/// All chats share it.
const SYSTEM_TOKENS: usize = 256;
const QUESTION_TOKENS: usize = 256;
const ANSWER_TOKENS: usize = 16;
const LONGEST_PAUSE: Duration = Duration::from_millis(300);

pub async fn compare() {
    println!("| Routing | Prompt tokens from the cache | First token, median | 90th percentile | All chats |");
    println!("|---|---|---|---|---|");
    for (name, routers) in [("By prefix", 1), ("Round robin", REPLICAS)] {
        let rigs = join_all((0..routers).map(|_| Rig::start(REPLICAS / routers, DEVICE, CHATS))).await;
        let (system, turn, began) = (words(SYSTEM_TOKENS), Cell::new(0), Instant::now());
        let mut waits = join_all((0..CHATS).map(|_| chat(&rigs, &system, &turn))).await.concat();
        let tallies: Vec<_> = rigs.iter().map(Rig::take_tally).collect();
        let sent: usize = tallies.iter().map(|tally| tally.prompt_tokens).sum();
        let computed: usize = tallies.iter().map(|tally| tally.computed_prompt_tokens).sum();
        println!(
            "| {name} | {:.0}% | {:.0} ms | {:.0} ms | {:.1} s |",
            100.0 * (sent - computed) as f64 / sent as f64,
            percentile(&mut waits, 50),
            percentile(&mut waits, 90),
            began.elapsed().as_secs_f64(),
        );
    }
}

/// The time to the first token of each answer. `turn` counts the requests of all chats.
async fn chat(rigs: &[Rig], system: &str, turn: &Cell<usize>) -> Vec<Duration> {
    let mut clients = join_all(rigs.iter().map(|rig| Client::connect(rig.address))).await;
    let (mut messages, mut waits) = (vec![message("system", system)], Vec::new());
    for _ in 0..TURNS {
        sleep(LONGEST_PAUSE.mul_f64(rand::random())).await;
        messages.push(message("user", &words(QUESTION_TOKENS)));
        let client = &mut clients[turn.replace(turn.get() + 1) % rigs.len()];
        let (asked, mut wait, mut answer) = (Instant::now(), None, String::new());
        client.ask(&messages, ANSWER_TOKENS).await;
        while let Some(token) = client.token().await {
            wait.get_or_insert_with(|| asked.elapsed());
            let chunk: Value = serde_json::from_slice(token).unwrap();
            answer += chunk["choices"][0]["delta"]["content"].as_str().unwrap();
        }
        waits.extend(wait);
        messages.push(message("assistant", &answer));
    }
    waits
}
