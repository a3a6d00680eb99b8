//! Forwards updates from the dispatcher's thread to the one that reads them.
//!
//! Waking a task from another thread takes a system call. So a step's updates cross together, and are handed out there.

use tokio::sync::mpsc;

use super::{Update, outbox::Outbox};

type Batch = Vec<(Outbox, Update)>;

pub struct OutputHandler(mpsc::UnboundedSender<Batch>);

impl OutputHandler {
    /// Hands out on the caller's runtime, until it is dropped.
    pub fn spawn() -> Self {
        let (sender, mut batches) = mpsc::unbounded_channel::<Batch>();
        tokio::spawn(async move {
            while let Some(batch) = batches.recv().await {
                batch.into_iter().for_each(|(outbox, update)| outbox.send(update));
            }
        });
        Self(sender)
    }

    pub fn send(&self, batch: Batch) {
        if !batch.is_empty() {
            drop(self.0.send(batch));
        }
    }
}
