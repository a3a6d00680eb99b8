//! Takes back the sequences of a lost replica, and holds the crash against those that can have caused it.

use std::{mem, ops::Range};

use text_gen_control::{Cause, Failure, Loss, Verdict};

use super::Dispatcher;
use crate::{
    metrics::METRICS,
    scheduler::{Event, RequestId},
    shards::{ReplicaEvent, blame},
};

/// A lost group, until the launcher has said why.
pub(super) struct Lost {
    in_flight: Vec<(RequestId, Range<usize>)>,
    was_quarantine: bool,
    /// A step hung or had a bad result, as opposed to a connection that broke.
    step_failed: bool,
}

impl Dispatcher {
    pub(super) fn lose_stuck(&mut self, Loss { group, failure }: Loss) {
        if let Some(index) = self.replicas.iter().position(|replica| replica.id == group) {
            self.lose(index, failure, false);
        }
    }

    pub(super) fn lose(&mut self, index: usize, failure: Failure, step_failed: bool) {
        // So that the records are those of all the tokens before the crash.
        self.deliver();
        let replica = self.replicas.remove(index);
        let group = replica.id;
        self.calls.remove(group);
        let mut lost = Lost { in_flight: Vec::new(), was_quarantine: replica.quarantine.is_some(), step_failed };
        for (progress, positions) in replica.into_progress() {
            let id = progress.request.id;
            let client = self.clients.get_mut(&id).expect("open work has a client");
            client.awaits_diagnosis = positions.is_some();
            lost.in_flight.extend(positions.map(|positions| (id, positions)));
            METRICS.replays.inc_by(client.started.is_some().into());
            self.parked.insert(id, progress);
        }
        self.lost.insert(group, lost);
        self.notify(ReplicaEvent::Lost(Loss { group, failure }));
    }

    /// Holds a loss against the requests that were in flight, if one of them can have caused it.
    pub(super) fn judge(&mut self, lost: Lost, cause: Cause) -> Verdict {
        let is_crash = cause == Cause::Crash || (cause == Cause::Unknown && lost.step_failed);
        let counts = is_crash && !lost.in_flight.is_empty();
        let ran_alone = lost.was_quarantine && lost.in_flight.len() == 1;
        // Otherwise a client that gives up on each of its fatal requests would use up the restarts.
        let is_explained = counts && (mem::take(&mut self.struck_request_left) || lost.was_quarantine);
        let mut verdict = if is_explained { Verdict::Suspected } else { Verdict::Unexplained };
        for (id, positions) in lost.in_flight {
            let Some(client) = self.clients.get_mut(&id) else {
                self.struck_request_left |= is_crash;
                continue;
            };
            client.awaits_diagnosis = false;
            let Some(progress) = self.parked.get_mut(&id).filter(|_| is_crash) else { continue };
            // A draft may have caused the crash, and the replay has to show whether the request's own tokens do.
            progress.drafter = None;
            let drafts = positions.end.saturating_sub(progress.request.tokens.len() + 1);
            let own = client.record.strike(positions, drafts as u32, ran_alone);
            verdict = verdict.max(own);
            if own == Verdict::Blamed {
                self.blame(id);
            }
        }
        if counts && self.health.note_crash(verdict) {
            self.notify(ReplicaEvent::Broken);
        }
        verdict
    }

    /// Fails a request and its repeats.
    fn blame(&mut self, id: RequestId) {
        let Some(progress) = self.parked.remove(&id) else { return };
        METRICS.blamed.inc();
        self.denylist.add(&progress.request, &self.clients[&id].sampling);
        self.events.push((id, Event::Failed(blame::BLAMED.to_owned())));
        self.parked.retain(|&id, progress| {
            let is_repeat = self.denylist.contains(&progress.request, &self.clients[&id].sampling);
            self.events.extend(is_repeat.then(|| (id, Event::Failed(blame::REPEAT.to_owned()))));
            !is_repeat
        });
        self.clients.values_mut().for_each(|client| client.record.give_benefit_of_doubt());
    }

    /// Takes cleared suspects out, to make way for the next. Their replica is free once its steps have returned.
    pub(super) fn end_quarantines(&mut self) {
        for replica in &mut self.replicas {
            let Some(mut suspects) = replica.quarantine.take() else { continue };
            let is_cleared = |id: &mut _| self.clients.get(id).is_some_and(|client| !client.record.is_suspect());
            for id in suspects.extract_if(.., is_cleared) {
                self.health.note_cleared_suspect();
                self.parked.extend(replica.remove(id).map(|progress| (id, progress)));
            }
            replica.quarantine = (!replica.is_idle()).then_some(suspects);
        }
    }
}
