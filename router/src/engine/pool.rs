//! The threads on which prompts are read, and grammars written out.

use std::sync::Arc;

use tokio::{sync::Semaphore, task::JoinError};

/// A text of this size takes some tens of milliseconds to tokenize.
const LONG_BYTES: usize = 64 << 10;

pub struct Pool {
    turns: Arc<Semaphore>,
    /// One fewer, so that long prompts never take every thread.
    long_turns: Arc<Semaphore>,
}

impl Pool {
    pub fn new(threads: u32) -> Self {
        let turns = |count: u32| Arc::new(Semaphore::new(count.max(1) as usize));
        Self { turns: turns(threads), long_turns: turns(threads.saturating_sub(1)) }
    }

    /// Work that has not begun when its caller leaves is never done.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let long_turn = if bytes > LONG_BYTES { self.long_turns.clone().acquire_owned().await.ok() } else { None };
        let turn = self.turns.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || {
            let _held = (long_turn, turn);
            work()
        })
        .await
    }
}
