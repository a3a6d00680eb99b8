//! Windows, recurrent state and images: what they save, beyond being right.

use super::*;

fn with_groups(kinds: &[CacheKind], attention_blocks: u32, config: Config) -> Config {
    let group = |&kind| CacheGroup { kind, pool: usize::from(kind == CacheKind::State) };
    let states = kinds.contains(&CacheKind::State).then_some(24);
    let pool_blocks = [attention_blocks].into_iter().chain(states).collect();
    Config { groups: kinds.iter().map(group).collect(), pool_blocks, ..config }
}

/// A window of 256 tokens, in a cache of 1,024.
fn windowed(depth: usize) -> Config {
    with_groups(&[CacheKind::Window(256)], 64, roomy(depth))
}

fn hybrid(depth: usize) -> Config {
    with_groups(&[CacheKind::Full, CacheKind::State], 1000, roomy(depth))
}

fn cost(world: &mut World, prompt: Vec<u32>, new_tokens: usize) -> usize {
    world.add(prompt, new_tokens, true, false);
    computed(&world.run_dry())
}

#[test]
fn the_longest_sequence_counts_a_window_once() {
    use CacheKind::*;
    let longest = |kinds: &[_], blocks| with_groups(kinds, blocks, roomy(1)).longest_sequence(1, 100_000);
    assert_eq!([longest(&[Full], 64), longest(&[Full, Full], 64), longest(&[Full, State], 64)], [1024, 512, 1024]);
    assert_eq!([longest(&[Window(256)], 17), longest(&[Window(256)], 16)], [100_000, 256]);
    assert_eq!([longest(&[Full, Window(256)], 64), longest(&[Full, Window(256)], 20)], [47 * 16, 160]);
    assert_eq!(Config { can_chunk: false, ..windowed(1) }.longest_sequence(1, 100_000), 1024);
}

#[test]
fn a_prompt_four_times_the_cache_is_computed_once_in_large_chunks() {
    for (depth, prefill_tokens) in [(1, 512), (2, 512), (2, 4096)] {
        let mut world = World::new(Config { prefill_tokens, ..windowed(depth) });
        world.add(prompt(4096, 0, 0), 1, true, false);
        let steps = world.run_dry();
        assert_eq!(computed(&steps), 4096);
        assert!(steps.len() <= 4096 / 256, "{} steps", steps.len());
        assert_eq!(cost(&mut world, prompt(4096, 0, 10), 1), 10);
    }
}

#[test]
fn a_short_request_runs_beside_a_prompt_that_is_longer_than_the_cache() {
    let mut world = World::new(windowed(2));
    world.add(prompt(0, 0, 8192), 1, true, false);
    world.plan();
    let short = world.add(prompt(0, 1, 20), 4, true, false);
    assert_eq!(computed(&world.run_dry()), 8192 + 23);
    assert_eq!(world.finished[0], short);
}

#[test]
fn a_decode_holds_only_its_window() {
    let mut world = World::new(windowed(1));
    world.add(prompt(2000, 0, 0), 100, true, false);
    for _ in 0..50 {
        world.plan();
        world.finish_step(|| false);
    }
    assert!(world.scheduler.load().cache_usage <= 17.0 / 64.0);
}

#[test]
fn a_hit_needs_the_window_before_it_and_nothing_earlier() {
    // The first has a cache that keeps all, and the second one that keeps the last 1,024 tokens.
    for (blocks, costs) in [(1000, [1, 1]), (64, [1, 1601])] {
        let mut world = World::new(Config { pool_blocks: vec![blocks], ..windowed(1) });
        cost(&mut world, prompt(3200, 0, 0), 1);
        assert_eq!([2800, 1600].map(|shared| cost(&mut world, prompt(shared, 1, 1), 1)), costs);
    }
}

