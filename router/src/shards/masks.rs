//! The masks of a step's constrained rows.
//!
//! A row is usually sent before its mask is known, and the mask follows during the forward pass. The shards would
//! wait for a slow one, so a sequence that has those sits out steps until its mask is ready.

use std::{
    collections::HashMap,
    task::{Context, Poll},
    time::Duration,
};

use text_gen_proto::Masks;

use super::mask_prefetcher::MaskPrefetcher;
use crate::scheduler::{Event, RequestId, Step};

/// For a row whose token nobody will read.
const ANY_MASK: &[u8] = &[u8::MAX];

#[derive(Default)]
pub struct Masker {
    sequences: HashMap<RequestId, Constrained>,
    /// A step that has been sent without its masks, and the request of each masked row.
    pending: Option<(u64, Vec<RequestId>)>,
    /// The shortest that a step has taken.
    forward_pass: Option<Duration>,
}

struct Constrained {
    prefetcher: MaskPrefetcher,
    /// Its mask has been sent, and the token has not come back.
    is_sampling: bool,
}

impl Constrained {
    fn next_mask(&self) -> Option<Result<&[u8], &str>> {
        self.prefetcher.mask().filter(|_| !self.is_sampling)
    }
}

impl Masker {
    pub fn insert(&mut self, id: RequestId, prefetcher: MaskPrefetcher) {
        self.sequences.insert(id, Constrained { prefetcher, is_sampling: false });
    }

    pub fn remove(&mut self, id: RequestId) -> Option<MaskPrefetcher> {
        self.sequences.remove(&id).map(|sequence| sequence.prefetcher)
    }

    pub fn constrains(&self, id: RequestId) -> bool {
        self.sequences.contains_key(&id)
    }

    /// Whether the request must have no row in the next step.
    pub fn holds_back(&self, id: RequestId) -> bool {
        self.sequences.get(&id).is_some_and(|sequence| sequence.prefetcher.is_slow() && sequence.next_mask().is_none())
    }

    pub fn observe(&mut self, id: RequestId, event: &Event) {
        if event.is_last() {
            self.remove(id);
        } else if let (Event::Token { sampled, .. }, Some(sequence)) = (event, self.sequences.get_mut(&id)) {
            sequence.is_sampling = false;
            sequence.prefetcher.push(sampled.id);
        }
    }

    pub fn sent(&mut self, step: &Step) {
        let rows = step.rows.iter().filter(|row| row.sample && self.constrains(row.request));
        let requests: Vec<_> = rows.map(|row| row.request).collect();
        self.pending = (!requests.is_empty()).then_some((step.id, requests));
    }

    pub fn answered(&mut self, took: Duration) {
        self.forward_pass = Some(self.forward_pass.map_or(took, |shortest| shortest.min(took)));
    }

    /// No later step may be sent while this holds.
    pub fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Takes in the masks that are done. Ready if those that are pending can be sent, or a request is no longer held back.
    pub fn poll(&mut self, context: &mut Context) -> Poll<()> {
        let forward_pass = self.forward_pass.unwrap_or_default();
        let mut is_released = false;
        for Constrained { prefetcher, .. } in self.sequences.values_mut() {
            if prefetcher.is_slow() && prefetcher.mask().is_none() {
                is_released |= prefetcher.poll(context, forward_pass).is_ready();
            }
        }
        // The last was begun last. Waiting for it first saves being woken by each of the others.
        let is_complete = self.pending.as_ref().is_some_and(|(_, requests)| {
            requests.iter().rev().all(|id| {
                self.sequences.get_mut(id).is_none_or(|sequence| {
                    !sequence.is_sampling && sequence.prefetcher.poll(context, forward_pass).is_ready()
                })
            })
        });
        if is_released || is_complete { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The masks that are pending, once `poll` has taken in all of them, and the requests at a dead end.
    pub fn take_pending(&mut self) -> Option<(Masks, Vec<(RequestId, String)>)> {
        let is_known = |id| self.sequences.get(&id).is_none_or(|sequence| sequence.next_mask().is_some());
        let (step_id, requests) = self.pending.take_if(|(_, requests)| requests.iter().copied().all(is_known))?;
        let mut dead_ends = Vec::new();
        let allowed = requests.into_iter().map(|id| {
            let mask = self.sequences.get_mut(&id).and_then(|sequence| {
                sequence.is_sampling = true;
                let mask = sequence.prefetcher.mask()?;
                mask.map_err(|why| dead_ends.push((id, format!("the grammar cannot go on: {why}")))).ok()
            });
            mask.unwrap_or(ANY_MASK).to_vec()
        });
        Some((Masks { step_id, allowed: allowed.collect() }, dead_ends))
    }
}
