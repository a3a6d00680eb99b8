//! Admission control: each open sequence holds one of the `--max-concurrent-requests` permits.
//!
//! A busy server never has many permits free at once. So a request needs only one to be free, and borrows the rest,
//! which the next sequences to end pay back. Fewer than twice the limit are then open.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{sync::Semaphore, time::timeout};

use super::Error;
use crate::metrics::METRICS;

const MAX_WAIT: Duration = Duration::from_secs(5);

pub(super) struct AdmissionControl {
    limit: u32,
    free: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    borrowed: usize,
    /// Whether a request of several sequences may wait for a permit. It takes turns with requests of one.
    may_wait: bool,
}

pub(super) struct Permit(Arc<AdmissionControl>);

impl AdmissionControl {
    /// `free` starts with `limit` permits, and has them all again when nothing is open.
    pub fn new(free: Arc<Semaphore>, limit: u32) -> Arc<Self> {
        Arc::new(Self { limit, free, state: Mutex::default() })
    }

    /// `count` is from 1 to the limit.
    pub async fn take(self: &Arc<Self>, count: usize) -> Result<Vec<Permit>, Error> {
        let mut first = self.free.try_acquire().ok();
        if first.is_none() && count > 1 && std::mem::take(&mut self.state().may_wait) {
            first = timeout(MAX_WAIT, self.free.acquire()).await.ok().and_then(Result::ok);
        }
        let full = || Error::Overloaded(format!("--max-concurrent-requests allows {} open requests", self.limit));
        first.ok_or_else(full)?.forget();
        let mut state = self.state();
        state.may_wait |= count == 1;
        state.borrowed += count - 1 - self.free.forget_permits(count - 1);
        METRICS.open.add(count as i64);
        Ok((0..count).map(|_| Permit(self.clone())).collect())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        METRICS.open.dec();
        let mut state = self.0.state();
        match state.borrowed.checked_sub(1) {
            Some(left) => state.borrowed = left,
            None => self.0.free.add_permits(1),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, poll};

    use super::*;

    #[tokio::test]
    async fn a_large_request_gets_the_next_permit_and_then_a_small_one_has_its_turn() {
        let free = Arc::new(Semaphore::new(4));
        let admission = AdmissionControl::new(free.clone(), 4);
        let at_once = |count| admission.take(count).now_or_never().expect("it does not wait").ok();
        let mut small: Vec<_> = (0..4).map(|_| at_once(1).unwrap()).collect();
        let mut waiting = Box::pin(admission.take(3));
        assert!(poll!(&mut waiting).is_pending());
        small.pop();
        assert!(at_once(1).is_none());
        let mut large = waiting.await.unwrap();
        assert!(at_once(3).is_none());
        small.pop();
        large.pop();
        assert!(at_once(1).is_none());
        large.pop();
        small.push(at_once(1).unwrap());
        drop((small, large));
        assert_eq!(free.available_permits(), 4);
    }
}
