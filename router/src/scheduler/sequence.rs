//! One request's progress: its tokens, and how many of them are computed.

use std::ops::Range;

use super::{
    budget::Prefill,
    messages::{Config, Event, Finish, LengthScaling, Request, Row, Sampled, Score},
};

/// The part that survives a preemption.
pub struct Sequence {
    pub request: Request,
    pub rows_in_flight: usize,
    /// Until their result is back, nobody knows where its next row starts. A lookahead counts too, since its blocks
    /// are given back then.
    pub has_drafts_in_flight: bool,
    /// Tokens that steps in flight are sure to sample. The shard can use them before they are seen here.
    pub num_output_placeholders: usize,
    /// While it waits: what the cache said when it was last asked.
    pub last_demand: Option<Demand>,
    /// What the prefix cache has spared it until its first preemption. After that it would find its own blocks.
    pub cached_tokens: usize,
    pub was_preempted: bool,
}

/// What it would take to admit a waiting sequence.
pub struct Demand {
    pub cached_tokens: usize,
    /// Of the free ones, by pool.
    pub blocks: Vec<usize>,
}

impl Sequence {
    pub fn new(request: Request) -> Self {
        Self {
            request,
            rows_in_flight: 0,
            has_drafts_in_flight: false,
            num_output_placeholders: 0,
            last_demand: None,
            cached_tokens: 0,
            was_preempted: false,
        }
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

    /// Whether `row` is a decode, and its only row in flight.
    pub fn may_speculate(&self, row: &Row) -> bool {
        row.sample && !row.is_prefill() && row.start >= self.request.prompt_length && self.rows_in_flight == 1
    }

    /// How many drafts it may have. All that they yield must fit, and be computed at the same scale. Recurrent state
    /// can be saved only where a row ends, so they must not jump over a block boundary.
    pub fn most_drafts(&self, config: &Config) -> usize {
        let length = self.request.tokens.len();
        let mut end = self.max_tokens() - 1;
        if let Some(LengthScaling::Switch(threshold)) = config.length_scaling
            && length <= threshold
        {
            end = end.min(threshold);
        }
        if config.takes_snapshots() {
            end = end.min(length.next_multiple_of(config.block_size));
        }
        end - length
    }

    pub fn prefill_from(&self, start: usize, config: &Config) -> Prefill {
        Prefill {
            request: self.request.id,
            start,
            tokens: self.num_tokens() - start,
            least: self.least_row(start, config),
        }
    }

    /// The fewest positions that a row from `start` on may have.
    pub fn least_row(&self, start: usize, config: &Config) -> usize {
        if !config.can_chunk {
            return self.request.prompt_length.saturating_sub(start).max(1);
        }
        self.image_around(start + 1).map_or(1, |image| image.end - start)
    }

    /// How many positions beyond its windows it reserves blocks for. That is enough for any row that cannot be cut.
    pub fn reserved_chunk(&self, config: &Config) -> usize {
        let uncut = if config.can_chunk { 1 } else { self.request.prompt_length };
        self.bidirectional_images().map(Range::len).fold(uncut.max(config.reserved_chunk()), usize::max)
    }

    /// The image that a chunk or a prefix hit would cut in two by ending at `position`, if it must stay whole.
    pub fn image_around(&self, position: usize) -> Option<&Range<usize>> {
        self.bidirectional_images().find(|image| image.start < position && position < image.end)
    }

    pub fn can_stop_at(&self, position: usize) -> bool {
        self.image_around(position).is_none()
    }

    fn bidirectional_images(&self) -> impl Iterator<Item = &Range<usize>> {
        self.request.extra_keys.images.iter().filter(|image| image.is_bidirectional).map(|image| &image.positions)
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

    /// How many leading blocks may come from the cache, which holds no logits: not the last token, nor one to score.
    pub fn reusable_blocks(&self, config: &Config) -> usize {
        if !config.share_blocks {
            return 0;
        }
        self.next_to_score().unwrap_or(self.request.tokens.len() - 1) / config.block_size
    }

    /// Keeps the scores that are news. A resumed row can start before the last position that was reported.
    pub fn accept_scores(&mut self, row: &Row, mut scores: Vec<Score>) -> Option<Event> {
        let scored = self.request.scored.as_mut().filter(|_| row.score)?;
        scores.drain(..(*scored - row.start).min(scores.len()));
        *scored += scores.len();
        (!scores.is_empty()).then_some(Event::PromptScores(scores))
    }

    pub fn note_cache_hit(&mut self, tokens: usize) {
        self.cached_tokens += if self.was_preempted { 0 } else { tokens };
    }

    /// The event that goes before its first token.
    pub fn cache_hit(&self) -> Option<Event> {
        let is_first = self.request.tokens.len() == self.request.prompt_length;
        (is_first && self.cached_tokens > 0).then_some(Event::CacheHit(self.cached_tokens))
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
