//! The product with bfloat16 weights as 16-bit integers.

use std::ops::Range;

use super::{
    Input,
    division::{Division, Shape, TASK_ROWS, Task},
    output::Output,
    plan::Plan,
};
use crate::{
    Isa,
    int16::{
        DECODED_LINES, Decoded, Int16Panels, SPAN_LINES, Tile, Words, dispatch_words, multiply_few, part_bytes,
        round_inputs, round_remainders,
    },
    memory::{Disjoint, LINE, Line, Scratch},
    simd::dispatch,
};

/// `x` is packed as `[span][tile][line][row]`, so that the tiles of a span are read as one stream.
pub struct Product<'a> {
    isa: Isa,
    panels: &'a Int16Panels,
    x: Input<'a>,
    /// Of a packed row.
    lines: usize,
    division: Division,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    /// `threads` is this product's share of them.
    pub fn new(isa: Isa, threads: usize, panels: &'a Int16Panels, x: Input<'a>, output: Output<'a>) -> Self {
        let shape = Shape {
            rows: x.rows,
            tile_rows: panels.dots.tile_rows(),
            blocks: panels.spans(),
            block_lines: SPAN_LINES,
            panels: output.matrix.panel_count(),
            halves: output.matrix.halves(),
        };
        Self { isa, panels, x, lines: panels.spans() * SPAN_LINES, division: Division::new(shape, threads), output }
    }

    /// Writes these `rows` of a `tile`, in a space for `all` those rows.
    fn pack(
        &self,
        rows: Range<usize>,
        tile: Range<usize>,
        all: &Range<usize>,
        space: &Disjoint<Line>,
        spare: &mut [f32],
    ) {
        let spare = &mut spare[..self.output.matrix.inputs];
        dispatch!(self.isa, |simd| for row in rows {
            round_inputs(self.x.row(simd, row, spare), |span, line, values| {
                let index =
                    (span * all.len() + tile.start - all.start) * SPAN_LINES + line * tile.len() + row - tile.start;
                // SAFETY: each row has lines of its own, and is packed by one task.
                unsafe { space.part(index..index + 1)[0] = values };
            });
        });
    }

    fn pack_remainders(&self, row: usize, lines: &mut [Line], spare: &mut [f32]) {
        let spare = &mut spare[..self.output.matrix.inputs];
        dispatch!(self.isa, |simd| round_remainders(self.x.row(simd, row, spare), lines));
    }

    /// `packed` has the rows `held`, and `sums` is `[panel][row][column]`.
    #[inline(always)]
    fn sum<W: Words>(
        &self,
        words: W,
        (packed, held): (&[Line], Range<usize>),
        task: &Task,
        sums: &mut [f32],
        space: &mut [Line],
    ) {
        let (matrix, tiles, spans) = (self.output.matrix, self.division.tiles, self.panels.spans());
        let (width, all) = (matrix.panel_width, tiles.span(task.tiles.clone()));
        // Divisions are too slow for the loops below.
        let share = part_bytes::<W>().div_ceil(task.tiles.len());
        let mut ends = [0; TASK_ROWS];
        let ends = &mut ends[..task.tiles.len()];
        ends.iter_mut().zip(task.tiles.clone()).for_each(|(end, tile)| *end = tiles.get(tile).end);
        sums.fill(0.0);
        for pass in self.division.passes.iter() {
            for (panel, sums) in task.panels.clone().zip(sums.chunks_mut(all.len() * width)) {
                let fetch_output = |rows| self.output.prefetch(rows, panel / matrix.halves() * width, width);
                if self.x.rows <= W::FEW_ROWS {
                    fetch_output(all.clone());
                    multiply_few(words, self.panels, panel, Tile { rows: all.len(), inputs: packed, sums });
                    continue;
                }
                for span in pass.clone() {
                    let is_last = span + 1 == pass.end;
                    let next =
                        if is_last { Division::after(&task.panels, panel, &pass, spans) } else { (panel, span + 1) };
                    let decoded = Decoded::new(words, self.panels, (panel, span), next, space);
                    let mut rows = all.start..all.start;
                    for (turn, &end) in ends.iter().enumerate() {
                        rows = rows.end..end;
                        if span + 1 == spans && panel % matrix.halves() == 0 {
                            fetch_output(rows.clone());
                        }
                        let inputs = &packed[(span * held.len() + rows.start - held.start) * SPAN_LINES..];
                        let sums = &mut sums[(rows.start - all.start) * width..];
                        decoded.multiply(Tile { rows: rows.len(), inputs, sums }, turn, share);
                    }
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
        self.pack(
            row..row + 1,
            tiles.get(tiles.find(row)),
            &(0..self.x.rows),
            shared,
            scratch.floats(self.output.matrix.inputs),
        );
    }

    fn tasks(&self) -> usize {
        self.division.tasks()
    }

    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch) {
        let (matrix, division) = (self.output.matrix, &self.division);
        let task = division.task(task);
        let rows = division.tiles.span(task.tiles.clone());
        let own_lines = if division.shares_input { 0 } else { rows.len() * self.lines };
        let precise = self.x.precise_in(&rows);
        let remainder_lines = precise.len() * self.lines;
        let spare_lines = matrix.inputs.max(rows.len() * division.task_panels() * matrix.panel_width).div_ceil(LINE);
        let (space, is_packed) =
            scratch.labelled(first_label + task.row_task, DECODED_LINES + own_lines + remainder_lines + spare_lines);
        let (decoded, space) = space.split_at_mut(DECODED_LINES);
        let (own, space) = space.split_at_mut(own_lines);
        let (remainders, spare) = space.split_at_mut(remainder_lines);
        let spare = bytemuck::cast_slice_mut(spare);
        if !division.shares_input && !is_packed {
            for tile in task.tiles.clone().map(|tile| division.tiles.get(tile)) {
                self.pack(tile.clone(), tile, &rows, &Disjoint::new(own), spare);
            }
        }
        if !is_packed {
            for (index, &row) in precise.iter().enumerate() {
                self.pack_remainders(row, &mut remainders[index * self.lines..], spare);
            }
        }
        let packed = if division.shares_input { (shared, 0..self.x.rows) } else { (&*own, rows.clone()) };
        let sums = &mut spare[..task.panels.len() * rows.len() * matrix.panel_width];
        dispatch_words!(self.panels.dots, |words| self.sum(words, packed, &task, sums, decoded));
        for (index, &row) in precise.iter().enumerate() {
            for (panel, sums) in task.panels.clone().zip(sums.chunks_mut(rows.len() * matrix.panel_width)) {
                let sums = &mut sums[(row - rows.start) * matrix.panel_width..];
                let tile = Tile { rows: 1, inputs: &remainders[index * self.lines..], sums };
                dispatch_words!(self.panels.dots, |words| multiply_few(words, self.panels, panel, tile));
            }
        }
        dispatch!(self.isa, |simd| self.output.finish(simd, rows, task.panels.start, sums));
    }
}
