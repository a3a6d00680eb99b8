//! The product with bfloat16 weights as 16-bit integers.

use std::ops::Range;

use super::{
    Input,
    division::{Division, Shape, Task},
    output::Output,
    plan::Plan,
};
use crate::{
    int16::{Int16Panels, SPAN_LINES, Tile, Vnni, round_inputs},
    memory::{Disjoint, LINE, Line, Scratch},
};

pub struct Product<'a> {
    panels: &'a Int16Panels,
    x: Input<'a>,
    /// Of a packed row.
    lines: usize,
    division: Division,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    /// `threads` is this product's share of them.
    pub fn new(threads: usize, panels: &'a Int16Panels, x: Input<'a>, output: Output<'a>) -> Self {
        let shape = Shape {
            rows: x.rows,
            tile_rows: Vnni::TILE_ROWS,
            blocks: panels.spans(),
            block_lines: SPAN_LINES,
            panels: output.matrix.panel_count(),
            halves: output.matrix.halves(),
        };
        Self { panels, x, lines: panels.spans() * SPAN_LINES, division: Division::new(shape, threads), output }
    }

    /// Writes these `rows` of a `tile`, in a space where tiles lie end to end from that of row `first` on.
    fn pack(&self, rows: Range<usize>, tile: Range<usize>, first: usize, space: &Disjoint<Line>, spare: &mut [f32]) {
        let (vnni, spare) = (self.panels.vnni, &mut spare[..self.output.matrix.inputs]);
        vnni.enter(
            #[inline(always)]
            || {
                for row in rows {
                    round_inputs(self.x.row(vnni.0, row, spare), |index, line| {
                        let index = (tile.start - first) * self.lines + index * tile.len() + row - tile.start;
                        // SAFETY: each row has lines of its own, and is packed by one task.
                        unsafe { space.part(index..index + 1)[0] = line };
                    });
                }
            },
        );
    }

    /// `sums` is `[panel][row][column]`.
    fn sum(&self, packed: &[Line], task: &Task, sums: &mut [f32]) {
        let (matrix, tiles) = (self.output.matrix, self.division.tiles);
        let (width, all, turns) = (matrix.panel_width, tiles.span(task.tiles.clone()), task.tiles.len());
        sums.fill(0.0);
        for pass in self.division.passes.iter() {
            for (panel, sums) in task.panels.clone().zip(sums.chunks_mut(all.len() * width)) {
                let next = Division::after(&task.panels, panel, &pass, self.panels.spans());
                for (turn, rows) in task.tiles.clone().map(|tile| tiles.get(tile)).enumerate() {
                    self.output.prefetch(rows.clone(), panel / matrix.halves() * width, width);
                    let (first, rows) = (rows.start - all.start, rows.len());
                    let inputs = &packed[first * self.lines + pass.start * SPAN_LINES * rows..];
                    let sums = &mut sums[first * width..];
                    let tile = Tile { rows, inputs, sums, panel, spans: pass.clone(), next, turn, turns };
                    self.panels.vnni.multiply(self.panels, tile);
                }
            }
        }
    }
}

impl Plan for Product<'_> {
    fn shared_lines(&self) -> usize {
        self.packing_tasks() * self.lines
    }

    fn packing_tasks(&self) -> usize {
        if self.division.shares_input { self.x.rows } else { 0 }
    }

    fn pack_shared(&self, row: usize, shared: &Disjoint<Line>, scratch: &mut Scratch) {
        let tiles = self.division.tiles;
        self.pack(row..row + 1, tiles.get(tiles.find(row)), 0, shared, scratch.floats(self.output.matrix.inputs));
    }

    fn tasks(&self) -> usize {
        self.division.tasks()
    }

    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch) {
        let (vnni, matrix, division) = (self.panels.vnni, self.output.matrix, &self.division);
        let task = division.task(task);
        let rows = division.tiles.span(task.tiles.clone());
        let own_lines = if division.shares_input { 0 } else { rows.len() * self.lines };
        let spare_lines = matrix.inputs.max(rows.len() * division.task_panels() * matrix.panel_width).div_ceil(LINE);
        let (space, is_packed) = scratch.labelled(first_label + task.row_task, own_lines + spare_lines);
        let (own, spare) = space.split_at_mut(own_lines);
        let spare = bytemuck::cast_slice_mut(spare);
        if !division.shares_input && !is_packed {
            for tile in task.tiles.clone().map(|tile| division.tiles.get(tile)) {
                self.pack(tile.clone(), tile, rows.start, &Disjoint::new(own), spare);
            }
        }
        let packed = if division.shares_input { &shared[rows.start * self.lines..] } else { &*own };
        let sums = &mut spare[..task.panels.len() * rows.len() * matrix.panel_width];
        self.sum(packed, &task, sums);
        vnni.enter(
            #[inline(always)]
            || self.output.finish(vnni.0, rows, task.panels.start, sums),
        );
    }
}
