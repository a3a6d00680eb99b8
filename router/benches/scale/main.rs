//! The router against simulated shards, through real HTTP and real gRPC. `docs/scaling.md` explains the tables.
//!
//! Arguments name the parts to run. With none, all do.

mod chats;
mod client;
mod cpu;
mod load;
mod model;
mod rig;
mod shard;

use std::{env, process, time::Duration};

use futures_util::future::LocalBoxFuture;
use load::{Load, Start, Stretch, percentile};
use rig::{AS_ROUTER, Rig};
use shard::Device;
use tokio::{runtime::Builder, task::LocalSet, time::timeout};

type Part = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

const PARTS: [Part; 5] = [
    ("limit", || Box::pin(limit())),
    ("replicas", || Box::pin(replicas())),
    ("routing", || Box::pin(chats::compare())),
    ("growth", || Box::pin(growth())),
    ("step", || Box::pin(step())),
];
const PART_TIMEOUT: Duration = Duration::from_secs(120);
const WARM_UP: Duration = Duration::from_millis(400);
const STRETCH: Duration = Duration::from_secs(2);
/// Each stream takes one, here and in the router.
const FILES: u64 = 10_000;

fn main() {
    if env::args().nth(1).as_deref() == Some(AS_ROUTER) {
        process::exit(text_gen_router::main(env::args_os().skip(1).collect()));
    }
    // Cargo adds the flag.
    let wanted: Vec<_> = env::args().skip(1).filter(|word| word != "--bench").collect();
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("There is no part {unknown:?}. Name any of {}, or none for all.", names.join(", "));
        process::exit(2);
    }
    if rlimit::increase_nofile_limit(FILES).is_ok_and(|limit| limit < FILES) {
        eprintln!("The benchmark needs {FILES} open files. Raise the hard limit with ulimit -Hn.");
        process::exit(1);
    }
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    for (name, run) in PARTS.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|one| one == name)) {
        println!("\n{name}\n");
        let outcome = LocalSet::new().block_on(&runtime, async { timeout(PART_TIMEOUT, run()).await });
        outcome.expect("the part did not finish in time");
    }
}

async fn steady(rig: Rig, streams: usize, tokens: usize) -> Stretch {
    let mut load = Load::start(rig, streams, tokens, Start::Spread).await;
    load.for_time(WARM_UP).await;
    load.for_time(STRETCH).await
}

fn cost_header(subject: &str) {
    println!("| {subject} | Tokens/s | Tokens a read | Router, µs a token | HTTP | Dispatcher | Clients and shards |");
    println!("|---|---|---|---|---|---|---|");
}

fn cost_row(name: &str, stretch: &Stretch) {
    let Stretch { cpu, seen, .. } = stretch;
    let times = [cpu.router(), cpu.http, cpu.dispatcher, cpu.benchmark];
    let times = times.map(|time| format!("{:.1}", stretch.micros_a_token(time))).join(" | ");
    println!("| {name} | {:.0} | {:.1} | {times} |", stretch.rate(), seen.tokens as f64 / seen.reads as f64);
}

/// Shards that take no time.
async fn limit() {
    cost_header("Streams");
    for streams in [1, 256] {
        let rig = Rig::start(1, Device::stepping_in(0), streams).await;
        cost_row(&streams.to_string(), &steady(rig, streams, 256).await);
    }
}

/// Adds replicas until the router passes on less than four fifths of what they could make.
async fn replicas() {
    const DEVICE: Device = Device::stepping_in(20);
    const ROWS: usize = 32;
    println!("| Replicas | Tokens/s | Of the shards' rate | Gap, 99th percentile | Router, µs a token | Cores |");
    println!("|---|---|---|---|---|---|");
    for replicas in [1, 8, 32, 64, 96, 128, 192, 256] {
        // Slots to spare, since a replica may be given more than its share.
        let mut stretch = steady(Rig::start(replicas, DEVICE, 2 * ROWS).await, replicas * ROWS, 256).await;
        let share = stretch.rate() * DEVICE.step.as_secs_f64() / (replicas * ROWS) as f64;
        let gap = percentile(&mut stretch.seen.gaps, 99);
        println!(
            "| {replicas} | {:.0} | {:.0}% | {gap:.0} ms | {:.1} | {:.2} |",
            stretch.rate(),
            100.0 * share,
            stretch.micros_a_token(stretch.cpu.router()),
            stretch.cpu.router().div_duration_f64(stretch.took),
        );
        if share < 0.8 {
            break;
        }
    }
}

/// Every row has the same rate, well below the limit, so that each token is written on its own.
async fn growth() {
    const DEVICE: Device = Device::stepping_in(2);
    const ROWS: usize = 64;
    cost_header("Case");
    for tokens in [128, 1280] {
        let mut load = Load::start(Rig::start(1, DEVICE, ROWS).await, ROWS, tokens, Start::Together).await;
        cost_row(&format!("Answers of {tokens} tokens"), &load.for_tokens(ROWS * 1280).await);
    }
    // Whole answers also differ in how many tokens share the cost of a request. These two stretches hold no request.
    let mut load = Load::start(Rig::start(1, DEVICE, ROWS).await, ROWS, 4096, Start::Together).await;
    cost_row("Tokens 1 to 512 of an answer", &load.for_tokens(ROWS * 512).await);
    load.for_tokens(ROWS * 1024).await;
    cost_row("Tokens 1537 to 2048", &load.for_tokens(ROWS * 512).await);
    drop(load);
    for open in [128, 1280] {
        let stretch = steady(Rig::start(1, DEVICE, ROWS).await, open, 128).await;
        cost_row(&format!("{open} open requests, {ROWS} running"), &stretch);
    }
    for open in [128, 1280] {
        let device = Device { step: DEVICE.step * (open / ROWS) as u32, ..DEVICE };
        cost_row(
            &format!("{open} open requests, all running"),
            &steady(Rig::start(1, device, open).await, open, 128).await,
        );
    }
}

/// With one step in flight, so that the shard sees how long the router takes to turn a result into the next step.
async fn step() {
    println!("| Rows | Router, ms a step | HTTP | Dispatcher | Result to next step, median | 99th percentile |");
    println!("|---|---|---|---|---|---|");
    for rows in [1, 256] {
        let rig = Rig::start(1, Device { pipeline_depth: 1, ..Device::stepping_in(10) }, rows).await;
        let mut load = Load::start(rig, rows, 1024, Start::Together).await;
        load.for_time(WARM_UP).await;
        let Stretch { cpu, mut tally, .. } = load.for_time(STRETCH).await;
        let times = [cpu.router(), cpu.http, cpu.dispatcher].map(|time| time.as_secs_f64() * 1e3 / tally.steps as f64);
        let waits = [50, 99].map(|percent| percentile(&mut tally.waits, percent));
        let cells: Vec<_> = times.iter().chain(&waits).map(|time| format!("{time:.2}")).collect();
        println!("| {rows} | {} |", cells.join(" | "));
    }
}
