//! The recurrences of the gated delta net and of Mamba 2. `text_gen.layers.scan` defines them.
//!
//! The columns of a head's state do not mix. So a task takes a tile of columns, small enough for the L1 cache, through
//! all of a chunk's tokens: the state crosses the memory bus once each way, however long the chunk is. Every token
//! takes the same arithmetic, so a prompt has the same bits in chunks of any size as when it is decoded.

use std::ops::Range;

use crate::{
    BlockPool, Cpu, Fields, Kernel, Placement,
    kernel::{Call, expect_widths},
    math::{exp, sum_pairs},
    memory::{Disjoint, LINE},
    simd::{Simd, dispatch, enter, prefetch},
    spans::{HeldDrafts, Span},
};

/// The columns of the widest tile. With keys of 128 that is 16 KiB.
const MOST_COLUMNS: usize = 32;
const ROWS_AHEAD: usize = 4;
/// Under the square root that normalizes the delta rule's queries and keys.
const NORM_EPSILON: f32 = 1e-6;

pub struct Scan {
    num_heads: usize,
    heads_per_group: usize,
    /// How many heads of the first group are on earlier ranks.
    first_in_group: usize,
    num_groups: usize,
    key_dim: usize,
    value_dim: usize,
    is_delta_rule: bool,
    /// These three are by head. The first is `-exp(A_log)`.
    decay_rates: Vec<f32>,
    step_bias: Vec<f32>,
    skip: Vec<f32>,
    step_limits: [f32; 2],
    /// The state is `[head][tile][key_dim][column]`.
    placement: Placement,
    held: HeldDrafts,
}

/// What one token does to one head, with the norms of its query and key folded in:
///
/// `state = decay * state + outer(key, gain * (value - recall * key @ state))`, `out = read * query @ state`.
#[derive(Clone, Copy, Default)]
struct Factors {
    decay: f32,
    gain: f32,
    recall: f32,
    read: f32,
}

/// One task's view of the operands and the output.
struct Tile<'a> {
    scan: &'a Scan,
    qkv: &'a [f32],
    factors: &'a [Factors],
    /// Accepted drafts need none.
    out: Option<&'a Disjoint<'a, f32>>,
    head: usize,
    /// Of the head's values. The tile may be wider, by padding.
    columns: Range<usize>,
}

