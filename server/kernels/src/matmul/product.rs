//! `out = epilogue(x * weights) + residual`, cut into tasks that suit the caches.

use std::ops::Range;

use super::Matrix;
use crate::{
    Cpu, Element,
    element::with_element,
    memory::{Buffer, Disjoint, LINE, Line},
    simd::{Simd, dispatch, prefetch},
    tile::{Ahead, Order, Panel, Pieces, Sums, put_row, with_rows},
};

/// A task's share of `x`, this many rows by `DEPTH_LINES` at a time, stays in the second-level cache.
const TASK_ROWS: usize = 96;
const DEPTH_LINES: usize = 96;
/// When the depth takes several passes, `x` is read anew by every task, so each takes this many panels.
const DEEP_TASK_PANELS: usize = 4;
/// A lone tile waits on memory, and fetches this many lines ahead in each of its own streams.
const LONE_TILE_LOOKAHEAD: usize = 4;

impl Matrix {
    pub(crate) fn multiply(&self, cpu: &mut Cpu, rows: usize, x: &[f32], residual: Option<&[f32]>, out: &mut [f32]) {
        assert!(x.len() == rows * self.inputs && out.len() == rows * self.outputs);
        assert_eq!(self.panel_width, cpu.isa.panel(), "packed for another instruction set");
        let (isa, lines) = (cpu.isa, self.depth() / LINE);
        let tiles = Pieces::new(rows, isa.tile_rows());

        let packed = cpu.packed_input.lines(rows * lines);
        let parts = Disjoint::new(packed);
        cpu.pool.run(tiles.count, |tile, _| {
            let rows = tiles.get(tile);
            // SAFETY: tiles have no row in common.
            let tile = unsafe { parts.part(rows.start * lines..rows.end * lines) };
            dispatch!(isa, |_simd| for row in rows.clone() {
                put_row(tile, rows.len(), row - rows.start, &x[row * self.inputs..][..self.inputs]);
            });
        });

        let halves = if self.gated { 2 } else { 1 };
        // A lone tile uses each weight once, so nothing is gained by passes.
        let passes = Pieces::new(lines, if tiles.count > 1 { DEPTH_LINES } else { usize::MAX });
        let task_panels = if passes.count > 1 { DEEP_TASK_PANELS } else { halves };
        let panel_count = self.outputs.div_ceil(self.panel_width) * halves;
        let column_tasks = panel_count.div_ceil(task_panels);
        let row_tasks = Pieces::new(tiles.count, TASK_ROWS / isa.tile_rows());
        let product = Product { matrix: self, packed, tiles, passes, residual, out: Disjoint::new(out) };
        cpu.pool.run(row_tasks.count * column_tasks, |task, scratch| {
            let first_panel = task % column_tasks * task_panels;
            let panels = first_panel..panel_count.min(first_panel + task_panels);
            let tiles = row_tasks.get(task / column_tasks);
            with_element!(self.dtype, |E| dispatch!(isa, |simd| product.task::<_, E>(simd, tiles, panels, scratch)));
        });
    }
}

struct Product<'a> {
    matrix: &'a Matrix,
    /// The tiles of `x`, end to end.
    packed: &'a [Line],
    tiles: Pieces,
    passes: Pieces,
    residual: Option<&'a [f32]>,
    out: Disjoint<'a, f32>,
}

impl Product<'_> {
    #[inline(always)]
    fn task<S: Simd, E: Element>(&self, simd: S, tiles: Range<usize>, panels: Range<usize>, scratch: &mut Buffer) {
        let rows = self.tiles.get(tiles.start).start..self.tiles.get(tiles.end - 1).end;
        let (depth, stride) = (self.matrix.depth(), panels.len() * S::PANEL);
        let sums = scratch.floats(rows.len() * stride);
        sums.fill(0.0);
        let weights = self.matrix.panels.get::<E>();
        let order = self.matrix.order();
        let first_column = panels.start * S::PANEL / if self.matrix.gated { 2 } else { 1 };
        for pass in self.passes.iter() {
            for panel in panels.clone() {
                let start = |panel: usize, line: usize| panel * depth * S::PANEL + line * order.line_stride;
                let part = Panel { elements: &weights[start(panel, pass.start)..], steps: pass.len() * LINE, order };
                let next = match (panel + 1 < panels.end, pass.end * LINE < depth) {
                    _ if tiles.len() == 1 => start(panel, pass.start + LONE_TILE_LOOKAHEAD),
                    (true, _) => start(panel + 1, pass.start),
                    (false, true) => start(panels.start, pass.end),
                    (false, false) => start(panels.end, 0),
                };
                let line_stride = order.line_stride.div_ceil(tiles.len());
                for (turn, tile) in tiles.clone().enumerate() {
                    // The tiles take turns at fetching the next panel.
                    let start = weights.as_ptr().wrapping_add(next + turn * pass.len() * line_stride);
                    let ahead = Ahead { start, order: Order { line_stride, ..order } };
                    let tile = self.tiles.get(tile);
                    self.prefetch_output(tile.clone(), first_column, S::PANEL);
                    let x = &self.packed[tile.start * depth / LINE + pass.start * tile.len()..];
                    let sums = &mut sums[(tile.start - rows.start) * stride + (panel - panels.start) * S::PANEL..];
                    with_rows!(simd: S, tile.len(), |ROWS| {
                        let mut registers = Sums::<S, ROWS>::load(simd, sums, stride);
                        registers.add_product(simd, x, part, ahead);
                        registers.store(simd, sums, stride);
                    });
                }
            }
        }
        for (row, sums) in rows.zip(sums.chunks_exact_mut(stride)) {
            self.finish_row(simd, row, panels.start, sums);
        }
    }

    /// A task writes a short piece of many rows, which the processor does not see coming.
    #[inline(always)]
    fn prefetch_output(&self, rows: Range<usize>, first_column: usize, columns: usize) {
        for row in rows {
            for column in (first_column..first_column + columns).step_by(LINE) {
                let index = row * self.matrix.outputs + column;
                prefetch(self.out.address(index));
                if let Some(residual) = self.residual {
                    prefetch(residual.as_ptr().wrapping_add(index));
                }
            }
        }
    }

    #[inline(always)]
    fn finish_row<S: Simd>(&self, simd: S, row: usize, first_panel: usize, sums: &mut [f32]) {
        let Matrix { bias, activation, gated, outputs, .. } = self.matrix;
        if let Some(bias) = bias {
            sums.iter_mut().zip(&bias[first_panel * S::PANEL..]).for_each(|(sum, bias)| *sum += bias);
        }
        let halves = if *gated { 2 } else { 1 };
        for (index, sums) in sums.chunks_exact_mut(halves * S::PANEL).enumerate() {
            let (values, gated_values) = sums.split_at_mut(S::PANEL);
            activation.apply(simd, values);
            values.iter_mut().zip(gated_values).for_each(|(gate, value)| *gate *= *value);

            let column = (first_panel / halves + index) * S::PANEL;
            let place = row * outputs + column..row * outputs + (column + S::PANEL).min(*outputs);
            if let Some(residual) = self.residual {
                values.iter_mut().zip(&residual[place.clone()]).for_each(|(value, residual)| *value += residual);
            }
            // SAFETY: each task has its own rectangle of rows and panels.
            let out = unsafe { self.out.part(place) };
            // The usual length is a constant, which makes the copy two stores and not a call.
            if out.len() == S::PANEL { out.copy_from_slice(values) } else { out.copy_from_slice(&values[..out.len()]) }
        }
    }
}