#[test]
fn a_prompt_that_has_begun_skips_what_another_has_computed_since() {
    use CacheKind::*;
    for kinds in [&[Full][..], &[Window(40)], &[Full, Window(40), State]] {
        let mut world = World::new(with_groups(kinds, 1000, Config { prefill_tokens: 64, ..roomy(1) }));
        let first = world.add(prompt(321, 0, 0), 1, true, false);
        world.plan();
        world.finish_step(|| false);
        world.held.insert(first);
        // It is scored, so it does not wait for the first.
        world.add(prompt(321, 0, 0), 1, true, true);
        while world.finished.is_empty() {
            world.plan();
            world.finish_step(|| false);
        }
        world.held.clear();
        assert_eq!(computed(&world.run_dry()), 1, "{kinds:?}");
    }
}

#[test]
fn the_tree_does_not_grow_with_all_that_its_blocks_have_followed() {
    let config = Config { groups: vec![CacheGroup { kind: CacheKind::State, pool: 0 }], ..roomy(1) };
    let mut world = World::new(Config { max_prefix_nodes: 250, ..config });
    for name in 0..10 {
        cost(&mut world, prompt(0, name, 1601), 1);
    }
    assert_eq!(world.scheduler.cache.tree.num_nodes(), 200);
    assert_eq!([9, 0].map(|name| cost(&mut world, prompt(0, name, 1601), 1)), [1, 1601]);
}

#[test]
fn a_hybrid_resumes_at_the_end_of_a_prompt_and_where_prompts_fork() {
    for depth in [1, 2] {
        let mut world = World::new(hybrid(depth));
        let costs = [0, 0, 1, 2].map(|name| cost(&mut world, prompt(320, name, 100), 40) - 39);
        // Only the third shows where they fork.
        assert_eq!(costs, [420, 4, 420, 100]);
    }
}

#[test]
fn hybrid_requests_that_arrive_together_compute_their_common_prefix_once() {
    for (depth, prefill_tokens) in [(1, 100), (2, 100), (1, 4096), (2, 4096)] {
        let mut world = World::new(Config { prefill_tokens, ..hybrid(depth) });
        for name in 0..8 {
            world.add(prompt(512, name, 32), 1, true, false);
        }
        assert_eq!(computed(&world.run_dry()), 512 + 8 * 32, "depth {depth}, budget {prefill_tokens}");
    }
}

#[test]
fn the_next_turn_of_a_hybrids_chat_resumes_near_the_end_of_the_answer() {
    for (depth, drafts) in [(1, 0), (2, 0), (1, 7)] {
        let mut world = World::new(hybrid(depth));
        world.drafter = Drafter::new(drafts, 0.8);
        // The answer passes more block boundaries than there are blocks for state.
        cost(&mut world, prompt(100, 0, 0), 600);
        let mut chat = world.last_answered.take().unwrap();
        chat.extend(prompt(0, 1, 20));
        assert_eq!([cost(&mut world, chat, 1), cost(&mut world, prompt(100, 0, 0), 1)], [700 % 16 + 20, 100 % 16]);
    }
}

#[test]
fn requests_that_outgrow_the_cache_together_do_not_thrash() {
    use CacheKind::*;
    for (kinds, blocks) in [(&[Full, State][..], 32), (&[Window(64)], 32), (&[Full, Window(64)], 48)] {
        let mut world = World::new(with_groups(kinds, blocks, roomy(2)));
        for name in 0..16 {
            world.add(prompt(0, name, 10), 290, true, false);
        }
        let work = computed(&world.run_dry());
        assert!(world.scheduler.stats().preemptions > 0);
        assert!(work < 3 * 16 * 300, "{kinds:?}: {work} tokens were computed");
    }
}

#[test]
fn chunks_and_hits_end_before_a_bidirectional_image_or_after_it() {
    let image = |hash| Image { hash: [hash; 32], positions: 40..90, is_bidirectional: true };
    let mut world = World::new(Config { prefill_tokens: 60, ..roomy(1) });
    let mut counts = |hash, length| {
        world.keys.images = vec![image(hash)];
        world.add(prompt(length, 0, 0), 1, true, false);
        world.run_dry().iter().map(|step| step.rows[0].count).collect::<Vec<_>>()
    };
    assert_eq!(counts(0, 110), [40, 60, 10]);
    assert_eq!([counts(0, 110), counts(0, 92), counts(1, 92)], [[14], [60], [60]]);
}
