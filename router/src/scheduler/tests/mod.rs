//! Random schedules, and a few chosen ones, against the simulated shard.

mod drafts;
mod fairness;
mod shard;
mod world;

use std::panic::catch_unwind;

use drafts::Drafter;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use shard::VOCABULARY;
use world::World;

use super::*;

const SEEDS: u64 = 3000;

fn random_config(rng: &mut StdRng) -> Config {
    let block_size = *[1, 2, 4, 8].choose(rng).unwrap();
    let threshold = rng.random_range(4..30);
    let scalings = [None, None, Some(LengthScaling::PromptLength(threshold)), Some(LengthScaling::Switch(threshold))];
    Config {
        block_size,
        blocks: (rng.random_range(24..120) / block_size) as u32,
        slots: rng.random_range(1..10),
        prefill_tokens: rng.random_range(1..40),
        pipeline_depth: rng.random_range(1..=2),
        can_chunk: rng.random_bool(0.85),
        share_blocks: rng.random_bool(0.85),
        can_verify_drafts: rng.random_bool(0.9),
        length_scaling: *scalings.choose(rng).unwrap(),
        eos_token_ids: vec![0],
    }
}

fn random_limits(rng: &mut StdRng) -> Vec<ChunkLimit> {
    let limit = |from| ChunkLimit { from, alone: rng.random_range(1..50), beside_decodes: rng.random_range(1..20) };
    [0, 8, 24].map(limit).into()
}

fn random_tokens(rng: &mut StdRng, length: usize) -> Vec<u32> {
    (0..length).map(|_| rng.random_range(0..VOCABULARY)).collect()
}

fn add_random_request(world: &mut World, config: &Config, stems: &[Vec<u32>], rng: &mut StdRng) {
    let capacity = config.blocks as usize * config.block_size;
    let mut prompt = stems.choose(rng).unwrap().clone();
    if rng.random_bool(0.7) {
        prompt.truncate(rng.random_range(1..=prompt.len()));
        let tail = rng.random_range(0..8);
        prompt.extend(random_tokens(rng, tail));
    }
    prompt.truncate(if config.can_chunk { capacity - 1 } else { config.prefill_tokens.min(capacity - 1) });
    let max_new_tokens = rng.random_range(1..40).min(capacity - prompt.len());
    world.salt = *[None, None, None, Some(""), Some("a")].choose(rng).unwrap();
    world.add(prompt, max_new_tokens, rng.random_bool(0.6), rng.random_bool(0.25));
}

fn run_random_schedule(seed: u64) -> World {
    let rng = &mut StdRng::seed_from_u64(seed);
    let config = random_config(rng);
    let stems = [random_tokens(rng, 12), random_tokens(rng, 25), random_tokens(rng, 40)];
    let error_rate = *[0.0, 0.01, 0.05].choose(rng).unwrap();
    let crash_rate = *[0.0, 0.005, 0.1].choose(rng).unwrap();
    let holds = rng.random_bool(0.3);
    let mut world = World::new(config.clone());
    world.drafter = Drafter::random(rng);
    for _ in 0..150 {
        match rng.random_range(0..200) {
            _ if rng.random_bool(crash_rate) => world.crash(),
            0..15 => (0..rng.random_range(1..5)).for_each(|_| add_random_request(&mut world, &config, &stems, rng)),
            27..30 => world.scheduler.limit_chunks(random_limits(rng)),
            30..38 if holds => {
                let open = world.open().into_iter();
                world.held = open.filter(|_| rng.random_bool(0.3)).collect();
            }
            15..27 => {
                // Mostly the old ones, which others are waiting for.
                let open = world.open();
                let among = if rng.random_bool(0.7) { open.len().min(3) } else { open.len() };
                open[..among].choose(rng).into_iter().for_each(|&id| world.cancel(id));
            }
            _ => drop(world.finish_step(|| rng.random_bool(error_rate))),
        }
        if rng.random_bool(0.9) {
            world.plan();
        }
    }
    world.held.clear();
    world.run_dry();
    world
}

