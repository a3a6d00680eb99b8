//! The loop that feeds a scheduler and carries out what it decides.

use std::{collections::HashMap, time::Instant};

use text_gen_control::Failure;
use text_gen_proto::{Sampling, StepResult};
use tokio::sync::mpsc;

use super::{
    Update,
    connection::{Ranks, shard_failure},
    meter::Meter,
    wire,
};
use crate::scheduler::{BadResult, Event, Request, RequestId, Scheduler};

pub enum Command {
    Submit(Box<(Request, Sampling)>, mpsc::UnboundedSender<Update>),
    Cancel(RequestId),
}

/// What the scheduler has no need to know about a request.
struct Client {
    sampling: Sampling,
    updates: mpsc::UnboundedSender<Update>,
    started: Option<Instant>,
}

pub struct Driver {
    scheduler: Scheduler,
    ranks: Ranks,
    commands: mpsc::UnboundedReceiver<Command>,
    clients: HashMap<RequestId, Client>,
    events: Vec<(RequestId, Event)>,
    meter: Meter,
}

impl Driver {
    pub fn new(scheduler: Scheduler, ranks: Ranks, commands: mpsc::UnboundedReceiver<Command>) -> Self {
        Self { scheduler, ranks, commands, clients: HashMap::new(), events: Vec::new(), meter: Meter::default() }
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
            if self.send_steps() && !self.events.is_empty() {
                // Lets the connection write the step, so that the shards compute while the tokens become text.
                tokio::task::yield_now().await;
            }
            self.meter.report(self.scheduler.load(), self.scheduler.stats());
            self.deliver();
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(submission, updates) => {
                let (request, sampling) = *submission;
                self.clients.insert(request.id, Client { sampling, updates, started: None });
                self.scheduler.add(request);
            }
            Command::Cancel(id) => {
                self.clients.remove(&id);
                self.scheduler.remove(id);
            }
        }
    }

    fn complete(&mut self, result: StepResult) -> Result<(), BadResult> {
        let rows = self.scheduler.awaited().ok_or(BadResult { step_id: result.step_id, fault: "came unasked" })?;
        let device_nanoseconds = result.device_nanoseconds;
        let result = wire::decode_result(result, rows)?;
        self.scheduler.complete(result, &mut self.events)?;
        self.meter.answered(device_nanoseconds);
        Ok(())
    }

    /// Fills the pipeline, and says whether it sent anything.
    fn send_steps(&mut self) -> bool {
        let mut sent = false;
        while let Some(step) = self.scheduler.plan() {
            self.meter.sent(&step);
            self.ranks.send(wire::encode_step(step, |id| {
                let client = self.clients.get_mut(&id).expect("a scheduled request has a client");
                client.started.get_or_insert_with(Instant::now);
                client.sampling.clone()
            }));
            sent = true;
        }
        sent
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
