//! Random cache layouts, requests and mishaps.

use std::panic::catch_unwind;

use super::*;

const SEEDS: u64 = 3000;
pub const LONGEST_SEQUENCE: usize = 120;

pub fn random_config(rng: &mut StdRng) -> Config {
    let threshold = rng.random_range(4..30);
    let scalings =
        [None, None, None, Some(LengthScaling::PromptLength(threshold)), Some(LengthScaling::Switch(threshold))];
    let mut config = Config {
        block_size: *[1, 2, 4, 8].choose(rng).unwrap(),
        groups: random_groups(rng),
        pool_blocks: Vec::new(),
        max_prefix_nodes: *[0, 20, 1000, 1000, 1000, 1000].choose(rng).unwrap(),
        slots: rng.random_range(1..10),
        prefill_tokens: if rng.random_bool(0.3) { rng.random_range(1..10) } else { rng.random_range(1..40) },
        pipeline_depth: rng.random_range(1..=2),
        can_chunk: rng.random_bool(0.85),
        share_blocks: rng.random_bool(0.9),
        can_verify_drafts: rng.random_bool(0.9),
        length_scaling: *scalings.choose(rng).unwrap(),
        eos_token_ids: vec![0],
    };
    // A pool often has not one block more than the longest sequence needs.
    let (length, room) = (rng.random_range(24..LONGEST_SEQUENCE), *[1, 2, 2, 6, 12].choose(rng).unwrap());
    for pool in 0..=config.groups.iter().map(|group| group.pool).max().unwrap() {
        let least = config.peak_blocks(pool, 0, length, if config.can_chunk { 1 } else { length });
        let most = least * if config.attention_groups_in(pool) == 0 { 3 * room } else { room };
        config.pool_blocks.push(rng.random_range(least..=most) as u32);
    }
    config
}

fn random_groups(rng: &mut StdRng) -> Vec<CacheGroup> {
    // Each letter is a group, and a space starts another pool.
    let layouts = ["f", "f", "w", "ww", "fw", "wwf", "f w", "ff w", "s", "f s", "ss f", "w s", "fw s", "w f s s"];
    let pools = layouts.choose(rng).unwrap().split(' ').enumerate();
    let group = |(pool, letter)| match letter {
        'f' => CacheGroup { kind: CacheKind::Full, pool },
        'w' => CacheGroup { kind: CacheKind::Window(rng.random_range(1..20)), pool },
        _ => CacheGroup { kind: CacheKind::State, pool },
    };
    pools.flat_map(|(pool, letters)| letters.chars().map(move |letter| (pool, letter))).map(group).collect()
}

pub fn random_limits(rng: &mut StdRng) -> Vec<ChunkLimit> {
    let limit = |from| ChunkLimit { from, alone: rng.random_range(1..50), beside_decodes: rng.random_range(1..20) };
    [0, 8, 24].map(limit).into()
}

pub fn random_tokens(rng: &mut StdRng, length: usize) -> Vec<u32> {
    (0..length).map(|_| rng.random_range(0..VOCABULARY)).collect()
}

/// There are few, and they differ from each other in one thing only, so that a key that leaves it out gives a hit.
fn random_keys(config: &Config, rng: &mut StdRng) -> ExtraKeys {
    let image = |hash, positions| Image { hash: [hash; 32], positions, is_bidirectional: true };
    let mut keys = ExtraKeys::default();
    match rng.random_range(0..12) {
        0 => keys.salt = Some("".into()),
        1 => keys.salt = Some("a".into()),
        2 => keys.adapter = Some(rng.random_range(0..2)),
        3 => keys.images = vec![image(rng.random_range(0..2), 3..9)],
        4 => keys.images = vec![image(0, [2..8, 3..8, 3..9].choose(rng).unwrap().clone())],
        5 => keys.images = vec![image(0, 3..9), image(rng.random_range(0..2), 9..19)],
        _ => {}
    }
    // An image that must stay whole has to fit a step, and the cache beside a window.
    let fits = |length| length <= config.prefill_tokens && config.longest_sequence(length, 24) == 24;
    keys.images.iter_mut().for_each(|image| image.is_bidirectional = fits(image.positions.len()));
    keys
}

