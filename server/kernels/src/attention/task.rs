//! One task: some queries that share a KV head, taken through some spans.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    SPAN, SPAN_BLOCKS, Step, fetch,
    plan::{MOST_TILES, Token, Unit, overlap, positions_of, spans_of},
    products::{AHEAD, Blocks, Lines, MOST_ROWS, Scores, blocks_of},
    rounding::{hadamard, round_pairs},
    softmax::{Row, Totals, merge},
};
use crate::{
    BLOCK_SIZE,
    cache::Storage,
    memory::{Disjoint, LINE, Line, Scratch},
    simd::{enter, vectors::Vectors},
};

const MOST_QUERIES: usize = MOST_TILES * MOST_ROWS;

#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub unit: &'a Unit<'a>,
    pub kv_head: usize,
}

/// What the tasks of one loop have in common.
pub struct Tasks<'a> {
    pub step: &'a Step<'a>,
    pub tokens: &'a [Token],
    pub cache: &'a [f32],
    pub results: Results<'a>,
}

pub enum Results<'a> {
    /// The partial result of each span is kept.
    Ahead(Disjoint<'a, Line>),
    /// Those, and then the task's own spans, are merged into the output.
    Finished { partials: &'a [Line], out: Disjoint<'a, f32> },
}

#[derive(Clone, Copy)]
struct Query<'a> {
    token: &'a Token,
    head: usize,
}

/// A thread's space. Only the first two parts last from task to task.
struct Space<'a> {
    /// The rotated queries, a tile after another.
    queries: &'a mut [Lines],
    /// What each one's scores have yet to be multiplied by.
    factors: &'a mut [f32],
    head: &'a mut [f32],
    tile: TileSpace<'a>,
    /// The partial result of each query for all spans so far.
    merged: &'a mut [Line],
}

/// For one tile in one span.
struct TileSpace<'a> {
    scores: &'a mut Scores,
    value_scales: &'a mut [f32; SPAN],
    results: &'a mut [Line],
}

#[derive(Clone, Copy)]
struct Tile<'a> {
    queries: &'a [Query<'a>],
    rotated: &'a [Lines],
    factors: &'a [f32],
}

