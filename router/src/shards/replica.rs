//! One incarnation of a shard group: feeds its scheduler, and carries out what that decides.

use std::{
    collections::HashMap,
    ops::Range,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use text_gen_control::Failure;
use text_gen_proto::{Sampling, StepResult};

use super::{
    Inputs,
    adapter_loader::AdapterLoader,
    chunked_prefill::{ChunkSizer, Chunks},
    connection::{Client, Ranks, shard_failure},
    mask_prefetcher::MaskPrefetcher,
    masks::Masker,
    step_metrics::StepMetrics,
    watchdog::Watchdog,
    wire,
};
use crate::{
    scheduler::{BadResult, Event, Load, Request, RequestId, Row, Scheduler},
    speculation::{Drafter, Speculator, Timing},
};

pub type Events = Vec<(RequestId, Event)>;

/// All the progress of a sequence. Any replica can go on from it.
pub struct Progress {
    pub request: Request,
    pub inputs: Inputs,
    pub prefetcher: Option<MaskPrefetcher>,
    /// Unset for a sequence that is to get no drafts.
    pub drafter: Option<Drafter>,
}

pub struct Replica {
    /// The group's.
    pub id: u32,
    pub scheduler: Scheduler,
    /// Requests suspected of crashing the shards. They run alone on this replica until they are cleared.
    pub quarantine: Option<Vec<RequestId>>,
    /// The scheduler gets a sequence only once its adapter is loaded.
    pub adapters: AdapterLoader<Progress>,
    /// Of the scheduler's sequences that have any.
    inputs: HashMap<RequestId, Inputs>,
    ranks: Ranks,
    masker: Masker,
    metrics: StepMetrics,
    watchdog: Watchdog,
    chunk_sizer: ChunkSizer,
    speculator: Speculator,
    /// When the oldest step in flight was sent, if the shards had no other to work on meanwhile.
    sent_to_idle_shards: Option<Instant>,
}

impl Replica {
    pub fn new(
        id: u32,
        scheduler: Scheduler,
        ranks: Ranks,
        adapters: AdapterLoader<Progress>,
        watchdog: Watchdog,
        chunk_sizer: ChunkSizer,
        speculator: Speculator,
    ) -> Self {
        let (quarantine, inputs, masker, metrics, sent_to_idle_shards) = Default::default();
        Self {
            id,
            scheduler,
            quarantine,
            adapters,
            inputs,
            ranks,
            masker,
            metrics,
            watchdog,
            chunk_sizer,
            speculator,
            sent_to_idle_shards,
        }
    }

    pub fn first_rank(&self) -> Client {
        self.ranks.clients[0].clone()
    }

    pub fn add(&mut self, progress: Progress) {
        match progress.inputs.adapter.clone() {
            Some(adapter) => self.adapters.hold(progress.request.id, adapter, progress),
            None => self.schedule(progress),
        }
    }

    fn schedule(&mut self, Progress { request, inputs, prefetcher, drafter }: Progress) {
        if inputs.adapter.is_some() || !inputs.images.is_empty() {
            self.inputs.insert(request.id, inputs);
        }
        if let Some(drafter) = drafter {
            self.speculator.insert(request.id, drafter);
        }
        if let Some(prefetcher) = prefetcher {
            self.masker.insert(request.id, prefetcher);
        }
        self.scheduler.add(request);
    }

    /// It may come back to this replica only once its steps in flight have returned.
    pub fn remove(&mut self, id: RequestId) -> Option<Progress> {
        let (prefetcher, drafter) = (self.masker.remove(id), self.speculator.remove(id));
        let (held, inputs) = (self.adapters.remove(id), self.inputs.remove(&id).unwrap_or_default());
        held.or_else(|| Some(Progress { request: self.scheduler.remove(id)?, inputs, prefetcher, drafter }))
    }

    pub fn open_requests(&self) -> usize {
        self.scheduler.open_requests() + self.adapters.held()
    }

    pub fn load(&self) -> Load {
        let load = self.scheduler.load();
        Load { waiting: load.waiting + self.adapters.held(), ..load }
    }

    pub fn is_idle(&self) -> bool {
        self.open_requests() == 0 && self.scheduler.steps_in_flight() == 0
    }

    pub fn poll_result(&mut self, context: &mut Context) -> Poll<Result<StepResult, Failure>> {
        self.ranks.poll_receive(context)
    }

    /// Ready when masks or adapters have given `feed` something to do.
    pub fn poll_work(&mut self, context: &mut Context) -> Poll<()> {
        if self.masker.poll(context).is_ready() { Poll::Ready(()) } else { self.adapters.poll(context) }
    }

    pub fn complete(&mut self, result: StepResult, events: &mut Events) -> Result<(), Failure> {
        let (began, device_time) = (Instant::now(), Duration::from_nanos(result.device_nanoseconds));
        let idle = self.sent_to_idle_shards.take().map(|sent| (began - sent).saturating_sub(device_time));
        let rows: Vec<Row> = self.scheduler.awaited().unwrap_or_default().to_vec();
        let lookaheads = Duration::from_nanos(result.lookahead_nanoseconds);
        let timing = Timing { rows: device_time.saturating_sub(lookaheads), lookaheads, idle };
        let proposals = wire::decode_proposals(&result, &rows);
        self.metrics.proposed(proposals.values().map(|proposal| proposal.len()).sum());
        let unasked = BadResult { step_id: result.step_id, fault: "came unasked" };
        let result = self.scheduler.awaited().ok_or(unasked).and_then(|rows| wire::decode_result(result, rows));
        let earlier = events.len();
        let outcome = result.and_then(|result| self.scheduler.complete(result, events));
        // Also after an error: the rows before it count.
        for own in events[earlier..].chunk_by(|(one, _), (other, _)| one == other) {
            let (id, last) = &own[own.len() - 1];
            if last.is_last() {
                self.remove(*id);
            }
            self.masker.observe(*id, own.iter().map(|(_, event)| event));
        }
        outcome.map_err(|error| {
            shard_failure("Shard 0 broke the protocol".to_owned(), format!("Stopped because {error}."))
        })?;
        self.adapters.slots.step_answered();
        self.watchdog.answered(device_time);
        self.masker.answered(timing.rows);
        self.speculator.observe(&rows, proposals, timing, &self.scheduler, |id| self.masker.allows_drafts(id));
        // A step that drafts have made longer is no measure of how long a stream waits for a decode.
        if rows.iter().any(|row| row.is_prefill()) || rows.iter().all(|row| row.num_drafts == 0) {
            self.chunk_sizer.observe(Chunks::of(&rows), timing.rows);
        }
        self.scheduler.limit_chunks(self.chunk_sizer.limits());
        self.metrics.answered(device_time, began.elapsed());
        Ok(())
    }

    /// Fills the pipeline, which holds one step while drafts pay. No step overtakes the masks of the one before.
    pub async fn feed(&mut self, mut settings_of: impl FnMut(RequestId) -> (Sampling, String), events: &mut Events) {
        loop {
            // A busy dispatcher may never get to `poll_work`. It does before it sleeps, so this needs no waker.
            let _ = self.masker.poll(&mut Context::from_waker(Waker::noop()));
            if let Some((masks, dead_ends)) = self.masker.take_pending() {
                self.ranks.send_masks(masks);
                for (id, why) in dead_ends {
                    self.remove(id);
                    events.push((id, Event::Failed(why)));
                }
            }
            for (id, outcome) in self.adapters.release() {
                match outcome {
                    Ok(progress) => self.schedule(progress),
                    Err(why) => events.push((id, Event::Failed(why))),
                }
            }
            let is_busy = self.scheduler.steps_in_flight() > 0;
            let step = if self.masker.has_pending() || is_busy && self.speculator.is_drafting() {
                None
            } else {
                self.scheduler.plan(
                    |id| self.masker.holds_back(id),
                    |request, _| self.speculator.drafts(request.id),
                    |id| self.speculator.lookahead_length(id),
                )
            };
            let Some(step) = step else { return self.metrics.count(self.scheduler.stats()) };
            if !is_busy {
                self.sent_to_idle_shards = Some(Instant::now());
            }
            self.metrics.sent(&step);
            self.masker.sent(&step);
            self.adapters.slots.step_sent();
            self.watchdog.sent(step.rows.iter().map(|row| row.count).sum());
            let (is_masked, lookahead_of) = (|id| self.masker.constrains(id), |id| self.speculator.lookahead(id));
            let inputs_of = |id| self.inputs.get(&id).map(|inputs| (inputs, self.adapters.slots.slot_of(id)));
            let step = wire::encode_step(step, &mut settings_of, inputs_of, is_masked, lookahead_of);
            self.ranks.send(step);
            // Lets the connection write the step, so that the shards compute while the rest is done.
            tokio::task::yield_now().await;
        }
    }

    pub fn tick(&mut self) -> Result<(), Failure> {
        let Some(timeout) = self.watchdog.tick() else { return Ok(()) };
        Err(Failure {
            what: "The shards are stuck".to_owned(),
            why: format!("a step has had no answer for {} s", timeout.as_secs()),
            remedy: "If they are only slow, raise --step-timeout or lower --max-batch-prefill-tokens".to_owned(),
        })
    }

    /// The sequences that were open, each with its positions in the steps that are now lost.
    ///
    /// The load of an adapter can crash shards too, so those that waited for one count as in flight at the start.
    pub fn into_progress(self) -> impl Iterator<Item = (Progress, Option<Range<usize>>)> {
        let Self { scheduler, adapters, mut inputs, mut masker, metrics, mut speculator, .. } = self;
        metrics.close();
        let scheduled = scheduler.into_requests().map(move |(request, positions)| {
            let (prefetcher, drafter) = (masker.remove(request.id), speculator.remove(request.id));
            let inputs = inputs.remove(&request.id).unwrap_or_default();
            (Progress { request, inputs, prefetcher, drafter }, positions)
        });
        scheduled.chain(adapters.into_held().map(|(progress, was_loading)| (progress, was_loading.then_some(0..0))))
    }
}
