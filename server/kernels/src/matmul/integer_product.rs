//! The product with quantized weights, cut into tasks that suit the caches.

use std::ops::Range;

use super::{Input, Matrix, integer_matrix::IntegerPanels, output::Output, plan::Plan};
use crate::{
    Bits, Cpu, Isa,
    memory::{LINE, Line, Scratch},
    quantized::{Ahead, GROUP, Panel, multiply_tile, put_row},
    simd::{Integers, Simd, dispatch, dispatch_integers},
    tile::{Pieces, with_rows},
};

/// A task's share of `x` stays in the second-level cache.
const TASK_LINES: usize = 4096;
const TASK_ROWS: usize = 96;
/// Even, so that a gate stays with its values.
const TASK_PANELS: usize = 2;
/// A lone tile waits on memory, and fetches this many blocks ahead.
const LONE_TILE_LOOKAHEAD: usize = 16;

pub struct Product<'a> {
    isa: Isa,
    matrix: &'a Matrix,
    panels: &'a IntegerPanels,
    groups: usize,
    x: Input<'a>,
    tiles: Pieces,
    row_tasks: Pieces,
    column_tasks: usize,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    pub fn new(cpu: &Cpu, panels: &'a IntegerPanels, x: Input<'a>, output: Output<'a>) -> Self {
        let (isa, matrix) = (cpu.isa, output.matrix);
        let groups = matrix.inputs.div_ceil(GROUP);
        let tiles = Pieces::new(x.rows, isa.tile_rows());
        let column_tasks = matrix.panel_count().div_ceil(TASK_PANELS);
        let task_rows = (TASK_LINES / groups.max(1)).clamp(isa.tile_rows(), TASK_ROWS);
        let row_tasks = Pieces::new(tiles.count, task_rows / isa.tile_rows());
        Self { isa, matrix, panels, groups, x, tiles, row_tasks, column_tasks, output }
    }
}

impl Plan for Product<'_> {
    fn tasks(&self) -> usize {
        self.row_tasks.count * self.column_tasks
    }

    fn run(&self, task: usize, first_label: usize, _shared: &[Line], scratch: &mut Scratch) {
        let Self { isa, matrix, groups, .. } = *self;
        let (row_task, first_panel) = (task / self.column_tasks, task % self.column_tasks * TASK_PANELS);
        let panels = first_panel..matrix.panel_count().min(first_panel + TASK_PANELS);
        let own_tiles = self.row_tasks.get(row_task);
        let rows = self.tiles.span(own_tiles.clone()).len();
        let spare_len = (2 * matrix.inputs).max(rows * TASK_PANELS * isa.panel());
        // Each thread packs the rows that it works on, which spares them a wait and a trip between cores.
        let (space, is_packed) =
            scratch.labelled(first_label + row_task, rows * groups + (spare_len + rows).div_ceil(LINE));
        let (lines, floats) = space.split_at_mut(rows * groups);
        let (spare, scales) = bytemuck::cast_slice_mut(floats).split_at_mut(spare_len);
        let mut packed = Packed { lines, scales };
        if !is_packed {
            dispatch!(isa, |simd| self.pack(simd, own_tiles.clone(), &mut packed, spare));
        }
        dispatch_integers!(isa, |integers| self.task(integers, &packed, own_tiles, panels, spare));
    }
}

/// Some tiles of `x`, end to end, and a scale for each of their rows.
struct Packed<'a> {
    lines: &'a mut [Line],
    scales: &'a mut [f32],
}

impl Product<'_> {
    #[inline(always)]
    fn pack<S: Simd>(&self, simd: S, tiles: Range<usize>, packed: &mut Packed, spare: &mut [f32]) {
        let first = self.tiles.get(tiles.start).start;
        let (spare, scaled) = spare[..2 * self.matrix.inputs].split_at_mut(self.matrix.inputs);
        for rows in tiles.map(|tile| self.tiles.get(tile)) {
            let tile = &mut packed.lines[(rows.start - first) * self.groups..];
            for row in rows.clone() {
                let factors = self.x.row(simd, row, spare).iter().zip(&self.panels.input_scales);
                scaled.iter_mut().zip(factors).for_each(|(scaled, (x, factor))| *scaled = x * factor);
                packed.scales[row - first] = put_row(tile, rows.len(), row - rows.start, scaled);
            }
        }
    }

    #[inline(always)]
    fn task<I: Integers>(
        &self,
        integers: I,
        packed: &Packed,
        tiles: Range<usize>,
        panels: Range<usize>,
        spare: &mut [f32],
    ) {
        let (simd, width) = (integers.simd(), I::Simd::PANEL);
        let rows = self.tiles.span(tiles.clone());
        let sums = &mut spare[..panels.len() * rows.len() * width];
        let lead = if tiles.len() == 1 { LONE_TILE_LOOKAHEAD } else { self.groups };
        let share = (2 * width).div_ceil(tiles.len());
        for (panel, sums) in panels.clone().zip(sums.chunks_mut(rows.len() * width)) {
            let weights =
                Panel { words: self.panels.words.get(), blocks: self.panels.blocks, first_block: panel * self.groups };
            for (turn, tile) in tiles.clone().enumerate() {
                // The tiles take turns at fetching the next panel.
                let start = (weights.first_block + lead) * 2 * width + turn * self.groups * share;
                let ahead = Ahead { start, stride: share };
                let tile = self.tiles.get(tile);
                self.output.prefetch(tile.clone(), panel / self.matrix.halves() * width, width);
                let x = &packed.lines[(tile.start - rows.start) * self.groups..][..tile.len() * self.groups];
                let out = &mut sums[(tile.start - rows.start) * width..];
                match self.panels.blocks.bits {
                    Bits::Four => with_rows!(simd: I::Simd, tile.len(), |ROWS| {
                        multiply_tile::<I, 4, ROWS>(integers, x, weights, ahead, out);
                    }),
                    Bits::Eight => with_rows!(simd: I::Simd, tile.len(), |ROWS| {
                        multiply_tile::<I, 8, ROWS>(integers, x, weights, ahead, out);
                    }),
                }
            }
            for (row, scale) in sums.chunks_exact_mut(width).zip(&*packed.scales) {
                row.iter_mut().for_each(|sum| *sum *= scale);
            }
        }
        self.output.finish(simd, rows, panels.start, sums);
    }
}
