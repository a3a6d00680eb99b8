//! The loop that feeds a scheduler and carries out what it decides.

use std::{collections::HashMap, time::Instant};

use text_gen_control::Failure;
use text_gen_proto::{Sampling, StepResult};
use tokio::sync::mpsc;

use super::{
    Job, Update,
    connection::{Ranks, shard_failure},
    masks::Masker,
    meter::Meter,
    wire,
};
use crate::scheduler::{BadResult, Event, RequestId, Scheduler};

pub enum Command {
    Submit(Box<Job>, mpsc::UnboundedSender<Update>),
    Cancel(RequestId),
}

/// What the scheduler has no need to know about a request.
struct Client {
    sampling: Sampling,
    traceparent: String,
    updates: mpsc::UnboundedSender<Update>,
    started: Option<Instant>,
}

pub struct Driver {
    scheduler: Scheduler,
    ranks: Ranks,
    commands: mpsc::UnboundedReceiver<Command>,
    clients: HashMap<RequestId, Client>,
    events: Vec<(RequestId, Event)>,
    masker: Masker,
    meter: Meter,
}

impl Driver {
    pub fn new(scheduler: Scheduler, ranks: Ranks, commands: mpsc::UnboundedReceiver<Command>) -> Self {
        Self {
            scheduler,
            ranks,
            commands,
            clients: HashMap::new(),
            events: Vec::new(),
            masker: Masker::default(),
            meter: Meter::default(),
        }
    }

    /// Serves until nobody can submit any more, or until the group breaks, which fails every open request.
    pub async fn run(mut self) -> Result<(), Failure> {
        let outcome = self.serve().await;
        let stats = self.scheduler.stats();
        self.meter.close(stats);
        tracing::debug!(?stats, "A shard group has stopped");
        if let Err(failure) = &outcome {
            self.deliver();
            let event = Event::Failed(format!("{}. {}", failure.what, failure.why));
            for request in self.scheduler.into_requests() {
                self.clients[&request.id].send(event.clone());
            }
        }
        outcome
    }

    async fn serve(&mut self) -> Result<(), Failure> {
        loop {
            tokio::select! {
                biased;
                result = self.ranks.receive() => self.complete(result?).map_err(|error| {
                    shard_failure("Shard 0 broke the protocol".to_owned(), format!("Stopped because {error}."))
                })?,
                command = self.commands.recv() => match command {
                    Some(command) => self.obey(command),
                    None => return Ok(()),
                },
            }
            while let Ok(command) = self.commands.try_recv() {
                self.obey(command);
            }
            self.feed().await;
            self.meter.report(self.scheduler.load(), self.scheduler.stats());
            self.deliver();
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(submission, updates) => {
                let Job { request, sampling, guide, traceparent } = *submission;
                self.clients.insert(request.id, Client { sampling, traceparent, updates, started: None });
                if let Some(guide) = guide {
                    self.masker.insert(request.id, guide);
                }
                self.scheduler.add(request);
            }
            Command::Cancel(id) => {
                self.clients.remove(&id);
                self.masker.remove(id);
                self.scheduler.remove(id);
            }
        }
    }

    fn complete(&mut self, result: StepResult) -> Result<(), BadResult> {
        let rows = self.scheduler.awaited().ok_or(BadResult { step_id: result.step_id, fault: "came unasked" })?;
        let (began, device_nanoseconds) = (Instant::now(), result.device_nanoseconds);
        let result = wire::decode_result(result, rows)?;
        self.scheduler.complete(result, &mut self.events)?;
        self.events.iter().for_each(|(id, event)| self.masker.observe(*id, event));
        self.meter.answered(device_nanoseconds, began.elapsed());
        Ok(())
    }

    /// Fills the pipeline. A step's masks depend on the tokens of the step before, and no later step overtakes them.
    async fn feed(&mut self) {
        loop {
            if self.scheduler.steps_in_flight() == 1
                && let Some((masks, dead_ends)) = self.masker.settle()
            {
                self.ranks.send_masks(masks);
                for (id, why) in dead_ends {
                    self.masker.remove(id);
                    self.scheduler.remove(id);
                    self.events.push((id, Event::Failed(why)));
                }
            }
            if self.masker.owes() {
                return;
            }
            let Some(step) = self.scheduler.plan() else { return };
            self.meter.sent(&step);
            self.masker.sent(&step);
            let settings_of = |id| {
                let client = self.clients.get_mut(&id).expect("a scheduled request has a client");
                client.started.get_or_insert_with(Instant::now);
                (client.sampling.clone(), client.traceparent.clone())
            };
            self.ranks.send(wire::encode_step(step, settings_of, |id| self.masker.constrains(id)));
            // Lets the connection write the step, so that the shards compute while masks and text are worked out.
            tokio::task::yield_now().await;
        }
    }

    fn deliver(&mut self) {
        for (id, event) in self.events.drain(..) {
            let is_last = event.is_last();
            if let Some(client) = self.clients.get(&id) {
                client.send(event);
            }
            if is_last {
                self.clients.remove(&id);
            }
        }
    }
}

impl Client {
    fn send(&self, event: Event) {
        // If the reader has gone, its cancel is on the way.
        drop(self.updates.send(Update { event, started: self.started, at: Instant::now() }));
    }
}
