//! A fake shard. A token is a byte, and the model repeats its prompt for ever, or else follows a script.
//! An adapter is a script too: its source.
//! Where a mask bars its token, it takes the first that is allowed.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use text_gen_control::VERSION;
use text_gen_proto::{run_request::Message, shard_server::Shard, *};
use tokio::sync::{Barrier, Notify, RwLock, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

pub const EOS: u32 = 256;
pub const IMAGE: &str = "<image>";
pub const IMAGE_ID: u32 = 257;
/// `call_brake` holds up even the count of the tokens of an image that starts with this.
pub const SLOW: &str = "slow";
/// A row fails when it samples this.
pub const POISON: char = '\u{7}';

/// The shard crashes when it samples this.
pub const FATAL: char = '\u{8}';

pub fn facts() -> StartResponse {
    StartResponse {
        version: VERSION.to_owned(),
        device: "cpu".to_owned(),
        dtype: "float32".to_owned(),
        vocab_size: EOS + 1,
        context_length: 4096,
        eos_token_ids: vec![EOS],
        block_size: 16,
        pool_blocks: vec![1024],
        cache_groups: vec![CacheGroup::default()],
        can_verify_drafts: true,
        can_chunk: true,
        can_share_blocks: true,
        pipeline_depth: 2,
        ..StartResponse::default()
    }
}

#[derive(Clone)]
pub struct FakeShard {
    rank: usize,
    response: Result<StartResponse, Status>,
    all_ranks: Arc<Barrier>,
    pub start: Arc<Mutex<Option<StartRequest>>>,
    /// Every step as it arrives, whether or not it has run.
    pub steps: Arc<Mutex<Vec<Step>>>,
    /// No step runs while a test holds this for writing.
    pub brake: Arc<RwLock<()>>,
    pub crash: Arc<Notify>,
    /// The answer to every prompt.
    pub script: Arc<Mutex<Option<String>>>,
    /// No step after the one with this id is answered.
    pub last_step: Arc<Mutex<Option<u64>>>,
    /// The seconds that it claims for each step, and for each token in it.
    pub cost: Arc<Mutex<(u64, u64)>>,
    pub draft_model: Arc<Mutex<DraftModel>>,
    /// The sources of the adapters that it was asked to load, and the files that it was asked to encode.
    pub calls: Arc<Mutex<Vec<String>>>,
    /// As `brake`, for those calls.
    pub call_brake: Arc<RwLock<()>>,
    /// Why it loads no adapter.
    pub refusal: Arc<Mutex<Option<&'static str>>>,
    adapters: Arc<Mutex<HashMap<u32, String>>>,
}

#[derive(Default)]
pub struct DraftModel {
    /// The share of its tokens that are right. It gives each a probability of 0.7.
    pub accuracy: f64,
    /// The cost of one of its passes, as a share of the cost of a step of as many rows.
    pub size: f64,
    /// What it has claimed so far.
    pub seconds: f64,
}

impl DraftModel {
    /// `next` gives a row's token at some distance after those that it has yielded, and that token's position.
    fn propose(
        &mut self,
        lookaheads: &[Lookahead],
        next: impl Fn(usize, u32) -> (u32, u32),
        cost: (u64, u64),
        result: &mut StepResult,
    ) {
        for &Lookahead { row, count, chance_at_zero, chance_at_one, min_chance } in lookaheads {
            let chance = chance_at_zero + 0.7 * (chance_at_one - chance_at_zero);
            let mut proposal = Proposal { row, ..Proposal::default() };
            for distance in (0..count).take_while(|&distance| chance.powi(distance as i32) >= min_chance) {
                let (token, position) = next(row as usize, distance);
                let is_right = StdRng::seed_from_u64(position.into()).random_bool(self.accuracy);
                proposal.tokens.push(if is_right { token } else { token ^ 1 });
                proposal.probabilities.push(0.7);
            }
            result.proposals.push(proposal);
        }
        let lengths = result.proposals.iter().map(|proposal| proposal.tokens.len() as u64);
        let seconds = self.size * (cost.0 * lengths.clone().max().unwrap_or(0) + cost.1 * lengths.sum::<u64>()) as f64;
        self.seconds += seconds;
        result.lookahead_nanoseconds = (seconds * 1e9) as u64;
        result.device_nanoseconds += result.lookahead_nanoseconds;
    }
}

impl FakeShard {
    pub fn new(rank: usize, response: Result<StartResponse, Status>, all_ranks: Arc<Barrier>) -> Self {
        Self {
            rank,
            response,
            all_ranks,
            start: Arc::default(),
            steps: Arc::default(),
            brake: Arc::default(),
            crash: Arc::default(),
            script: Arc::default(),
            last_step: Arc::default(),
            cost: Arc::default(),
            draft_model: Arc::default(),
            calls: Arc::default(),
            call_brake: Arc::default(),
            refusal: Arc::default(),
            adapters: Arc::default(),
        }
    }

    pub fn admissions(&self) -> Vec<Admit> {
        self.steps.lock().unwrap().iter().flat_map(|step| step.admissions.clone()).collect()
    }

    pub fn step_count(&self) -> usize {
        self.steps.lock().unwrap().len()
    }
}

#[tonic::async_trait]
impl Shard for FakeShard {
    type RunStream = UnboundedReceiverStream<Result<StepResult, Status>>;

    async fn start(&self, request: Request<StartRequest>) -> Result<Response<StartResponse>, Status> {
        *self.start.lock().unwrap() = Some(request.into_inner());
        self.all_ranks.wait().await;
        self.response.clone().map(Response::new)
    }

    async fn run(&self, request: Request<Streaming<RunRequest>>) -> Result<Response<Self::RunStream>, Status> {
        let (arrived, mut queue) = mpsc::unbounded_channel();
        let (results, stream) = mpsc::unbounded_channel();
        let (mut requests, steps, shard) = (request.into_inner(), self.steps.clone(), self.clone());
        tokio::spawn(async move {
            while let Ok(Some(RunRequest { message: Some(message) })) = requests.message().await {
                if let Message::Step(step) = &message {
                    steps.lock().unwrap().push(step.clone());
                }
                drop(arrived.send(message));
            }
        });
        tokio::spawn(async move {
            let mut slots = HashMap::new();
            let work = async {
                while let Some(message) = queue.recv().await {
                    let Message::Step(step) = message else { panic!("masks came unasked") };
                    drop(shard.brake.read().await);
                    if shard.last_step.lock().unwrap().is_some_and(|last| step.id > last) {
                        std::future::pending::<()>().await;
                    }
                    let mut masks = Vec::new();
                    if shard.rank == 0 && step.flags.iter().any(|flags| flags & RowFlag::Masked as u8 != 0) {
                        match queue.recv().await {
                            Some(Message::Masks(given)) if given.step_id == step.id => masks = given.allowed,
                            None => return,
                            other => panic!("{other:?} came in place of the masks"),
                        }
                    }
                    let ((each_step, each_token), tokens) =
                        (*shard.cost.lock().unwrap(), words(&step.counts).iter().sum::<u32>());
                    let script = shard.script.lock().unwrap().clone();
                    let adapters = shard.adapters.lock().unwrap().clone();
                    // No all-reduce keeps the other ranks in step here, so they may run after a slot is overwritten.
                    let script_of = |slot| match (slot, shard.rank) {
                        (1.., 0) => Some(adapters[&slot].as_str()),
                        _ => script.as_deref(),
                    };
                    let mut result = compute(step.clone(), masks, script_of, &mut slots);
                    result.device_nanoseconds = (each_step + each_token * u64::from(tokens)) * 1_000_000_000;
                    let yielded: Vec<_> = result.details.iter().map(|details| details.top.len() as u32).collect();
                    let next = |row: usize, distance| {
                        let position = words(&step.starts)[row] + yielded[row] + 1 + distance;
                        let admit = &slots[&words(&step.slots)[row]];
                        (sample(admit, position, script.as_deref(), None).unwrap() % EOS, position)
                    };
                    shard.draft_model.lock().unwrap().propose(
                        &step.lookaheads,
                        next,
                        (each_step, each_token),
                        &mut result,
                    );
                    if words(&result.tokens).contains(&(FATAL as u32)) && shard.rank == 0 {
                        return;
                    }
                    if shard.rank == 0 {
                        drop(results.send(Ok(result)));
                    }
                }
            };
            tokio::select! {
                () = work => {}
                () = shard.crash.notified() => drop(results.send(Err(Status::internal("out of memory")))),
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(stream)))
    }

    async fn check_adapter(&self, _: Request<CheckAdapterRequest>) -> Result<Response<CheckAdapterResponse>, Status> {
        Ok(Response::new(CheckAdapterResponse::default()))
    }

    async fn load_adapter(
        &self,
        request: Request<LoadAdapterRequest>,
    ) -> Result<Response<LoadAdapterResponse>, Status> {
        let LoadAdapterRequest { slot, source, .. } = request.into_inner();
        self.adapters.lock().unwrap().remove(&slot);
        self.calls.lock().unwrap().push(source.clone());
        tokio::task::yield_now().await;
        drop(self.call_brake.read().await);
        if let Some(why) = *self.refusal.lock().unwrap() {
            return Err(Status::failed_precondition(why));
        }
        self.adapters.lock().unwrap().insert(slot, source);
        Ok(Response::new(LoadAdapterResponse {}))
    }

    async fn encode_image(
        &self,
        request: Request<EncodeImageRequest>,
    ) -> Result<Response<EncodeImageResponse>, Status> {
        let EncodeImageRequest { data, only_tokens } = request.into_inner();
        if data.is_empty() {
            return Err(Status::invalid_argument("it is empty"));
        }
        if data.starts_with(SLOW.as_bytes()) {
            drop(self.call_brake.read().await);
        }
        let mut response =
            EncodeImageResponse { replacement: IMAGE.repeat(data.len()), rows: data.len() as u32, ..<_>::default() };
        if !only_tokens {
            self.calls.lock().unwrap().push(String::from_utf8_lossy(&data).into_owned());
            drop(self.call_brake.read().await);
            response.embeddings = data.iter().flat_map(|&letter| u32::from(letter).to_le_bytes()).collect();
        }
        Ok(Response::new(response))
    }
}

pub fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// The logprob of the token at position p is -p.
fn compute<'a>(
    step: Step,
    masks: Vec<Vec<u8>>,
    script_of: impl Fn(u32) -> Option<&'a str>,
    slots: &mut HashMap<u32, Admit>,
) -> StepResult {
    slots.extend(step.admissions.into_iter().map(|admit| (admit.slot, admit)));
    let mut result = StepResult { step_id: step.id, ..StepResult::default() };
    // Only rank 0 is sent masks.
    let (is_driver, mut masks) = (!masks.is_empty(), masks.into_iter());
    let (starts, counts, draft_counts) = (words(&step.starts), words(&step.counts), words(&step.draft_counts));
    let mut all_drafts = words(&step.drafts).into_iter();
    for (row, slot) in words(&step.slots).iter().enumerate() {
        let drafts: Vec<_> =
            all_drafts.by_ref().take(draft_counts.get(row).map_or(0, |&count| count as usize)).collect();
        let (admit, end) = (&slots[slot], starts[row] + counts[row] - drafts.len() as u32);
        let script = script_of(admit.adapter_slot);
        let has = |flag| step.flags[row] & flag as u8 != 0;
        let mut details = RowDetails { row: row as u32, ..RowDetails::default() };
        if has(RowFlag::Score) {
            details.prompt_logprobs =
                (starts[row] + 1..=end.min(admit.prompt_length - 1)).map(|p| -(p as f32)).collect();
        }
        if has(RowFlag::Sample) {
            let mask_count = if has(RowFlag::Masked) && is_driver { drafts.len() + 1 } else { 0 };
            let masks: Vec<_> = (0..mask_count).map(|_| masks.next().expect("each position has a mask")).collect();
            for (index, position) in (end..).enumerate() {
                let Some(token) = sample(admit, position, script, masks.get(index)) else {
                    assert!(index > 0, "the first mask allows nothing");
                    break;
                };
                if token == POISON as u32 {
                    // After an accepted draft, the fault is left for the next step to meet.
                    if index > 0 {
                        break;
                    }
                    let message = "the logits are not finite".to_owned();
                    result.errors.push(RowError { row: row as u32, message, spoils_cache: true });
                }
                result.tokens.extend(token.to_le_bytes());
                result.logprobs.extend((-(position as f32)).to_le_bytes());
                let top = 0..admit.sampling.as_ref().unwrap().top_n;
                let logprobs = top.clone().map(|place| -((position + place) as f32)).collect();
                details.top.push(TopTokens { ids: top.map(|place| token + place).collect(), logprobs });
                if drafts.get(index) != Some(&token) || token == POISON as u32 {
                    break;
                }
            }
            if !draft_counts.is_empty() {
                result.token_counts.extend((details.top.len() as u32).to_le_bytes());
            }
        }
        result.details.push(details);
    }
    assert_eq!(masks.len(), 0, "there are more masks than positions");
    result
}

fn sample(admit: &Admit, position: u32, script: Option<&str>, mask: Option<&Vec<u8>>) -> Option<u32> {
    let token = match script {
        Some(text) => text.as_bytes().get((position - admit.prompt_length) as usize).map_or(EOS, |&byte| byte.into()),
        None => words(&admit.tokens)[(position % admit.prompt_length) as usize],
    };
    let Some(mask) = mask else { return Some(token) };
    let allows = |id: &u32| mask.get(*id as usize / 8).is_some_and(|byte| byte >> (id % 8) & 1 == 1);
    [token].into_iter().chain(0..=EOS).find(allows)
}