impl Scan {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let (num_heads, heads_per_group): (usize, usize) = (fields.get("num_heads")?, fields.get("heads_per_group")?);
        let first_in_group = fields.get::<usize>("first_head")? % heads_per_group;
        let skip: Option<&[f32]> = fields.get("skip")?;
        Ok(Self {
            num_heads,
            heads_per_group,
            first_in_group,
            num_groups: if num_heads == 0 { 0 } else { (first_in_group + num_heads).div_ceil(heads_per_group) },
            key_dim: fields.get("key_dim")?,
            value_dim: fields.get("value_dim")?,
            is_delta_rule: fields.get("is_delta_rule")?,
            decay_rates: fields.get::<&[f32]>("log_decay")?.iter().map(|log| -log.exp()).collect(),
            step_bias: fields.get::<&[f32]>("step_bias")?.to_vec(),
            skip: skip.map_or_else(|| vec![0.0; num_heads], <[f32]>::to_vec),
            step_limits: [fields.get("least_step")?, fields.get("most_step")?],
            placement: fields.get("placement")?,
            held: HeldDrafts::default(),
        })
    }

    fn qkv_width(&self) -> usize {
        2 * self.num_groups * self.key_dim + self.num_heads * self.value_dim
    }

    fn steps_width(&self) -> usize {
        self.num_heads * (1 + usize::from(self.is_delta_rule))
    }

    fn padded_value_dim(&self) -> usize {
        self.value_dim.next_multiple_of(LINE)
    }

    /// Where in a row a head's query, key and values start.
    #[inline(always)]
    fn offsets(&self, head: usize) -> [usize; 3] {
        let query = (self.first_in_group + head) / self.heads_per_group * self.key_dim;
        let queries = self.num_groups * self.key_dim;
        [query, queries + query, 2 * queries + head * self.value_dim]
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, qkv: &[f32], steps: &[f32], head: usize) -> Factors {
        let (raw, [least, most]) = (steps[head] + self.step_bias[head], self.step_limits);
        let step = if raw > 20.0 { raw } else { exp(simd, raw).ln_1p() }.clamp(least, most);
        let decay = exp(simd, step * self.decay_rates[head]);
        if !self.is_delta_rule {
            return Factors { decay, gain: step, recall: 0.0, read: 1.0 };
        }
        let [query, key, _] = self.offsets(head);
        let (query, key) = (&qkv[query..][..self.key_dim], &qkv[key..][..self.key_dim]);
        let query_scale = 1.0 / (sum_pairs(query, query, |a, b| a * b) + NORM_EPSILON).sqrt();
        let key_scale = 1.0 / (sum_pairs(key, key, |a, b| a * b) + NORM_EPSILON).sqrt();
        let gain = key_scale / (1.0 + exp(simd, -steps[self.num_heads + head]));
        Factors { decay, gain, recall: decay * key_scale, read: query_scale / (self.key_dim as f32).sqrt() }
    }

    /// By row and head.
    fn all_factors(&self, cpu: &mut Cpu, qkv: &[f32], steps: &[f32]) -> Vec<Factors> {
        const PER_TASK: usize = 16;
        let (isa, heads, widths) = (cpu.isa, self.num_heads, [self.qkv_width(), self.steps_width()]);
        let mut all = vec![Factors::default(); steps.len() / widths[1] * heads];
        cpu.pool.for_each_chunk(&mut all, PER_TASK, |task, own, _| {
            dispatch!(isa, |simd| {
                for (index, factors) in (task * PER_TASK..).zip(own) {
                    let row = index / heads;
                    *factors = self.factors(simd, &qkv[row * widths[0]..], &steps[row * widths[1]..], index % heads);
                }
            });
        });
        all
    }

    fn scan(&self, cpu: &mut Cpu, states: &mut [f32], spans: &[Span], operands: [&[f32]; 2], out: Option<&mut [f32]>) {
        fn lanes<S: Simd>(_: S) -> usize {
            S::LANES
        }
        if self.num_heads == 0 || spans.is_empty() {
            return;
        }
        let ([qkv, steps], isa, padded) = (operands, cpu.isa, self.padded_value_dim());
        let factors = self.all_factors(cpu, qkv, steps);
        let (states, out) = (Disjoint::new(states), out.map(Disjoint::new));
        let width = 2 * dispatch!(isa, |simd| lanes(simd));
        let tiles = self.value_dim.div_ceil(width);
        cpu.pool.run(spans.len() * self.num_heads * tiles, |task, scratch| {
            let (span, head) = (&spans[task / tiles / self.num_heads], task / tiles % self.num_heads);
            let first = task % tiles * width;
            let start = span.state + (head * padded + first) * self.key_dim;
            // SAFETY: spans have distinct states, of which each tile is given out once.
            let state = unsafe { states.part(start..start + width.min(padded - first) * self.key_dim) };
            let columns = first..self.value_dim.min(first + width);
            let tile = Tile { scan: self, qkv, factors: &factors, out: out.as_ref(), head, columns };
            if span.is_new {
                state.fill(0.0);
            }
            dispatch!(isa, |simd| tile.advance(simd, state, span.known.clone()));
            if !span.drafts.is_empty() {
                // Still in the L1 cache, and the copy never leaves it.
                let copy = scratch.floats(state.len());
                copy.copy_from_slice(state);
                dispatch!(isa, |simd| tile.advance(simd, copy, span.drafts.clone()));
            }
        });
    }
}