/// `SCHEDULER_SEED=N` runs that one schedule.
#[test]
fn random_schedules_keep_every_invariant() {
    if let Ok(seed) = std::env::var("SCHEDULER_SEED") {
        run_random_schedule(seed.parse().unwrap());
        return;
    }
    let run =
        |seed| catch_unwind(|| run_random_schedule(seed)).unwrap_or_else(|_| panic!("SCHEDULER_SEED={seed} fails"));
    let runs: Vec<_> = (0..SEEDS).map(run).collect();
    let assert_common = |name, count: fn(&Stats) -> u64| {
        let seen = runs.iter().filter(|world| count(&world.scheduler.stats()) > 0).count() as u64;
        assert!(seen > SEEDS / 50, "only {seen} schedules had {name}");
    };
    assert_common("a preemption", |stats| stats.preemptions);
    assert_common("an overtaking", |stats| stats.overtakes);
    assert_common("a cache hit", |stats| stats.cached_tokens);
    assert_common("a wait", |stats| stats.waits);
    assert_common("a take-over", |stats| stats.takeovers);
    assert_common("a change of scale", |stats| stats.rescales);
    assert_common("an accepted draft", |stats| stats.accepted_draft_tokens);
    assert_common("a rejected draft", |stats| stats.draft_tokens - stats.accepted_draft_tokens);
    assert!(runs.iter().map(|world| world.steps_lost as u64).sum::<u64>() > SEEDS);
    assert!(runs.iter().map(|world| world.finished.len() as u64).sum::<u64>() > 5 * SEEDS);
}

fn roomy(pipeline_depth: usize) -> Config {
    Config {
        block_size: 16,
        blocks: 1000,
        slots: 16,
        prefill_tokens: 512,
        pipeline_depth,
        can_chunk: true,
        share_blocks: true,
        can_verify_drafts: true,
        length_scaling: None,
        eos_token_ids: Vec::new(),
    }
}

/// Prompts with different `name`s have only their first `shared` tokens in common.
fn prompt(shared: u32, name: u32, own: u32) -> Vec<u32> {
    (0..shared).chain((0..own).map(|at| 10_000 * (name + 1) + at)).collect()
}

