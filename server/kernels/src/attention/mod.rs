//! Causal attention over the paged cache, with the rotation of queries and keys and the cache write.
//!
//! Keys are taken in *spans* at fixed positions. A query gets a partial result from each span alone, and merges those
//! in order. So it makes no difference to its bits which thread computes a span, or beside which other queries.

mod cache;
mod plan;
mod products;
mod rounding;
mod softmax;
mod task;
#[cfg(test)]
mod tests;

use std::ops::Range;

use cache::Layout;
use plan::{Plan, Unit};
use task::{Results, Task, Tasks};

use crate::{
    BLOCK_SIZE, Batch, BlockPool, Cpu, Fields, Kernel, Norm, Placement,
    kernel::{Call, expect_widths},
    memory::{Disjoint, LINE},
    simd::{dispatch, prefetch, vectors::Vectors},
};

const SPAN_BLOCKS: usize = 8;
const SPAN: usize = SPAN_BLOCKS * BLOCK_SIZE;

/// This rank's part of `text_gen.layers.ops.Heads`, which explains the fields.
///
/// A row of its first operand holds the queries, then the keys, then the values. If anything rotates, a row of the
/// second holds the cosines and then the sines.
pub struct Attention {
    num_heads: usize,
    num_kv_heads: usize,
    layout: Layout,
    /// An earlier layer has cached the keys and values, so the rows hold only queries.
    shares_kv: bool,
    scale: f32,
    window: Option<usize>,
    bidirectional_images: bool,
    softcap: Option<f32>,
    alibi_slopes: Option<Vec<f32>>,
    sinks: Option<Vec<f32>>,
    query_scaling: Option<(f32, usize)>,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    value_norm: Option<Norm>,
    placement: Placement,
}

impl Attention {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let query_scaling: Option<Vec<f32>> = fields.get("query_scaling")?;
        Ok(Self {
            num_heads: fields.get("num_heads")?,
            num_kv_heads: fields.get("num_kv_heads")?,
            layout: Layout {
                head_dim: fields.get("head_dim")?,
                keys: fields.get("key_storage")?,
                values: fields.get("value_storage")?,
            },
            shares_kv: fields.get("kv_source")?,
            scale: fields.get("scale")?,
            window: fields.get("window")?,
            bidirectional_images: fields.get("bidirectional_images")?,
            softcap: fields.get("softcap")?,
            alibi_slopes: fields.get("alibi_slopes")?,
            sinks: fields.get::<Option<&[f32]>>("sinks")?.map(<[f32]>::to_vec),
            query_scaling: query_scaling.map(|pair| (pair[0], pair[1] as usize)),
            query_norm: fields.get("query_norm")?,
            key_norm: fields.get("key_norm")?,
            value_norm: fields.get("value_norm")?,
            placement: fields.get("placement")?,
        })
    }

    #[inline(always)]
    fn inputs(&self) -> usize {
        (self.num_heads + if self.shares_kv { 0 } else { 2 * self.num_kv_heads }) * self.layout.head_dim
    }

    /// How many query heads share a KV head.
    #[inline(always)]
    fn group(&self) -> usize {
        self.num_heads / self.num_kv_heads
    }

    #[inline(always)]
    fn partial_lines(&self) -> usize {
        1 + self.layout.value_dim() / LINE
    }

    #[inline(always)]
    fn scale_at(&self, position: usize) -> f32 {
        self.scale * self.query_scaling.map_or(1.0, |(beta, period)| 1.0 + beta * ((position / period) as f32).ln_1p())
    }

    /// The positions that a query at `position` sees, unless it is in an image.
    #[inline(always)]
    fn visible(&self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// Those that a row of the batch sees.
    fn visible_to(&self, batch: &Batch, row: usize, position: usize) -> Range<usize> {
        match batch.images.visible_ends.get(row) {
            Some(&end) if self.bidirectional_images => self.visible(position).start..end as usize,
            _ => self.visible(position),
        }
    }
}

impl Kernel for Attention {
    fn width(&self, operands: &[usize], pools: &[BlockPool]) -> Result<usize, String> {
        self.placement.check(pools, self.num_kv_heads * self.layout.head_len() * size_of::<f32>())?;
        expect_widths(&operands[..1], &[self.inputs()])?;
        Ok(self.num_heads * self.layout.head_dim)
    }

    fn needs_all_rows(&self) -> bool {
        true
    }

    fn run(&mut self, call: Call, out: &mut [f32]) {
        if out.is_empty() {
            return;
        }
        let Call { cpu, pools, batch, rows, operands, only_for_logits, scratch, .. } = call;
        let (pool, rotation) = (&mut pools[self.placement.pool], operands.get(1).copied().unwrap_or_default());
        let block_stride = pool.block_bytes() / size_of::<f32>();
        let step = Step { attention: self, block_stride, qkv: operands[0], rotation, rotated: rotation.len() / rows };
        if !self.shares_kv {
            step.write_cache(cpu, batch, pool.elements());
        }
        let plan = Plan::new(self, batch, only_for_logits, cpu.pool.threads(), cpu.isa.tile_rows());
        let (partials, cache) = (scratch.lines(plan.partials * self.partial_lines()), &*pool.elements());
        let (step, tokens) = (&step, &plan.tokens[..]);
        attend(cpu, &plan.ahead, &Tasks { step, tokens, cache, results: Results::Ahead(Disjoint::new(partials)) });
        let results = Results::Finished { partials, out: Disjoint::new(out) };
        attend(cpu, &plan.finishing, &Tasks { step, tokens, cache, results });
    }
}

