//! Clients that each ask again as soon as they have their answer, and what a stretch of that costs.

use std::{
    cell::RefCell,
    mem,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::sleep};

use crate::{
    client::{Client, message},
    cpu::CpuTime,
    model::words,
    rig::Rig,
    shard::Tally,
};

const PROMPT_TOKENS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// All streams are at the same position.
    Together,
    /// First answers are cut to different lengths, so that requests come evenly and not in waves.
    Spread,
}

/// What the clients have seen.
#[derive(Default)]
pub struct Seen {
    requests: usize,
    pub tokens: usize,
    /// Reads that brought tokens. Fewer than the tokens means that the router or the clients are behind.
    pub reads: usize,
    /// Between two tokens of an answer.
    pub gaps: Vec<Duration>,
}

pub struct Stretch {
    pub took: Duration,
    pub cpu: CpuTime,
    pub seen: Seen,
    pub tally: Tally,
}

impl Stretch {
    pub fn rate(&self) -> f64 {
        self.seen.tokens as f64 / self.took.as_secs_f64()
    }

    pub fn micros_a_token(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1e6 / self.seen.tokens as f64
    }
}

pub struct Load {
    seen: Rc<RefCell<Seen>>,
    clients: JoinSet<()>,
    /// Last, so that the clients are gone before their router is.
    rig: Rig,
}

impl Load {
    /// Returns once there have been as many requests as there are streams.
    pub async fn start(rig: Rig, streams: usize, tokens: usize, start: Start) -> Self {
        let mut load = Self { seen: Rc::default(), clients: JoinSet::new(), rig };
        for stream in 0..streams {
            // A stride, so that a queue does not hold its shortest answers first.
            let first = if start == Start::Spread { 1 + stream * 79 % tokens } else { tokens };
            load.clients.spawn_local(keep_asking(load.rig.address, first, tokens, load.seen.clone()));
        }
        load.until(|seen| seen.requests >= streams).await;
        load
    }

    pub async fn for_time(&mut self, time: Duration) -> Stretch {
        let end = Instant::now() + time;
        self.until(|_| Instant::now() >= end).await
    }

    pub async fn for_tokens(&mut self, tokens: usize) -> Stretch {
        self.until(|seen| seen.tokens >= tokens).await
    }

    async fn until(&mut self, is_over: impl Fn(&Seen) -> bool) -> Stretch {
        let (began, before) = (Instant::now(), CpuTime::read(self.rig.router.id()));
        self.seen.take();
        self.rig.take_tally();
        while !is_over(&self.seen.borrow()) {
            sleep(Duration::from_millis(5)).await;
            assert!(self.clients.try_join_next().is_none(), "a client failed");
        }
        let (took, cpu) = (began.elapsed(), CpuTime::read(self.rig.router.id()) - before);
        Stretch { took, cpu, seen: self.seen.take(), tally: self.rig.take_tally() }
    }
}

async fn keep_asking(address: SocketAddr, mut tokens: usize, later_tokens: usize, seen: Rc<RefCell<Seen>>) {
    let mut client = Client::connect(address).await;
    loop {
        client.ask(&[message("user", &words(PROMPT_TOKENS))], mem::replace(&mut tokens, later_tokens)).await;
        seen.borrow_mut().requests += 1;
        let mut last = None;
        while client.token().await.is_some() {
            let (mut seen, now) = (seen.borrow_mut(), Instant::now());
            seen.tokens += 1;
            seen.reads += usize::from(!client.has_more());
            seen.gaps.extend(last.replace(now).map(|last| now - last));
        }
    }
}

/// In milliseconds.
pub fn percentile(times: &mut [Duration], percent: usize) -> f64 {
    times.select_nth_unstable((times.len() - 1) * percent / 100).1.as_secs_f64() * 1e3
}
