//! One request's progress: the tokens known, and the tokens computed.

use super::{
    blocks::{BlockPool, Key, Prefix},
    budget::Prefill,
    messages::{Config, Event, Finish, LengthScaling, Request, Row, Sampled, Score},
};

/// The part that survives a preemption.
pub struct Sequence {
    pub request: Request,
    pub rows_in_flight: usize,
    /// Tokens that steps in flight will sample. The shard can use them before they are seen here.
    pub unseen_tokens: usize,
    /// While it waits: what the cache said when it was last asked.
    pub last_demand: Option<Demand>,
}

/// What it would take to seat a waiting sequence.
#[derive(Clone, Copy)]
pub struct Demand {
    pub cached_tokens: usize,
    /// Of those that are available.
    pub blocks: usize,
}

impl Sequence {
    pub fn new(request: Request) -> Self {
        Self { request, rows_in_flight: 0, unseen_tokens: 0, last_demand: None }
    }

    pub fn known(&self) -> usize {
        self.request.tokens.len() + self.unseen_tokens
    }

    pub fn max_tokens(&self) -> usize {
        self.request.prompt_length + self.request.max_new_tokens
    }

    /// Whether every token that the request may have is sampled, or about to be.
    pub fn is_spent(&self) -> bool {
        self.known() - self.request.prompt_length >= self.request.max_new_tokens
    }

    pub fn prefill_from(&self, start: usize, config: &Config) -> Prefill {
        let least = if config.can_chunk { 1 } else { self.request.prompt_length.saturating_sub(start).max(1) };
        Prefill { request: self.request.id, start, tokens: self.known() - start, least }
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
            Some(LengthScaling::Switch(threshold)) if self.known() > threshold => 1,
            _ => 0,
        }
    }

    /// What comes before its first block.
    pub fn empty_prefix(&self, config: &Config) -> Prefix {
        Prefix::Empty { scale: self.scale(config), salt: self.request.salt.clone() }
    }

    /// How many leading blocks may come from the cache, which holds no logits: not the last token, nor one to score.
    pub fn reusable_blocks(&self, config: &Config) -> usize {
        if !config.share_blocks {
            return 0;
        }
        self.next_to_score().unwrap_or(self.request.tokens.len() - 1) / config.block_size
    }

    /// The cache key of a block, once all its tokens have been seen.
    pub fn key(&self, prefix: &Prefix, index: usize, config: &Config) -> Option<Key> {
        let tokens = self.request.tokens.get(index * config.block_size..(index + 1) * config.block_size)?;
        Some(Key { prefix: prefix.clone(), tokens: tokens.into() })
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
        self.unseen_tokens -= 1;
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

/// A sequence's place on the shards.
pub struct Seat {
    pub slot: u32,
    pub scale: usize,
    pub blocks: Vec<u32>,
    /// Positions that are computed, or will be by a step in flight.
    pub scheduled: usize,
    /// How many entries of the block table the shards have. `None` until they have been sent the sequence.
    pub announced: Option<usize>,
    /// How many leading blocks came from the cache or were offered to it, and the prefix that they make.
    pub published: usize,
    pub prefix: Prefix,
    /// Whether an older request was computing the next block when this one last looked.
    pub is_following: bool,
}

impl Seat {
    pub fn new(slot: u32, sequence: &Sequence, config: &Config) -> Self {
        Self {
            slot,
            scale: sequence.scale(config),
            blocks: Vec::new(),
            scheduled: 0,
            announced: None,
            published: 0,
            prefix: sequence.empty_prefix(config),
            is_following: false,
        }
    }
}

pub struct Running {
    pub sequence: Sequence,
    pub seat: Seat,
}

impl Running {
    /// Whether all that it has left to compute is its last sampled token.
    pub fn is_decoding(&self) -> bool {
        self.seat.scheduled >= self.sequence.request.prompt_length && self.seat.scheduled + 1 == self.sequence.known()
    }

    pub fn is_prefilling(&self) -> bool {
        !self.is_decoding() && !self.sequence.is_spent()
    }

    /// How many more blocks it needs to reach its next token.
    pub fn owed_blocks(&self, config: &Config) -> usize {
        if self.sequence.is_spent() { 0 } else { self.blocks_short_of(self.sequence.known(), config) }
    }

    /// The key of the first block that the cache has not had from, or given to, this sequence.
    pub fn next_key(&self, config: &Config) -> Option<Key> {
        config.share_blocks.then(|| self.sequence.key(&self.seat.prefix, self.seat.published, config))?
    }

    /// Whether that block is untouched, and another request's copy of it would do.
    pub fn can_reuse_next(&self, config: &Config) -> bool {
        self.seat.blocks.len() == self.seat.published && self.seat.published < self.sequence.reusable_blocks(config)
    }

    /// Skips the blocks that the cache has, and returns how many tokens that saved.
    pub fn take_cached(&mut self, pool: &mut BlockPool, config: &Config) -> usize {
        let before = self.seat.scheduled;
        while self.can_reuse_next(config)
            && let Some(cached) = self.next_key(config).and_then(|key| pool.find(&key))
        {
            pool.hold(cached.block);
            self.seat.blocks.push(cached.block);
            self.seat.prefix = cached.prefix;
            self.seat.published += 1;
            self.seat.scheduled += config.block_size;
            self.seat.is_following = false;
        }
        self.seat.scheduled - before
    }

    /// Offers the cache the full blocks among the first `computed` positions.
    pub fn publish(&mut self, computed: usize, pool: &mut BlockPool, config: &Config) {
        while self.seat.published < computed / config.block_size
            && let Some(key) = self.next_key(config)
        {
            self.seat.prefix = pool.publish(key, self.seat.blocks[self.seat.published]);
            self.seat.published += 1;
        }
    }

    /// How many more blocks it takes to hold `positions`.
    pub fn blocks_short_of(&self, positions: usize, config: &Config) -> usize {
        positions.div_ceil(config.block_size).saturating_sub(self.seat.blocks.len())
    }
}
