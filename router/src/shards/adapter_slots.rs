//! Decides which adapter is in which of a replica's slots. Like the scheduler, it does no I/O and reads no clock.
//!
//! Requests get slots oldest first, and an adapter takes the idle slot that was used least recently. If none is idle, the
//! request claims one: younger requests may no longer join its users, so it comes free, and nobody starves.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use super::inputs::Adapter;
use crate::scheduler::RequestId;

pub struct AdapterSlots {
    slots: Vec<Slot>,
    /// The requests that have no slot yet.
    waiting: BTreeMap<RequestId, Arc<Adapter>>,
    /// The index of each other request's slot.
    assigned: HashMap<RequestId, usize>,
    /// Counts assignments.
    clock: u64,
    steps_sent: u64,
    steps_answered: u64,
}

#[derive(Default)]
struct Slot {
    adapter: Option<u64>,
    is_loading: bool,
    users: BTreeSet<RequestId>,
    last_assigned: u64,
    /// Until so many steps are answered, one in flight may have a row of a user that has left.
    used_until: u64,
}

/// Slots are numbered from 1, as on the shards.
#[derive(Debug)]
pub enum Action {
    Run(RequestId),
    /// To be answered with `loaded` or `failed`.
    Load(u32, Arc<Adapter>),
}

impl AdapterSlots {
    pub fn new(count: u32) -> Self {
        let (waiting, assigned, clock, steps_sent, steps_answered) = Default::default();
        let slots = (0..count).map(|_| Slot::default()).collect();
        Self { slots, waiting, assigned, clock, steps_sent, steps_answered }
    }

    /// Notes an adapter that was loaded before any request came.
    pub fn fill(&mut self, slot: u32, adapter: &Adapter) {
        self.slots[slot as usize - 1].adapter = Some(adapter.id);
    }

    pub fn add(&mut self, id: RequestId, adapter: Arc<Adapter>) {
        self.waiting.insert(id, adapter);
    }

    pub fn remove(&mut self, id: RequestId) {
        self.waiting.remove(&id);
        if let Some(slot) = self.assigned.remove(&id).map(|index| &mut self.slots[index]) {
            slot.users.remove(&id);
            slot.used_until = self.steps_sent;
        }
    }

    /// 0 for a request that has none.
    pub fn slot_of(&self, id: RequestId) -> u32 {
        self.assigned.get(&id).map_or(0, |&index| index as u32 + 1)
    }

    /// Whether it is in a slot, or on its way into one.
    pub fn has(&self, adapter: &Adapter) -> bool {
        self.index_of(adapter).is_some()
    }

    pub fn step_sent(&mut self) {
        self.steps_sent += 1;
    }

    pub fn step_answered(&mut self) {
        self.steps_answered += 1;
    }

    /// Gives out the slots that can be had now.
    pub fn assign(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.waiting.is_empty() {
            return actions;
        }
        let wanted: HashSet<_> = self.waiting.values().map(|adapter| adapter.id).collect();
        let (mut is_claimed, mut claimants) = (vec![false; self.slots.len()], HashSet::new());
        for (id, adapter) in self.waiting.clone() {
            if self.assigned.contains_key(&id) || claimants.contains(&adapter.id) {
                continue;
            }
            if let Some(index) = self.index_of(&adapter) {
                if !is_claimed[index] {
                    self.join(id, index);
                    actions.extend((!self.slots[index].is_loading).then_some(Action::Run(id)));
                }
                continue;
            }
            // Nobody joins a slot that is claimed, so of the busy ones it stays the first in this order.
            let order = |&index: &usize| {
                let slot = &self.slots[index];
                let is_wanted = slot.is_idle() && slot.adapter.is_some_and(|held| wanted.contains(&held));
                (!slot.is_idle(), is_wanted, slot.adapter.is_some(), slot.last_assigned)
            };
            let Some(index) = (0..self.slots.len()).filter(|&index| !is_claimed[index]).min_by_key(order) else {
                break;
            };
            let slot = &mut self.slots[index];
            if !slot.is_idle() || slot.used_until > self.steps_answered {
                is_claimed[index] = true;
                claimants.insert(adapter.id);
                continue;
            }
            (slot.adapter, slot.is_loading) = (Some(adapter.id), true);
            // One load serves all who wait for it.
            let same = self.waiting.iter().filter(|(_, other)| other.id == adapter.id).map(|(&id, _)| id);
            Vec::from_iter(same).into_iter().for_each(|id| self.join(id, index));
            actions.push(Action::Load(index as u32 + 1, adapter));
        }
        actions
    }

    /// Returns the requests that can now run.
    pub fn loaded(&mut self, slot: u32) -> Vec<RequestId> {
        let slot = &mut self.slots[slot as usize - 1];
        slot.is_loading = false;
        slot.users.iter().copied().collect()
    }

