//! The product with floating-point weights, cut into tasks that suit the caches.

use std::ops::Range;

use super::{Input, Matrix, output::Output, plan::Plan};
use crate::{
    Cpu, Dtype, Element, Isa,
    element::with_element,
    memory::{Disjoint, LINE, Line, Region, Scratch},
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

pub struct Product<'a> {
    isa: Isa,
    matrix: &'a Matrix,
    dtype: Dtype,
    panels: &'a Region,
    x: Input<'a>,
    tiles: Pieces,
    passes: Pieces,
    row_tasks: Pieces,
    task_panels: usize,
    /// Each thread packs the rows that it works on, which spares them a wait and a trip between cores. Only rows that
    /// would not stay in a core's own cache are packed once for all.
    is_shared: bool,
    output: Output<'a>,
}

impl<'a> Product<'a> {
    pub fn new(cpu: &Cpu, dtype: Dtype, panels: &'a Region, x: Input<'a>, output: Output<'a>) -> Self {
        let matrix = output.matrix;
        let (isa, lines) = (cpu.isa, matrix.depth() / LINE);
        let tiles = Pieces::new(x.rows, isa.tile_rows());
        // A lone tile uses each weight once, so nothing is gained by passes.
        let passes = Pieces::new(lines, if tiles.count > 1 { DEPTH_LINES } else { usize::MAX });
        let task_panels = if passes.count > 1 { DEEP_TASK_PANELS } else { matrix.halves() };
        let row_tasks = Pieces::new(tiles.count, TASK_ROWS / isa.tile_rows());
        let is_shared = x.rows.min(TASK_ROWS) * lines > TASK_ROWS * DEPTH_LINES;
        Self { isa, matrix, dtype, panels, x, tiles, passes, row_tasks, task_panels, is_shared, output }
    }

    fn column_tasks(&self) -> usize {
        self.matrix.panel_count().div_ceil(self.task_panels)
    }
}

impl Plan for Product<'_> {
    fn shared_lines(&self) -> usize {
        if self.is_shared { self.x.rows * self.matrix.depth() / LINE } else { 0 }
    }

    fn packing_tasks(&self) -> usize {
        if self.is_shared { self.tiles.count } else { 0 }
    }

    fn pack_shared(&self, tile: usize, shared: &Disjoint<Line>, scratch: &mut Scratch) {
        let (rows, lines) = (self.tiles.get(tile), self.matrix.depth() / LINE);
        // SAFETY: tiles have no row in common.
        let part = unsafe { shared.part(rows.start * lines..rows.end * lines) };
        dispatch!(self.isa, |simd| self.pack(simd, tile..tile + 1, part, scratch.floats(self.matrix.inputs)));
    }

    fn tasks(&self) -> usize {
        self.row_tasks.count * self.column_tasks()
    }

    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch) {
        let Self { isa, matrix, task_panels, .. } = *self;
        let lines = matrix.depth() / LINE;
        let (row_task, first_panel) = (task / self.column_tasks(), task % self.column_tasks() * task_panels);
        let panels = first_panel..matrix.panel_count().min(first_panel + task_panels);
        let own_tiles = self.row_tasks.get(row_task);
        let rows = self.tiles.span(own_tiles.clone());
        let own_lines = if self.is_shared { 0 } else { rows.len() * lines };
        let spare_lines = lines.max((rows.len() * task_panels * isa.panel()).div_ceil(LINE));
        let (space, is_packed) = scratch.labelled(first_label + row_task, own_lines + spare_lines);
        let (own, spare) = space.split_at_mut(own_lines);
        let spare = bytemuck::cast_slice_mut(spare);
        if !self.is_shared && !is_packed {
            dispatch!(isa, |simd| self.pack(simd, own_tiles.clone(), own, &mut spare[..matrix.inputs]));
        }
        let packed = if self.is_shared { &shared[rows.start * lines..] } else { &*own };
        with_element!(self.dtype, |E| dispatch!(isa, |simd| self.task::<_, E>(simd, packed, own_tiles, panels, spare)));
    }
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
        let weights = self.panels.get::<E>();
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
