//! What goes into the scheduler, and what comes out.

use std::{ops::Range, sync::Arc};

use super::groups::CacheGroup;

/// Also the priority: a lower id is older, and is preempted last.
pub type RequestId = u64;

#[derive(Debug, Clone)]
pub struct Config {
    pub block_size: usize,
    pub groups: Vec<CacheGroup>,
    /// The size of each pool.
    pub pool_blocks: Vec<u32>,
    /// How many nodes the prefix tree may have beside those of the running requests.
    pub max_prefix_nodes: usize,
    /// How many requests may run at once.
    pub slots: u32,
    /// Prompt tokens in one step. Decodes come on top, one a slot, so no budget can starve them. Drafts get what
    /// is left of the two together.
    pub prefill_tokens: usize,
    pub pipeline_depth: usize,
    pub can_chunk: bool,
    pub share_blocks: bool,
    pub can_verify_drafts: bool,
    pub length_scaling: Option<LengthScaling>,
    pub eos_token_ids: Vec<u32>,
}

/// How many prompt tokens fill a step, for chunks that start at position `from` or later.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ChunkLimit {
    pub from: usize,
    pub alone: usize,
    /// In a step that a stream waits for.
    pub beside_decodes: usize,
}

/// How keys depend on the length of a sequence. Each kind holds its threshold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LengthScaling {
    /// A longer prompt is rotated by its own length.
    PromptLength(usize),
    /// A longer sequence uses another scale throughout.
    Switch(usize),
}

/// A request with all its progress. Any scheduler can continue it from this alone.
#[derive(Debug, Clone)]
pub struct Request {
    pub id: RequestId,
    /// The prompt, then the output so far.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub max_new_tokens: usize,
    pub ignore_eos: bool,
    /// How many prompt positions have been scored, if the request wants that.
    pub scored: Option<usize>,
    pub extra_keys: ExtraKeys,
}

/// What decides, beside its tokens, which cached blocks a request may use.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct ExtraKeys {
    /// Requests share cached blocks only if their salts are equal.
    pub salt: Option<Arc<str>>,
    /// A LoRA adapter. The id is never used again for other weights.
    pub adapter: Option<u64>,
    /// They lie within the prompt, and do not overlap.
    pub images: Vec<Image>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Image {
    /// The SHA-256 of all that decides its embeddings.
    pub hash: [u8; 32],
    /// Those of its placeholder tokens.
    pub positions: Range<usize>,
    /// Whether each of them attends to all the others, so that they must be computed in one row.
    pub is_bidirectional: bool,
}

/// One ragged batch.
#[derive(Debug, Default)]
pub struct Step {
    pub id: u64,
    pub admissions: Vec<Admission>,
    pub block_edits: Vec<BlockEdit>,
    /// Copied in order, before the rows.
    pub restores: Vec<StateCopy>,
    pub rows: Vec<Row>,
    /// The draft tokens of all rows, end to end.
    pub drafts: Vec<u32>,
    /// Copied after the rows.
    pub snapshots: Vec<StateCopy>,
}

impl Step {
    pub fn rows_with_drafts(&self) -> impl Iterator<Item = (&Row, &[u32])> {
        let mut drafts = self.drafts.as_slice();
        self.rows.iter().map(move |row| (row, drafts.split_off(..row.num_drafts).expect("every draft is listed")))
    }
}

#[derive(Debug)]
pub struct Admission {
    pub request: RequestId,
    pub slot: u32,
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct BlockEdit {
    pub slot: u32,
    pub group: usize,
    pub index: usize,
    pub block: u32,
}

/// A copy of one block of recurrent state.
#[derive(Debug, Clone, Copy)]
pub struct StateCopy {
    pub group: usize,
    pub source: u32,
    pub destination: u32,
}

#[derive(Debug, Clone, Copy)]
pub struct Row {
    pub request: RequestId,
    pub slot: u32,
    pub start: usize,
    pub count: usize,
    /// How many of its last positions hold draft tokens.
    pub num_drafts: usize,
    /// How many positions after its last have blocks, for the shards to propose the next drafts in.
    pub lookahead: usize,
    pub sample: bool,
    pub score: bool,
}

impl Row {
    /// Whether it computes more than one token that is no draft.
    pub fn is_prefill(&self) -> bool {
        self.count - self.num_drafts > 1
    }
}

#[derive(Debug)]
pub struct StepResult {
    pub step_id: u64,
    /// One for each row of the step.
    pub rows: Vec<Result<RowOutput, RowError>>,
}

#[derive(Debug)]
pub struct RowError {
    pub message: String,
    /// Whether the request's cached blocks may be the cause.
    pub spoils_cache: bool,
}

#[derive(Debug, Default)]
pub struct RowOutput {
    /// If the row samples: its accepted drafts, and one token more.
    pub sampled: Vec<Sampled>,
    pub scores: Vec<Score>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sampled {
    pub id: u32,
    pub score: Score,
}

/// A token's logprob, with the likeliest tokens at its position where they were asked for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Score {
    pub logprob: f32,
    pub top: Vec<(u32, f32)>,
}

/// News of one request. A token with a `finish` and a failure are the two ways to end.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// The next prompt tokens' scores, from the second token on. All of them come before the first `Token`.
    PromptScores(Vec<Score>),
    /// How many of the prompt's tokens the prefix cache had, if it had any. It comes just before the first `Token`.
    CacheHit(usize),
    Token {
        sampled: Sampled,
        finish: Option<Finish>,
    },
    Failed(String),
}

impl Event {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Token { finish: Some(_), .. } | Self::Failed(_))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Finish {
    Length,
    EndOfSequence,
}

/// A result that does not answer its step. Nothing more from that shard can be trusted.
#[derive(Debug, thiserror::Error)]
#[error("the result of step {step_id} {fault}")]
pub struct BadResult {
    pub step_id: u64,
    pub fault: &'static str,
}

/// How busy a scheduler is now.
#[derive(Debug, Clone, Copy, Default)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    /// The tokens that the running requests have if none ends early.
    pub running_max_tokens: usize,
    /// The share of the blocks that they hold, in the fullest pool.
    pub cache_usage: f64,
}

/// Running totals.
#[derive(Debug, Clone, Copy, Default)]
pub struct Stats {
    pub preemptions: u64,
    /// Requests that were admitted ahead of an older one.
    pub overtakes: u64,
    pub cached_tokens: u64,
    /// Times that a request began to wait for a block that another was computing.
    pub waits: u64,
    /// Times that it then had to compute the block itself.
    pub takeovers: u64,
    /// Requests computed again because they grew into another length scale.
    pub rescales: u64,
    /// Drafts whose result has come back, and those of them that were right.
    pub draft_tokens: u64,
    pub accepted_draft_tokens: u64,
}
