//! The shard groups, as one place to submit work to. Groups come and go; a submitted job outlives them.
//!
//! `dispatcher` keeps the jobs and hands them to groups. `replica` is one incarnation of a group; `start` begins it.
//! `blame` finds the request that crashes shards, and `health` notices when all do. `masks` pairs steps with the masks
//! that `mask_prefetcher` works out. `adapter_loader` puts adapters where `adapter_slots` says, and `calls` has the
//! shards check adapters and encode images.

mod adapter_loader;
mod adapter_slots;
mod blame;
mod calls;
mod chunked_prefill;
mod connection;
mod dispatcher;
mod health;
mod inputs;
mod mask_prefetcher;
mod masks;
mod outbox;
mod output_handler;
mod replica;
mod start;
mod step_metrics;
mod watchdog;
mod wire;

use std::{io, sync::Arc, thread, time::Instant};

use blame::Denylist;
pub use calls::{CallError, Calls, files_are_late};
use dispatcher::{Command, Dispatcher};
pub use inputs::{Adapter, Inputs, PlacedImage, span_of};
use outbox::{Backlog, Inbox};
use output_handler::OutputHandler;
pub use start::{ReplicaInfo, Vocabulary};
use text_gen_control::{self as control, Cause, Loss, Timeouts, Verdict};
use text_gen_proto::Sampling;
use tokio::sync::mpsc;

use crate::{
    grammar::Guide,
    scheduler::{Event, Request, RequestId},
};

/// One sequence to generate.
pub struct Job {
    pub request: Request,
    pub inputs: Inputs,
    pub sampling: Sampling,
    pub guide: Option<Guide>,
    /// Empty if the request is not traced.
    pub traceparent: String,
}

pub struct Update {
    pub event: Event,
    /// When the request first left the queue.
    pub started: Option<Instant>,
    /// When it happened, however late it is read.
    pub at: Instant,
    /// How many of the request's events came with the same step, as they do when drafts are accepted.
    pub burst: u32,
}

pub enum ReplicaEvent {
    /// The group with this id has run a step, and takes jobs.
    Joined(u32, Arc<ReplicaInfo>),
    Lost(Loss),
    /// On the loss of the group with this id.
    Verdict(u32, Verdict),
    /// Request after request crashes the shards. It comes again with each further crash.
    Broken,
    /// A request has succeeded since.
    Recovered,
}

/// The dispatcher stops when all of these and all job handles are dropped.
#[derive(Clone)]
pub struct ReplicaSet {
    pub calls: Calls,
    commands: mpsc::UnboundedSender<Command>,
    denylist: Arc<Denylist>,
    backlog: Backlog,
}

impl ReplicaSet {
    /// Starts with no group, on a thread of its own, so that no HTTP work delays a step. Call it on the runtime
    /// that will read the job handles.
    pub fn new(
        flags: control::Limits,
        timeouts: Timeouts,
    ) -> io::Result<(Self, mpsc::UnboundedReceiver<ReplicaEvent>)> {
        let ((commands, inbox), (outbox, events)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (denylist, (calls, stuck)) = (Arc::new(Denylist::default()), Calls::new(timeouts.call));
        let starter = start::Starter::new(flags, timeouts);
        let dispatcher = Dispatcher::new(starter, denylist.clone(), calls.clone(), outbox, OutputHandler::spawn());
        thread::Builder::new().name("dispatcher".to_owned()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(dispatcher.run(inbox, stuck)),
                Err(error) => tracing::error!(%error, "No runtime for the dispatcher"),
            }
        })?;
        Ok((Self { calls, commands, denylist, backlog: Backlog::default() }, events))
    }

    /// Starts a group and warms it up, with as many of `adapters` as it can hold. A `ReplicaEvent` tells how that went.
    pub fn join(&self, group: control::Group, vocabulary: Vocabulary, adapters: Vec<Arc<Adapter>>) {
        drop(self.commands.send(Command::Join(group, vocabulary, adapters)));
    }

    /// Says why a group was lost. Until then, the jobs that it had in flight wait.
    pub fn diagnose(&self, group: u32, cause: Cause) {
        drop(self.commands.send(Command::Diagnosis(group, cause)));
    }

    /// No group will come any more: fails every job, open or yet to come, with this reason.
    pub fn abandon(&self, why: String) {
        drop(self.commands.send(Command::Abandon(why)));
    }

    /// Refuses a repeat of a job that has crashed the shards.
    pub fn check_denylist(&self, job: &Job) -> Result<(), String> {
        if self.denylist.contains(&job.request, &job.sampling) { Err(blame::REPEAT.to_owned()) } else { Ok(()) }
    }

    pub fn submit(&self, job: Job) -> JobHandle {
        // Weak, or the dispatcher would keep itself alive.
        let (id, commands) = (job.request.id, self.commands.downgrade());
        let (sender, updates) = self.backlog.channel(move || {
            drop(commands.upgrade().map(|commands| commands.send(Command::Cancel(id))));
        });
        // If the dispatcher has gone, this drops the sender, and the handle reports that.
        drop(self.commands.send(Command::Submit(Box::new(job), sender)));
        JobHandle { id, updates, commands: self.commands.clone() }
    }
}

/// A submitted job. Dropping it cancels the job.
pub struct JobHandle {
    id: RequestId,
    updates: Inbox,
    commands: mpsc::UnboundedSender<Command>,
}

impl JobHandle {
    /// The next update. Not to be called after the last one. Safe to cancel.
    pub async fn next(&mut self) -> Update {
        let gone = || Update {
            event: Event::Failed("the scheduler has stopped".to_owned()),
            started: None,
            at: Instant::now(),
            burst: 1,
        };
        self.updates.next().await.unwrap_or_else(gone)
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        if !self.updates.is_closed() {
            drop(self.commands.send(Command::Cancel(self.id)));
        }
    }
}
