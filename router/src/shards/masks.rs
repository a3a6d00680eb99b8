//! The masks of a step's constrained rows.

use std::collections::HashMap;

use rayon::prelude::*;
use text_gen_proto::Masks;

use crate::{
    grammar::Guide,
    scheduler::{Event, RequestId, Step},
};

/// Waking other threads costs about as much as this many masks.
const ROWS_FOR_ONE_THREAD: usize = 4;

#[derive(Default)]
pub struct Masker {
    guides: HashMap<RequestId, Guide>,
    /// A step that has been sent without its masks, and the request of each masked row.
    owed: Option<(u64, Vec<RequestId>)>,
}

impl Masker {
    pub fn insert(&mut self, id: RequestId, guide: Guide) {
        self.guides.insert(id, guide);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Guide> {
        self.guides.remove(&id)
    }

    pub fn constrains(&self, id: RequestId) -> bool {
        self.guides.contains_key(&id)
    }

    pub fn observe(&mut self, id: RequestId, event: &Event) {
        if event.is_last() {
            self.remove(id);
        } else if let (Event::Token { sampled, .. }, Some(guide)) = (event, self.guides.get_mut(&id)) {
            guide.push(sampled.id);
        }
    }

    pub fn sent(&mut self, step: &Step) {
        let rows = step.rows.iter().filter(|row| row.sample && self.constrains(row.request));
        let requests: Vec<_> = rows.map(|row| row.request).collect();
        self.owed = (!requests.is_empty()).then_some((step.id, requests));
    }

    /// No later step may be sent while this holds.
    pub fn owes(&self) -> bool {
        self.owed.is_some()
    }

    /// The masks that are owed, once every earlier step's tokens have been observed, and the requests at a dead end.
    pub fn settle(&mut self) -> Option<(Masks, Vec<(RequestId, String)>)> {
        let (step_id, requests) = self.owed.take()?;
        let mut guides: Vec<_> = requests.iter().map(|id| self.guides.remove(id)).collect();
        let masks: Vec<_> = if guides.len() <= ROWS_FOR_ONE_THREAD {
            guides.iter_mut().map(mask).collect()
        } else {
            guides.par_iter_mut().map(mask).collect()
        };
        self.guides.extend(requests.iter().zip(guides).filter_map(|(&id, guide)| Some((id, guide?))));
        let mut dead_ends = Vec::new();
        let allowed = requests.into_iter().zip(masks).map(|(id, mask)| {
            mask.unwrap_or_else(|why| {
                dead_ends.push((id, format!("the grammar cannot go on: {why}")));
                any_mask()
            })
        });
        Some((Masks { step_id, allowed: allowed.collect() }, dead_ends))
    }
}

fn mask(guide: &mut Option<Guide>) -> Result<Vec<u8>, String> {
    guide.as_mut().map_or_else(|| Ok(any_mask()), Guide::mask)
}

/// For a row whose token nobody will read.
fn any_mask() -> Vec<u8> {
    vec![u8::MAX]
}
