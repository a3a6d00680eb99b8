//! Keeps every open job, hands each to a replica, and hands it on when that replica is lost.

use std::{
    collections::{BTreeMap, HashMap},
    future::poll_fn,
    iter, mem,
    ops::Range,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use text_gen_control::{Cause, Failure, Group, Loss, Verdict};
use text_gen_proto::{Sampling, StepResult};
use tokio::{sync::mpsc, time::MissedTickBehavior};

use super::{
    Adapter, Calls, Job, ReplicaEvent, Update,
    blame::{self, CrashRecord, Denylist},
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
    metrics::METRICS,
    scheduler::{Event, PrefixQuery, RequestId},
    speculation::{Drafter, NgramProposer},
};

/// A replica with this many more requests than the least busy one, and half as many again, is clearly busier.
const CLEARLY_MORE: usize = 4;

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

/// A lost group, until the launcher has said why.
struct Lost {
    in_flight: Vec<(RequestId, Range<usize>)>,
    was_quarantine: bool,
    /// A step hung or had a bad result, as opposed to a connection that broke.
    step_failed: bool,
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

    fn lose_stuck(&mut self, Loss { group, failure }: Loss) {
        if let Some(index) = self.replicas.iter().position(|replica| replica.id == group) {
            self.lose(index, failure, false);
        }
    }

    fn lose(&mut self, index: usize, failure: Failure, step_failed: bool) {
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
    fn judge(&mut self, lost: Lost, cause: Cause) -> Verdict {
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
    fn end_quarantines(&mut self) {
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

    /// Suspects go first, to idle replicas. There will be one: the group that they were lost with comes back.
    fn route(&mut self) {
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
