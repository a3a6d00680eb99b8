//! Drafts save steps, and cost other requests nothing.

use super::*;

/// A source of drafts that knows the model's answer, and errs on purpose.
pub struct Drafter {
    rng: StdRng,
    /// It takes no notice of how many it may have.
    length: usize,
    /// The chance that a draft is right if those before it are.
    accuracy: f64,
}

impl Drafter {
    pub fn new(length: usize, accuracy: f64) -> Self {
        Self { rng: StdRng::seed_from_u64(0), length, accuracy }
    }

    pub fn random(rng: &mut StdRng) -> Self {
        let (length, accuracy) = (*[0, 1, 4, 12].choose(rng).unwrap(), *[0.0, 0.7, 0.9, 1.0].choose(rng).unwrap());
        Self { rng: StdRng::seed_from_u64(rng.random()), length, accuracy }
    }

    pub fn propose(&mut self, model: &Model, request: &Request) -> Vec<u32> {
        let mut request = request.clone();
        let known = request.tokens.len();
        // A source that is not perfect has nothing to say at times.
        let length = if self.accuracy < 1.0 { self.rng.random_range(0..=self.length) } else { self.length };
        for _ in 0..length {
            let right = model.next_token(&request).id;
            request.tokens.push(if self.rng.random_bool(self.accuracy) { right } else { (right + 1) % VOCABULARY });
        }
        request.tokens.split_off(known)
    }
}

fn with_right_drafts(config: Config) -> World {
    let mut world = World::new(config);
    world.drafter = Drafter::new(7, 1.0);
    world
}

fn drafts_by_step(world: &mut World) -> Vec<usize> {
    world.run_dry().iter().map(|step| step.drafts.len()).collect()
}

#[test]
fn drafts_stop_at_the_length_limit() {
    let mut world = with_right_drafts(roomy(1));
    world.add(prompt(10, 0, 0), 20, true, false);
    assert_eq!(drafts_by_step(&mut world), [0, 7, 7, 2]);
}

#[test]
fn drafts_stop_at_a_switch_of_scale() {
    let mut world = with_right_drafts(Config { length_scaling: Some(LengthScaling::Switch(14)), ..roomy(1) });
    world.add(prompt(10, 0, 0), 14, true, false);
    assert_eq!(drafts_by_step(&mut world), [0, 3, 0, 7]);
}

#[test]
fn drafts_get_the_tokens_that_the_step_has_left() {
    let mut world = with_right_drafts(Config { prefill_tokens: 10, slots: 3, ..roomy(1) });
    world.add(prompt(0, 0, 2), 30, true, false);
    world.add(prompt(0, 1, 24), 1, true, false);
    assert_eq!(drafts_by_step(&mut world)[..4], [0, 2, 6, 7]);
}

#[test]
fn drafts_get_only_blocks_that_nobody_needs() {
    let mut world = with_right_drafts(Config { pool_blocks: vec![2], ..roomy(1) });
    world.add(prompt(0, 0, 13), 12, true, false);
    world.add(prompt(0, 1, 5), 4, true, false);
    assert_eq!(drafts_by_step(&mut world), [0, 2 + 2, 7]);
    assert_eq!(world.scheduler.stats().preemptions, 0);
}

#[test]
fn a_result_may_go_on_only_after_a_token_that_was_its_draft() {
    for (tokens, is_good) in [(&[5, 1][..], true), (&[5], true), (&[4], true), (&[4, 1], false), (&[5, 1, 1], false)] {
        let mut world = World::new(roomy(1));
        world.add(prompt(4, 0, 0), 9, true, false);
        world.plan();
        world.finish_step(|| false);
        let step_id = world.scheduler.plan(|_| false, |_, _| vec![5], |_| 0).unwrap().id;
        let sampled = tokens.iter().map(|&id| Sampled { id, score: Score::default() }).collect();
        let rows = vec![Ok(RowOutput { sampled, scores: Vec::new() })];
        assert_eq!(world.scheduler.complete(StepResult { step_id, rows }, &mut Vec::new()).is_ok(), is_good);
    }
}

#[test]
fn a_lookahead_gets_only_spare_blocks_and_stops_at_the_length_limit() {
    let lookaheads = |config, prompts: &[(u32, usize)]| -> Vec<usize> {
        let mut world = World::new(config);
        world.lookahead = 4;
        for (name, &(length, new_tokens)) in (0..).zip(prompts) {
            world.add(prompt(0, name, length), new_tokens, true, false);
        }
        let steps = world.run_dry();
        assert_eq!(world.scheduler.stats().preemptions, 0);
        steps.iter().map(|step| step.rows[0].lookahead).collect()
    };
    assert_eq!(lookaheads(roomy(1), &[(10, 8)]), [0, 4, 4, 4, 3, 2, 1, 0]);
    assert_eq!(lookaheads(Config { pool_blocks: vec![2], ..roomy(1) }, &[(13, 12), (5, 4)])[..5], [0, 2, 1, 0, 4]);
}
