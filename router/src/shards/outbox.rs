//! The updates that a job's reader has yet to take. A slow reader never blocks the dispatcher, so they need a bound.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::mpsc;

use super::Update;
use crate::{memory_limit::Use, scheduler::Event};

/// A reader that is no further behind than this is never cut off.
const OWN_BYTES: usize = 64 << 10;
const TOO_SLOW: &str = "the client reads more slowly than the model writes, and the server cannot hold more for it";

/// The bytes that all readers have yet to take.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

#[derive(Clone)]
pub struct Outbox {
    sender: mpsc::UnboundedSender<(Update, Charge)>,
    account: Arc<Account>,
}

pub struct Inbox(mpsc::UnboundedReceiver<(Update, Charge)>);

struct Account {
    all: Backlog,
    own: AtomicUsize,
    is_cut_off: AtomicBool,
    cancel: Box<dyn Fn() + Send + Sync>,
}

struct Charge(Arc<Account>, usize);

impl Backlog {
    /// `cancel` ends the job if its reader is cut off.
    pub fn channel(&self, cancel: impl Fn() + Send + Sync + 'static) -> (Outbox, Inbox) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let (own, is_cut_off) = Default::default();
        let account = Arc::new(Account { all: self.clone(), own, is_cut_off, cancel: Box::new(cancel) });
        (Outbox { sender, account }, Inbox(receiver))
    }
}

impl Outbox {
    pub fn send(&self, mut update: Update) {
        let account = &self.account;
        if account.is_cut_off.load(Relaxed) {
            return;
        }
        // The scores of a prompt were reserved when its request came.
        let top = if let Event::Token { sampled, .. } = &update.event { size_of_val(&*sampled.score.top) } else { 0 };
        let bytes = size_of::<(Update, Charge)>() + top;
        let (own, all) = (account.own.fetch_add(bytes, Relaxed), account.all.0.fetch_add(bytes, Relaxed));
        if own > OWN_BYTES && all > Use::Streams.limit() && !update.event.is_last() {
            account.is_cut_off.store(true, Relaxed);
            (account.cancel)();
            update.event = Event::Failed(TOO_SLOW.to_owned());
        }
        // If the reader has gone, its cancel is on the way.
        drop(self.sender.send((update, Charge(account.clone(), bytes))));
    }
}

impl Inbox {
    pub async fn next(&mut self) -> Option<Update> {
        self.0.recv().await.map(|(update, _)| update)
    }

    /// Whether the dispatcher has let go of the job.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.own.fetch_sub(self.1, Relaxed);
        self.0.all.0.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::scheduler::{Sampled, Score};

    fn token() -> Update {
        let sampled = Sampled { id: 0, score: Score { logprob: 0.0, top: vec![(0, 0.0); 20] } };
        Update { event: Event::Token { sampled, finish: None }, started: None, at: Instant::now(), burst: 1 }
    }

    #[tokio::test]
    async fn only_a_reader_that_is_far_behind_is_cut_off_and_only_when_memory_is_short() {
        let (backlog, cancels) = (Backlog::default(), Arc::new(AtomicUsize::new(0)));
        let channel = || {
            let cancels = cancels.clone();
            backlog.channel(move || _ = cancels.fetch_add(1, Relaxed))
        };
        let ((slow, mut unread), (quick, mut read)) = (channel(), channel());
        (0..1000).for_each(|_| slow.send(token()));
        assert_eq!(cancels.load(Relaxed), 0);
        backlog.0.fetch_add(Use::Streams.limit(), Relaxed);
        for _ in 0..1000 {
            slow.send(token());
            quick.send(token());
            assert!(!read.next().await.unwrap().event.is_last());
        }
        drop(slow);
        let mut events = Vec::new();
        while let Some(update) = unread.next().await {
            events.push(update.event);
        }
        assert_eq!(events[1000..], [Event::Failed(TOO_SLOW.to_owned())]);
        assert_eq!((cancels.load(Relaxed), backlog.0.load(Relaxed)), (1, Use::Streams.limit()));
    }
}
