//! The product with floating-point weights, cut into tasks that suit the caches.

use std::ops::Range;

use super::{Input, Matrix, output::Output};
use crate::{
    Cpu, Dtype, Element,
    element::with_element,
    memory::{Disjoint, LINE, Line},
    simd::{Simd, dispatch},
    tile::{Ahead, Order, Panel, Pieces, Sums, put_row, with_rows},
};

/// A task's share of `x`, this many rows by `DEPTH_LINES` at a time, is at most about a second-level cache in size.
const TASK_ROWS: usize = 96;
const DEPTH_LINES: usize = 96;
/// When the depth takes several passes, `x` is read anew by every task, so each takes this many panels.
const DEEP_TASK_PANELS: usize = 4;
/// A lone tile waits on memory, and fetches this many lines ahead in each of its own streams.
const LONE_TILE_LOOKAHEAD: usize = 16;

pub fn multiply(cpu: &mut Cpu, dtype: Dtype, x: Input, output: Output) {
    let matrix = output.matrix;
    let (isa, lines) = (cpu.isa, matrix.depth() / LINE);
    let tiles = Pieces::new(x.rows, isa.tile_rows());
    // A lone tile uses each weight once, so nothing is gained by passes.
    let passes = Pieces::new(lines, if tiles.count > 1 { DEPTH_LINES } else { usize::MAX });
    let task_panels = if passes.count > 1 { DEEP_TASK_PANELS } else { matrix.halves() };
    let panel_count = matrix.panel_count();
    let column_tasks = panel_count.div_ceil(task_panels);
    let row_tasks = Pieces::new(tiles.count, TASK_ROWS / isa.tile_rows());
    let product = Product { matrix, x, tiles, passes, output };

    // Each thread packs the rows that it works on, which spares them a wait and a trip between cores. Only rows that
    // would not stay in a core's own cache are packed once for all.
    let shared = (x.rows.min(TASK_ROWS) * lines > TASK_ROWS * DEPTH_LINES).then(|| {
        let packed = cpu.packed_input.lines(x.rows * lines);
        let parts = Disjoint::new(packed);
        cpu.pool.run(tiles.count, |tile, scratch| {
            let rows = tiles.get(tile);
            // SAFETY: tiles have no row in common.
            let part = unsafe { parts.part(rows.start * lines..rows.end * lines) };
            dispatch!(isa, |simd| product.pack(simd, tile..tile + 1, part, scratch.floats(matrix.inputs)));
        });
        &*packed
    });

    cpu.pool.run(row_tasks.count * column_tasks, |task, scratch| {
        let (row_task, first_panel) = (task / column_tasks, task % column_tasks * task_panels);
        let panels = first_panel..panel_count.min(first_panel + task_panels);
        let own_tiles = row_tasks.get(row_task);
        let rows = tiles.span(own_tiles.clone());
        let own_lines = if shared.is_some() { 0 } else { rows.len() * lines };
        let spare_lines = lines.max((rows.len() * task_panels * isa.panel()).div_ceil(LINE));
        let (space, is_packed) = scratch.labelled(row_task, own_lines + spare_lines);
        let (own, spare) = space.split_at_mut(own_lines);
        let spare = bytemuck::cast_slice_mut(spare);
        if shared.is_none() && !is_packed {
            dispatch!(isa, |simd| product.pack(simd, own_tiles.clone(), own, &mut spare[..matrix.inputs]));
        }
        let packed = shared.map_or(&*own, |all| &all[rows.start * lines..]);
        with_element!(dtype, |E| dispatch!(isa, |simd| product.task::<_, E>(simd, packed, own_tiles, panels, spare)));
    });
}

struct Product<'a> {
    matrix: &'a Matrix,
    x: Input<'a>,
    tiles: Pieces,
    passes: Pieces,
    output: Output<'a>,
}

impl Product<'_> {
    /// Lays these tiles of `x` end to end.
    #[inline(always)]
    fn pack<S: Simd>(&self, simd: S, tiles: Range<usize>, mut packed: &mut [Line], spare: &mut [f32]) {
        for rows in tiles.map(|tile| self.tiles.get(tile)) {
            for row in rows.clone() {
                put_row(packed, rows.len(), row - rows.start, self.x.row(simd, row, spare));
            }
            packed = &mut packed[rows.len() * self.matrix.depth() / LINE..];
        }
    }

    #[inline(always)]
    fn task<S: Simd, E: Element>(
        &self,
        simd: S,
        packed: &[Line],
        tiles: Range<usize>,
        panels: Range<usize>,
        spare: &mut [f32],
    ) {
        let rows = self.tiles.span(tiles.clone());
        let depth = self.matrix.depth();
        let sums = &mut spare[..panels.len() * rows.len() * S::PANEL];
        if depth == 0 {
            // A rank with no share of the inputs makes no pass, which would have written the sums.
            sums.fill(0.0);
        }
        let weights = self.matrix.panels.get::<E>();
        let order = self.matrix.order::<E>();
        for pass in self.passes.iter() {
            for panel in panels.clone() {
                let start = |panel: usize, line: usize| (panel * depth / LINE + line) * order.line_stride;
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
                    self.output.prefetch(tile.clone(), panel / self.matrix.halves() * S::PANEL, S::PANEL);
                    let x = &packed[(tile.start - rows.start) * depth / LINE + pass.start * tile.len()..];
                    let sums = &mut sums[((panel - panels.start) * rows.len() + tile.start - rows.start) * S::PANEL..];
                    with_rows!(simd: S, tile.len(), |ROWS| {
                        let mut registers =
                            if pass.start == 0 { Sums::<S, ROWS>::zero(simd) } else { Sums::load(simd, sums, S::PANEL) };
                        registers.add_product(simd, x, part, ahead);
                        registers.store(simd, sums, S::PANEL);
                    });
                }
            }
        }
        self.output.finish(simd, rows, panels.start, sums);
    }
}
