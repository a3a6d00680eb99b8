//! The product with quantized weights, cut into tasks that suit the caches.

use std::ops::Range;

use super::{Matrix, output::Output};
use crate::{
    Bits, Cpu,
    memory::{Buffer, Disjoint, Line},
    quantized::{Ahead, Blocks, GROUP, Panel, multiply_tile, put_row},
    simd::{Integers, Simd, dispatch, dispatch_integers},
    tile::{Pieces, with_rows},
};

/// A task's share of `x` stays in the second-level cache.
const TASK_LINES: usize = 4096;
const TASK_ROWS: usize = 96;
/// Even, so that a gate stays with its values.
const TASK_PANELS: usize = 2;
/// A lone tile waits on memory, and fetches this many blocks ahead.
const LONE_TILE_LOOKAHEAD: usize = 8;

pub fn multiply(cpu: &mut Cpu, blocks: Blocks, input_scales: &[f32], rows: usize, x: &[f32], output: Output) {
    let (isa, matrix) = (cpu.isa, output.matrix);
    let groups = matrix.inputs.div_ceil(GROUP);
    let tiles = Pieces::new(rows, isa.tile_rows());

    let (packed, scales) = cpu.packed_input.lines(rows * groups + rows).split_at_mut(rows * groups);
    let scales = &mut bytemuck::cast_slice_mut::<_, f32>(scales)[..rows];
    let parts = (Disjoint::new(packed), Disjoint::new(scales));
    cpu.pool.run(tiles.count, |tile, scratch| {
        let rows = tiles.get(tile);
        // SAFETY: tiles have no row in common.
        let (tile, scales) =
            unsafe { (parts.0.part(rows.start * groups..rows.end * groups), parts.1.part(rows.clone())) };
        let scaled = scratch.floats(matrix.inputs);
        dispatch!(isa, |_simd| for (row, scale) in scales.iter_mut().enumerate() {
            let x = &x[(rows.start + row) * matrix.inputs..];
            scaled.iter_mut().zip(x).zip(input_scales).for_each(|((scaled, x), factor)| *scaled = x * factor);
            *scale = put_row(tile, rows.len(), row, scaled);
        });
    });

    let panel_count = matrix.panel_count();
    let column_tasks = panel_count.div_ceil(TASK_PANELS);
    let task_rows = (TASK_LINES / groups.max(1)).clamp(isa.tile_rows(), TASK_ROWS);
    let row_tasks = Pieces::new(tiles.count, task_rows / isa.tile_rows());
    let product = Product { matrix, blocks, groups, packed, scales, tiles, output };
    cpu.pool.run(row_tasks.count * column_tasks, |task, scratch| {
        let first_panel = task % column_tasks * TASK_PANELS;
        let panels = first_panel..panel_count.min(first_panel + TASK_PANELS);
        let tiles = row_tasks.get(task / column_tasks);
        dispatch_integers!(isa, |integers| product.task(integers, tiles, panels, scratch));
    });
}

struct Product<'a> {
    matrix: &'a Matrix,
    blocks: Blocks,
    groups: usize,
    /// The tiles of `x`, end to end.
    packed: &'a [Line],
    /// One for each row of `x`.
    scales: &'a [f32],
    tiles: Pieces,
    output: Output<'a>,
}

impl Product<'_> {
    #[inline(always)]
    fn task<I: Integers>(&self, integers: I, tiles: Range<usize>, panels: Range<usize>, scratch: &mut Buffer) {
        let (simd, width) = (integers.simd(), I::Simd::PANEL);
        let rows = self.tiles.get(tiles.start).start..self.tiles.get(tiles.end - 1).end;
        let stride = panels.len() * width;
        let sums = scratch.floats(rows.len() * stride);
        let lead = if tiles.len() == 1 { LONE_TILE_LOOKAHEAD } else { self.groups };
        let share = (2 * width).div_ceil(tiles.len());
        for panel in panels.clone() {
            let weights =
                Panel { words: self.matrix.panels.get(), blocks: self.blocks, first_block: panel * self.groups };
            for (turn, tile) in tiles.clone().enumerate() {
                // The tiles take turns at fetching the next panel.
                let start = (weights.first_block + lead) * 2 * width + turn * self.groups * share;
                let ahead = Ahead { start, stride: share };
                let tile = self.tiles.get(tile);
                self.output.prefetch(tile.clone(), panel / self.matrix.halves() * width, width);
                let x = &self.packed[tile.start * self.groups..tile.end * self.groups];
                let out = (&mut sums[(tile.start - rows.start) * stride + (panel - panels.start) * width..], stride);
                match self.blocks.bits {
                    Bits::Four => with_rows!(simd: I::Simd, tile.len(), |ROWS| {
                        multiply_tile::<I, 4, ROWS>(integers, x, weights, ahead, out);
                    }),
                    Bits::Eight => with_rows!(simd: I::Simd, tile.len(), |ROWS| {
                        multiply_tile::<I, 8, ROWS>(integers, x, weights, ahead, out);
                    }),
                }
            }
        }
        for (row, sums) in rows.zip(sums.chunks_exact_mut(stride)) {
            sums.iter_mut().for_each(|sum| *sum *= self.scales[row]);
            self.output.finish_row(simd, row, panels.start, sums);
        }
    }
}
