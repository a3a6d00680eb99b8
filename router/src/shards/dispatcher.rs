//! Keeps every open job, hands each to a replica, and hands it on when that replica is lost.

use std::{
    collections::{BTreeMap, HashMap},
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use text_gen_control::{Failure, Group, Loss, Verdict};
use text_gen_proto::{Sampling, StepResult};
use tokio::{sync::mpsc, time::MissedTickBehavior};

use super::{
    Job, News, Update,
    blame::{self, Culprits, Record},
    courier::Courier,
    lookahead::Lookahead,
    meter,
    replica::{Events, Replica, Work},
    start::{Starter, Vocabulary},
    watchdog::TICK,
};
use crate::{
    metrics::METRICS,
    scheduler::{Event, Probe, Request, RequestId},
};

/// A replica with this many more requests than the least busy one, and half as many again, is clearly busier.
const CLEARLY_MORE: usize = 4;

/// With the index of each one's replica, in order.
type Results = Vec<(usize, Result<StepResult, Failure>)>;

pub enum Command {
    Submit(Box<Job>, mpsc::UnboundedSender<Update>),
    Cancel(RequestId),
    Join(Group, Vocabulary),
    Abandon(String),
}

/// What a replica has no need to know about a job.
struct Client {
    sampling: Sampling,
    traceparent: String,
    updates: mpsc::UnboundedSender<Update>,
    started: Option<Instant>,
    record: Record,
}

pub struct Dispatcher {
    starter: Arc<Starter>,
    culprits: Arc<Culprits>,
    news: mpsc::UnboundedSender<News>,
    courier: Courier,
    replicas: Vec<Replica>,
    clients: HashMap<RequestId, Client>,
    /// The work that no replica has.
    parked: BTreeMap<RequestId, Work>,
    events: Events,
    /// Why no group will come any more.
    abandoned: Option<String>,
}

impl Dispatcher {
    pub fn new(starter: Starter, culprits: Arc<Culprits>, news: mpsc::UnboundedSender<News>, courier: Courier) -> Self {
        let (replicas, clients, parked, events) = Default::default();
        Self { starter: Arc::new(starter), culprits, news, courier, replicas, clients, parked, events, abandoned: None }
    }

    /// Serves until nobody can submit any more.
    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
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
                    Ok((replica, profile)) => {
                        self.replicas.push(replica);
                        self.tell(News::Joined(id, profile));
                    }
                    Err(failure) => self.tell(News::Lost(Loss { group: id, failure, verdict: Verdict::Unexplained })),
                },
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
                    Command::Abandon(why) => self.abandoned = Some(why),
                    Command::Join(group, vocabulary) => {
                        let starter = self.starter.clone();
                        starts.push(async move { (group.id, starter.start(group, vocabulary).await) }.boxed_local());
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
        self.end_trials();
        self.place();
        for replica in &mut self.replicas {
            let settings_of = |id| {
                let client = self.clients.get_mut(&id).expect("a scheduled request has a client");
                client.started.get_or_insert_with(Instant::now);
                (client.sampling.clone(), client.traceparent.clone())
            };
            replica.feed(settings_of, &mut self.events).await;
        }
        meter::show_load(self.replicas.iter().map(|replica| replica.scheduler.load()), self.parked.len());
        self.deliver();
    }

    fn accept(&mut self, job: Job, updates: mpsc::UnboundedSender<Update>) {
        let Job { request, sampling, guide, traceparent } = job;
        let client = Client { sampling, traceparent, updates, started: None, record: Record::default() };
        self.clients.insert(request.id, client);
        self.parked.insert(request.id, Work { request, lookahead: guide.map(Lookahead::new) });
    }

    fn forget(&mut self, id: RequestId) {
        self.clients.remove(&id);
        self.withdraw(id);
    }

    fn withdraw(&mut self, id: RequestId) {
        self.parked.remove(&id);
        self.replicas.iter_mut().for_each(|replica| drop(replica.remove(id)));
    }

    fn complete(&mut self, results: Results) {
        // Backwards, since a loss moves the replicas after it.
        for (index, result) in results.into_iter().rev() {
            if let Err(failure) = result.and_then(|result| self.replicas[index].complete(result, &mut self.events)) {
                self.lose(index, failure);
            }
        }
    }

    fn watch(&mut self) {
        for index in (0..self.replicas.len()).rev() {
            if let Err(failure) = self.replicas[index].tick() {
                self.lose(index, failure);
            }
        }
    }

    fn lose(&mut self, index: usize, failure: Failure) {
        // So that the records are those of all the tokens before the crash.
        self.deliver();
        let replica = self.replicas.remove(index);
        let (group, trial, mut verdict) = (replica.id, replica.trial, Verdict::Unexplained);
        for (work, was_in_flight) in replica.dissolve() {
            let (id, request) = (work.request.id, &work.request);
            let client = self.clients.get_mut(&id).expect("open work has a client");
            let own = if was_in_flight { client.record.strike(trial == Some(id)) } else { Verdict::Unexplained };
            verdict = verdict.max(own);
            if own == Verdict::Blamed {
                METRICS.blamed.inc();
                self.culprits.add(request, &client.sampling);
                self.events.push((id, Event::Failed(blame::BLAMED.to_owned())));
            } else {
                METRICS.replays.inc_by(client.started.is_some().into());
                self.parked.insert(id, work);
            }
        }
        if verdict == Verdict::Blamed {
            self.parked.retain(|&id, work| {
                let is_repeat = self.culprits.holds(&work.request, &self.clients[&id].sampling);
                self.events.extend(is_repeat.then(|| (id, Event::Failed(blame::REPEAT.to_owned()))));
                !is_repeat
            });
        }
        self.tell(News::Lost(Loss { group, failure, verdict }));
    }

    /// Takes a cleared suspect out, to make way for the next. Its replica is free once its steps have returned.
    fn end_trials(&mut self) {
        for replica in &mut self.replicas {
            let Some(id) = replica.trial else { continue };
            if self.clients.get(&id).is_some_and(|client| !client.record.is_suspect()) {
                self.parked.extend(replica.remove(id).map(|work| (id, work)));
            }
            if replica.is_idle() {
                replica.trial = None;
            }
        }
    }

    /// Suspects go first, each to an idle replica. There will be one: the group that they were lost with comes back.
    fn place(&mut self) {
        if self.replicas.iter().all(|replica| replica.trial.is_some()) {
            return;
        }
        let parked = mem::take(&mut self.parked).into_iter();
        let (suspects, others): (Vec<_>, Vec<_>) = parked.partition(|(id, _)| self.clients[id].record.is_suspect());
        for (id, work) in suspects {
            match self.replicas.iter_mut().find(|replica| replica.is_idle()) {
                Some(replica) => {
                    replica.trial = Some(id);
                    replica.add(work);
                }
                None => drop(self.parked.insert(id, work)),
            }
        }
        for (id, work) in others {
            match choose(&mut self.replicas, &work.request) {
                Some(replica) => replica.add(work),
                None => drop(self.parked.insert(id, work)),
            }
        }
    }

    fn deliver(&mut self) {
        let (mut batch, at) = (Vec::with_capacity(self.events.len()), Instant::now());
        for (id, event) in self.events.drain(..) {
            let Some(client) = self.clients.get_mut(&id) else { continue };
            let is_last = event.is_last();
            if matches!(event, Event::Token { .. }) {
                client.record.note_token();
            }
            batch.push((client.updates.clone(), Update { event, started: client.started, at }));
            if is_last {
                self.clients.remove(&id);
            }
        }
        self.courier.carry(batch);
    }

    fn tell(&self, news: News) {
        drop(self.news.send(news));
    }
}