pub fn add_random_request(world: &mut World, config: &Config, stems: &[Vec<u32>], rng: &mut StdRng) {
    world.keys = random_keys(config, rng);
    let whole_images = world.keys.images.iter().filter(|image| image.is_bidirectional);
    let chunk = whole_images.map(|image| image.positions.len()).max().unwrap_or(1);
    let capacity = config.longest_sequence(chunk, LONGEST_SEQUENCE);
    let mut prompt = stems.choose(rng).unwrap().clone();
    if rng.random_bool(0.7) {
        prompt.truncate(rng.random_range(1..=prompt.len()));
        let tail = rng.random_range(0..8);
        prompt.extend(random_tokens(rng, tail));
    }
    prompt.truncate(if config.can_chunk { capacity - 1 } else { config.prefill_tokens.min(capacity - 1) });
    world.keys.images.retain(|image| image.positions.end <= prompt.len());
    let max_new_tokens = rng.random_range(1..40).min(capacity - prompt.len());
    world.add(prompt, max_new_tokens, rng.random_bool(0.6), rng.random_bool(0.25));
}

fn run_random_schedule(seed: u64) -> Seen {
    let rng = &mut StdRng::seed_from_u64(seed);
    let config = random_config(rng);
    let mut stems = [12, 25, 40, 60].map(|length| random_tokens(rng, length));
    let error_rate = *[0.0, 0.01, 0.05].choose(rng).unwrap();
    let crash_rate = *[0.0, 0.005, 0.1].choose(rng).unwrap();
    let holds = rng.random_bool(0.5);
    let mut world = World::new(config.clone());
    world.drafter = Drafter::random(rng);
    world.lookahead = [0, 0, 2, 9][seed as usize % 4];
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
        // As in a chat, a prompt may go on from an earlier answer.
        if let Some(answered) = world.last_answered.take() {
            stems[3] = answered;
        }
        if rng.random_bool(0.9) {
            world.plan();
        }
    }
    world.held.clear();
    world.run_dry();

    let stats = world.scheduler.stats();
    let counts = [
        ("a preemption", stats.preemptions),
        ("an overtaking", stats.overtakes),
        ("a cache hit", stats.cached_tokens),
        ("a wait", stats.waits),
        ("a wait for a snapshot", stats.waits * u64::from(config.takes_snapshots())),
        ("a take-over", stats.takeovers),
        ("a change of scale", stats.rescales),
        ("an accepted draft", stats.accepted_draft_tokens),
        ("a rejected draft", stats.draft_tokens - stats.accepted_draft_tokens),
        ("ten finished requests", world.finished.len() as u64 / 10),
    ];
    world.seen.extend(counts.into_iter().filter_map(|(name, count)| (count > 0).then_some(name)));
    world.seen
}

/// The simulation proves nothing about what does not happen in it. These must, in one schedule in fifty.
const COMMON_EVENTS: &[&str] = &[
    "a preemption",
    "an overtaking",
    "a cache hit",
    "a wait",
    "a wait for a snapshot",
    "a take-over",
    "a change of scale",
    "an accepted draft",
    "a rejected draft",
    "ten finished requests",
    "drafts that are partly right",
    "a hit beyond a window",
    "a hit across full and window groups",
    "a hit on a snapshot",
    "a hit across all three kinds",
    "a hit with an adapter",
    "a hit past an image",
    "a chunk that ends at an image",
    "drafts beyond a window",
    "a snapshot after drafts",
    "a lookahead into another block",
    "a lookahead after drafts",
    "a sequence longer than its pool",
    "a crash with a step in flight",
    "a crash with drafts in flight",
    "an end among accepted drafts",
    "a prefix tree at its limit",
];

/// These take several coincidences, and must happen in ten schedules.
const RARE_EVENTS: &[&str] =
    &["a hit on a snapshot in the output", "a hit after a chunk", "a preemption with drafts in flight"];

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
    for (events, least) in [(COMMON_EVENTS, SEEDS / 50), (RARE_EVENTS, 10)] {
        for event in events {
            let count = runs.iter().filter(|seen| seen.contains(event)).count() as u64;
            assert!(count >= least, "only {count} schedules had {event}");
        }
    }
}
