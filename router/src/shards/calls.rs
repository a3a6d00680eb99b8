//! The calls that any replica's first rank can answer beside its steps. One whose replica is lost goes to another.

use std::sync::Arc;

use bytes::Bytes;
use text_gen_proto::{CheckAdapterRequest, EncodeImageRequest, EncodeImageResponse};
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tonic::{Code, Response, Status};

use super::connection::{Client, LOSS_DELAY, describe, is_broken};

/// A call that has been at so many losses may be their cause.
const MAX_LOSSES: u32 = 3;
/// The calls that take little time, at once on one replica. Each may decode an image.
const QUICK_CALLS: usize = 2;

#[derive(Debug)]
pub enum CallError {
    /// What the client sent cannot be used.
    Refused(String),
    Failed(String),
}

/// The dispatcher keeps this current.
#[derive(Clone)]
pub struct Calls(watch::Sender<Result<Vec<Arc<Callee>>, String>>);

struct Callee {
    group: u32,
    client: Client,
    /// Calls wait here and not on the shard, where they would hold memory and could not go to another replica.
    tower_turns: Semaphore,
    quick_turns: Semaphore,
}

impl Calls {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(Ok(Vec::new())))
    }

    pub(super) fn add(&self, group: u32, client: Client) {
        let callee = Callee { group, client, tower_turns: Semaphore::new(1), quick_turns: Semaphore::new(QUICK_CALLS) };
        self.0.send_modify(|state| {
            if let Ok(callees) = state {
                callees.push(Arc::new(callee));
            }
        });
    }

    pub(super) fn remove(&self, group: u32) {
        self.0.send_modify(|state| state.iter_mut().for_each(|all| all.retain(|callee| callee.group != group)));
    }

    /// No replica will come any more.
    pub(super) fn abandon(&self, why: String) {
        self.0.send_modify(|state| *state = Err(why));
    }

    /// Returns the adapter's fingerprint.
    pub async fn check_adapter(&self, source: &str) -> Result<String, CallError> {
        let call = |mut client: Client| {
            let request = CheckAdapterRequest { source: source.to_owned() };
            async move { client.check_adapter(request).await }
        };
        Ok(self.call(false, call).await?.fingerprint)
    }

    pub async fn encode_image(&self, data: &Bytes, only_tokens: bool) -> Result<EncodeImageResponse, CallError> {
        let call = |mut client: Client| {
            let request = EncodeImageRequest { data: data.clone(), only_tokens };
            async move { client.encode_image(request).await }
        };
        self.call(!only_tokens, call).await
    }

    async fn call<T, Answer: Future<Output = Result<Response<T>, Status>>>(
        &self,
        runs_tower: bool,
        call: impl Fn(Client) -> Answer,
    ) -> Result<T, CallError> {
        let mut losses = 0;
        while losses < MAX_LOSSES {
            let callee = self.least_busy().await?;
            let turns = if runs_tower { &callee.tower_turns } else { &callee.quick_turns };
            let _turn = tokio::select! {
                biased;
                () = self.lost(&callee) => continue,
                turn = turns.acquire() => turn,
            };
            let answer = tokio::select! {
                () = self.lost(&callee) => None,
                answer = call(callee.client.clone()) => Some(answer),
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

    /// Waits until there is one. Each call that a replica has holds a reference to it.
    async fn least_busy(&self) -> Result<Arc<Callee>, CallError> {
        let mut changes = self.0.subscribe();
        let state = changes.wait_for(|state| !state.as_ref().is_ok_and(Vec::is_empty)).await;
        let state = state.expect("the sender is here");
        let callees = state.as_ref().map_err(|why| CallError::Failed(why.clone()))?;
        Ok(callees.iter().min_by_key(|callee| Arc::strong_count(callee)).expect("there is one").clone())
    }

    async fn lost(&self, callee: &Arc<Callee>) {
        let mut changes = self.0.subscribe();
        drop(changes.wait_for(|state| !state.iter().flatten().any(|other| Arc::ptr_eq(other, callee))).await);
    }
}
