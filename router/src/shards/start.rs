//! Starts a group and warms it up. The first group sets the limits, and every later one has to match it.

use std::{future::poll_fn, sync::Arc};

use text_gen_control::{self as control, Failure, Timeouts};
use text_gen_proto::{Sampling, StartRequest, StartResponse};
use tokio::sync::Mutex;

use super::{
    Adapter, Inputs,
    adapter_loader::AdapterLoader,
    chunked_prefill::ChunkSizer,
    connection::{Ranks, shard_failure},
    replica::{Progress, Replica},
    watchdog::Watchdog,
};
use crate::{
    limits::{self, Limits},
    scheduler::{Event, ExtraKeys, Request, RequestId, Scheduler},
    speculation::Speculator,
};

/// What holds for every group.
pub struct ReplicaInfo {
    pub ranks: usize,
    pub shard: StartResponse,
    pub limits: Limits,
}

/// What a start needs of the tokenizer.
pub struct Vocabulary {
    pub size: u32,
    pub end_ids: Vec<u32>,
    /// Some words to warm up with.
    pub sample: Vec<u32>,
}

pub struct Starter {
    flags: control::Limits,
    timeouts: Timeouts,
    info: Mutex<Option<Arc<ReplicaInfo>>>,
}

impl Starter {
    pub fn new(flags: control::Limits, timeouts: Timeouts) -> Self {
        Self { flags, timeouts, info: Mutex::default() }
    }

    /// Waits for as long as it takes. The launcher ends a group that makes no progress.
    pub async fn start(
        &self,
        group: control::Group,
        vocabulary: Vocabulary,
        adapters: &[Arc<Adapter>],
    ) -> Result<(Replica, Arc<ReplicaInfo>), Failure> {
        let request = limits::start_request(&self.flags, vocabulary.size, vocabulary.end_ids);
        let mut first = self.info.lock().await;
        let is_first = first.is_none();
        let (ranks, shard, info) = match first.clone() {
            None => {
                let (ranks, shard) = Ranks::start(&group, request).await?;
                let limits = Limits::resolve(&self.flags, &shard)?;
                let info = first.insert(Arc::new(ReplicaInfo { ranks: group.addresses.len(), shard, limits })).clone();
                drop(first);
                (ranks, info.shard.clone(), info)
            }
            Some(info) => {
                drop(first);
                let request = StartRequest { cache_tokens: Some(info.limits.cache_tokens), ..request };
                let (ranks, shard) = Ranks::start(&group, request).await?;
                let expected = expected_of(&info, &shard);
                check_compatible(&expected, shard)?;
                (ranks, expected, info)
            }
        };
        let scheduler = Scheduler::new(info.limits.scheduler_config(&shard));
        let chunk_sizer = ChunkSizer::new(self.flags.max_batch_prefill_tokens);
        let speculator =
            Speculator::new(info.limits.max_drafts, info.shard.pipeline_depth > 1, info.limits.draft_source);
        let watchdog = Watchdog::new(self.timeouts.step);
        let loader = AdapterLoader::new(shard.adapter_slots, ranks.clients.clone(), self.timeouts.call);
        let mut replica = Replica::new(group.id, scheduler, ranks, loader, watchdog, chunk_sizer, speculator);
        warm_up(&mut replica, &info, vocabulary.sample).await?;
        preload(&mut replica, shard.adapter_slots, adapters, is_first).await?;
        Ok((replica, info))
    }
}

/// GPUs choose their attention by timing, and with it the size of a block. So that may differ, if the requests still fit.
fn expected_of(info: &ReplicaInfo, later: &StartResponse) -> StartResponse {
    let first = info.shard.clone();
    if later.block_size == first.block_size || !info.limits.are_met_by(later) {
        return first;
    }
    StartResponse { block_size: later.block_size, pool_blocks: later.pool_blocks.clone(), ..first }
}

/// Open requests were checked against the first group's limits, and must go on as they began.
fn check_compatible(first: &StartResponse, later: StartResponse) -> Result<(), Failure> {
    let later =
        StartResponse { device: first.device.clone(), pool_blocks: limits::smaller_pools(first, &later), ..later };
    if later == *first {
        return Ok(());
    }
    Err(Failure {
        what: "The new shards differ from the first ones".to_owned(),
        why: format!("those had {first:?}, and these have {later:?}"),
        remedy: "Start the server again".to_owned(),
    })
}

/// After the first start, an adapter whose files have gone bad must not keep the other requests from their shards.
async fn preload(replica: &mut Replica, slots: u32, adapters: &[Arc<Adapter>], is_first: bool) -> Result<(), Failure> {
    let failure = |why| Failure {
        what: "The adapters cannot be served".to_owned(),
        why,
        remedy: "Change what it names, and start again.".to_owned(),
    };
    if slots == 0 && !adapters.is_empty() {
        return Err(failure("the shards have no slot for an adapter with this model".to_owned()));
    }
    for (slot, adapter) in (1..=slots).zip(adapters) {
        match replica.adapters.preload(slot, adapter).await {
            Ok(()) => {}
            Err(why) if is_first => return Err(failure(why)),
            Err(why) => tracing::warn!("Requests for it will fail: {why}"),
        }
    }
    Ok(())
}

/// Runs a prompt and a decode through the real path.
async fn warm_up(replica: &mut Replica, info: &ReplicaInfo, mut tokens: Vec<u32>) -> Result<(), Failure> {
    tokens.retain(|&id| id < info.shard.vocab_size);
    tokens.resize(tokens.len().clamp(1, info.limits.max_input_tokens as usize), 0);
    let prompt_length = tokens.len();
    let max_new_tokens = (info.limits.max_total_tokens as usize - prompt_length).min(2);
    let request = Request {
        id: RequestId::MAX,
        tokens,
        prompt_length,
        max_new_tokens,
        ignore_eos: true,
        scored: None,
        extra_keys: ExtraKeys::default(),
    };
    replica.add(Progress { request, inputs: Inputs::default(), prefetcher: None, drafter: None });

    let greedy = Sampling { repetition_penalty: 1.0, top_p: 1.0, typical_p: 1.0, ..Sampling::default() };
    let mut events = Vec::new();
    while !replica.is_idle() {
        replica.feed(|_| (greedy.clone(), String::new()), &mut events).await;
        let result = poll_fn(|context| replica.poll_result(context)).await?;
        replica.complete(result, &mut events)?;
        if let Some((_, Event::Failed(why))) = events.pop() {
            return Err(shard_failure("The model failed its warm-up".to_owned(), why));
        }
    }
    Ok(())
}
