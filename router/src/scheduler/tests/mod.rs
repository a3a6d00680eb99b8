//! Random schedules, and a few chosen ones, against the simulated shard.

mod drafts;
mod fairness;
mod groups;
mod model;
mod random;
mod shard;
mod world;

use drafts::Drafter;
use model::{Model, VOCABULARY};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use shard::Seen;
use world::World;

use super::*;

fn roomy(pipeline_depth: usize) -> Config {
    Config {
        block_size: 16,
        groups: vec![CacheGroup { kind: CacheKind::Full, pool: 0 }],
        pool_blocks: vec![1000],
        max_prefix_nodes: 10_000,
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
    let add = |world: &mut World, salt: Option<&str>| {
        world.keys.salt = salt.map(Into::into);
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
    let mut world = World::new(Config { pool_blocks: vec![8], ..roomy(1) });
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
        let mut world = World::new(Config { pool_blocks: vec![32], ..roomy(depth) });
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
