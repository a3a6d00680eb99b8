//! Which connections are idle, and since when. One is idle while the server waits for a request, or for more of one.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

/// A client that has only just connected, or only just got its reply, is about to send a request.
const LEAST_IDLE: Duration = Duration::from_millis(250);

/// All open connections.
#[derive(Default)]
pub struct Table(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    next_id: u64,
    open: u64,
    /// By the time at which each became idle, and its id.
    idle: BTreeMap<(Instant, u64), Arc<Notify>>,
}

impl Table {
    pub fn add(self: &Arc<Self>) -> Entry {
        let mut entries = lock(&self.0);
        entries.open += 1;
        entries.next_id += 1;
        let (id, state) = (entries.next_id, Mutex::new(State::Busy));
        drop(entries);
        let entry = Entry { table: self.clone(), id, state, eviction: Arc::default() };
        entry.set_idle();
        entry
    }

    /// Asks the connection that has been idle longest to close.
    pub fn evict_one(&self) {
        if let Some((_, eviction)) = lock(&self.0).idle.first_key_value() {
            eviction.notify_one();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle(Instant),
    Busy,
    /// The reply is complete, but some of it may not have reached the socket.
    Flushing,
}

/// One connection. Dropping it takes the connection out of the table.
pub struct Entry {
    table: Arc<Table>,
    id: u64,
    state: Mutex<State>,
    eviction: Arc<Notify>,
}

impl Entry {
    /// Counts the connection as busy, unless `limit` are. It then stays idle, so that it cannot keep probes out.
    pub fn begin_request(&self, limit: u64) -> bool {
        self.set_idle();
        let entries = lock(&self.table.0);
        let has_room = entries.open - (entries.idle.len() as u64) < limit;
        drop(entries);
        if has_room {
            self.set_busy();
        }
        has_room
    }

    pub fn set_busy(&self) {
        self.set(State::Busy);
    }

    pub fn set_idle(&self) {
        self.set(State::Idle(Instant::now()));
    }

    pub fn end_reply(&self) {
        if self.state() == State::Busy {
            self.set(State::Flushing);
        }
    }

    pub fn flushed(&self) {
        if self.state() == State::Flushing {
            self.set_idle();
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state(), State::Idle(_))
    }

    /// Ends when the connection is to make room. It may have got a request since it was chosen, and then it stays.
    pub async fn evicted(&self) {
        loop {
            self.eviction.notified().await;
            if matches!(self.state(), State::Idle(since) if since.elapsed() >= LEAST_IDLE) {
                return;
            }
        }
    }

    fn state(&self) -> State {
        *lock(&self.state)
    }

    fn set(&self, new: State) {
        let (old, mut entries) = (std::mem::replace(&mut *lock(&self.state), new), lock(&self.table.0));
        if let State::Idle(since) = old {
            entries.idle.remove(&(since, self.id));
        }
        if let State::Idle(since) = new {
            entries.idle.insert((since, self.id), self.eviction.clone());
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.set_busy();
        lock(&self.table.0).open -= 1;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under these locks")
}
