//! Works out every limit from the flags and from what the shards can do, and refuses those that cannot hold.
//! The launcher has checked the flags against each other.

use text_gen_control::{self as control, Failure, VERSION};
use text_gen_proto::{ImageSupport, SamplingDefaults, StartRequest, StartResponse, cache_group, length_scaling::Kind};

use crate::{
    scheduler::{CacheGroup, CacheKind, Config, LengthScaling},
    speculation::DraftSource,
};

/// A CPU gains nothing from larger steps, and running streams pause for as long as one takes.
const CPU_PREFILL_TOKENS: u32 = 512;
const GPU_PREFILL_TOKENS: u32 = 4096;
const MIN_BODY_BYTES: u64 = 2_000_000;
/// Well above what a token takes even as `\u` escapes, so that a full context always fits.
const BODY_BYTES_PER_TOKEN: u64 = 32;
/// What a body may have besides, where the model takes images: a dozen photos from a phone, in Base64.
const IMAGE_BODY_BYTES: u64 = 64_000_000;
/// For the paths to windows and snapshots, whose earlier blocks are gone. They are 4 million tokens, in about 40 MB.
const PREFIX_NODES_WITHOUT_BLOCKS: usize = 1 << 17;

#[derive(Debug, Clone)]
pub struct Limits {
    /// As the user gave them.
    pub flags: control::Limits,
    pub max_input_tokens: u32,
    pub max_total_tokens: u32,
    pub prefill_tokens: u32,
    /// What the cache holds if every attention layer keeps every token. With windows, one request can be longer.
    pub cache_tokens: u32,
    pub body_bytes: usize,
    /// Unset if requests may have none.
    pub images: Option<ImageSupport>,
    /// The most draft tokens in a row.
    pub max_drafts: u32,
    /// What the shards propose drafts with, beside the n-grams of the router.
    pub draft_source: Option<DraftSource>,
    /// From the model's generation config.
    pub sampling_defaults: SamplingDefaults,
}

pub fn start_request(flags: &control::Limits, tokenizer_size: u32, tokenizer_eos_token_ids: Vec<u32>) -> StartRequest {
    let slots = flags.slots();
    StartRequest {
        version: VERSION.to_owned(),
        // The device is not known yet, so this allows for the larger default.
        max_step_tokens: flags.max_batch_prefill_tokens.unwrap_or(GPU_PREFILL_TOKENS).saturating_add(slots),
        slots,
        max_total_tokens: flags.max_total_tokens,
        cache_tokens: flags.max_batch_total_tokens,
        tokenizer_size,
        tokenizer_eos_token_ids,
    }
}

/// The smaller of each pool.
pub fn smaller_pools(one: &StartResponse, other: &StartResponse) -> Vec<u32> {
    one.pool_blocks.iter().zip(&other.pool_blocks).map(|(one, other)| *one.min(other)).collect()
}

impl Limits {
    pub fn resolve(flags: &control::Limits, shard: &StartResponse) -> Result<Self, Failure> {
        check_groups(shard)?;
        let is_cpu = shard.device.starts_with("cpu");
        let default_prefill = match (shard.can_chunk, is_cpu) {
            (true, true) => CPU_PREFILL_TOKENS,
            (true, false) => GPU_PREFILL_TOKENS,
            // A step has to hold a whole prompt.
            (false, _) => flags.max_total_tokens.unwrap_or(shard.context_length).max(GPU_PREFILL_TOKENS),
        };
        let prefill_tokens = flags.max_batch_prefill_tokens.unwrap_or(default_prefill);
        let config = scheduler_config(flags, shard, prefill_tokens);
        let cache_tokens = cache_tokens(flags, &config);
        let longest = config.longest_sequence(1, u32::MAX as usize) as u32;
        let max_total_tokens = max_total_tokens(flags, shard, longest)?;
        let longest_prompt = if shard.can_chunk { u32::MAX } else { prefill_tokens };
        let input = flags.max_input_tokens.unwrap_or(longest_prompt.min(max_total_tokens - 1));
        if input >= max_total_tokens {
            let source = match flags.max_total_tokens {
                Some(_) => "--max-total-tokens",
                None if max_total_tokens == shard.context_length => "the model's context",
                None => "the KV cache, which --max-batch-total-tokens sets",
            };
            return Err(impossible(
                format!("--max-input-tokens is {input}, but prompt and output must fit {max_total_tokens} ({source})."),
                format!("Lower --max-input-tokens to {} or less, or leave it out.", max_total_tokens - 1),
            ));
        }
        if input > longest_prompt {
            return Err(impossible(
                format!(
                    "This model computes a prompt in one step. --max-input-tokens is {input}, but a step holds only \
                     {prefill_tokens}."
                ),
                format!(
                    "Raise --max-batch-prefill-tokens to {input}, or lower --max-input-tokens to {prefill_tokens}."
                ),
            ));
        }
        let text_bytes = MIN_BODY_BYTES.max(u64::from(input) * BODY_BYTES_PER_TOKEN);
        let images = shard.images.clone().filter(|_| flags.images.max_images > 0);
        let one_image = u64::from(flags.images.max_image_bytes).div_ceil(3) * 4;
        let image_bytes = if images.is_some() { IMAGE_BODY_BYTES.max(one_image) } else { 0 };
        let body_bytes = flags.payload_limit.unwrap_or(text_bytes + image_bytes);
        Ok(Self {
            flags: flags.clone(),
            max_input_tokens: input,
            max_total_tokens,
            prefill_tokens,
            cache_tokens,
            body_bytes: body_bytes as usize,
            images,
            max_drafts: if shard.can_verify_drafts { flags.speculate } else { 0 },
            draft_source: match shard.draft_source() {
                text_gen_proto::DraftSource::NoDraftSource => None,
                text_gen_proto::DraftSource::DraftModel => Some(DraftSource::DraftModel),
                text_gen_proto::DraftSource::MtpHead => Some(DraftSource::MtpHead),
            },
            sampling_defaults: shard.sampling_defaults.clone().unwrap_or_default(),
        })
    }

