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
/// For a position after a draft that the grammar bars, or that leads to a dead end. The row ends before it, and the next
/// step meets a dead end just as it would without drafts.
const EMPTY_MASK: &[u8] = &[0];

#[derive(Default)]
pub struct Masker {
    sequences: HashMap<RequestId, Constrained>,
    /// A step that has been sent without its masks, and the request and the number of drafts of each masked row.
    pending: Option<(u64, Vec<(RequestId, usize)>)>,
    /// The shortest that a step has taken.
    forward_pass: Option<Duration>,
}

struct Constrained {
    prefetcher: MaskPrefetcher,
    /// Its mask has been sent, and the token has not come back.
    is_sampling: bool,
}

impl Constrained {
    fn is_ready(&self) -> bool {
        self.prefetcher.is_ready() && !self.is_sampling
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
        self.sequences.get(&id).is_some_and(|sequence| sequence.prefetcher.is_slow() && !sequence.is_ready())
    }

    /// A slow grammar gets none, since each draft needs a mask too.
    pub fn allows_drafts(&self, id: RequestId) -> bool {
        self.sequences.get(&id).is_none_or(|sequence| sequence.prefetcher.allows_drafts())
    }

    /// Takes all that one step has brought for a request.
    pub fn observe<'a>(&mut self, id: RequestId, events: impl Iterator<Item = &'a Event>) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        let token = |event: &Event| if let Event::Token { sampled, .. } = event { Some(sampled.id) } else { None };
        let tokens: Vec<_> = events.filter_map(token).collect();
        if !tokens.is_empty() {
            sequence.is_sampling = false;
            sequence.prefetcher.push(&tokens);
        }
    }

    pub fn sent(&mut self, step: &Step) {
        let rows = step.rows_with_drafts().filter(|(row, _)| row.sample).filter_map(|(row, drafts)| {
            self.sequences.get_mut(&row.request)?.prefetcher.set_drafts(drafts);
            Some((row.request, drafts.len()))
        });
        let requests: Vec<_> = rows.collect();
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
            if prefetcher.is_slow() && !prefetcher.is_ready() {
                is_released |= prefetcher.poll(context, forward_pass).is_ready();
            }
        }
        // The last was begun last. Waiting for it first saves being woken by each of the others. But a row with drafts
        // is always polled, since that starts the masks after them.
        let mut is_complete = self.pending.is_some();
        for (id, drafts) in self.pending.iter().flat_map(|(_, requests)| requests).rev() {
            if let Some(sequence) = self.sequences.get_mut(id).filter(|_| is_complete || *drafts > 0) {
                is_complete &= !sequence.is_sampling && sequence.prefetcher.poll(context, forward_pass).is_ready();
            }
        }
        if is_released || is_complete { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The masks that are pending, once `poll` has taken in all of them, and the requests at a dead end.
    pub fn take_pending(&mut self) -> Option<(Masks, Vec<(RequestId, String)>)> {
        let is_known = |(id, _): &(RequestId, usize)| self.sequences.get(id).is_none_or(Constrained::is_ready);
        let (step_id, requests) = self.pending.take_if(|(_, requests)| requests.iter().all(is_known))?;
        let (mut allowed, mut dead_ends) = (Vec::new(), Vec::new());
        for (id, drafts) in requests {
            let masks = self.sequences.get_mut(&id).and_then(|sequence| {
                sequence.is_sampling = true;
                let masks = sequence.prefetcher.masks();
                masks.map_err(|why| dead_ends.push((id, format!("the grammar cannot go on: {why}")))).ok()
            });
            let end = allowed.len() + 1 + drafts;
            allowed.extend(masks.unwrap_or_else(|| vec![ANY_MASK.to_vec()]));
            allowed.resize_with(end, || EMPTY_MASK.to_vec());
        }
        Some((Masks { step_id, allowed }, dead_ends))
    }
}