/// A result from every replica that has one, so that under load none starves, and they share the work of a turn.
/// Ready with none if only masks have come.
fn poll_replicas(replicas: &mut [Replica], context: &mut Context) -> Poll<Results> {
    let ready = replicas.iter_mut().enumerate().filter_map(|(index, replica)| match replica.poll_result(context) {
        Poll::Ready(result) => Some((index, result)),
        Poll::Pending => None,
    });
    let results: Results = ready.collect();
    let has_news = !results.is_empty() || replicas.iter_mut().any(|replica| replica.poll_masks(context).is_ready());
    if has_news { Poll::Ready(results) } else { Poll::Pending }
}

/// The replica that has the most of the request's prefix, among those that are not clearly busier than the rest.
fn choose<'a>(replicas: &'a mut [Replica], request: &Request) -> Option<&'a mut Replica> {
    let mut open: Vec<_> = replicas.iter_mut().filter(|replica| replica.trial.is_none()).collect();
    let least = open.iter().map(|replica| replica.scheduler.open_requests()).min()?;
    open.retain(|replica| replica.scheduler.open_requests() < least + CLEARLY_MORE.max(least / 2));
    if open.len() == 1 {
        return open.pop();
    }
    let probe = Probe::new(request);
    open.into_iter().min_by_key(|replica| {
        (request.tokens.len() - replica.scheduler.cached_tokens(&probe), replica.scheduler.open_requests())
    })
}