    /// Returns the requests that were waiting for the load, which are to be removed.
    pub fn failed(&mut self, slot: u32) -> Vec<RequestId> {
        self.slots[slot as usize - 1].adapter = None;
        self.loaded(slot)
    }

    fn index_of(&self, adapter: &Adapter) -> Option<usize> {
        self.slots.iter().position(|slot| slot.adapter == Some(adapter.id))
    }

    fn join(&mut self, id: RequestId, index: usize) {
        self.waiting.remove(&id);
        self.assigned.insert(id, index);
        self.clock += 1;
        self.slots[index].users.insert(id);
        self.slots[index].last_assigned = self.clock;
    }
}

impl Slot {
    fn is_idle(&self) -> bool {
        self.users.is_empty() && !self.is_loading
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};

    use super::*;

    fn adapter(id: u64) -> Arc<Adapter> {
        let (name, source, fingerprint) = Default::default();
        Arc::new(Adapter { id, files: text_gen_control::Adapter { name, source, fingerprint } })
    }

    /// Adds requests, each with its adapter, and finishes all loads. Returns the loads, and who may run.
    fn serve(slots: &mut AdapterSlots, requests: &[(RequestId, u64)]) -> (Vec<(u32, u64)>, Vec<RequestId>) {
        requests.iter().for_each(|&(id, wanted)| slots.add(id, adapter(wanted)));
        let (mut loads, mut running) = (Vec::new(), Vec::new());
        for action in slots.assign() {
            match action {
                Action::Run(id) => running.push(id),
                Action::Load(slot, adapter) => {
                    loads.push((slot, adapter.id));
                    running.extend(slots.loaded(slot));
                }
            }
        }
        (loads, running)
    }

    #[test]
    fn the_least_recently_used_makes_room_once_its_steps_are_back() {
        let mut slots = AdapterSlots::new(2);
        assert_eq!(serve(&mut slots, &[(0, 10), (1, 11), (2, 10)]), (vec![(1, 10), (2, 11)], vec![0, 2, 1]));
        assert_eq!(serve(&mut slots, &[(3, 10)]), (vec![], vec![3]));
        slots.step_sent();
        (0..4).for_each(|id| slots.remove(id));
        assert_eq!(serve(&mut slots, &[(4, 12)]), (vec![], vec![]));
        slots.step_answered();
        assert_eq!(serve(&mut slots, &[]), (vec![(2, 12)], vec![4]));
    }

    #[test]
    fn a_waiting_request_holds_back_the_newcomers_of_one_slot_only() {
        let mut slots = AdapterSlots::new(2);
        serve(&mut slots, &[(0, 10), (1, 11)]);
        assert_eq!(serve(&mut slots, &[(2, 12), (3, 10), (4, 11), (5, 12)]), (vec![], vec![4]));
        slots.remove(0);
        assert_eq!(serve(&mut slots, &[]), (vec![(1, 12)], vec![2, 5]));
    }

    #[test]
    fn under_any_load_each_request_soon_runs_and_its_slot_holds_its_adapter() {
        for seed in 0..20 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let count = rng.random_range(1..4);
            let (mut slots, mut held) = (AdapterSlots::new(count), HashMap::new());
            let (mut wants, mut running, mut loading) = (BTreeMap::new(), BTreeSet::new(), BTreeMap::new());
            for next in 0..2000 {
                if wants.len() < 12 {
                    // Two adapters are popular, and would keep the slots to themselves.
                    let most = if rng.random_bool(0.8) { 2 } else { 9 };
                    wants.insert(next, rng.random_range(0..most));
                    slots.add(next, adapter(wants[&next]));
                }
                for action in slots.assign() {
                    match action {
                        Action::Run(id) => assert!(running.insert(id)),
                        Action::Load(slot, adapter) => {
                            held.remove(&slot);
                            assert!(loading.insert(slot, adapter.id).is_none());
                        }
                    }
                }
                if let Some(slot) = loading.keys().copied().choose(rng).filter(|_| rng.random_bool(0.5)) {
                    held.extend(loading.remove_entry(&slot));
                    running.extend(slots.loaded(slot));
                }
                assert!(running.iter().all(|&id| held.get(&slots.slot_of(id)) == wants.get(&id)), "seed {seed}");
                if let Some(id) = running.iter().copied().choose(rng).filter(|_| rng.random_bool(0.5)) {
                    running.remove(&id);
                    wants.remove(&id);
                    slots.remove(id);
                }
                assert!(wants.keys().all(|id| running.contains(id) || next - id < 200), "seed {seed} starves one");
            }
        }
    }
}
