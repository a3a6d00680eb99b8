//! The product with quantized weights, cut into tasks that suit the caches.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    Input, Matrix,
    division::{Division, Shape, Task},
    integer_matrix::IntegerPanels,
    output::Output,
    plan::Plan,
};
use crate::{
    Cpu, IntegerDots, Isa,
    memory::{Disjoint, LINE, Line, Scratch},
    quantized::{Panel, SEGMENT, Segment, dispatch_integers, multiply_panel, put_row, rotate, with_group},
    simd::{Simd, dispatch},
};

/// Tasks take packed rows in multiples of this, which the tiles of all instructions divide.
const ROW_STEP: usize = 16;
/// Up to this size each thread packs `x` for itself, which takes less time than a wait and a trip between cores.
const OWN_SEGMENTS: usize = 128;
/// Two segments fill whole lines, so threads that pack pairs of rows write to no line in common.
const PAIR_LINES: usize = 2 * size_of::<Segment>() / size_of::<Line>();

/// `x` is packed as `[segment][row][byte of an activation]`.
pub struct Product<'a> {
    isa: Isa,
    dots: IntegerDots,
    matrix: &'a Matrix,
    panels: &'a IntegerPanels,
    x: Input<'a>,
    /// Those of one activation. Each is multiplied as a row of its own.
    bytes: usize,
    segments: usize,
    is_shared: bool,
    division: Division,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    pub fn new(cpu: &Cpu, threads: usize, panels: &'a IntegerPanels, x: Input<'a>, output: Output<'a>) -> Self {
        let (isa, dots, matrix) = (cpu.isa, cpu.integer_dots, output.matrix);
        let bytes = if cpu.exact || panels.has_wide_inputs { 2 } else { 1 };
        let segments = matrix.inputs.div_ceil(SEGMENT);
        let is_shared = x.rows > 2 && x.rows * segments > OWN_SEGMENTS;
        let shape = Shape {
            rows: (x.rows * bytes).next_multiple_of(ROW_STEP),
            tile_rows: ROW_STEP,
            blocks: segments,
            block_lines: size_of::<Segment>().div_ceil(size_of::<Line>()),
            panels: matrix.panel_count(),
            halves: matrix.halves(),
        };
        Self {
            isa,
            dots,
            matrix,
            panels,
            x,
            bytes,
            segments,
            is_shared,
            division: Division::new(shape, threads),
            output,
        }
    }

    fn pairs(&self) -> usize {
        self.x.rows.div_ceil(2)
    }

    fn packed_lines(&self) -> usize {
        self.segments * self.pairs() * self.bytes * PAIR_LINES
    }

    /// Packs the rows of a pair, whose part of `packed` no other thread may use.
    fn pack(&self, pair: usize, packed: &Disjoint<Line>, spare: &mut [f32]) {
        let (blocks, pair_lines) = (&self.panels.blocks, self.bytes * PAIR_LINES);
        for row in 2 * pair..self.x.rows.min(2 * pair + 2) {
            let values = dispatch!(self.isa, |simd| self.x.row(simd, row, &mut spare[..self.matrix.inputs]));
            with_group!(blocks.group, |GROUP| dispatch_integers!(self.dots, |integers| {
                for (segment, values) in values.chunks(SEGMENT).enumerate() {
                    let mut padded = [0.0; SEGMENT];
                    let groups = &mut padded.as_chunks_mut::<GROUP>().0[..values.len().div_ceil(GROUP)];
                    let scales = &self.panels.input_scales[segment * SEGMENT..];
                    let terms = groups.as_flattened_mut().iter_mut().zip(values).zip(scales);
                    terms.for_each(|((to, value), scale)| *to = value * scale);
                    for group in &mut *groups {
                        rotate(integers, group);
                    }
                    let first = (segment * self.pairs() + pair) * pair_lines;
                    // SAFETY: each pair has lines of its own, and one task.
                    let rows = cast_slice_mut(unsafe { packed.part(first..first + pair_lines) });
                    put_row(groups, blocks.coding.zero, &mut rows[row % 2 * self.bytes..][..self.bytes]);
                }
            }));
        }
    }

    /// `totals` is `[panel][packed row][column]`.
    fn multiply(&self, packed: &[Segment], rows: Range<usize>, panels: Range<usize>, totals: &mut [f32]) {
        let (width, blocks) = (self.matrix.panel_width, &self.panels.blocks);
        let (x, stride) = (packed.get(rows.start * self.bytes..).unwrap_or_default(), 2 * self.pairs() * self.bytes);
        totals.fill(0.0);
        for pass in self.division.passes.iter() {
            let groups = pass.start * SEGMENT / blocks.group..blocks.groups().min(pass.end * SEGMENT / blocks.group);
            for (index, totals) in panels.clone().zip(totals.chunks_exact_mut(rows.len() * self.bytes * width)) {
                if pass.end == self.segments && index % self.matrix.halves() == 0 {
                    self.output.prefetch(rows.clone(), index / self.matrix.halves() * width, width);
                }
                let panel = Panel { bytes: self.panels.bytes.get(), blocks, index, groups: groups.clone() };
                multiply_panel(self.dots, x, stride, &panel, totals);
            }
        }
        dispatch!(self.isa, |simd| {
            if self.bytes == 2 {
                add_pairs(simd, totals);
            }
            self.output.finish(simd, rows.clone(), panels.start, &mut totals[..panels.len() * rows.len() * width]);
        });
    }
}

/// Adds each two rows of a panel's width, into the first half of `totals`.
#[inline(always)]
fn add_pairs<S: Simd>(simd: S, totals: &mut [f32]) {
    for start in (0..totals.len() / 2).step_by(S::LANES) {
        let first = start + start / S::PANEL * S::PANEL;
        let sum = simd.mul_add(simd.load(&totals[first..]), simd.splat(1.0), simd.load(&totals[first + S::PANEL..]));
        simd.store(sum, &mut totals[start..]);
    }
}

impl Plan for Product<'_> {
    fn shared_lines(&self) -> usize {
        if self.is_shared { self.packed_lines() } else { 0 }
    }

    fn packing_tasks(&self) -> usize {
        if self.is_shared { self.pairs() } else { 0 }
    }

    fn pack_shared(&self, task: usize, shared: &Disjoint<Line>, scratch: &mut Scratch) {
        self.pack(task, shared, scratch.floats(self.matrix.inputs));
    }

    fn tasks(&self) -> usize {
        self.division.tasks()
    }

    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch) {
        let (Task { tiles, panels, .. }, step) = (self.division.task(task), ROW_STEP / self.bytes);
        let rows = tiles.start * step..self.x.rows.min(tiles.end * step);
        let own_lines = self.packed_lines() - self.shared_lines();
        let totals = rows.len() * self.bytes * panels.len() * self.matrix.panel_width;
        let spare_len = self.matrix.inputs.max(totals);
        let (space, is_packed) = scratch.labelled(first_label, own_lines + spare_len.div_ceil(LINE));
        let (own, spare) = space.split_at_mut(own_lines);
        let spare: &mut [f32] = cast_slice_mut(spare);
        if !self.is_shared && !is_packed {
            let parts = Disjoint::new(own);
            (0..self.pairs()).for_each(|pair| self.pack(pair, &parts, spare));
        }
        self.multiply(cast_slice(if self.is_shared { shared } else { own }), rows, panels, &mut spare[..totals]);
    }
}
