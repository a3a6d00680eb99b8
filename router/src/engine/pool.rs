//! The threads on which prompts are read, and grammars written out.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::{Semaphore, oneshot};

/// A text of this size takes some tens of milliseconds to tokenize.
const LONG_BYTES: usize = 64 << 10;
/// Texts of this size take seconds together, so they have a thread of their own.
const HUGE_BYTES: usize = 512 << 10;

pub struct Pool {
    permits: Arc<Semaphore>,
    /// One fewer, so that long prompts never take every thread.
    long_permits: Arc<Semaphore>,
    huge: SerialWorker,
}

/// Does work that takes much memory: one piece at a time, and always on one thread. The allocator keeps a heap for each
/// thread, so on changing threads every heap would grow to the size of that work.
pub struct SerialWorker {
    permit: Arc<Semaphore>,
    thread: ThreadPool,
}

impl Pool {
    pub fn new(threads: u32) -> Self {
        let permits = |count: u32| Arc::new(Semaphore::new(count.max(1) as usize));
        let huge = SerialWorker::new("huge prompts");
        Self { permits: permits(threads), long_permits: permits(threads.saturating_sub(1)), huge }
    }

    /// Work that has not begun when its caller leaves is never done. The error is a panic.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> thread::Result<T> {
        let long_permit = match bytes {
            ..LONG_BYTES => None,
            LONG_BYTES..HUGE_BYTES => self.long_permits.clone().acquire_owned().await.ok(),
            _ => return self.huge.run(work).await,
        };
        let permit = self.permits.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _held = (long_permit, permit);
            work()
        });
        task.await.map_err(|error| Box::new(error) as _)
    }
}

impl SerialWorker {
    pub fn new(name: &'static str) -> Self {
        let thread = ThreadPoolBuilder::new().num_threads(1).thread_name(move |_| name.to_owned()).build();
        Self { permit: Arc::new(Semaphore::new(1)), thread: thread.expect("threads can be started") }
    }

    /// As `Pool::run`.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> thread::Result<T> {
        let (permit, (sender, outcome)) = (self.permit.clone().acquire_owned().await, oneshot::channel());
        // The permit goes with the outcome, so that no more work is done until that has been taken over.
        self.thread.spawn(move || drop(sender.send((catch_unwind(AssertUnwindSafe(work)), permit))));
        outcome.await.expect("a panic is sent too").0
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
