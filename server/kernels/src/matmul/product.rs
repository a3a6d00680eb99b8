//! The product with floating-point weights.

use std::{array::from_fn, ops::Range};

use half::f16;

use super::{
    Input, Matrix,
    division::{Division, Shape, Task},
    output::Output,
    plan::Plan,
};
use crate::{
    Element, Isa,
    bfloat16::{BLOCK, Bf16Panels, Dots, Tile, Weights, dispatch_dots, enter},
    memory::{Disjoint, LINE, Line, Scratch},
    simd::{Simd, dispatch},
    tile::{Ahead, Order, Panel, Sums, with_rows},
};

/// A lone tile waits on memory, and fetches this many lines ahead in each of its own streams.
const LONE_TILE_LOOKAHEAD: usize = 16;
/// The same in weights, for those in bfloat16.
const LONE_TILE_LOOKAHEAD_BF16: usize = 3072;

#[derive(Clone, Copy)]
pub enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a Bf16Panels),
}

pub struct Product<'a> {
    isa: Isa,
    matrix: &'a Matrix,
    weights: Floats<'a>,
    x: Input<'a>,
    shape: Shape,
    division: Division,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    /// `threads` is this product's share of them.
    pub fn new(isa: Isa, threads: usize, weights: Floats<'a>, x: Input<'a>, output: Output<'a>) -> Self {
        fn sizes<D: Dots>(_: D) -> (usize, usize) {
            (D::TILE_ROWS, size_of::<[D::Input; BLOCK]>() / size_of::<Line>())
        }
        let matrix = output.matrix;
        let (blocks, (tile_rows, block_lines)) = match weights {
            Floats::Bf16(panels) => (panels.blocks, dispatch_dots!(isa, panels.rounding, |dots| sizes(dots))),
            _ => (matrix.depth() / LINE, (isa.tile_rows(), 1)),
        };
        let (panels, halves) = (matrix.panel_count(), matrix.halves());
        let shape = Shape { rows: x.rows, tile_rows, blocks, block_lines, panels, halves };
        Self { isa, matrix, weights, x, shape, division: Division::new(shape, threads), output }
    }

    fn row_lines(&self) -> usize {
        self.shape.blocks * self.shape.block_lines
    }

    /// Writes these `rows` of a `tile`, in a space where tiles lie end to end from that of row `first` on.
    fn pack(&self, rows: Range<usize>, tile: Range<usize>, first: usize, space: &Disjoint<Line>, spare: &mut [f32]) {
        let (spare, lines) = (&mut spare[..self.matrix.inputs], self.shape.block_lines);
        let place = |row: usize, block: usize| {
            let start = (tile.start - first) * self.row_lines() + (block * tile.len() + row - tile.start) * lines;
            // SAFETY: each block of each row has lines of its own, and a row is packed by one task.
            unsafe { space.part(start..start + lines) }
        };
        match self.weights {
            Floats::Bf16(panels) => dispatch_dots!(self.isa, panels.rounding, |dots| for row in rows {
                for_each_block(
                    self.x.row(dots.simd(), row, spare),
                    #[inline(always)]
                    |block, values| bytemuck::cast_slice_mut(place(row, block)).copy_from_slice(&dots.narrow(values)),
                );
            }),
            _ => dispatch!(self.isa, |simd| for row in rows {
                for_each_block(self.x.row(simd, row, spare), |block, values| place(row, block)[0] = Line(*values));
            }),
        }
    }
}

/// The last is padded with zeros.
#[inline(always)]
fn for_each_block<const SIZE: usize>(values: &[f32], mut work: impl FnMut(usize, &[f32; SIZE])) {
    let (whole, rest) = values.as_chunks();
    for (block, values) in whole.iter().enumerate() {
        work(block, values);
    }
    if !rest.is_empty() {
        work(whole.len(), &from_fn(|index| rest.get(index).copied().unwrap_or(0.0)));
    }
}

impl Plan for Product<'_> {
    fn shared_lines(&self) -> usize {
        if self.division.shares_input { self.x.rows * self.row_lines() } else { 0 }
    }

    fn packing_tasks(&self) -> usize {
        if self.division.shares_input { self.x.rows } else { 0 }
    }

    fn pack_shared(&self, row: usize, shared: &Disjoint<Line>, scratch: &mut Scratch) {
        let tiles = self.division.tiles;
        self.pack(row..row + 1, tiles.get(tiles.find(row)), 0, shared, scratch.floats(self.matrix.inputs));
    }

    fn tasks(&self) -> usize {
        self.division.tasks()
    }

    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch) {
        let (isa, division, width) = (self.isa, &self.division, self.matrix.panel_width);
        let task = division.task(task);
        let rows = division.tiles.span(task.tiles.clone());
        let own_lines = if division.shares_input { 0 } else { rows.len() * self.row_lines() };
        let spare_lines = self.matrix.inputs.max(rows.len() * division.task_panels() * width).div_ceil(LINE);
        let decoded_lines =
            Weights::decoded_lines(division.passes.largest(), width) * usize::from(task.tiles.len() > 1);
        let (space, is_packed) = scratch.labelled(first_label + task.row_task, own_lines + spare_lines + decoded_lines);
        let (own, space) = space.split_at_mut(own_lines);
        let (spare, decoded) = space.split_at_mut(spare_lines);
        let spare = bytemuck::cast_slice_mut(spare);
        if !division.shares_input && !is_packed {
            for tile in task.tiles.clone().map(|tile| division.tiles.get(tile)) {
                self.pack(tile.clone(), tile, rows.start, &Disjoint::new(own), spare);
            }
        }
        let packed = if division.shares_input { &shared[rows.start * self.row_lines()..] } else { &*own };
        let sums = &mut spare[..task.panels.len() * rows.len() * width];
        if self.matrix.inputs == 0 {
            // A rank with no share of the inputs makes no pass, which would have written the sums.
            sums.fill(0.0);
        }
        match self.weights {
            Floats::F32(weights) => dispatch!(isa, |simd| self.sum_widened(simd, weights, packed, &task, sums)),
            Floats::F16(weights) => dispatch!(isa, |simd| self.sum_widened(simd, weights, packed, &task, sums)),
            Floats::Bf16(weights) => {
                dispatch_dots!(isa, weights.rounding, |dots| self
                    .sum_bf16(dots, weights, packed, &task, sums, decoded));
            }
        }
        dispatch!(isa, |simd| self.output.finish(simd, rows, task.panels.start, sums));
    }
}

