//! Chooses a replica for each sequence that has none.

use std::mem;

use super::Dispatcher;
use crate::{
    scheduler::PrefixQuery,
    shards::{
        blame,
        replica::{Progress, Replica},
    },
};

/// A replica with this many more requests than the least busy one, and half as many again, is clearly busier.
const CLEARLY_MORE: usize = 4;

impl Dispatcher {
    /// Suspects go first, to idle replicas. There will be one: the group that they were lost with comes back.
    pub(super) fn route(&mut self) {
        if self.parked.is_empty() || self.replicas.iter().all(|replica| replica.quarantine.is_some()) {
            return;
        }
        for replica in self.replicas.iter_mut().filter(|replica| replica.is_idle()) {
            let parked = self.parked.keys().map(|&id| (id, &self.clients[&id]));
            let known = parked.filter(|(_, client)| !client.awaits_diagnosis);
            let suspects = blame::next_quarantine(known.map(|(id, client)| (id, &client.record)));
            if suspects.is_empty() {
                break;
            }
            suspects.iter().filter_map(|id| self.parked.remove(id)).for_each(|progress| replica.add(progress));
            replica.quarantine = Some(suspects);
        }
        for (id, progress) in mem::take(&mut self.parked) {
            let client = &self.clients[&id];
            let is_free = !client.awaits_diagnosis && !client.record.is_suspect();
            match is_free.then(|| choose(&mut self.replicas, &progress)).flatten() {
                Some(replica) => replica.add(progress),
                None => drop(self.parked.insert(id, progress)),
            }
        }
    }
}

/// Among the replicas that are not clearly busier than the rest, one with the request's adapter and most of its prefix.
fn choose<'a>(replicas: &'a mut [Replica], Progress { request, inputs, .. }: &Progress) -> Option<&'a mut Replica> {
    let mut open: Vec<_> = replicas.iter_mut().filter(|replica| replica.quarantine.is_none()).collect();
    let least = open.iter().map(|replica| replica.open_requests()).min()?;
    open.retain(|replica| replica.open_requests() < least + CLEARLY_MORE.max(least / 2));
    if open.len() == 1 {
        return open.pop();
    }
    let query = PrefixQuery::new(request);
    open.into_iter().min_by_key(|replica| {
        let lacks_adapter = inputs.adapter.as_ref().is_some_and(|adapter| !replica.adapters.slots.has(adapter));
        (lacks_adapter, request.tokens.len() - replica.scheduler.cached_tokens(&query), replica.open_requests())
    })
}
