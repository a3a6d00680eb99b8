//! Starts a group and warms it up. The first group sets the terms, and every later one has to meet them.

use std::{future::poll_fn, sync::Arc, time::Duration};

use text_gen_control::{self as control, Failure};
use text_gen_proto::{Sampling, StartRequest, StartResponse};
use tokio::sync::Mutex;

use super::{
    connection::{Ranks, shard_failure},
    pace::Pace,
    replica::{Replica, Work},
    watchdog::Watchdog,
};
use crate::{
    limits::{self, Limits},
    scheduler::{Event, ExtraKeys, Request, RequestId, Scheduler},
};

/// What holds for every group.
pub struct Profile {
    pub ranks: usize,
    pub facts: StartResponse,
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
    step_timeout: Option<Duration>,
    profile: Mutex<Option<Arc<Profile>>>,
}

impl Starter {
    pub fn new(flags: control::Limits, step_timeout: Option<Duration>) -> Self {
        Self { flags, step_timeout, profile: Mutex::default() }
    }

    /// Waits for as long as it takes. The launcher ends a group that makes no progress.
    pub async fn start(
        &self,
        group: control::Group,
        vocabulary: Vocabulary,
    ) -> Result<(Replica, Arc<Profile>), Failure> {
        let request = limits::start_request(&self.flags, vocabulary.size, vocabulary.end_ids);
        let mut first = self.profile.lock().await;
        let (ranks, profile) = match first.clone() {
            None => {
                let (ranks, facts) = Ranks::start(&group, request).await?;
                let limits = Limits::resolve(&self.flags, &facts)?;
                let profile = first.insert(Arc::new(Profile { ranks: group.addresses.len(), facts, limits })).clone();
                drop(first);
                (ranks, profile)
            }
            Some(profile) => {
                drop(first);
                let request = StartRequest { cache_tokens: Some(profile.limits.cache_tokens), ..request };
                let (ranks, facts) = Ranks::start(&group, request).await?;
                check_likeness(&profile.facts, facts)?;
                (ranks, profile)
            }
        };
        let scheduler = Scheduler::new(profile.limits.scheduler_config(&profile.facts));
        let pace = Pace::new(self.flags.max_batch_prefill_tokens);
        let mut replica = Replica::new(group.id, scheduler, ranks, Watchdog::new(self.step_timeout), pace);
        warm_up(&mut replica, &profile, vocabulary.sample).await?;
        Ok((replica, profile))
    }
}

/// Open requests were checked against the first group's limits, and must go on as they began.
fn check_likeness(first: &StartResponse, later: StartResponse) -> Result<(), Failure> {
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

/// Runs a prompt and a decode through the real path.
async fn warm_up(replica: &mut Replica, profile: &Profile, mut tokens: Vec<u32>) -> Result<(), Failure> {
    tokens.retain(|&id| id < profile.facts.vocab_size);
    tokens.resize(tokens.len().clamp(1, profile.limits.max_input_tokens as usize), 0);
    let prompt_length = tokens.len();
    let max_new_tokens = (profile.limits.max_total_tokens as usize - prompt_length).min(2);
    let request = Request {
        id: RequestId::MAX,
        tokens,
        prompt_length,
        max_new_tokens,
        ignore_eos: true,
        scored: None,
        extra_keys: ExtraKeys::default(),
    };
    replica.add(Work { request, lookahead: None });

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
