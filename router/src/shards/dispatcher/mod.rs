//! Keeps every open job, hands each to a replica, and hands it on when that replica is lost.

mod recovery;
mod routing;

use std::{
    collections::{BTreeMap, HashMap},
    future::poll_fn,
    iter,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use text_gen_control::{Cause, Failure, Group, Loss, Verdict};
use text_gen_proto::{Sampling, StepResult};
use tokio::{sync::mpsc, time::MissedTickBehavior};

use self::recovery::Lost;
use super::{
    Adapter, Calls, Job, ReplicaEvent, Update,
    blame::{CrashRecord, Denylist},
    health::{self, Health},
    mask_prefetcher::MaskPrefetcher,
    outbox::Outbox,
    output_handler::OutputHandler,
    replica::{Events, Progress, Replica},
    start::{Starter, Vocabulary},
    step_metrics,
    watchdog::TICK,
};
use crate::{
    scheduler::{Event, RequestId},
    speculation::{Drafter, NgramProposer},
};

/// With the index of each one's replica, in order.
type Results = Vec<(usize, Result<StepResult, Failure>)>;

pub enum Command {
    Submit(Box<Job>, Outbox),
    Cancel(RequestId),
    Join(Group, Vocabulary, Vec<Arc<Adapter>>),
    Diagnosis(u32, Cause),
    Abandon(String),
}

/// What a replica has no need to know about a job.
struct Client {
    sampling: Sampling,
    traceparent: String,
    updates: Outbox,
    started: Option<Instant>,
    record: CrashRecord,
    /// It was in flight on a group that is lost, and waits to hear why.
    awaits_diagnosis: bool,
}

pub struct Dispatcher {
    starter: Arc<Starter>,
    denylist: Arc<Denylist>,
    calls: Calls,
    notifications: mpsc::UnboundedSender<ReplicaEvent>,
    output_handler: OutputHandler,
    replicas: Vec<Replica>,
    clients: HashMap<RequestId, Client>,
    /// The sequences that no replica has.
    parked: BTreeMap<RequestId, Progress>,
    events: Events,
    /// By the group's id.
    lost: HashMap<u32, Lost>,
    health: Health,
    /// A request has left since the last crash, before it could be cleared or blamed.
    struck_request_left: bool,
    /// Why no group will come any more.
    abandoned: Option<String>,
}

impl Dispatcher {
    pub fn new(
        starter: Starter,
        denylist: Arc<Denylist>,
        calls: Calls,
        notifications: mpsc::UnboundedSender<ReplicaEvent>,
        output_handler: OutputHandler,
    ) -> Self {
        let (replicas, clients, parked, events, lost, health) = Default::default();
        Self {
            starter: Arc::new(starter),
            denylist,
            calls,
            notifications,
            output_handler,
            replicas,
            clients,
            parked,
            events,
            lost,
            health,
            struck_request_left: false,
            abandoned: None,
        }
    }

    /// Serves until nobody can submit any more. `stuck` tells of the groups that have left a call unanswered.
    pub async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        mut stuck: mpsc::UnboundedReceiver<Loss>,
    ) {
        let mut starts = FuturesUnordered::new();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_busy = self.replicas.iter().any(|replica| !replica.is_idle());
            let mut command = None;
            tokio::select! {
                biased;
                _ = ticks.tick(), if is_busy => self.watch(),
                Some((id, outcome)) = starts.next() => match outcome {
                    Ok((replica, info)) => {
                        self.calls.add(id, Replica::first_rank(&replica));
                        self.replicas.push(replica);
                        self.notify(ReplicaEvent::Joined(id, info));
                    }
                    Err(failure) => self.notify(ReplicaEvent::Lost(Loss { group: id, failure })),
                },
                Some(loss) = stuck.recv() => self.lose_stuck(loss),
                results = poll_fn(|context| poll_replicas(&mut self.replicas, context)) => self.complete(results),
                first = commands.recv() => match first {
                    None => return,
                    first => command = first,
                },
            }
            while let Some(command) = command.take().or_else(|| commands.try_recv().ok()) {
                match command {
                    Command::Submit(job, updates) => self.accept(*job, updates),
                    Command::Cancel(id) => self.forget(id),
                    Command::Diagnosis(group, cause) => {
                        let verdict = self.lost.remove(&group).map(|lost| self.judge(lost, cause));
                        self.notify(ReplicaEvent::Verdict(group, verdict.unwrap_or(Verdict::Unexplained)));
                    }
                    Command::Abandon(why) => self.calls.abandon(self.abandoned.insert(why).clone()),
                    Command::Join(group, vocabulary, adapters) => {
                        let starter = self.starter.clone();
                        let start = async move { (group.id, starter.start(group, vocabulary, &adapters).await) };
                        starts.push(start.boxed_local());
                    }
                }
            }
            self.advance().await;
        }
    }

    async fn advance(&mut self) {
        if let Some(why) = self.abandoned.clone() {
            self.deliver();
            let open: Vec<_> = self.clients.keys().map(|&id| (id, Event::Failed(why.clone()))).collect();
            open.iter().for_each(|(id, _)| self.withdraw(*id));
            self.events = open;
        }
        self.end_quarantines();
        self.route();
        for replica in &mut self.replicas {
            let settings_of = |id| {
                let client = self.clients.get_mut(&id).expect("a scheduled request has a client");
                client.started.get_or_insert_with(Instant::now);
                (client.sampling.clone(), client.traceparent.clone())
            };
            replica.feed(settings_of, &mut self.events).await;
        }
        step_metrics::record_load(self.replicas.iter().map(Replica::load), self.parked.len());
        self.deliver();
    }

    fn accept(&mut self, job: Job, updates: Outbox) {
        let Job { request, inputs, sampling, guide, traceparent } = job;
        let client = Client {
            sampling,
            traceparent,
            updates,
            started: None,
            record: CrashRecord::default(),
            awaits_diagnosis: false,
        };
        self.clients.insert(request.id, client);
        let image_token = inputs.images.first().map(|image| request.tokens[image.positions[0]]);
        let (prefetcher, drafter) =
            (guide.map(MaskPrefetcher::new), Some(Drafter::new(NgramProposer::barring(image_token))));
        self.parked.insert(request.id, Progress { request, inputs, prefetcher, drafter });
    }

    fn forget(&mut self, id: RequestId) {
        if let Some(Client { record, awaits_diagnosis, .. }) = self.clients.remove(&id) {
            self.struck_request_left |= record.is_struck();
            // That is how a stop string ends a request.
            if record.tokens_without_crash() > 0 && !awaits_diagnosis {
                self.note_success();
            }
        }
        self.withdraw(id);
    }

    fn withdraw(&mut self, id: RequestId) {
        self.parked.remove(&id);
        self.replicas.iter_mut().for_each(|replica| drop(replica.remove(id)));
    }

    fn complete(&mut self, results: Results) {
        // Backwards, since a loss moves the replicas after it.
        for (index, result) in results.into_iter().rev() {
            let is_connected = result.is_ok();
            if let Err(failure) = result.and_then(|result| self.replicas[index].complete(result, &mut self.events)) {
                self.lose(index, failure, is_connected);
            }
        }
    }

    fn watch(&mut self) {
        for index in (0..self.replicas.len()).rev() {
            if let Err(failure) = self.replicas[index].tick() {
                self.lose(index, failure, true);
            }
        }
    }

    fn deliver(&mut self) {
        let (mut batch, at) = (Vec::with_capacity(self.events.len()), Instant::now());
        let mut has_success = false;
        let runs = self.events.chunk_by(|(one, _), (other, _)| one == other);
        let bursts: Vec<_> = runs.flat_map(|run| iter::repeat_n(run.len() as u32, run.len())).collect();
        for ((id, event), burst) in self.events.drain(..).zip(bursts) {
            let Some(client) = self.clients.get_mut(&id) else { continue };
            let is_last = event.is_last();
            if matches!(event, Event::Token { .. }) {
                client.record.note_token();
                has_success |= is_last || health::is_proof(&client.record);
            }
            batch.push((client.updates.clone(), Update { event, started: client.started, at, burst }));
            if is_last {
                self.clients.remove(&id);
            }
        }
        if has_success {
            self.note_success();
        }
        self.output_handler.send(batch);
    }

    fn note_success(&mut self) {
        if self.health.note_success() {
            self.notify(ReplicaEvent::Recovered);
        }
    }

    fn notify(&self, event: ReplicaEvent) {
        drop(self.notifications.send(event));
    }
}

/// A result from every replica that has one, so that under load none starves, and they share the work of one iteration.
/// Ready with none if only masks or adapters have come.
fn poll_replicas(replicas: &mut [Replica], context: &mut Context) -> Poll<Results> {
    let ready = replicas.iter_mut().enumerate().filter_map(|(index, replica)| match replica.poll_result(context) {
        Poll::Ready(result) => Some((index, result)),
        Poll::Pending => None,
    });
    let results: Results = ready.collect();
    let is_ready = !results.is_empty() || replicas.iter_mut().any(|replica| replica.poll_work(context).is_ready());
    if is_ready { Poll::Ready(results) } else { Poll::Pending }
}
