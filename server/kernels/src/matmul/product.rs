//! The product with floating-point weights.

use std::{array::from_fn, ops::Range};

use super::{
    Input, Matrix,
    division::{Division, Shape, Task},
    output::Output,
    plan::Plan,
};
use crate::{
    Cpu, Dtype, Element, Isa,
    bfloat16::{BLOCK, Bf16Panels, Dots, Tile, dispatch_dots},
    element::with_element,
    memory::{Disjoint, LINE, Line, Region, Scratch},
    simd::{Simd, dispatch},
    tile::{Ahead, Order, Panel, Sums, with_rows},
};

/// A lone tile waits on memory, and fetches this many lines ahead in each of its own streams. That is 8 with AVX2, where
/// a Zen 3 reads 6% faster than with 16.
const fn lone_tile_lookahead<S: Simd>() -> usize {
    S::LANES
}
/// The same in blocks, for dot products.
const LONE_TILE_LOOKAHEAD_BLOCKS: usize = 4;

#[derive(Clone, Copy)]
pub enum Floats<'a> {
    Widened(Dtype, &'a Region),
    Dots(&'a Bf16Panels),
}

pub struct Product<'a> {
    isa: Isa,
    matrix: &'a Matrix,
    weights: Floats<'a>,
    x: Input<'a>,
    /// The lines of a packed row.
    blocks: usize,
    /// The packed rows for each row of `x`. The second, if any, is what rounding leaves out of the first.
    terms: usize,
    division: Division,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    /// `threads` is this product's share of them.
    pub fn new(cpu: &Cpu, threads: usize, weights: Floats<'a>, x: Input<'a>, output: Output<'a>) -> Self {
        fn tile_rows<D: Dots>(_: D) -> usize {
            D::TILE_ROWS
        }
        let (isa, matrix) = (cpu.isa, output.matrix);
        let terms = if cpu.splits_inputs && matches!(weights, Floats::Dots(_)) { 2 } else { 1 };
        let (blocks, tile_rows) = match weights {
            Floats::Widened(..) => (matrix.depth() / LINE, isa.tile_rows()),
            Floats::Dots(panels) => (panels.blocks, dispatch_dots!(panels.dots, |dots| tile_rows(dots))),
        };
        let (panels, halves) = (matrix.panel_count(), matrix.halves());
        let shape = Shape { rows: x.rows, tile_rows: tile_rows / terms, blocks, block_lines: terms, panels, halves };
        Self { isa, matrix, weights, x, blocks, terms, division: Division::new(shape, threads), output }
    }

    /// Writes these `rows` of a `tile`, in a space where tiles lie end to end from that of row `first` on.
    fn pack(&self, rows: Range<usize>, tile: Range<usize>, first: usize, space: &Disjoint<Line>, spare: &mut [f32]) {
        let spare = &mut spare[..self.matrix.inputs];
        let lines = |row: usize, block: usize| {
            let index = (tile.start - first) * self.blocks + block * tile.len() + row - tile.start;
            // SAFETY: each block of each row has lines of its own, and a row is packed by one task.
            unsafe { space.part(index * self.terms..(index + 1) * self.terms) }
        };
        match self.weights {
            Floats::Widened(..) => dispatch!(self.isa, |simd| for row in rows {
                for_each_block(self.x.row(simd, row, spare), |block, values| lines(row, block)[0] = Line(*values));
            }),
            Floats::Dots(panels) => dispatch_dots!(panels.dots, |dots| for row in rows {
                for_each_block(
                    self.x.row(dots.simd(), row, spare),
                    #[inline(always)]
                    |block, values| {
                        let lines = lines(row, block);
                        lines[0] = bytemuck::cast(dots.narrow(values));
                        if let Some(line) = lines.get_mut(1) {
                            *line = remainder(dots, values);
                        }
                    },
                );
            }),
        }
    }
}

/// What rounding leaves out, itself rounded.
#[inline(always)]
fn remainder<D: Dots>(dots: D, values: &[f32; BLOCK]) -> Line {
    let mut left = *values;
    for (left, rounded) in left.iter_mut().zip(dots.narrow(values)) {
        *left -= f32::from_bits(u32::from(rounded.to_bits()) << 16);
    }
    bytemuck::cast(dots.narrow(&left))
}

