//! The product with weights that a checkpoint has quantized, cut into tasks that suit the caches.

use std::{array::from_fn, io, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    Epilogue, Input, Matrix, Storage,
    division::{Division, Shape, Task},
    output::Output,
    plan::Plan,
};
use crate::{
    Cpu, Groupwise, GroupwiseRows, Isa,
    groupwise::{Activations, CHUNK, GroupwisePanels, ROW_STEP},
    memory::{Disjoint, LINE, Line, Scratch},
    simd::dispatch,
};

/// Four packed chunks fill whole lines. So rows are packed by fours, and passes are counted in fours of chunks.
const FOUR: usize = 4;
/// Up to this size each thread packs `x` for itself, which takes less time than a wait and a trip between cores.
const OWN_CHUNKS: usize = 512;

impl Matrix {
    /// Packs the rows of `parts`, and changes no value. `block_indices` has each input's block, if they are scattered.
    pub fn pack_groupwise(
        cpu: &mut Cpu,
        form: Groupwise,
        parts: &[GroupwiseRows],
        inputs: usize,
        block_indices: Option<&[u32]>,
        epilogue: Epilogue,
    ) -> io::Result<Self> {
        assert!(block_indices.is_none_or(|indices| indices.len() == inputs));
        let rows = |part: usize| (0..parts[part].scales.shape[0]).map(move |row| (part, row));
        let rows: Vec<_> = (0..parts.len()).flat_map(rows).collect();
        Self::from_panels(cpu, &rows, inputs, epilogue, |cpu, panels| {
            let panels = GroupwisePanels::pack(cpu, form, (parts, panels), inputs, block_indices)?;
            Ok(Storage::Groupwise(Box::new(panels)))
        })
    }
}

pub struct Product<'a> {
    isa: Isa,
    panels: &'a GroupwisePanels,
    x: Input<'a>,
    chunks: usize,
    /// Those of one chunk of one `ROW_STEP` of rows.
    chunk_lines: usize,
    is_shared: bool,
    division: Division,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    /// `threads` is this product's share of them.
    pub fn new(cpu: &Cpu, threads: usize, panels: &'a GroupwisePanels, x: Input<'a>, output: Output<'a>) -> Self {
        let (matrix, block_lines) = (output.matrix, FOUR * panels.arithmetic().size() / LINE);
        let chunks = matrix.inputs.div_ceil(CHUNK);
        let shape = Shape {
            rows: x.rows.next_multiple_of(ROW_STEP),
            tile_rows: ROW_STEP,
            blocks: chunks.div_ceil(FOUR),
            block_lines,
            panels: matrix.panel_count(),
            halves: matrix.halves(),
        };
        let chunk_lines = x.rows.min(ROW_STEP).div_ceil(FOUR) * block_lines;
        let is_shared = x.rows > FOUR && x.rows * chunks > OWN_CHUNKS;
        Self {
            isa: cpu.isa,
            panels,
            x,
            chunks,
            chunk_lines,
            is_shared,
            division: Division::new(shape, threads),
            output,
        }
    }

    fn packed_lines(&self) -> usize {
        self.x.rows.div_ceil(ROW_STEP) * self.chunks * self.chunk_lines
    }

    /// The floats that `pack` needs.
    fn spare_len(&self) -> usize {
        self.output.matrix.inputs * (1 + usize::from(self.panels.order().is_some()))
    }

    /// Packs the rows from `FOUR * index` on, whose part of `packed` no other thread may use.
    fn pack(&self, index: usize, packed: &Disjoint<Line>, spare: &mut [f32]) {
        let (arithmetic, (spare, sorted)) = (self.panels.arithmetic(), spare.split_at_mut(self.output.matrix.inputs));
        let (first, size) = (FOUR * index, arithmetic.size());
        let start = first / ROW_STEP * self.chunks * self.chunk_lines + first % ROW_STEP * size / LINE;
        dispatch!(self.isa, |simd| for row in first..self.x.rows.min(first + FOUR) {
            let mut values = self.x.row(simd, row, spare);
            if let Some(order) = self.panels.order() {
                sorted.iter_mut().zip(order).for_each(|(sorted, &k)| *sorted = values[k as usize]);
                values = &sorted[..order.len()];
            }
            let (whole, rest) = values.as_chunks();
            let last = (!rest.is_empty()).then(|| from_fn(|k| rest.get(k).copied().unwrap_or(0.0)));
            for (chunk, values) in whole.iter().chain(&last).enumerate() {
                let start = start + chunk * self.chunk_lines;
                // SAFETY: each four rows have lines of their own, and one task.
                let to: &mut [f32] = cast_slice_mut(unsafe { packed.part(start..start + FOUR * size / LINE) });
                arithmetic.pack(values, &mut to[row % FOUR * size..][..size]);
            }
        });
    }

    /// `totals` is `[panel][row][column]`.
    fn multiply(&self, packed: &[Line], rows: Range<usize>, panels: Range<usize>, totals: &mut [f32]) {
        let (matrix, chunk_stride) = (self.output.matrix, self.chunk_lines * LINE);
        let (width, step_stride) = (matrix.panel_width, self.chunks * chunk_stride);
        let values = &cast_slice(packed)[rows.start / ROW_STEP * step_stride..];
        let x = Activations { values, rows: rows.len(), chunk_stride, step_stride };
        totals.fill(0.0);
        for pass in self.division.passes.iter() {
            let chunks = FOUR * pass.start..self.chunks.min(FOUR * pass.end);
            for (panel, totals) in panels.clone().zip(totals.chunks_exact_mut(rows.len() * width)) {
                if chunks.end == self.chunks && panel % matrix.halves() == 0 {
                    self.output.prefetch(rows.clone(), panel / matrix.halves() * width, width);
                }
                self.panels.multiply(panel, chunks.clone(), &x, totals);
            }
        }
        dispatch!(self.isa, |simd| self.output.finish(simd, rows, panels.start, totals));
    }
}

impl Plan for Product<'_> {
    fn packs_as(&self, other: &Self) -> bool {
        self.x.is(&other.x)
            && self.panels.arithmetic() == other.panels.arithmetic()
            && self.panels.order() == other.panels.order()
    }

    fn shared_lines(&self) -> usize {
        if self.is_shared { self.packed_lines() } else { 0 }
    }

    fn packing_tasks(&self) -> usize {
        if self.is_shared { self.x.rows.div_ceil(FOUR) } else { 0 }
    }

    fn pack_shared(&self, task: usize, shared: &Disjoint<Line>, scratch: &mut Scratch) {
        self.pack(task, shared, scratch.floats(self.spare_len()));
    }

    fn tasks(&self) -> usize {
        self.division.tasks()
    }

    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch) {
        let Task { tiles, panels, .. } = self.division.task(task);
        let rows = tiles.start * ROW_STEP..self.x.rows.min(tiles.end * ROW_STEP);
        let own_lines = self.packed_lines() - self.shared_lines();
        let totals = rows.len() * panels.len() * self.output.matrix.panel_width;
        let (space, is_packed) = scratch.labelled(first_label, own_lines + self.spare_len().max(totals).div_ceil(LINE));
        let (own, spare) = space.split_at_mut(own_lines);
        let spare: &mut [f32] = cast_slice_mut(spare);
        if !self.is_shared && !is_packed {
            let parts = Disjoint::new(own);
            (0..self.x.rows.div_ceil(FOUR)).for_each(|index| self.pack(index, &parts, spare));
        }
        self.multiply(if self.is_shared { shared } else { own }, rows, panels, &mut spare[..totals]);
    }
}