impl Product<'_> {
    /// Calls `work(turn, tile)` for each tile of a task, in one pass over one panel.
    #[inline(always)]
    fn for_each_tile(
        &self,
        task: &Task,
        (panel, pass): (usize, &Range<usize>),
        packed: &[Line],
        sums: &mut [f32],
        mut work: impl FnMut(usize, Tile),
    ) {
        let (width, all) = (self.matrix.panel_width, self.division.tiles.span(task.tiles.clone()));
        for (turn, rows) in task.tiles.clone().map(|tile| self.division.tiles.get(tile)).enumerate() {
            self.output.prefetch(rows.clone(), panel / self.matrix.halves() * width, width);
            let (first, rows) = (rows.start - all.start, rows.len());
            let inputs = &packed[first * self.row_lines() + pass.start * rows * self.shape.block_lines..];
            let sums = &mut sums[((panel - task.panels.start) * all.len() + first) * width..];
            work(turn, Tile { rows, inputs, sums, is_first: pass.start == 0 });
        }
    }

    #[inline(always)]
    fn sum_widened<S: Simd, E: Element>(&self, simd: S, weights: &[E], packed: &[Line], task: &Task, sums: &mut [f32]) {
        let (order, lines, turns) = (self.matrix.order::<E>(), self.shape.blocks, task.tiles.len());
        let start = |(panel, line): (usize, usize)| (panel * lines + line) * order.line_stride;
        for pass in self.division.passes.iter() {
            for panel in task.panels.clone() {
                let part = Panel { elements: &weights[start((panel, pass.start))..], steps: pass.len() * LINE, order };
                let next = match turns {
                    1 => (panel, pass.start + LONE_TILE_LOOKAHEAD),
                    _ => Division::after(&task.panels, panel, &pass, lines),
                };
                let line_stride = order.line_stride.div_ceil(turns);
                self.for_each_tile(
                    task,
                    (panel, &pass),
                    packed,
                    sums,
                    #[inline(always)]
                    |turn, Tile { rows, inputs, sums, is_first }| {
                        // The tiles take turns at fetching the next panel.
                        let start = weights.as_ptr().wrapping_add(start(next) + turn * pass.len() * line_stride);
                        let ahead = Ahead { start, order: Order { line_stride, ..order } };
                        with_rows!(simd: S, rows, |ROWS| {
                            let mut registers =
                                if is_first { Sums::<S, ROWS>::zero(simd) } else { Sums::load(simd, sums, S::PANEL) };
                            registers.add_product(simd, inputs, part, ahead);
                            registers.store(simd, sums, S::PANEL);
                        });
                    },
                );
            }
        }
    }

    #[inline(always)]
    fn sum_bf16<D: Dots>(
        &self,
        dots: D,
        panels: &Bf16Panels,
        packed: &[Line],
        task: &Task,
        sums: &mut [f32],
        decoded: &mut [Line],
    ) {
        let (blocks, turns) = (panels.blocks, task.tiles.len());
        for pass in self.division.passes.iter() {
            for panel in task.panels.clone() {
                let lookahead = (panel, pass.start + LONE_TILE_LOOKAHEAD_BF16 / (BLOCK * D::Simd::PANEL));
                let next = if turns == 1 { lookahead } else { Division::after(&task.panels, panel, &pass, blocks) };
                let ahead = |(panel, block), turn, turns| {
                    panels.ahead::<D::Simd>(panel * blocks + block, pass.len(), turn, turns)
                };
                let mut weights = panels.get::<D::Simd>(panel, pass.clone());
                if turns >= D::TILES_TO_DECODE_ONCE && weights.is_compressed() {
                    weights = enter!(dots, weights.decode_into(dots.simd(), ahead(lookahead, 0, 1), decoded));
                }
                self.for_each_tile(
                    task,
                    (panel, &pass),
                    packed,
                    sums,
                    #[inline(always)]
                    |turn, tile| dots.multiply(tile, weights, ahead(next, turn, turns)),
                );
            }
        }
    }
}