    /// Whether that cache holds the longest request.
    pub fn are_met_by(&self, shard: &StartResponse) -> bool {
        let longest = self.max_total_tokens as usize;
        check_groups(shard).is_ok() && self.scheduler_config(shard).longest_sequence(1, longest) >= longest
    }

    pub fn scheduler_config(&self, shard: &StartResponse) -> Config {
        scheduler_config(&self.flags, shard, self.prefill_tokens)
    }
}

fn scheduler_config(flags: &control::Limits, shard: &StartResponse, prefill_tokens: u32) -> Config {
    let group = |group: &text_gen_proto::CacheGroup| CacheGroup {
        kind: match group.kind() {
            cache_group::Kind::Full => CacheKind::Full,
            cache_group::Kind::Window => CacheKind::Window(group.window as usize),
            cache_group::Kind::State => CacheKind::State,
        },
        pool: group.pool as usize,
    };
    let blocks: usize = shard.pool_blocks.iter().map(|&blocks| blocks as usize).sum();
    Config {
        block_size: shard.block_size as usize,
        groups: shard.cache_groups.iter().map(group).collect(),
        pool_blocks: shard.pool_blocks.clone(),
        max_prefix_nodes: blocks + PREFIX_NODES_WITHOUT_BLOCKS,
        slots: flags.slots(),
        prefill_tokens: prefill_tokens as usize,
        pipeline_depth: shard.pipeline_depth.max(1) as usize,
        can_chunk: shard.can_chunk,
        share_blocks: shard.can_share_blocks && flags.prefix_caching,
        can_verify_drafts: shard.can_verify_drafts,
        length_scaling: shard.length_scaling.map(|scaling| match scaling.kind() {
            Kind::PromptLength => LengthScaling::PromptLength(scaling.threshold as usize),
            Kind::Switch => LengthScaling::Switch(scaling.threshold as usize),
        }),
        eos_token_ids: shard.eos_token_ids.clone(),
    }
}

/// The scheduler relies on what the contract says of the groups.
fn check_groups(shard: &StartResponse) -> Result<(), Failure> {
    let (groups, pools) = (&shard.cache_groups, &shard.pool_blocks);
    let is_state = |group: &text_gen_proto::CacheGroup| group.kind() == cache_group::Kind::State;
    let is_valid = |group: &text_gen_proto::CacheGroup| {
        (group.pool as usize) < pools.len()
            && (group.kind() != cache_group::Kind::Window || group.window > 0)
            && groups.iter().all(|other| other.pool != group.pool || is_state(other) == is_state(group))
    };
    if !groups.is_empty() && groups.iter().all(is_valid) {
        return Ok(());
    }
    Err(Failure {
        what: "The shards broke the protocol".to_owned(),
        why: format!("their cache has the groups {groups:?}, and pools of {pools:?} blocks"),
        remedy: "Report this as a bug".to_owned(),
    })
}

/// The size of the cache as `StartRequest.cache_tokens` gives it, so that a later replica can be asked for the same.
fn cache_tokens(flags: &control::Limits, config: &Config) -> u32 {
    let pools = config.pool_blocks.iter().enumerate();
    let blocks = pools.filter_map(|(pool, blocks)| blocks.checked_div(config.attention_groups_in(pool) as u32)).min();
    let tokens = |blocks: u32| blocks.saturating_mul(config.block_size as u32);
    // A model with no attention keeps no tokens, and the size only decides how many states there are.
    blocks.map(tokens).or(flags.max_batch_total_tokens).unwrap_or_else(|| tokens(config.pool_blocks[0]))
}

/// `cache` is the most tokens that the cache holds of one request.
fn max_total_tokens(flags: &control::Limits, shard: &StartResponse, cache: u32) -> Result<u32, Failure> {
    let context = shard.context_length;
    match flags.max_total_tokens.unwrap_or(context.min(cache)) {
        total if total > context && !shard.can_exceed_context => Err(impossible(
            format!("--max-total-tokens is {total}, but the model's context is {context} tokens."),
            format!("Lower --max-total-tokens to {context} or less, or leave it out."),
        )),
        total if total > cache => Err(impossible(
            format!("--max-total-tokens is {total}, but the KV cache holds only {cache} tokens of one request."),
            format!("Lower --max-total-tokens to {cache}, or set --max-batch-total-tokens to {total} or more."),
        )),
        0 | 1 => Err(impossible(
            format!("The KV cache holds {cache} tokens and the model's context {context}; a request needs 2."),
            "Free some memory, or set --max-batch-total-tokens.".to_owned(),
        )),
        total => Ok(total),
    }
}

fn impossible(why: String, remedy: String) -> Failure {
    Failure { what: "The limits cannot be met".to_owned(), why, remedy }
}