impl Tile<'_> {
    /// Rows are too far apart for the hardware to follow. A miss on the output would hold up the state's stores too.
    #[inline(always)]
    fn prefetch_row(&self, row: usize, [query, key, values]: [usize; 3]) {
        let lines =
            |start: *const f32, len: usize| (0..len).step_by(LINE).for_each(|at| prefetch(start.wrapping_add(at)));
        let (scan, index) = (self.scan, row * self.scan.num_heads + self.head);
        let inputs = &self.qkv[row * scan.qkv_width()..];
        lines(&inputs[query], scan.key_dim);
        lines(&inputs[key], scan.key_dim);
        lines(&inputs[values + self.columns.start], self.columns.len());
        prefetch(&self.factors[index]);
        if let Some(out) = self.out {
            lines(out.address(index * scan.value_dim + self.columns.start), self.columns.len());
        }
    }

    #[inline(always)]
    fn advance<S: Simd>(&self, simd: S, state: &mut [f32], rows: Range<usize>) {
        match (state.len() / self.scan.key_dim / S::LANES, self.scan.is_delta_rule) {
            (2, true) => enter!(simd, self.advance_as::<S, 2, true>(simd, state, rows)),
            (2, false) => enter!(simd, self.advance_as::<S, 2, false>(simd, state, rows)),
            (1, true) => enter!(simd, self.advance_as::<S, 1, true>(simd, state, rows)),
            (1, false) => enter!(simd, self.advance_as::<S, 1, false>(simd, state, rows)),
            _ => unreachable!("a tile is one or two vectors wide"),
        }
    }

    /// One pass over the state for each token. The pass that writes a state also reads it with the next token's key.
    #[inline(always)]
    fn advance_as<S: Simd, const VECTORS: usize, const DELTA_RULE: bool>(
        &self,
        simd: S,
        state: &mut [f32],
        rows: Range<usize>,
    ) {
        let Self { scan, qkv, head, .. } = *self;
        let (width, row_width, zero) = (VECTORS * S::LANES, scan.qkv_width(), simd.splat(0.0));
        let [query, key, values] = scan.offsets(head);
        let at = |row: usize, offset: usize| &qkv[row * row_width + offset..][..scan.key_dim];
        let state_len = state.len();

        let mut recalled = [zero; VECTORS];
        if DELTA_RULE {
            for (own, &key) in state.chunks_exact(width).zip(at(rows.start, key)) {
                for (vector, sum) in recalled.iter_mut().enumerate() {
                    *sum = simd.mul_add(simd.splat(key), simd.load(&own[vector * S::LANES..]), *sum);
                }
            }
        }
        for row in rows.clone() {
            let Factors { decay, gain, recall, read } = self.factors[row * scan.num_heads + head];
            let own_values = &qkv[row * row_width + values..][self.columns.clone()];
            let mut lanes = unpack(simd, recalled);
            for (lane, value) in lanes.iter_mut().zip(own_values) {
                *lane = gain * if DELTA_RULE { value - recall * *lane } else { *value };
            }
            lanes[own_values.len()..].fill(0.0);
            let mut update = [zero; VECTORS];
            for (vector, update) in update.iter_mut().enumerate() {
                *update = simd.load(&lanes[vector * S::LANES..]);
            }
            if row + ROWS_AHEAD < rows.end {
                self.prefetch_row(row + ROWS_AHEAD, [query, key, values]);
            }

            let (mut sums, decay, is_last) = ([zero; VECTORS], simd.splat(decay), row + 1 == rows.end);
            recalled = [zero; VECTORS];
            let next_keys = at(if is_last { row } else { row + 1 }, key);
            let inputs = at(row, query).iter().zip(at(row, key)).zip(next_keys);
            for (own, ((&query, &key), &next_key)) in state.chunks_exact_mut(width).zip(inputs) {
                for vector in 0..VECTORS {
                    let own = &mut own[vector * S::LANES..];
                    if is_last {
                        // This thread's next tile.
                        prefetch(own.as_ptr().wrapping_add(state_len));
                    }
                    // The decayed state is never rounded on its own, where it could be a slow subnormal.
                    let new = simd.mul_add(decay, simd.load(own), simd.mul_add(simd.splat(key), update[vector], zero));
                    simd.store(new, own);
                    sums[vector] = simd.mul_add(simd.splat(query), new, sums[vector]);
                    if DELTA_RULE {
                        recalled[vector] = simd.mul_add(simd.splat(next_key), new, recalled[vector]);
                    }
                }
            }

            if let Some(out) = self.out {
                let start = (row * scan.num_heads + head) * scan.value_dim;
                // SAFETY: these columns of this head, in the rows of this span, belong to this task alone.
                let out = unsafe { out.part(start + self.columns.start..start + self.columns.end) };
                let (sums, skip) = (unpack(simd, sums), scan.skip[head]);
                for ((out, sum), value) in out.iter_mut().zip(&sums).zip(own_values) {
                    *out = read * sum + skip * value;
                }
            }
        }
    }
}

#[inline(always)]
fn unpack<S: Simd, const VECTORS: usize>(simd: S, vectors: [S::Vector; VECTORS]) -> [f32; MOST_COLUMNS] {
    let mut lanes = [0.0; MOST_COLUMNS];
    for (index, &vector) in vectors.iter().enumerate() {
        simd.store(vector, &mut lanes[index * S::LANES..]);
    }
    lanes
}

impl Kernel for Scan {
    fn width(&self, operands: &[usize], pools: &[BlockPool]) -> Result<usize, String> {
        self.placement.check(pools, self.num_heads * self.key_dim * self.padded_value_dim() * size_of::<f32>())?;
        expect_widths(operands, &[self.qkv_width(), self.steps_width()]).and(Ok(self.num_heads * self.value_dim))
    }

    fn needs_all_rows(&self) -> bool {
        true
    }

    fn run(&mut self, Call { cpu, pools, batch, operands, .. }: Call, out: &mut [f32]) {
        let (pool, qkv, steps) = (&mut pools[self.placement.pool], operands[0], operands[1]);
        let spans = Span::of(batch, self.placement, pool);
        self.scan(cpu, pool.elements(), &spans, [qkv, steps], Some(out));
        self.held.hold(cpu, &spans, &[(qkv, self.qkv_width()), (steps, self.steps_width())]);
    }

    fn accept_drafts(&mut self, cpu: &mut Cpu, pools: &mut [BlockPool], counts: &[u32]) {
        let spans = self.held.accept(counts);
        let operands = [self.held.operand(0), self.held.operand(1)];
        self.scan(cpu, pools[self.placement.pool].elements(), &spans, operands, None);
    }
}