struct Step<'a> {
    attention: &'a Attention,
    /// Words from one block of the pool to the next.
    block_stride: usize,
    qkv: &'a [f32],
    rotation: &'a [f32],
    /// How many of a head's dimensions rotate.
    rotated: usize,
}

impl Step<'_> {
    #[inline(always)]
    fn head_start(&self, block: u32, kv_head: usize) -> usize {
        let Attention { placement, layout, .. } = self.attention;
        block as usize * self.block_stride + placement.offset / size_of::<f32>() + kv_head * layout.head_len()
    }

    /// Where head number `head` of a row of `qkv` starts, counting through queries, keys and values.
    #[inline(always)]
    fn input_start(&self, row: usize, head: usize) -> usize {
        row * self.attention.inputs() + head * self.attention.layout.head_dim
    }

    /// The processor does not foresee reads of one head in row after row.
    #[inline(always)]
    fn fetch_head(&self, row: usize, head: usize) {
        fetch(self.qkv.as_ptr().wrapping_add(self.input_start(row, head)), self.attention.layout.head_dim);
    }

    /// Padded with zeros.
    #[inline(always)]
    fn normed_head<S: Vectors>(&self, simd: S, row: usize, head: usize, norm: Option<&Norm>, out: &mut [f32]) {
        let (out, padding) = out.split_at_mut(self.attention.layout.head_dim);
        out.copy_from_slice(&self.qkv[self.input_start(row, head)..][..out.len()]);
        padding.fill(0.0);
        if let Some(norm) = norm {
            norm.apply(simd, out);
        }
    }

    #[inline(always)]
    fn rotated_head<S: Vectors>(&self, simd: S, row: usize, head: usize, norm: Option<&Norm>, out: &mut [f32]) {
        self.normed_head(simd, row, head, norm, out);
        let (cosines, sines) = self.rotation[row * self.rotated..][..self.rotated].split_at(self.rotated / 2);
        let (first, second) = out[..self.rotated].split_at_mut(self.rotated / 2);
        for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
        }
    }

    fn write_cache(&self, cpu: &mut Cpu, batch: &Batch, cache: &mut [f32]) {
        const WRITES_PER_TASK: usize = 8;
        const ROWS_AHEAD: usize = 4;
        let Attention { num_heads, num_kv_heads, layout, placement, ref key_norm, ref value_norm, .. } =
            *self.attention;
        batch.check_writes(placement.group);
        // Each block that is written, with the first of its rows and their positions.
        let (mut blocks, mut row) = (Vec::new(), 0);
        for sequence in &batch.sequences {
            for index in products::blocks_of(&sequence.positions) {
                let own = plan::overlap(&sequence.positions, &(index * BLOCK_SIZE..(index + 1) * BLOCK_SIZE));
                blocks.push((sequence.table(placement.group)[index], row, own.clone()));
                row += own.len();
            }
        }
        let (isa, cache, heads) = (cpu.isa, Disjoint::new(cache), blocks.len() * num_kv_heads);
        let per_task = (WRITES_PER_TASK * blocks.len()).div_ceil(row);
        cpu.pool.run(heads.div_ceil(per_task), |task, scratch| {
            let (key, value) = scratch.floats(2 * layout.padded_dim()).split_at_mut(layout.padded_dim());
            for index in task * per_task..heads.min((task + 1) * per_task) {
                let (kv_head, (block, first_row, positions)) = (index / blocks.len(), &blocks[index % blocks.len()]);
                let start = self.head_start(*block, kv_head);
                let (block, _, next) = &blocks[(index + 1) % blocks.len()];
                let next_head = cache.address(self.head_start(*block, (index + 1) / blocks.len()));
                layout.fetch_for_write(next_head, next.start % BLOCK_SIZE, isa.panel());
                // SAFETY: `Batch::check_writes` has seen that the blocks differ, and each head of one is in one task.
                let head = unsafe { cache.part(start..start + layout.head_len()) };
                dispatch!(isa, |simd| for (row, position) in (*first_row..).zip(positions.clone()) {
                    self.fetch_head(row + ROWS_AHEAD, num_heads + kv_head);
                    self.fetch_head(row + ROWS_AHEAD, num_heads + num_kv_heads + kv_head);
                    self.rotated_head(simd, row, num_heads + kv_head, key_norm.as_ref(), key);
                    self.normed_head(simd, row, num_heads + num_kv_heads + kv_head, value_norm.as_ref(), value);
                    layout.write(simd, head, position % BLOCK_SIZE, key, value);
                });
            }
        });
    }
}

#[inline(always)]
fn fetch(start: *const f32, len: usize) {
    (0..len).step_by(LINE).for_each(|offset| prefetch(start.wrapping_add(offset)));
}

/// Threads start on equal stretches of the tasks, so those go head by head, which gives each about equal work.
fn attend(cpu: &mut Cpu, units: &[Unit], tasks: &Tasks) {
    let (isa, count) = (cpu.isa, units.len() * tasks.step.attention.num_kv_heads);
    let task = |index: usize| Task { unit: &units[index % units.len()], kv_head: index / units.len() };
    cpu.pool.run(count, |index, scratch| {
        let next = (index + 1 < count).then(|| task(index + 1));
        dispatch!(isa, |simd| tasks.run(simd, task(index), next, scratch));
    });
}
