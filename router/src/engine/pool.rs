//! The threads on which prompts are read, and grammars written out.

use std::sync::Arc;

use tokio::{sync::Semaphore, task::JoinError};

/// A text of this size takes some tens of milliseconds to tokenize.
const LONG_BYTES: usize = 64 << 10;
/// Texts of this size take seconds together, so they have a thread of their own.
const HUGE_BYTES: usize = 512 << 10;

pub struct Pool {
    permits: Arc<Semaphore>,
    /// One fewer, so that long prompts never take every thread.
    long_permits: Arc<Semaphore>,
    huge_permit: Arc<Semaphore>,
}

impl Pool {
    pub fn new(threads: u32) -> Self {
        let permits = |count: u32| Arc::new(Semaphore::new(count.max(1) as usize));
        Self { permits: permits(threads), long_permits: permits(threads.saturating_sub(1)), huge_permit: permits(1) }
    }

    /// Work that has not begun when its caller leaves is never done.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let long_permit = if (LONG_BYTES..HUGE_BYTES).contains(&bytes) {
            self.long_permits.clone().acquire_owned().await.ok()
        } else {
            None
        };
        let permit = if bytes < HUGE_BYTES { &self.permits } else { &self.huge_permit }.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || {
            let _held = (long_permit, permit);
            work()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, time::Duration};

    use futures_util::poll;

    use super::*;

    #[tokio::test]
    async fn a_text_never_waits_for_a_much_longer_one() {
        let (pool, mut running) = (Pool::new(2), Vec::new());
        for bytes in [HUGE_BYTES, HUGE_BYTES, LONG_BYTES, LONG_BYTES] {
            if running.len() == 2 {
                tokio::time::timeout(Duration::from_secs(60), pool.run(LONG_BYTES, || ())).await.unwrap().unwrap();
            }
            let (release, released) = mpsc::channel::<()>();
            let mut work = Box::pin(pool.run(bytes, move || released.recv()));
            assert!(poll!(&mut work).is_pending());
            running.push((release, work));
        }
        tokio::time::timeout(Duration::from_secs(60), pool.run(1, || ())).await.unwrap().unwrap();
    }
}
