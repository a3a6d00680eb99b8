//! Tells a server on which every request crashes the shards from one that has met a few bad requests.

use text_gen_control::Verdict;

use super::blame::CrashRecord;

/// The server is broken after this many blamed requests with no success between them.
const MOST_BLAMED: u32 = 3;
/// Or after as many crashes as those would take, since among many suspects it takes long to blame anybody.
const MOST_CRASHES: u32 = 12;
/// A request that gets this far is a success even before it ends.
const PROVING_TOKENS: u32 = 64;

#[derive(Default)]
pub struct Health {
    /// Since the last success.
    blamed: u32,
    /// Since the last success, or the last suspect that was cleared.
    crashes: u32,
    is_broken: bool,
}

impl Health {
    /// Notes a crash with requests in flight. Says whether it shows the server to be broken.
    pub fn note_crash(&mut self, verdict: Verdict) -> bool {
        self.crashes += 1;
        self.blamed += u32::from(verdict == Verdict::Blamed);
        self.is_broken |= self.blamed >= MOST_BLAMED || self.crashes >= MOST_CRASHES;
        self.is_broken
    }

    pub fn note_cleared_suspect(&mut self) {
        self.crashes = 0;
    }

    /// Says whether a broken server has recovered with this.
    pub fn note_success(&mut self) -> bool {
        std::mem::take(self).is_broken
    }
}

/// Whether a request that has not ended shows that the shards work.
pub fn is_proof(record: &CrashRecord) -> bool {
    record.tokens_without_crash() >= PROVING_TOKENS
}
