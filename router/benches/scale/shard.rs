//! A shard that speaks the real protocol, answers with random words, and sleeps for as long as a step would take.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use text_gen_control::VERSION;
use text_gen_proto::{run_request::Message, shard_server::Shard, *};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::model::WORDS;

#[derive(Clone, Copy)]
pub struct Device {
    pub step: Duration,
    /// On top of that, for each prompt token that the step computes.
    pub prompt_token: Duration,
    pub pipeline_depth: u32,
}

impl Device {
    pub const fn stepping_in(milliseconds: u64) -> Self {
        Self { step: Duration::from_millis(milliseconds), prompt_token: Duration::ZERO, pipeline_depth: 2 }
    }
}

/// What the shards of one router have seen.
#[derive(Default)]
pub struct Tally {
    pub steps: usize,
    pub prompt_tokens: usize,
    /// Those that did not come from the cache.
    pub computed_prompt_tokens: usize,
    /// From sending a result to having the next step, where the shard had none in hand.
    pub waits: Vec<Duration>,
}

pub struct SimulatedShard {
    pub device: Device,
    pub tally: Arc<Mutex<Tally>>,
}

#[tonic::async_trait]
impl Shard for SimulatedShard {
    type RunStream = UnboundedReceiverStream<Result<StepResult, Status>>;

    async fn start(&self, request: Request<StartRequest>) -> Result<Response<StartResponse>, Status> {
        Ok(Response::new(StartResponse {
            version: VERSION.to_owned(),
            device: "simulated".to_owned(),
            dtype: "none".to_owned(),
            vocab_size: request.get_ref().tokenizer_size,
            context_length: 32_768,
            block_size: 32,
            pool_blocks: vec![32_768],
            cache_groups: vec![CacheGroup::default()],
            can_verify_drafts: true,
            can_chunk: true,
            can_share_blocks: true,
            pipeline_depth: self.device.pipeline_depth,
            ..StartResponse::default()
        }))
    }

    async fn run(&self, request: Request<Streaming<RunRequest>>) -> Result<Response<Self::RunStream>, Status> {
        let ((arrivals, mut queue), (results, stream)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (mut requests, device, tally) = (request.into_inner(), self.device, self.tally.clone());
        tokio::spawn(async move {
            while let Ok(Some(RunRequest { message: Some(Message::Step(step)) })) = requests.message().await {
                drop(arrivals.send((step, Instant::now())));
            }
        });
        tokio::spawn(async move {
            let (mut prompt_lengths, mut free_at, mut answered) = (Vec::new(), Instant::now(), Instant::now());
            while let Some((step, arrived)) = queue.recv().await {
                let prompt_tokens = read(&step, &mut prompt_lengths);
                {
                    let mut tally = tally.lock().unwrap();
                    tally.steps += 1;
                    tally.prompt_tokens += step.admissions.iter().map(|new| new.prompt_length as usize).sum::<usize>();
                    tally.computed_prompt_tokens += prompt_tokens as usize;
                    tally.waits.extend(arrived.checked_duration_since(answered));
                }
                // A timer that fires late does not delay a step that has already arrived.
                let cost = device.step + device.prompt_token * prompt_tokens;
                free_at = free_at.max(arrived) + cost;
                if !cost.is_zero() {
                    sleep_until(free_at).await;
                }
                answered = Instant::now();
                drop(results.send(Ok(answer(&step, cost))));
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(stream)))
    }

    async fn check_adapter(&self, _: Request<CheckAdapterRequest>) -> Result<Response<CheckAdapterResponse>, Status> {
        Err(Status::failed_precondition("it has no adapter slots"))
    }

    async fn load_adapter(&self, _: Request<LoadAdapterRequest>) -> Result<Response<LoadAdapterResponse>, Status> {
        Err(Status::failed_precondition("it has no adapter slots"))
    }

    async fn encode_image(&self, _: Request<EncodeImageRequest>) -> Result<Response<EncodeImageResponse>, Status> {
        Err(Status::failed_precondition("it has no vision tower"))
    }
}

/// Notes the admissions, and counts the prompt tokens that the step computes.
fn read(step: &Step, prompt_lengths: &mut Vec<u32>) -> u32 {
    for admit in &step.admissions {
        prompt_lengths.resize(prompt_lengths.len().max(admit.slot as usize + 1), 0);
        prompt_lengths[admit.slot as usize] = admit.prompt_length;
    }
    let rows = column(&step.slots).zip(column(&step.starts)).zip(column(&step.counts));
    rows.map(|((slot, start), count)| count.min(prompt_lengths[slot as usize].saturating_sub(start))).sum()
}

fn answer(step: &Step, cost: Duration) -> StepResult {
    let samples = step.flags.iter().filter(|&flags| flags & RowFlag::Sample as u8 != 0).count();
    StepResult {
        step_id: step.id,
        tokens: (0..samples).flat_map(|_| rand::random_range(0..WORDS).to_le_bytes()).collect(),
        logprobs: (-1.5f32).to_le_bytes().repeat(samples),
        // A random word is as good as never its draft, so each row yields one.
        token_counts: if step.drafts.is_empty() { Vec::new() } else { 1u32.to_le_bytes().repeat(samples) },
        device_nanoseconds: cost.as_nanos() as u64,
        ..StepResult::default()
    }
}

fn column(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}
