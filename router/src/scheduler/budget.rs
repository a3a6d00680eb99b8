//! Chunked prefill: divides a step's token budget among the prompts.
//!
//! The oldest prompt is sure of half, so none starves. The rest goes to those with the fewest tokens left, so a short
//! one does not wait for a long one.

use super::messages::{ChunkLimit, Config, RequestId};

/// What the cheapest token costs. It is large so that rounding a dearer one's cost loses nothing.
const UNIT: u64 = 1 << 16;

/// How many times smaller a request has to be to go ahead of an older one. Prompts of about one size get their first
/// tokens sooner in turn than side by side.
pub const SMALLER: usize = 2;

/// The positions that a request has to compute before its next token.
#[derive(Clone, Copy)]
pub struct Prefill {
    pub request: RequestId,
    pub start: usize,
    pub tokens: usize,
    /// The fewest that a row may have.
    pub least: usize,
}

pub struct TokenBudget {
    total: u64,
    /// What a token costs from each position on.
    prices: Vec<(usize, u64)>,
    /// Each with the price of its tokens. The oldest is first.
    prefills: Vec<(Prefill, u64)>,
}

impl TokenBudget {
    pub fn new(config: &Config, limits: &[ChunkLimit], has_decodes: bool) -> Self {
        let total = config.prefill_tokens as u64 * UNIT;
        let price = |limit: &ChunkLimit| {
            let tokens = if has_decodes { limit.beside_decodes } else { limit.alone };
            (limit.from, total / tokens.clamp(1, config.prefill_tokens) as u64)
        };
        Self { total, prices: limits.iter().filter(|_| config.can_chunk).map(price).collect(), prefills: Vec::new() }
    }

    pub fn add(&mut self, prefill: Prefill) {
        let last = self.prefills.len();
        self.prefills.push((prefill, self.price(prefill.start)));
        if prefill.request < self.prefills[0].0.request {
            self.prefills.swap(0, last);
        }
    }

    /// Whether it would get a row if it were added.
    pub fn has_room_for(&self, prefill: Prefill) -> bool {
        if self.prefills.first().is_none_or(|(oldest, _)| prefill.request < oldest.request) {
            return true;
        }
        let ahead = self.prefills.iter().enumerate().map(|(index, &(other, price))| match index {
            _ if self.rank(index) <= prefill.tokens => (other.tokens as u64).saturating_mul(price),
            0 => self.guaranteed() as u64 * price,
            _ => 0,
        });
        ahead.fold(self.total, u64::saturating_sub) / self.price(prefill.start) >= prefill.least as u64
    }

    /// How many positions each request gets, for those that get any.
    pub fn divide(&self) -> impl Iterator<Item = (RequestId, usize)> {
        let mut counts = vec![0; self.prefills.len()];
        let mut left = self.total;
        if let Some((_, price)) = self.prefills.first() {
            counts[0] = self.guaranteed();
            // An image that cannot be cut may cost more than the whole budget.
            left = left.saturating_sub(counts[0] as u64 * price);
        }
        let mut order: Vec<_> = (0..counts.len()).collect();
        order.sort_unstable_by_key(|&index| (self.rank(index), self.prefills[index].0.request));
        for index in order {
            let (prefill, price) = self.prefills[index];
            let more = (prefill.tokens - counts[index]).min((left / price) as usize);
            if counts[index] + more >= prefill.least {
                counts[index] += more;
                left -= more as u64 * price;
            }
        }
        self.prefills.iter().map(|(prefill, _)| prefill.request).zip(counts).filter(|(_, count)| *count > 0)
    }

    fn price(&self, position: usize) -> u64 {
        self.prices.iter().rfind(|(from, _)| *from <= position).map_or(UNIT, |(_, price)| *price)
    }

    /// The tokens that the oldest gets, whoever else there is.
    fn guaranteed(&self) -> usize {
        let (oldest, price) = self.prefills[0];
        ((self.total / price).div_ceil(2) as usize).clamp(oldest.least, oldest.tokens)
    }

    /// The lowest is served first.
    fn rank(&self, index: usize) -> usize {
        let tokens = self.prefills[index].0.tokens;
        if index == 0 { tokens / SMALLER } else { tokens }
    }
}
