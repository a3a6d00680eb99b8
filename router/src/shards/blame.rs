//! Finds a poison request, one that crashes shards, without harming those that were merely there.
//!
//! Requests that are at the same position at two crashes are suspects. Half of them are quarantined on a replica. Those
//! that get past that position are cleared, and a crash narrows the search to that half, until one request is left.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use text_gen_control::Verdict;
use text_gen_proto::Sampling;

use crate::scheduler::{Request, RequestId};

pub const BLAMED: &str = "the shards crashed twice while they ran this request alone. The server's log has the cause";
pub const REPEAT: &str = "the same request has crashed the shards before. Change its prompt or its parameters";

/// Crashes after which a request is a suspect, and then crashes alone after which it is blamed.
const STRIKES: u32 = 2;
/// New tokens that clear a request. More than one, since a replay computes the fatal position in another way.
const CLEARING_TOKENS: u32 = 4;
/// Bad luck can blame a request too, so that is not held against it for ever.
const DENY_FOR: Duration = Duration::from_secs(3600);
const MAX_DENIED: usize = 1024;

/// The crashes that one request was in flight at.
#[derive(Default)]
pub struct CrashRecord {
    /// In a row, and at one position.
    crashes: u32,
    crashes_alone: u32,
    /// Those that were in flight at the last crash.
    positions: Range<usize>,
    /// How far drafts had taken those past the request's own tokens.
    drafts: u32,
    /// Since that crash, or since the request began.
    tokens: u32,
}

impl CrashRecord {
    /// These positions of the request were in flight at a crash.
    pub fn strike(&mut self, positions: Range<usize>, drafts: u32, ran_alone: bool) -> Verdict {
        // The next position counts as the same: a request whose decodes are fatal gains one token from each replay.
        if positions.start > self.positions.end || self.positions.start > positions.end {
            *self = Self::default();
        }
        self.crashes += 1;
        self.crashes_alone += u32::from(ran_alone);
        (self.positions, self.drafts, self.tokens) = (positions, drafts, 0);
        match (self.is_suspect(), self.crashes_alone >= STRIKES) {
            (_, true) => Verdict::Blamed,
            (true, false) => Verdict::Suspected,
            (false, false) => Verdict::Unexplained,
        }
    }

    pub fn note_token(&mut self) {
        self.tokens += 1;
        if self.tokens == self.drafts + CLEARING_TOKENS {
            (self.crashes, self.crashes_alone) = (0, 0);
        }
    }

    /// Another request has been blamed. One more crash makes this one a suspect again.
    pub fn give_benefit_of_doubt(&mut self) {
        if self.crashes_alone == 0 {
            self.crashes = self.crashes.min(STRIKES - 1);
        }
    }

    pub fn is_suspect(&self) -> bool {
        self.crashes >= STRIKES
    }

    /// Whether it has not yet got past its last crash.
    pub fn is_struck(&self) -> bool {
        self.crashes > 0
    }

    pub fn tokens_without_crash(&self) -> u32 {
        if self.is_struck() { 0 } else { self.tokens }
    }
}

/// Who is quarantined next: half of the suspects that have been at the most crashes.
pub fn next_quarantine<'a>(records: impl Iterator<Item = (RequestId, &'a CrashRecord)>) -> Vec<RequestId> {
    let suspects: Vec<_> = records.filter(|(_, record)| record.is_suspect()).collect();
    let most = suspects.iter().map(|(_, record)| record.crashes).max();
    let mut ids: Vec<_> =
        suspects.iter().filter(|(_, record)| Some(record.crashes) == most).map(|(id, _)| *id).collect();
    ids.truncate(ids.len().div_ceil(2));
    ids
}

/// The requests that were blamed, as keyed hashes: no prompt is kept, and nobody can aim a collision at another's.
#[derive(Default)]
pub struct Denylist {
    key: RandomState,
    /// Oldest first.
    blamed: Mutex<VecDeque<(u64, Instant)>>,
}

impl Denylist {
    pub fn add(&self, request: &Request, sampling: &Sampling) {
        let mut blamed = self.recent();
        if blamed.len() == MAX_DENIED {
            blamed.pop_front();
        }
        blamed.push_back((self.fingerprint(request, sampling), Instant::now()));
    }

    pub fn contains(&self, request: &Request, sampling: &Sampling) -> bool {
        let blamed = self.recent();
        !blamed.is_empty() && {
            let fingerprint = self.fingerprint(request, sampling);
            blamed.iter().any(|(other, _)| *other == fingerprint)
        }
    }

    fn recent(&self) -> MutexGuard<'_, VecDeque<(u64, Instant)>> {
        let mut blamed = self.blamed.lock().expect("nothing panics under this lock");
        blamed.retain(|(_, since)| since.elapsed() < DENY_FOR);
        blamed
    }

    /// Leaves out the seed, which is drawn anew for most repeats.
    fn fingerprint(&self, request: &Request, sampling: &Sampling) -> u64 {
        let biases: BTreeMap<_, _> = sampling.logit_bias.iter().map(|(id, bias)| (id, bias.to_bits())).collect();
        let rest = format!("{:?}", Sampling { seed: 0, logit_bias: <_>::default(), ..sampling.clone() });
        let keys = &request.extra_keys;
        let prompt = (&request.tokens[..request.prompt_length], keys.adapter, &keys.images);
        self.key.hash_one((prompt, request.max_new_tokens, request.scored.is_some(), biases, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(starts: [usize; 4], length: usize) -> [Verdict; 4] {
        let mut record = CrashRecord::default();
        starts.map(|start| record.strike(start..start + length, 0, record.is_suspect()))
    }

    #[test]
    fn only_crashes_at_one_position_add_up() {
        use Verdict::*;
        assert_eq!(verdicts([10, 16, 22, 28], 2), [Unexplained; 4]);
        assert_eq!(verdicts([2048, 0, 4096, 1024], 512), [Unexplained; 4]);
        assert_eq!(verdicts([2048, 1900, 2000, 2048], 512), [Unexplained, Suspected, Suspected, Blamed]);
        assert_eq!(verdicts([10, 11, 12, 13], 1), [Unexplained, Suspected, Suspected, Blamed]);
    }
}