fn computed(steps: &[Step]) -> usize {
    steps.iter().flat_map(|step| &step.rows).map(|row| row.count).sum()
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_once() {
    for (depth, prefill_tokens) in [(1, 100), (2, 100), (1, 4096), (2, 4096)] {
        let mut world = World::new(Config { prefill_tokens, ..roomy(depth) });
        for name in 0..8 {
            world.add(prompt(512, name, 32), 1, true, false);
        }
        assert_eq!(computed(&world.run_dry()), 512 + 8 * 32, "depth {depth}, budget {prefill_tokens}");
    }
}

#[test]
fn only_requests_with_equal_salts_share_blocks_or_wait_for_them() {
    let mut world = World::new(roomy(1));
    let add = |world: &mut World, salt| {
        world.salt = salt;
        world.add(prompt(64, 0, 1), 1, true, false);
    };
    [None, Some(""), Some("a"), Some("a")].into_iter().for_each(|salt| add(&mut world, salt));
    assert_eq!(computed(&world.run_dry()), 3 * 65 + 1);
    assert_eq!(world.scheduler.stats().waits, 1);
    for (salt, cost) in [(None, 1), (Some(""), 1), (Some("a"), 1), (Some("b"), 65)] {
        add(&mut world, salt);
        assert_eq!(computed(&world.run_dry()), cost, "{salt:?}");
    }
}

#[test]
fn a_request_that_waits_for_a_block_computes_it_when_the_owner_leaves() {
    let mut world = World::new(roomy(1));
    let owner = world.add(prompt(64, 0, 1), 1, true, false);
    world.add(prompt(64, 1, 1), 1, true, false);
    world.add(prompt(64, 2, 1), 1, true, false);
    world.plan();
    assert_eq!(world.in_flight[0].rows.len(), 1);
    world.cancel(owner);
    assert_eq!(computed(&world.run_dry()), 65 + 65 + 1);
    assert_eq!(world.scheduler.stats().takeovers, 1);
}

#[test]
fn a_scored_prompt_fills_the_cache_but_does_not_use_it() {
    for length in [31, 32, 33] {
        let mut world = World::new(roomy(2));
        let mut cost = |score| {
            world.add(prompt(length, 0, 0), 1, true, score);
            computed(&world.run_dry()) as u32
        };
        assert_eq!([cost(true), cost(true), cost(false)], [length, length, (length - 1) % 16 + 1]);
    }
}

#[test]
fn an_error_that_may_have_spoiled_earlier_chunks_takes_them_out_of_the_cache() {
    let mut world = World::new(Config { prefill_tokens: 32, ..roomy(1) });
    // Only the errors of even ids spoil.
    for (name, cost_afterwards) in [(0, 40), (1, 8), (2, 40)] {
        world.add(prompt(0, name, 40), 1, true, false);
        for fails in [false, true] {
            world.plan();
            world.finish_step(|| fails);
        }
        let again = Request {
            id: 0,
            tokens: prompt(0, name, 40),
            prompt_length: 40,
            max_new_tokens: 1,
            ignore_eos: true,
            scored: None,
            extra_keys: ExtraKeys::default(),
        };
        assert_eq!(40 - world.scheduler.cached_tokens(&PrefixQuery::new(&again)), cost_afterwards);
    }
}

#[test]
fn the_cache_forgets_the_least_recently_used_prefix_from_its_end() {
    let mut world = World::new(Config { blocks: 8, ..roomy(1) });
    let mut cost = |name, length| {
        world.add(prompt(0, name, length), 1, true, false);
        computed(&world.run_dry())
    };
    assert_eq!([cost(0, 49), cost(1, 49), cost(0, 49), cost(2, 33)], [49, 49, 1, 33]);
    assert_eq!([cost(0, 49), cost(1, 49)], [1, 17]);
}

#[test]
fn decodes_run_in_every_step_of_a_long_prompt_whatever_the_budget() {
    let mut world = World::new(Config { prefill_tokens: 2, ..roomy(2) });
    for name in 0..6 {
        world.add(prompt(0, name, 1), 100, true, false);
    }
    let long = world.add(prompt(0, 6, 100), 1, true, false);
    let mut steps = world.run_dry();
    steps.retain(|step| step.rows.iter().any(|row| row.request == long));
    assert_eq!(steps.len(), 50);
    assert!(steps.iter().all(|step| step.rows.len() == 7));
}

#[test]
fn chunks_are_small_only_while_a_stream_waits_for_them() {
    let mut world = World::new(Config { prefill_tokens: 100, ..roomy(1) });
    world.scheduler.limit_chunks(vec![ChunkLimit { from: 0, alone: usize::MAX, beside_decodes: 10 }]);
    world.add(prompt(0, 0, 1), 3, true, false);
    let long = world.add(prompt(0, 1, 250), 1, true, false);
    let rows = world.run_dry().into_iter().flat_map(|step| step.rows).filter(|row| row.request == long);
    assert_eq!(rows.map(|row| row.count).collect::<Vec<_>>(), [99, 10, 10, 100, 31]);
}

#[test]
fn a_request_that_is_held_back_delays_nobody_and_loses_no_work() {
    let mut world = World::new(roomy(2));
    let held = world.add(prompt(0, 0, 20), 5, true, false);
    let other = world.add(prompt(0, 1, 20), 10, true, false);
    world.plan();
    world.held.insert(held);
    while world.finish_step(|| false).is_some() {
        world.plan();
    }
    assert_eq!(world.finished, [other]);
    world.held.clear();
    assert_eq!(computed(&world.run_dry()), 3);
}

#[test]
fn sixteen_requests_grow_to_300_tokens_in_a_cache_of_512() {
    for depth in [1, 2] {
        let mut world = World::new(Config { blocks: 32, ..roomy(depth) });
        for name in 0..16 {
            world.add(prompt(0, name, 10), 290, true, true);
        }
        let work = computed(&world.run_dry());
        assert!(world.scheduler.stats().preemptions > 0);
        assert!(work < 3 * 16 * 300, "preemption thrashes: {work} tokens were computed");
    }
}

#[test]
fn a_result_that_does_not_answer_its_step_is_refused() {
    let answer = |step_id, rows| {
        let mut world = World::new(roomy(1));
        world.add(prompt(4, 0, 0), 1, true, false);
        world.plan();
        world.scheduler.complete(StepResult { step_id, rows }, &mut Vec::new()).unwrap_err().fault
    };
    assert_eq!(answer(1, vec![]), "came out of turn");
    assert_eq!(answer(0, vec![]), "has the wrong number of rows");
    assert_eq!(answer(0, vec![Ok(RowOutput::default())]), "does not hold what a row asked for");
}