/// Adds rows of `width` in pairs, and moves the results to the first half.
#[inline(always)]
fn add_pairs(sums: &mut [f32], width: usize) {
    for row in 0..sums.len() / (2 * width) {
        let (first, second) = sums[2 * row * width..][..2 * width].split_at_mut(width);
        first.iter_mut().zip(second).for_each(|(first, second)| *first += *second);
        sums.copy_within(2 * row * width..(2 * row + 1) * width, row * width);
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
        if self.division.shares_input { self.x.rows * self.terms * self.blocks } else { 0 }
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
        let own_lines = if division.shares_input { 0 } else { rows.len() * self.terms * self.blocks };
        let spare_lines =
            self.matrix.inputs.max(rows.len() * self.terms * division.task_panels() * width).div_ceil(LINE);
        let rounds = matches!(self.weights, Floats::Dots(_)) && self.terms == 1;
        let precise = if rounds { self.x.precise_in(&rows) } else { &[] };
        let remainder_lines = precise.len() * self.blocks;
        let (space, is_packed) =
            scratch.labelled(first_label + task.row_task, own_lines + remainder_lines + spare_lines);
        let (own, space) = space.split_at_mut(own_lines);
        let (remainders, spare) = space.split_at_mut(remainder_lines);
        let spare = bytemuck::cast_slice_mut(spare);
        if !division.shares_input && !is_packed {
            for tile in task.tiles.clone().map(|tile| division.tiles.get(tile)) {
                self.pack(tile.clone(), tile, rows.start, &Disjoint::new(own), spare);
            }
        }
        if let Floats::Dots(weights) = self.weights
            && !precise.is_empty()
            && !is_packed
        {
            dispatch_dots!(weights.dots, |dots| self.pack_remainders(dots, precise, remainders, spare));
        }
        let packed = if division.shares_input { &shared[rows.start * self.terms * self.blocks..] } else { &*own };
        let outputs = task.panels.len() * rows.len() * width;
        let sums = &mut spare[..self.terms * outputs];
        if self.matrix.inputs == 0 {
            // A rank with no share of the inputs makes no pass, which would have written the sums.
            sums.fill(0.0);
        }
        match self.weights {
            Floats::Widened(dtype, weights) => with_element!(dtype, |E| {
                dispatch!(isa, |simd| self.sum_widened::<_, E>(simd, weights.get(), packed, &task, sums))
            }),
            Floats::Dots(weights) => {
                dispatch_dots!(weights.dots, |dots| {
                    self.sum_dots(dots, weights, packed, &task, sums);
                    self.add_remainders(dots, weights, remainders, &task, sums);
                })
            }
        }
        dispatch!(isa, |simd| self.output.finish(simd, rows, task.panels.start, &mut sums[..outputs]));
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
            let (first, rows) = ((rows.start - all.start) * self.terms, rows.len() * self.terms);
            let inputs = &packed[first * self.blocks + pass.start * rows..];
            let sums = &mut sums[((panel - task.panels.start) * all.len() * self.terms + first) * width..];
            work(turn, Tile { rows, inputs, sums, is_first: pass.start == 0 });
        }
    }

    #[inline(always)]
    fn sum_widened<S: Simd, E: Element>(&self, simd: S, weights: &[E], packed: &[Line], task: &Task, sums: &mut [f32]) {
        let (order, lines, turns) = (self.matrix.order::<E>(), self.blocks, task.tiles.len());
        let start = |(panel, line): (usize, usize)| (panel * lines + line) * order.line_stride;
        for pass in self.division.passes.iter() {
            for panel in task.panels.clone() {
                let part = Panel { elements: &weights[start((panel, pass.start))..], steps: pass.len() * LINE, order };
                let next = match turns {
                    1 => (panel, pass.start + lone_tile_lookahead::<S>()),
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
    fn pack_remainders<D: Dots>(&self, dots: D, rows: &[usize], lines: &mut [Line], spare: &mut [f32]) {
        for (index, &row) in rows.iter().enumerate() {
            for_each_block(
                self.x.row(dots.simd(), row, &mut spare[..self.matrix.inputs]),
                #[inline(always)]
                |block, values| lines[index * self.blocks + block] = remainder(dots, values),
            );
        }
    }

    /// This comes after all passes, so that the order of a sum does not depend on their number.
    #[inline(always)]
    fn add_remainders<D: Dots>(&self, dots: D, panels: &Bf16Panels, lines: &[Line], task: &Task, sums: &mut [f32]) {
        if lines.is_empty() {
            return;
        }
        let rows = self.division.tiles.span(task.tiles.clone());
        for (panel, sums) in task.panels.clone().zip(sums.chunks_mut(rows.len() * D::Simd::PANEL)) {
            let weights = panels.get::<D::Simd>(panel, 0..self.blocks);
            let ahead = panels.ahead::<D::Simd>(panel * self.blocks + LONE_TILE_LOOKAHEAD_BLOCKS, 0, 0, 1);
            for (row, inputs) in self.x.precise_in(&rows).iter().zip(lines.chunks(self.blocks)) {
                let sums = &mut sums[(row - rows.start) * D::Simd::PANEL..];
                dots.multiply(Tile { rows: 1, inputs, sums, is_first: false }, weights, ahead);
            }
        }
    }

    #[inline(always)]
    fn sum_dots<D: Dots>(&self, dots: D, panels: &Bf16Panels, packed: &[Line], task: &Task, sums: &mut [f32]) {
        let (blocks, turns) = (panels.blocks, task.tiles.len());
        for pass in self.division.passes.iter() {
            for panel in task.panels.clone() {
                let lookahead = (panel, pass.start + LONE_TILE_LOOKAHEAD_BLOCKS);
                let next = if turns == 1 { lookahead } else { Division::after(&task.panels, panel, &pass, blocks) };
                let ahead = |(panel, block), turn, turns| {
                    panels.ahead::<D::Simd>(panel * blocks + block, pass.len(), turn, turns)
                };
                let weights = panels.get::<D::Simd>(panel, pass.clone());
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
        if self.terms == 2 {
            add_pairs(sums, D::Simd::PANEL);
        }
    }
}
