//! Causal attention over the paged cache, with the rotation of queries and keys and the cache write.

mod cache;
mod softmax;

use std::ops::Range;

use cache::{Layout, Writer, head_len};

use crate::{
    BLOCK_SIZE, Batch, BlockPool, Cpu, Dtype, Element, Norm, Placement, Sequence,
    element::with_element,
    memory::{Disjoint, LINE, Line, Scratch},
    simd::{Simd, dispatch},
    tile::{Ahead, Order, Panel, Pieces, Sums, put_row, with_rows},
};

/// This rank's heads. Its input rows hold the queries, then the keys, then the values.
#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// An earlier layer has cached the keys and values, so the rows hold only queries.
    pub shares_kv: bool,
}

impl AttentionShape {
    pub(crate) fn inputs(self) -> usize {
        (self.num_heads + if self.shares_kv { 0 } else { 2 * self.num_kv_heads }) * self.head_dim
    }

    pub(crate) fn outputs(self) -> usize {
        self.num_heads * self.head_dim
    }
}

pub struct Attention {
    pub shape: AttentionShape,
    pub scale: f32,
    /// A query sees this many positions, its own included.
    pub window: Option<usize>,
    pub softcap: Option<f32>,
    /// One for each head.
    pub alibi_slopes: Option<Vec<f32>>,
    /// For each head, one more score, which takes its share of the softmax and has no value.
    pub sinks: Option<Vec<f32>>,
    /// `(beta, period)` multiplies a query by `1 + beta * ln(1 + position / period)`, with the quotient rounded down.
    pub query_scaling: Option<(f32, usize)>,
    /// Applied to each head before it is rotated.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub value_norm: Option<Norm>,
    pub cache_dtype: Dtype,
    pub placement: Placement,
}

pub(crate) struct Inputs<'a> {
    pub qkv: &'a [f32],
    /// Each row holds the cosines and then the sines for that token. It is empty if nothing rotates.
    pub rotation: &'a [f32],
    /// Rows that the batch does not want are cached, but their output may be left as it was.
    pub only_for_logits: bool,
}

impl Attention {
    /// What it needs of each block.
    pub(crate) fn cache_bytes(&self) -> usize {
        self.shape.num_kv_heads * head_len(self.shape.head_dim) * self.cache_dtype.bytes()
    }

    pub(crate) fn run(&self, cpu: &mut Cpu, pool: &mut BlockPool, batch: &Batch, inputs: Inputs, out: &mut [f32]) {
        let Inputs { qkv, rotation, only_for_logits } = inputs;
        if out.is_empty() {
            return;
        }
        let item = self.cache_dtype.bytes();
        let (block_stride, offset) = (pool.block_bytes() / item, self.placement.offset / item);
        let layout = Layout { head_dim: self.shape.head_dim, block_stride, offset };
        let step = Step { attention: self, layout, qkv, rotation, rotated: rotation.len() / batch.tokens.len() };
        with_element!(self.cache_dtype, |E| {
            if !self.shape.shares_kv {
                step.write_cache::<E>(cpu, batch, pool.elements());
            }
            step.attend::<E>(cpu, batch, only_for_logits, pool.elements(), out);
        });
    }

    fn scale_at(&self, position: usize) -> f32 {
        self.scale * self.query_scaling.map_or(1.0, |(beta, period)| 1.0 + beta * ((position / period) as f32).ln_1p())
    }

    /// The positions that a query at `position` sees.
    #[inline(always)]
    fn visible(&self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }
}

struct Step<'a> {
    attention: &'a Attention,
    layout: Layout,
    qkv: &'a [f32],
    rotation: &'a [f32],
    /// How many of a head's dimensions rotate.
    rotated: usize,
}

/// A tile of the queries that share one KV head in one sequence. They are numbered by token, then by head.
struct Task<'a> {
    sequence: &'a Sequence<'a>,
    table: &'a [u32],
    first_row: usize,
    kv_head: usize,
    queries: Range<usize>,
}

#[derive(Clone, Copy, Default)]
struct Query {
    row: usize,
    head: usize,
    position: usize,
}

