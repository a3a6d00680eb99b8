//! Finds the request that crashes shards, without harming those that were merely there.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use text_gen_control::Verdict;
use text_gen_proto::Sampling;

use crate::scheduler::Request;

pub const BLAMED: &str = "the shards crashed twice while they ran this request alone. The server's log has the cause";
pub const REPEAT: &str = "the same request has crashed the shards before. Change its prompt or its parameters";

/// Crashes after which a request runs alone, and then crashes alone after which it is blamed.
const STRIKES: u32 = 2;
/// New tokens that clear a request. More than one, since a replay computes the fatal position in another way.
const CLEARING_TOKENS: u32 = 16;
/// Bad luck can blame a request too, so that is not held against it for ever.
const MEMORY: Duration = Duration::from_secs(3600);
const MAX_CULPRITS: usize = 1024;

/// What speaks against one request.
#[derive(Default)]
pub struct Record {
    crashes: u32,
    crashes_alone: u32,
    tokens_since: u32,
}

impl Record {
    /// The request was in a step that was lost.
    pub fn strike(&mut self, was_on_trial: bool) -> Verdict {
        self.crashes += 1;
        self.crashes_alone += u32::from(was_on_trial);
        self.tokens_since = 0;
        match (self.is_suspect(), self.crashes_alone >= STRIKES) {
            (_, true) => Verdict::Blamed,
            (true, false) => Verdict::Suspected,
            (false, false) => Verdict::Unexplained,
        }
    }

    pub fn note_token(&mut self) {
        self.tokens_since += 1;
        if self.tokens_since == CLEARING_TOKENS {
            *self = Self::default();
        }
    }

    /// Whether it has to run alone.
    pub fn is_suspect(&self) -> bool {
        self.crashes >= STRIKES
    }
}

/// The requests that were blamed, as keyed hashes: no prompt is kept, and nobody can aim a collision at another's.
#[derive(Default)]
pub struct Culprits {
    key: RandomState,
    /// Oldest first.
    blamed: Mutex<VecDeque<(u64, Instant)>>,
}

impl Culprits {
    pub fn add(&self, request: &Request, sampling: &Sampling) {
        let mut blamed = self.recent();
        if blamed.len() == MAX_CULPRITS {
            blamed.pop_front();
        }
        blamed.push_back((self.fingerprint(request, sampling), Instant::now()));
    }

    pub fn holds(&self, request: &Request, sampling: &Sampling) -> bool {
        let blamed = self.recent();
        !blamed.is_empty() && {
            let fingerprint = self.fingerprint(request, sampling);
            blamed.iter().any(|(other, _)| *other == fingerprint)
        }
    }

    fn recent(&self) -> MutexGuard<'_, VecDeque<(u64, Instant)>> {
        let mut blamed = self.blamed.lock().expect("nothing panics under this lock");
        blamed.retain(|(_, since)| since.elapsed() < MEMORY);
        blamed
    }

    /// Leaves out the seed, which is drawn anew for most repeats.
    fn fingerprint(&self, request: &Request, sampling: &Sampling) -> u64 {
        let biases: BTreeMap<_, _> = sampling.logit_bias.iter().map(|(id, bias)| (id, bias.to_bits())).collect();
        let rest = format!("{:?}", Sampling { seed: 0, logit_bias: <_>::default(), ..sampling.clone() });
        let prompt = &request.tokens[..request.prompt_length];
        self.key.hash_one((prompt, request.max_new_tokens, request.scored.is_some(), biases, rest))
    }
}
