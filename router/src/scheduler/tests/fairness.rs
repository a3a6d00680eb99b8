//! Short requests get past long ones, and long ones still get their turn.

use super::{random::*, *};

/// Runs until `id` has ended, and returns how many steps that took. `between` is called before each.
fn steps_until_end(world: &mut World, id: RequestId, mut between: impl FnMut(&mut World)) -> usize {
    let ends = |_| {
        between(world);
        world.plan();
        world.finish_step(|| false);
        world.finished.contains(&id)
    };
    (0..20_000).position(ends).expect("the request is starved") + 1
}

fn run(world: &mut World, steps: usize) {
    for _ in 0..steps {
        world.plan();
        world.finish_step(|| false);
    }
}

/// Keeps `open` requests there, by adding short ones.
fn flood(open: usize, prompt_tokens: u32, new_tokens: usize) -> impl FnMut(&mut World) {
    let mut names = 100..;
    move |world| {
        for name in names.by_ref().take(open.saturating_sub(world.open().len())) {
            world.add(prompt(0, name, prompt_tokens), new_tokens, true, false);
        }
    }
}

fn chunks(steps: Vec<Step>, id: RequestId) -> Vec<usize> {
    steps.into_iter().flat_map(|step| step.rows).filter(|row| row.request == id).map(|row| row.count).collect()
}

#[test]
fn a_short_request_joins_the_next_step_however_many_long_prompts_are_before_it() {
    for (depth, long_prompts) in [(1, 1), (2, 1), (2, 3), (2, 40)] {
        let mut world = World::new(Config { slots: 4, prefill_tokens: 64, ..roomy(depth) });
        for name in 0..long_prompts {
            world.add(prompt(0, name, 2000), 1, true, false);
        }
        run(&mut world, 3);
        let short = world.add(prompt(0, 99, 20), 4, true, false);
        assert_eq!(steps_until_end(&mut world, short, |_| {}), depth - 1 + 4);
    }
}

#[test]
fn the_oldest_prompt_keeps_half_of_the_budget_in_a_flood_of_short_ones() {
    let mut world = World::new(Config { prefill_tokens: 64, ..roomy(1) });
    let long = [0, 1].map(|name| world.add(prompt(0, name, 1600), 1, true, false));
    let mut flood = flood(12, 8, 1);
    assert_eq!(long.map(|id| steps_until_end(&mut world, id, &mut flood) <= 1600 / 32), [true; 2]);
    assert!(world.finished.len() > 300);
}

#[test]
fn prompts_of_about_one_size_run_in_turn_and_fill_every_step() {
    let mut world = World::new(Config { prefill_tokens: 100, ..roomy(1) });
    let ids = [(0, 500), (1, 400), (2, 300)].map(|(name, length)| world.add(prompt(0, name, length), 1, true, false));
    assert_eq!(ids.map(|id| steps_until_end(&mut world, id, |_| {})), [5, 4, 3]);
}

#[test]
fn chunks_shrink_with_their_position_and_a_new_prompt_pays_its_own_price() {
    let limit = |from, alone| ChunkLimit { from, alone, beside_decodes: 1 };
    let mut world = World::new(Config { prefill_tokens: 100, ..roomy(1) });
    world.scheduler.limit_chunks(vec![limit(0, usize::MAX), limit(200, 30), limit(250, 10)]);
    let long = world.add(prompt(0, 0, 280), 1, true, false);
    assert_eq!(chunks(world.run_dry(), long), [100, 100, 30, 30, 10, 10]);

    world.add(prompt(0, 1, 500), 1, true, false);
    run(&mut world, 5);
    world.add(prompt(0, 2, 40), 1, true, false);
    assert_eq!(world.run_dry()[0].rows.iter().map(|row| row.count).collect::<Vec<_>>(), [6, 40]);
}

/// A cache of 1,024 tokens, in which a stream holds 300 and a prompt of 800 has to wait for it.
fn with_a_prompt_that_does_not_fit(slots: u32) -> (World, RequestId) {
    let mut world = World::new(Config { pool_blocks: vec![64], slots, ..roomy(2) });
    world.add(prompt(0, 0, 300), 100, true, false);
    let large = world.add(prompt(0, 1, 800), 1, true, false);
    run(&mut world, 3);
    (world, large)
}

#[test]
fn what_fits_overtakes_a_prompt_that_does_not() {
    let (mut world, _) = with_a_prompt_that_does_not_fit(16);
    let short = world.add(prompt(0, 2, 20), 4, true, false);
    assert_eq!(steps_until_end(&mut world, short, |_| {}), 1 + 4);
}

#[test]
fn overtakers_give_back_the_blocks_and_slots_that_the_older_request_needs() {
    for (slots, new_tokens) in [(16, 5), (16, 400), (2, 400)] {
        let (mut world, large) = with_a_prompt_that_does_not_fit(slots);
        let undisturbed = steps_until_end(&mut world, large, |_| {});
        let (mut world, large) = with_a_prompt_that_does_not_fit(slots);
        let overtaken = steps_until_end(&mut world, large, flood(12, 100, new_tokens));
        assert!(world.scheduler.stats().overtakes > 0);
        // Its prompt may have to share steps, and so take four in place of two.
        assert!(overtaken <= undisturbed + 2, "{overtaken} steps, where it took {undisturbed}");
        world.run_dry();
    }
}

#[test]
fn a_prompt_that_cannot_be_chunked_is_passed_only_by_what_fits_beside_an_older_one() {
    let mut world = World::new(Config { can_chunk: false, prefill_tokens: 10, ..roomy(1) });
    let [_, whole] = [(0, 6), (1, 10)].map(|(name, length)| world.add(prompt(0, name, length), 1, true, false));
    assert_eq!(steps_until_end(&mut world, whole, flood(10, 2, 1)), 2);
    assert_eq!(world.finished, [0, 2, 3, whole]);
}

/// Each step takes the oldest request at least one position further, and nothing that it has computed is taken away.
/// So the work that is ahead of a request bounds its wait, whatever comes after it.
#[test]
fn no_request_starves_under_endless_random_arrivals() {
    for seed in 0..300 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let config = Config { length_scaling: None, ..random_config(rng) };
        let stems = [random_tokens(rng, 3), random_tokens(rng, 6), random_tokens(rng, 100)];
        let mut world = World::new(config.clone());
        world.scheduler.limit_chunks(random_limits(rng));
        (0..4).for_each(|_| add_random_request(&mut world, &config, &stems, rng));
        let last = world.open()[3];
        let steps = steps_until_end(&mut world, last, |world| {
            while world.open().len() < 12 {
                add_random_request(world, &config, &stems[..2], rng);
            }
        });
        assert!(steps <= 4 * config.longest_sequence(1, LONGEST_SEQUENCE), "seed {seed} took {steps} steps");
    }
}

#[test]
fn overtaking_in_a_full_cache_wastes_little_work() {
    for (blocks, longest) in [(128, 1500), (256, 1500), (128, 300)] {
        let rng = &mut StdRng::seed_from_u64(0);
        let mut world = World::new(Config { pool_blocks: vec![blocks], ..roomy(2) });
        let mut needed = 0;
        for name in 0..80 {
            let length =
                if rng.random_bool(0.3) { rng.random_range(longest / 2..longest) } else { rng.random_range(5..100) };
            let new_tokens = rng.random_range(1..200);
            world.add(prompt(0, name, length), new_tokens, true, false);
            needed += length as usize + new_tokens - 1;
        }
        let steps = world.run_dry();
        assert!(computed(&steps) < needed * 5 / 4, "{} tokens were computed for {needed}", computed(&steps));
    }
}
