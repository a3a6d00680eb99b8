//! One life of a shard group: its connections, its scheduler, and the thread that joins them.

mod connection;
mod driver;
mod masks;
mod meter;
mod wire;

use std::{thread, time::Instant};

use connection::Ranks;
use driver::{Command, Driver};
use text_gen_control::{self as control, Failure};
use text_gen_proto::{Sampling, StartResponse};
use tokio::sync::{mpsc, oneshot};

use crate::{
    grammar::Guide,
    limits::{self, Limits},
    scheduler::{Event, Request, RequestId, Scheduler},
};

/// A group that has started. It stops when this and all its tickets are dropped.
pub struct Group {
    pub ranks: usize,
    pub facts: StartResponse,
    pub limits: Limits,
    commands: mpsc::UnboundedSender<Command>,
}

/// One sequence to generate.
pub struct Job {
    pub request: Request,
    pub sampling: Sampling,
    pub guide: Option<Guide>,
    /// Empty if the request is not traced.
    pub traceparent: String,
}

/// Yields the reason if the group breaks.
pub type Obituary = oneshot::Receiver<Failure>;

pub struct Update {
    pub event: Event,
    /// When the request first left the queue.
    pub started: Option<Instant>,
    /// When it happened, however late it is read.
    pub at: Instant,
}

/// A submitted request. Dropping it cancels the request.
pub struct Ticket {
    id: RequestId,
    /// Never blocks the group, and holds `max_new_tokens` entries at most however slowly it is read.
    updates: mpsc::UnboundedReceiver<Update>,
    commands: mpsc::UnboundedSender<Command>,
}

impl Group {
    /// Starts the shards on a thread of their own, so that no HTTP work delays a step.
    pub async fn start(
        group: control::Group,
        flags: control::Limits,
        tokenizer_size: u32,
    ) -> Result<(Self, Obituary), Failure> {
        let (started, start) = oneshot::channel();
        let (died, obituary) = oneshot::channel();
        let name = format!("group-{}", group.id);
        let life = async move {
            match connect(&group, &flags, tokenizer_size).await {
                Err(failure) => drop(started.send(Err(failure))),
                Ok((handle, driver)) => {
                    drop(started.send(Ok(handle)));
                    if let Err(failure) = driver.run().await {
                        drop(died.send(failure));
                    }
                }
            }
        };
        let no_thread = |why: String| Failure {
            what: "The router could not start its scheduler".to_owned(),
            why,
            remedy: "Check the limits on threads and open files (ulimit -u, ulimit -n).".to_owned(),
        };
        thread::Builder::new()
            .name(name)
            .spawn(move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(life),
                Err(error) => tracing::error!(%error, "No runtime for the scheduler"),
            })
            .map_err(|error| no_thread(error.to_string()))?;
        Ok((start.await.map_err(|_| no_thread("Its thread ended early.".to_owned()))??, obituary))
    }

    pub fn submit(&self, job: Job) -> Ticket {
        let (sender, updates) = mpsc::unbounded_channel();
        let id = job.request.id;
        // If the group has gone, this drops the sender, and the ticket reports that.
        drop(self.commands.send(Command::Submit(Box::new(job), sender)));
        Ticket { id, updates, commands: self.commands.clone() }
    }
}

async fn connect(
    group: &control::Group,
    flags: &control::Limits,
    tokenizer_size: u32,
) -> Result<(Group, Driver), Failure> {
    let (ranks, facts) = Ranks::start(&group.addresses, limits::start_request(flags, tokenizer_size)).await?;
    let limits = Limits::resolve(flags, &facts)?;
    let (commands, inbox) = mpsc::unbounded_channel();
    let driver = Driver::new(Scheduler::new(limits.scheduler_config(&facts)), ranks, inbox);
    Ok((Group { ranks: group.addresses.len(), facts, limits, commands }, driver))
}

impl Ticket {
    /// The next update. Not to be called after the last one. Safe to cancel.
    pub async fn next(&mut self) -> Update {
        let gone =
            || Update { event: Event::Failed("the shards have stopped".to_owned()), started: None, at: Instant::now() };
        self.updates.recv().await.unwrap_or_else(gone)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.updates.is_closed() {
            drop(self.commands.send(Command::Cancel(self.id)));
        }
    }
}