impl Step<'_> {
    /// Head number `head` of a row of `qkv`, counting through queries, keys and values.
    #[inline(always)]
    fn head(&self, row: usize, head: usize) -> &[f32] {
        let shape = self.attention.shape;
        &self.qkv[row * shape.inputs() + head * shape.head_dim..][..shape.head_dim]
    }

    #[inline(always)]
    fn rotated_head<S: Simd>(&self, simd: S, row: usize, head: usize, norm: Option<&Norm>, out: &mut [f32]) {
        out.copy_from_slice(self.head(row, head));
        if let Some(norm) = norm {
            norm.apply(simd, out);
        }
        let (cosines, sines) = self.rotation[row * self.rotated..][..self.rotated].split_at(self.rotated / 2);
        let (first, second) = out[..self.rotated].split_at_mut(self.rotated / 2);
        for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
        }
    }

    fn write_cache<E: Element>(&self, cpu: &mut Cpu, batch: &Batch, elements: &mut [E]) {
        const ROWS_PER_TASK: usize = 4;
        let AttentionShape { num_heads, num_kv_heads, head_dim, .. } = self.attention.shape;
        let cache_group = self.attention.placement.group;
        batch.check_writes(cache_group);
        let (isa, rows) = (cpu.isa, batch.rows().collect::<Vec<_>>());
        let writer = Writer { elements: Disjoint::new(elements), layout: self.layout, panel: isa.panel() };
        cpu.pool.run(rows.len().div_ceil(ROWS_PER_TASK), |task, scratch| {
            let (wide, narrow) = scratch.floats(4 * head_dim).split_at_mut(2 * head_dim);
            let (wide, wide_value) = wide.split_at_mut(head_dim);
            let (key, value) = bytemuck::cast_slice_mut::<_, E>(narrow)[..2 * head_dim].split_at_mut(head_dim);
            for (row, &(sequence, position)) in rows.iter().enumerate().skip(task * ROWS_PER_TASK).take(ROWS_PER_TASK) {
                for head in 0..num_kv_heads {
                    let norm = self.attention.key_norm.as_ref();
                    dispatch!(isa, |simd| self.rotated_head(simd, row, num_heads + head, norm, wide));
                    wide_value.copy_from_slice(self.head(row, num_heads + num_kv_heads + head));
                    if let Some(norm) = &self.attention.value_norm {
                        dispatch!(isa, |simd| norm.apply(simd, wide_value));
                    }
                    if wide_value.iter().fold(true, |fits, value| fits & (value.abs() <= E::LARGEST)) {
                        E::narrow(wide_value, value);
                    } else {
                        // Even at weight zero, an infinity would spoil the earlier queries of its tile, and with them a
                        // prefix that others share. A key spoils only the queries that see it.
                        value.fill(E::zeroed());
                        wide.fill(f32::NAN);
                    }
                    E::narrow(wide, key);
                    // SAFETY: `Batch::check_writes` has seen that no two rows have the same place in the cache.
                    unsafe { writer.write(head, sequence.table(cache_group), position, key, value) };
                }
            }
        });
    }

    fn attend<E: Element>(&self, cpu: &mut Cpu, batch: &Batch, only_for_logits: bool, elements: &[E], out: &mut [f32]) {
        let (isa, AttentionShape { num_heads, num_kv_heads, .. }) = (cpu.isa, self.attention.shape);
        let (group, mut tasks) = (num_heads / num_kv_heads, Vec::new());
        let mut first_row = 0;
        for sequence in &batch.sequences {
            let table = sequence.table(self.attention.placement.group);
            let tiles = Pieces::new(sequence.positions.len() * group, isa.tile_rows());
            let needed = |queries: &Range<usize>| {
                !only_for_logits
                    || batch.needs_logits_in(first_row + queries.start / group..first_row + queries.end.div_ceil(group))
            };
            for kv_head in 0..num_kv_heads {
                let task = |queries| Task { sequence, table, first_row, kv_head, queries };
                tasks.extend(tiles.iter().filter(needed).map(task));
            }
            first_row += sequence.positions.len();
        }
        let out = Disjoint::new(out);
        cpu.pool.run(tasks.len(), |task, scratch| {
            dispatch!(isa, |simd| self.attend_tile(simd, &tasks[task], elements, &out, scratch));
        });
    }

    /// Scores are kept by absolute position, and a position that a query does not see gets weight zero, which leaves
    /// a sum as it was. So a query's result is the same in any tile.
    #[inline(always)]
    fn attend_tile<S: Simd, E: Element>(
        &self,
        simd: S,
        task: &Task,
        cache: &[E],
        out: &Disjoint<f32>,
        scratch: &mut Scratch,
    ) {
        let attention = self.attention;
        let AttentionShape { num_heads, num_kv_heads, head_dim, .. } = attention.shape;
        let (group, rows) = (num_heads / num_kv_heads, task.queries.len());
        let mut queries = [Query::default(); LINE];
        for (query, index) in queries.iter_mut().zip(task.queries.clone()) {
            let (token, head) = (index / group, task.kv_head * group + index % group);
            *query = Query { row: task.first_row + token, head, position: task.sequence.positions.start + token };
        }
        let queries = &queries[..rows];
        // No earlier block may be read, even at weight zero: behind a window it has another owner, and may hold NaN.
        let first = attention.visible(queries[0].position).start / BLOCK_SIZE * BLOCK_SIZE;
        let seen = first..queries[rows - 1].position + 1;

        let head_lines = head_dim.next_multiple_of(BLOCK_SIZE) / LINE;
        let score_lines = seen.len().next_multiple_of(BLOCK_SIZE) / LINE;
        let (tile, rest) = scratch.lines(rows * (2 * head_lines + score_lines)).split_at_mut(rows * head_lines);
        let (mixed, scores) = rest.split_at_mut(rows * head_lines);
        let mixed: &mut [f32] = bytemuck::cast_slice_mut(mixed);

        for (index, query) in queries.iter().enumerate() {
            let head = &mut mixed[..head_dim];
            self.rotated_head(simd, query.row, query.head, attention.query_norm.as_ref(), head);
            let scale = attention.scale_at(query.position);
            head.iter_mut().for_each(|value| *value *= scale);
            put_row(tile, rows, index, head);
        }
        with_rows!(simd: S, rows, |ROWS| self.score::<S, E, ROWS>(simd, task, cache, seen.clone(), tile, scores));
        let mut totals = [0.0; LINE];
        for (index, query) in queries.iter().enumerate() {
            let visible = attention.visible(query.position);
            let row = softmax::Row {
                visible: visible.start - first..visible.end - first,
                softcap: attention.softcap,
                alibi_slope: attention.alibi_slopes.as_ref().map(|slopes| slopes[query.head]),
                sink: attention.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[query.head]),
            };
            totals[index] = row.exponentiate(simd, &mut scores[index..], rows);
        }
        with_rows!(simd: S, rows, |ROWS| self.mix::<S, E, ROWS>(simd, task, cache, seen, scores, mixed));

        for ((query, total), mixed) in queries.iter().zip(totals).zip(mixed.chunks_exact(head_lines * LINE)) {
            let start = (query.row * num_heads + query.head) * head_dim;
            // SAFETY: each pair of row and head is in one task.
            let out = unsafe { out.part(start..start + head_dim) };
            out.iter_mut().zip(mixed).for_each(|(out, sum)| *out = sum / total);
        }
    }

    /// `scores = tile * keys`, laid out as a tile in turn.
    #[inline(always)]
    fn score<S: Simd, E: Element, const ROWS: usize>(
        &self,
        simd: S,
        task: &Task,
        cache: &[E],
        seen: Range<usize>,
        tile: &[Line],
        scores: &mut [Line],
    ) {
        let keys = |position| self.layout.keys(S::PANEL, task.kv_head, task.table, position);
        for position in seen.clone().step_by(S::PANEL) {
            let next = keys((position + BLOCK_SIZE).min(seen.end - 1)).start;
            let ahead = Ahead { start: cache.as_ptr().wrapping_add(next), order: Order::contiguous(S::PANEL) };
            let mut sums = Sums::<S, ROWS>::zero(simd);
            sums.add_product(simd, tile, Panel::contiguous(&cache[keys(position)], S::PANEL), ahead);
            for half in 0..2 {
                let column = position - seen.start + half * S::LANES;
                let lines = &mut scores[column / LINE * ROWS..][..ROWS];
                for (line, sums) in lines.iter_mut().zip(&sums.0) {
                    simd.store(sums[half], &mut line.0[column % LINE..]);
                }
            }
        }
    }

    /// `mixed = weights * values`. It reads no value past `seen`, where another request may have left a NaN.
    #[inline(always)]
    fn mix<S: Simd, E: Element, const ROWS: usize>(
        &self,
        simd: S,
        task: &Task,
        cache: &[E],
        seen: Range<usize>,
        weights: &[Line],
        mixed: &mut [f32],
    ) {
        let stride = mixed.len() / ROWS;
        for dimension in (0..self.layout.head_dim).step_by(S::PANEL) {
            let values = |start: usize| {
                let positions = start..seen.end.min(start + BLOCK_SIZE);
                self.layout.values(S::PANEL, task.kv_head, task.table, positions, dimension)
            };
            let mut sums = Sums::<S, ROWS>::zero(simd);
            for start in seen.clone().step_by(BLOCK_SIZE) {
                let next = values((start + 2 * BLOCK_SIZE).min(seen.end - 1)).start;
                let ahead = Ahead { start: cache.as_ptr().wrapping_add(next), order: Order::contiguous(S::PANEL) };
                let panel = Panel::contiguous(&cache[values(start)], S::PANEL);
                sums.add_product(simd, &weights[(start - seen.start) / LINE * ROWS..], panel, ahead);
            }
            sums.store(simd, &mut mixed[dimension..], stride);
        }
    }
}
