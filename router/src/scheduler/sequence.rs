//! One request's progress: its tokens, and how many of them are computed.

use super::{
    blocks::{BlockKey, BlockPool, Prefix},
    budget::Prefill,
    messages::{BlockEdit, Config, Event, Finish, LengthScaling, Request, Row, Sampled, Score},
};

/// The part that survives a preemption.
pub struct Sequence {
    pub request: Request,
    pub rows_in_flight: usize,
    /// Until their result is back, nobody knows where its next row starts.
    pub has_drafts_in_flight: bool,
    /// Tokens that steps in flight are sure to sample. The shard can use them before they are seen here.
    pub num_output_placeholders: usize,
    /// While it waits: what the cache said when it was last asked.
    pub last_demand: Option<Demand>,
}

/// What it would take to admit a waiting sequence.
#[derive(Clone, Copy)]
pub struct Demand {
    pub cached_tokens: usize,
    /// Of those that are available.
    pub blocks: usize,
}

impl Sequence {
    pub fn new(request: Request) -> Self {
        Self { request, rows_in_flight: 0, has_drafts_in_flight: false, num_output_placeholders: 0, last_demand: None }
    }

    /// The prompt and the output, with the placeholders.
    pub fn num_tokens(&self) -> usize {
        self.request.tokens.len() + self.num_output_placeholders
    }

    pub fn max_tokens(&self) -> usize {
        self.request.prompt_length + self.request.max_new_tokens
    }

    /// Whether every token that the request may have is sampled, or about to be.
    pub fn reached_max_tokens(&self) -> bool {
        self.num_tokens() - self.request.prompt_length >= self.request.max_new_tokens
    }

    /// How many drafts it may have: all that they yield must fit, and be computed at the same scale.
    pub fn most_drafts(&self, config: &Config) -> usize {
        let length = self.request.tokens.len();
        let before_switch = match config.length_scaling {
            Some(LengthScaling::Switch(threshold)) if length <= threshold => threshold - length,
            _ => usize::MAX,
        };
        (self.max_tokens() - length - 1).min(before_switch)
    }

    pub fn prefill_from(&self, start: usize, config: &Config) -> Prefill {
        let least = if config.can_chunk { 1 } else { self.request.prompt_length.saturating_sub(start).max(1) };
        Prefill { request: self.request.id, start, tokens: self.num_tokens() - start, least }
    }

    /// The first prompt position that still has to be scored.
    pub fn next_to_score(&self) -> Option<usize> {
        self.request.scored.filter(|scored| scored + 1 < self.request.prompt_length)
    }

    /// Sequences of different scales have different keys for the same tokens.
    pub fn scale(&self, config: &Config) -> usize {
        let prompt_length = self.request.prompt_length;
        match config.length_scaling {
            Some(LengthScaling::PromptLength(threshold)) if prompt_length > threshold => prompt_length,
            Some(LengthScaling::Switch(threshold)) if self.num_tokens() > threshold => 1,
            _ => 0,
        }
    }

    /// What comes before its first block.
    pub fn empty_prefix(&self, config: &Config) -> Prefix {
        Prefix::Empty { scale: self.scale(config), salt: self.request.extra_keys.salt.clone() }
    }

    /// How many leading blocks may come from the cache, which holds no logits: not the last token, nor one to score.
    pub fn reusable_blocks(&self, config: &Config) -> usize {
        if !config.share_blocks {
            return 0;
        }
        self.next_to_score().unwrap_or(self.request.tokens.len() - 1) / config.block_size
    }

    /// The cache key of a block, once all its tokens have been seen.
    pub fn key(&self, prefix: &Prefix, index: usize, config: &Config) -> Option<BlockKey> {
        let tokens = self.request.tokens.get(index * config.block_size..(index + 1) * config.block_size)?;
        Some(BlockKey { prefix: prefix.clone(), tokens: tokens.into() })
    }

    /// Keeps the scores that are news. A resumed row can start before the last position that was reported.
    pub fn accept_scores(&mut self, row: &Row, mut scores: Vec<Score>) -> Option<Event> {
        let scored = self.request.scored.as_mut().filter(|_| row.score)?;
        scores.drain(..(*scored - row.start).min(scores.len()));
        *scored += scores.len();
        (!scores.is_empty()).then_some(Event::PromptScores(scores))
    }

    pub fn accept_token(&mut self, sampled: Sampled, config: &Config) -> Event {
        let request = &mut self.request;
        request.tokens.push(sampled.id);
        let finish = if request.tokens.len() - request.prompt_length >= request.max_new_tokens {
            Some(Finish::Length)
        } else if !request.ignore_eos && config.eos_token_ids.contains(&sampled.id) {
            Some(Finish::EndOfSequence)
        } else {
            None
        };
        Event::Token { sampled, finish }
    }
}

