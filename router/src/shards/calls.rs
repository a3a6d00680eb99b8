//! The calls that any replica's first rank can answer beside its steps. One whose replica is lost goes to another.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use text_gen_control::{Failure, Loss};
use text_gen_proto::{CheckAdapterRequest, EncodeImageRequest, EncodeImageResponse};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{sleep, timeout},
};
use tonic::{Code, Response, Status};

use super::connection::{Client, LOSS_DELAY, describe, is_broken};

/// A call that has been at so many losses may be their cause.
const MAX_LOSSES: u32 = 3;
/// Of each kind of call that takes little time, at once on one replica. Each may decode an image or read an adapter.
const QUICK_CALLS: usize = 2;
/// How many times `--shard-call-timeout` the vision tower has. On a CPU, a large image takes it minutes.
const TOWER_TIMEOUTS: u32 = 6;

#[derive(Debug)]
pub enum CallError {
    /// What the client sent cannot be used.
    Refused(String),
    Failed(String),
}

#[derive(Clone)]
pub struct Calls {
    /// `--shard-call-timeout`.
    pub timeout: Duration,
    /// The dispatcher keeps this current.
    callees: watch::Sender<Result<Vec<Arc<Callee>>, String>>,
    stuck: mpsc::UnboundedSender<Loss>,
}

#[derive(Clone, Copy)]
enum Work {
    Check,
    Count,
    Tower,
}

struct Callee {
    group: u32,
    client: Client,
    /// Calls wait here and not on the shard, where they would hold memory and could not go to another replica.
    tower_turns: Semaphore,
    count_turns: Semaphore,
    check_turns: Semaphore,
}

impl Calls {
    /// Also returns what tells of each group that is stuck, which is then to be lost.
    pub(super) fn new(timeout: Duration) -> (Self, mpsc::UnboundedReceiver<Loss>) {
        let (stuck, losses) = mpsc::unbounded_channel();
        (Self { timeout, callees: watch::Sender::new(Ok(Vec::new())), stuck }, losses)
    }

    pub(super) fn add(&self, group: u32, client: Client) {
        let [tower_turns, count_turns, check_turns] = [1, QUICK_CALLS, QUICK_CALLS].map(Semaphore::new);
        let callee = Callee { group, client, tower_turns, count_turns, check_turns };
        self.callees.send_modify(|state| {
            if let Ok(callees) = state {
                callees.push(Arc::new(callee));
            }
        });
    }

    pub(super) fn remove(&self, group: u32) {
        self.callees.send_modify(|state| state.iter_mut().for_each(|all| all.retain(|callee| callee.group != group)));
    }

    /// No replica will come any more.
    pub(super) fn abandon(&self, why: String) {
        self.callees.send_modify(|state| *state = Err(why));
    }

    /// Returns the adapter's fingerprint. The caller sets the deadline, since a file system may hang a sound shard.
    pub async fn check_adapter(&self, source: &str) -> Result<String, CallError> {
        let call = |mut client: Client| {
            let request = CheckAdapterRequest { source: source.to_owned() };
            async move { client.check_adapter(request).await }
        };
        Ok(self.call(Work::Check, call).await?.fingerprint)
    }

    pub async fn encode_image(&self, data: &Bytes, only_tokens: bool) -> Result<EncodeImageResponse, CallError> {
        let call = |mut client: Client| {
            let request = EncodeImageRequest { data: data.clone(), only_tokens };
            async move { client.encode_image(request).await }
        };
        self.call(if only_tokens { Work::Count } else { Work::Tower }, call).await
    }

    async fn call<T, Answer: Future<Output = Result<Response<T>, Status>>>(
        &self,
        work: Work,
        call: impl Fn(Client) -> Answer,
    ) -> Result<T, CallError> {
        let mut losses = 0;
        while losses < MAX_LOSSES {
            let callee = self.least_busy().await?;
            let (turns, limit) = match work {
                Work::Check => (&callee.check_turns, Duration::MAX),
                Work::Count => (&callee.count_turns, self.timeout),
                Work::Tower => (&callee.tower_turns, self.timeout.saturating_mul(TOWER_TIMEOUTS)),
            };
            let _turn = tokio::select! {
                biased;
                () = self.lost(&callee) => continue,
                turn = turns.acquire() => turn,
            };
            let answer = tokio::select! {
                biased;
                answer = call(callee.client.clone()) => Some(answer),
                () = self.lost(&callee) => None,
                () = sleep(limit) => {
                    self.give_up(callee.group, limit);
                    None
                }
            };
            match answer {
                Some(Ok(answer)) => return Ok(answer.into_inner()),
                Some(Err(status)) if matches!(status.code(), Code::InvalidArgument | Code::FailedPrecondition) => {
                    return Err(CallError::Refused(describe(&status)));
                }
                Some(Err(status)) if !is_broken(&status) || timeout(LOSS_DELAY, self.lost(&callee)).await.is_err() => {
                    return Err(CallError::Failed(describe(&status)));
                }
                _ => losses += 1,
            }
        }
        Err(CallError::Failed(format!("the shards were lost {MAX_LOSSES} times while they worked on it")))
    }

    /// A sound shard ends an encoder that hangs, and says so. So one that says nothing is stuck itself.
    fn give_up(&self, group: u32, limit: Duration) {
        let failure = Failure {
            what: "The shards are stuck".to_owned(),
            why: format!("an image has had no answer for {} s", limit.as_secs()),
            remedy: "If they are only slow, raise --shard-call-timeout or lower --max-image-tokens".to_owned(),
        };
        self.remove(group);
        drop(self.stuck.send(Loss { group, failure }));
    }

    /// Waits until there is one. Each call that a replica has holds a reference to it.
    async fn least_busy(&self) -> Result<Arc<Callee>, CallError> {
        let mut changes = self.callees.subscribe();
        let state = changes.wait_for(|state| !state.as_ref().is_ok_and(Vec::is_empty)).await;
        let state = state.expect("the sender is here");
        let callees = state.as_ref().map_err(|why| CallError::Failed(why.clone()))?;
        Ok(callees.iter().min_by_key(|callee| Arc::strong_count(callee)).expect("there is one").clone())
    }

    async fn lost(&self, callee: &Arc<Callee>) {
        let mut changes = self.callees.subscribe();
        drop(changes.wait_for(|state| !state.iter().flatten().any(|other| Arc::ptr_eq(other, callee))).await);
    }
}

/// Continues a sentence about an adapter.
pub fn files_are_late(limit: Duration) -> String {
    format!(
        "its files were not read within {} s. Check their file system, or raise --shard-call-timeout",
        limit.as_secs()
    )
}