impl Tasks<'_> {
    /// The thread will most likely go on to `next`.
    #[inline(always)]
    pub fn run<S: Vectors>(&self, simd: S, task: Task, next: Option<Task>, scratch: &mut Scratch) {
        let (attention, unit) = (self.step.attention, task.unit);
        let (count, size) = (unit.queries.len(), attention.partial_lines());
        let mut queries = [Query { token: &self.tokens[0], head: 0 }; MOST_QUERIES];
        for (query, index) in queries.iter_mut().zip(unit.queries.clone()) {
            *query = self.query(task, index);
        }
        let queries = &queries[..count];
        // As few tiles as can be, of about equal heights.
        let (height, query_lines) =
            (count.div_ceil(count.div_ceil(S::TILE_ROWS)), attention.layout.key_steps().div_ceil(LINE));
        let (mut space, is_prepared) = self.space(task, count.div_ceil(height) * query_lines, scratch);
        if !is_prepared && !unit.positions.is_empty() {
            self.prepare(simd, queries, height, &mut space);
        }
        if let Results::Finished { partials, .. } = self.results {
            for (query, merged) in queries.iter().zip(space.merged.chunks_exact_mut(size)) {
                self.merge_ahead(simd, *query, partials, merged);
            }
        }

        let spans = spans_of(&unit.positions);
        for span in spans.clone() {
            let blocks = self.blocks(task, next, span);
            for (index, queries) in queries.chunks(height).enumerate() {
                if span + 1 == spans.end {
                    self.fetch_rows(queries, next, index * height);
                }
                let tile = Tile {
                    queries,
                    rotated: &space.queries[index * query_lines..][..query_lines],
                    factors: &space.factors[index * height..][..queries.len()],
                };
                let visible = enter!(simd, self.attend(simd, tile, span, &blocks, &mut space.tile));
                for (row, latest) in space.tile.results.chunks_exact(size).take(queries.len()).enumerate() {
                    match &self.results {
                        _ if visible[row].is_empty() => {}
                        Results::Ahead(partials) => {
                            let start = queries[row].token.partial(queries[row].head, span) * size;
                            // SAFETY: the plan has each span of a query in one task.
                            unsafe { partials.part(start..start + size) }.copy_from_slice(latest);
                        }
                        Results::Finished { .. } => {
                            merge(simd, &mut space.merged[(index * height + row) * size..][..size], latest);
                        }
                    }
                }
            }
        }

        if let Results::Finished { out, .. } = &self.results {
            for (query, merged) in queries.iter().zip(space.merged.chunks_exact(size)) {
                let (head_dim, total) = (attention.layout.head_dim, Totals::read(merged).total);
                let start = self.out_start(*query);
                // SAFETY: the plan finishes each query in one task.
                let out = unsafe { out.part(start..start + head_dim) };
                out.iter_mut().zip(cast_slice::<_, f32>(&merged[1..])).for_each(|(out, sum)| *out = sum / total);
            }
        }
    }

    /// Also says whether the thread's last task has left the same queries in it.
    #[inline(always)]
    fn space<'s>(&self, task: Task, query_lines: usize, scratch: &'s mut Scratch) -> (Space<'s>, bool) {
        let (attention, queries) = (self.step.attention, &task.unit.queries);
        let lengths = [
            query_lines * MOST_ROWS,
            MOST_QUERIES / LINE,
            attention.layout.padded_dim() / LINE,
            size_of::<Scores>() / size_of::<Line>(),
            SPAN / LINE,
            MOST_ROWS * attention.partial_lines(),
            queries.len() * attention.partial_lines(),
        ];
        let label = (queries.start * attention.num_kv_heads + task.kv_head) * MOST_QUERIES + queries.len() - 1;
        let (mut lines, is_prepared) = scratch.labelled(label, lengths.iter().sum());
        let [queries, factors, head, scores, value_scales, results, merged] =
            lengths.map(|length| lines.split_off_mut(..length).expect("the lengths add up"));
        let space = Space {
            queries: queries.as_chunks_mut().0,
            factors: cast_slice_mut(factors),
            head: cast_slice_mut(head),
            tile: TileSpace {
                scores: &mut scores.as_chunks_mut().0.as_chunks_mut().0[0],
                value_scales: &mut cast_slice_mut(value_scales).as_chunks_mut().0[0],
                results,
            },
            merged,
        };
        (space, is_prepared)
    }

    #[inline(always)]
    fn prepare<S: Vectors>(&self, simd: S, queries: &[Query], height: usize, space: &mut Space) {
        let attention = self.step.attention;
        let layout = attention.layout;
        let (steps, group, head) = (layout.key_steps(), layout.hadamard_group(), &mut *space.head);
        for (index, (query, factor)) in queries.iter().zip(&mut *space.factors).enumerate() {
            self.step.rotated_head(simd, query.token.row, query.head, attention.query_norm.as_ref(), head);
            let scale = attention.scale_at(query.token.position) / group as f32;
            head.iter_mut().for_each(|value| *value *= scale);
            hadamard(&mut head[..layout.head_dim], group);
            *factor = if layout.keys.is_integer() { round_pairs(simd, head, steps, Storage::Int16) } else { 1.0 };
            let tile = &mut space.queries[index / height * steps.div_ceil(LINE)..][..steps.div_ceil(LINE)];
            for (lines, &words) in tile.iter_mut().zip(head.as_chunks().0) {
                lines[index % height] = Line(words);
            }
        }
    }

    /// Fetches the output of `queries`, and as many of the next task's queries from number `first` on.
    #[inline(always)]
    fn fetch_rows(&self, queries: &[Query], next: Option<Task>, first: usize) {
        if let Results::Finished { out, .. } = &self.results {
            for query in queries {
                fetch(out.address(self.out_start(*query)), self.step.attention.layout.head_dim);
            }
        }
        let Some(next) = next else { return };
        for index in next.unit.queries.clone().skip(first).take(queries.len()) {
            let Query { token, head } = self.query(next, index);
            self.step.fetch_head(token.row, head);
        }
    }

    #[inline(always)]
    fn query(&self, task: Task, index: usize) -> Query<'_> {
        let group = self.step.attention.group();
        Query { token: &self.tokens[index / group], head: task.kv_head * group + index % group }
    }

    #[inline(always)]
    fn out_start(&self, Query { token, head }: Query) -> usize {
        (token.row * self.step.attention.num_heads + head) * self.step.attention.layout.head_dim
    }

    /// Starts `merged` with the query's sink and the spans that were computed ahead.
    #[inline(always)]
    fn merge_ahead<S: Vectors>(&self, simd: S, Query { token, head }: Query, partials: &[Line], merged: &mut [Line]) {
        let attention = self.step.attention;
        merged.fill(Line([0.0; LINE]));
        Totals::start(attention.sinks.as_ref().map(|sinks| sinks[head])).write(merged);
        for span in overlap(&token.ahead, &spans_of(&token.visible)) {
            merge(simd, merged, &partials[token.partial(head, span) * merged.len()..][..merged.len()]);
        }
    }

    /// The blocks that the task reads of a span.
    ///
    /// No earlier block may be read, even at weight zero: behind a window it has another owner, and may hold NaN.
    #[inline(always)]
    fn blocks(&self, task: Task, next: Option<Task>, span: usize) -> Blocks<'_> {
        let (layout, own) = (self.step.attention.layout, overlap(&task.unit.positions, &positions_of(span)));
        let starts_from = |Task { unit, kv_head }: Task<'_>, position: usize, starts: &mut [usize]| {
            let table = &unit.table[blocks_of(&(position..unit.positions.end))];
            starts.iter_mut().zip(table).map(|(start, &block)| *start = self.step.head_start(block, kv_head)).count()
        };
        let (mut starts, first) = ([0; SPAN_BLOCKS + AHEAD], own.start % SPAN / BLOCK_SIZE);
        let mut filled = first + starts_from(task, own.start, &mut starts[first..]);
        if let Some(next) = next {
            filled += starts_from(next, next.unit.positions.start, &mut starts[filled..]);
        }
        let last = starts[filled - 1];
        starts[filled..].fill(last);
        Blocks { cache: self.cache, layout, starts }
    }

    /// Returns the positions of the span that each query sees. One that sees any has its partial result in `results`.
    #[inline(always)]
    fn attend<S: Vectors>(
        &self,
        simd: S,
        Tile { queries, rotated, factors }: Tile,
        span: usize,
        blocks: &Blocks,
        TileSpace { scores, value_scales, results }: &mut TileSpace,
    ) -> [Range<usize>; MOST_ROWS] {
        let (attention, first, rows) = (self.step.attention, span * SPAN, queries.len());
        let (mut visible, mut start, mut end) = ([const { 0..0 }; MOST_ROWS], SPAN, 0);
        for (visible, query) in visible.iter_mut().zip(queries) {
            let own = overlap(&query.token.visible, &positions_of(span));
            if !own.is_empty() {
                *visible = own.start - first..own.end - first;
                (start, end) = (start.min(visible.start), end.max(visible.end));
            }
        }
        let (seen, size) = (start..end, attention.partial_lines());
        if seen.is_empty() {
            return visible;
        }
        blocks.score(simd, rows, &seen, rotated, scores);
        let is_integer = attention.layout.values.is_integer();
        if is_integer {
            blocks.value_scales(&seen, value_scales);
        }

        // Each pass takes all the rows, so that one row's last steps overlap with the next one's first.
        let (mut bests, is_adjusted) =
            ([0.0; MOST_ROWS], attention.softcap.is_some() || attention.alibi_slopes.is_some());
        let seeing = || (0..rows).filter(|&row| !visible[row].is_empty());
        for row in seeing() {
            let mut scores = Row { scores, row, blocks: blocks_of(&seen) };
            if is_adjusted {
                let slope = attention.alibi_slopes.as_ref().map(|slopes| slopes[queries[row].head]);
                scores.adjust(simd, factors[row], attention.softcap, slope, queries[row].token.position - first);
            }
            bests[row] = scores.mask(simd, &visible[row]);
        }
        for row in seeing() {
            let (mut scores, factor) =
                (Row { scores, row, blocks: blocks_of(&seen) }, if is_adjusted { 1.0 } else { factors[row] });
            let totals = if is_integer {
                scores.exponentiate(simd, factor, bests[row], Some(value_scales))
            } else {
                scores.exponentiate(simd, factor, bests[row], None)
            };
            totals.write(&mut results[row * size..]);
        }
        if is_integer {
            for row in seeing() {
                Row { scores, row, blocks: blocks_of(&seen) }.round(simd, Totals::read(&results[row * size..]).unit);
            }
        }
        blocks.mix(simd, rows, &seen, scores, cast_slice_mut(&mut results[1..]), size * LINE);
        visible
    }
}