/// A running sequence's slot and blocks.
pub struct Allocation {
    pub slot: u32,
    pub scale: usize,
    pub blocks: Vec<u32>,
    /// Positions that are computed, or will be by a step in flight. Drafts count once they are accepted.
    pub num_computed_tokens: usize,
    /// How many entries of the block table the shards have. `None` until they have been sent the sequence.
    pub num_sent_blocks: Option<usize>,
    /// How many leading blocks came from the cache or were offered to it, and the prefix that they make.
    pub num_cached_blocks: usize,
    pub prefix: Prefix,
    /// Whether an older request was computing the next block when this one last looked.
    pub waits_for_block: bool,
}

impl Allocation {
    pub fn new(slot: u32, sequence: &Sequence, config: &Config) -> Self {
        Self {
            slot,
            scale: sequence.scale(config),
            blocks: Vec::new(),
            num_computed_tokens: 0,
            num_sent_blocks: None,
            num_cached_blocks: 0,
            prefix: sequence.empty_prefix(config),
            waits_for_block: false,
        }
    }

    /// Tells the shards of the blocks that are new to them.
    pub fn send_blocks(&mut self, edits: &mut Vec<BlockEdit>) {
        let sent = self.num_sent_blocks.replace(self.blocks.len()).unwrap_or(0);
        let edit = |index| BlockEdit { slot: self.slot, index, block: self.blocks[index] };
        edits.extend((sent..self.blocks.len()).map(edit));
    }
}

pub struct Running {
    pub sequence: Sequence,
    pub allocation: Allocation,
}

impl Running {
    /// Whether all that it has left to compute is its last sampled token.
    pub fn is_decoding(&self) -> bool {
        self.allocation.num_computed_tokens >= self.sequence.request.prompt_length
            && self.allocation.num_computed_tokens + 1 == self.sequence.num_tokens()
    }

    pub fn is_prefilling(&self) -> bool {
        !self.is_decoding() && !self.sequence.reached_max_tokens()
    }

    /// How many more blocks it needs to reach its next token.
    pub fn reserved_blocks(&self, config: &Config) -> usize {
        if self.sequence.reached_max_tokens() {
            0
        } else {
            self.num_blocks_to_allocate(self.sequence.num_tokens(), config)
        }
    }

    /// The key of the first block that the cache has not had from, or given to, this sequence.
    pub fn next_block_key(&self, config: &Config) -> Option<BlockKey> {
        config
            .share_blocks
            .then(|| self.sequence.key(&self.allocation.prefix, self.allocation.num_cached_blocks, config))?
    }

    /// Whether that block is untouched, and another request's copy of it would do.
    pub fn can_reuse_next(&self, config: &Config) -> bool {
        self.allocation.blocks.len() == self.allocation.num_cached_blocks
            && self.allocation.num_cached_blocks < self.sequence.reusable_blocks(config)
    }

    /// Skips the blocks that the cache has, and returns how many tokens that saved.
    pub fn take_cached(&mut self, pool: &mut BlockPool, config: &Config) -> usize {
        let before = self.allocation.num_computed_tokens;
        while self.can_reuse_next(config)
            && let Some(cached) = self.next_block_key(config).and_then(|key| pool.find(&key))
        {
            pool.touch(cached.block);
            self.allocation.blocks.push(cached.block);
            self.allocation.prefix = cached.prefix;
            self.allocation.num_cached_blocks += 1;
            self.allocation.num_computed_tokens += config.block_size;
            self.allocation.waits_for_block = false;
        }
        self.allocation.num_computed_tokens - before
    }

    /// Offers the cache the full blocks among the first `computed` positions.
    pub fn cache_full_blocks(&mut self, computed: usize, pool: &mut BlockPool, config: &Config) {
        while self.allocation.num_cached_blocks < computed / config.block_size
            && let Some(key) = self.next_block_key(config)
        {
            self.allocation.prefix = pool.cache_block(key, self.allocation.blocks[self.allocation.num_cached_blocks]);
            self.allocation.num_cached_blocks += 1;
        }
    }

    /// Keeps the positions of the accepted drafts, and gives back the blocks that only the others needed.
    pub fn roll_back(&mut self, computed: usize, pool: &mut BlockPool, config: &Config) {
        let allocation = &mut self.allocation;
        let kept = computed.div_ceil(config.block_size);
        pool.free(&allocation.blocks.split_off(kept));
        allocation.num_computed_tokens = computed;
        allocation.num_sent_blocks = Some(kept);
    }

    /// How many more blocks it takes to hold `positions`.
    pub fn num_blocks_to_allocate(&self, positions: usize, config: &Config) -> usize {
        positions.div_ceil(config.block_size).saturating_sub(self.allocation.blocks.len())
    }
}
