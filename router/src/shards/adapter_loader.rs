//! Loads adapters into a replica's slots beside its steps, and holds back the sequences that wait for that.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use text_gen_control as control;
use text_gen_proto::LoadAdapterRequest;
use tokio::{task::JoinSet, time::timeout};

use super::{
    adapter_slots::{Action, AdapterSlots},
    calls::files_are_late,
    connection::{Client, LOSS_DELAY, describe, is_broken},
    inputs::Adapter,
};
use crate::{metrics::METRICS, scheduler::RequestId};

/// `T` is what is held for a sequence.
pub struct AdapterLoader<T> {
    pub slots: AdapterSlots,
    ranks: Vec<Client>,
    /// For one load.
    limit: Duration,
    held: HashMap<RequestId, T>,
    loads: JoinSet<(u32, Result<(), String>)>,
    finished: Vec<(u32, Result<(), String>)>,
}

impl<T> AdapterLoader<T> {
    pub fn new(slots: u32, ranks: Vec<Client>, limit: Duration) -> Self {
        let (held, loads, finished) = Default::default();
        Self { slots: AdapterSlots::new(slots), ranks, limit, held, loads, finished }
    }

    /// Fills a slot before any request comes.
    pub async fn preload(&mut self, slot: u32, adapter: &Adapter) -> Result<(), String> {
        load(&self.ranks, slot, adapter, self.limit).await.inspect(|()| self.slots.fill(slot, adapter))
    }

    pub fn hold(&mut self, id: RequestId, adapter: Arc<Adapter>, sequence: T) {
        self.slots.add(id, adapter);
        self.held.insert(id, sequence);
    }

    /// Frees the sequence's slot, and returns the sequence if it was still held.
    pub fn remove(&mut self, id: RequestId) -> Option<T> {
        self.slots.remove(id);
        self.held.remove(&id)
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// Ready when a load has given `release` something to do.
    pub fn poll(&mut self, context: &mut Context) -> Poll<()> {
        while let Poll::Ready(Some(outcome)) = self.loads.poll_join_next(context) {
            self.finished.push(outcome.expect("a load does not panic"));
        }
        if self.finished.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Starts the loads that can start. Returns the sequences that can run, and why others never will.
    pub fn release(&mut self) -> Vec<(RequestId, Result<T, String>)> {
        // A busy dispatcher may never get to `poll`.
        while let Some(outcome) = self.loads.try_join_next() {
            self.finished.push(outcome.expect("a load does not panic"));
        }
        let (mut ready, mut released) = (Vec::new(), Vec::new());
        for (slot, outcome) in std::mem::take(&mut self.finished) {
            let Err(why) = outcome else {
                ready.extend(self.slots.loaded(slot));
                continue;
            };
            for id in self.slots.failed(slot) {
                self.remove(id);
                released.push((id, Err(why.clone())));
            }
        }
        for action in self.slots.assign() {
            match action {
                Action::Run(id) => ready.push(id),
                Action::Load(slot, adapter) => {
                    let (ranks, limit) = (self.ranks.clone(), self.limit);
                    self.loads.spawn(async move { (slot, load(&ranks, slot, &adapter, limit).await) });
                }
            }
        }
        released.extend(ready.into_iter().filter_map(|id| Some((id, Ok(self.held.remove(&id)?)))));
        released
    }

    /// The sequences that are held, and for each whether its adapter was being loaded.
    pub fn into_held(self) -> impl Iterator<Item = (T, bool)> {
        self.held.into_iter().map(move |(id, sequence)| (sequence, self.slots.slot_of(id) != 0))
    }
}

/// Waits for every rank even after one has refused, so that no late load overwrites the slot's next adapter. A rank
/// leaves the slot alone once its call is cancelled.
///
/// A load that is late restarts nothing: its file system would hang the new shards too, and other requests need them.
async fn load(ranks: &[Client], slot: u32, Adapter { files, .. }: &Adapter, limit: Duration) -> Result<(), String> {
    let request = LoadAdapterRequest { slot, source: files.source.clone(), fingerprint: files.fingerprint.clone() };
    let (began, request) = (Instant::now(), &request);
    let calls = ranks.iter().cloned().map(|mut rank| async move { rank.load_adapter(request.clone()).await });
    let Ok(answers) = timeout(limit, join_all(calls)).await else {
        return Err(failed(files, &files_are_late(limit)));
    };
    let failures: Vec<_> = answers.into_iter().filter_map(Result::err).collect();
    let Some(failure) = failures.first() else {
        METRICS.adapter_load_duration.observe(began.elapsed().as_secs_f64());
        return Ok(());
    };
    if failures.iter().any(is_broken) {
        // The replica is about to be lost, which ends this task and hands its sequences on.
        tokio::time::sleep(LOSS_DELAY).await;
    }
    Err(failed(files, &describe(failure)))
}

/// Where the adapter's files are is the operator's business, so only the log says it.
fn failed(control::Adapter { name, source, .. }: &control::Adapter, why: &str) -> String {
    METRICS.adapter_load_failures.inc();
    tracing::warn!(name, source, why, "Could not load an adapter");
    format!("the adapter {name:?} cannot be loaded: {}", why.replace(source, name))
}
