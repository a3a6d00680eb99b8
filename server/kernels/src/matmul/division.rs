//! Cuts a product into tasks that suit the caches and keep all threads busy.

use std::ops::Range;

use crate::tile::Pieces;

/// A task's share of `x`, this many rows by `PASS_LINES` at a time, is at most about a second-level cache in size.
pub const TASK_ROWS: usize = 96;
const PASS_LINES: usize = 96;
/// A share of `x` that is larger than this is read anew by every task.
const RESIDENT_LINES: usize = 4096;
/// Then each task takes this many panels. So it does if there are plenty, since a task has a cost of its own.
const WIDE_TASK_PANELS: usize = 4;
/// Packing fewer lines than this takes less time than waiting for other threads to do it.
const SHARED_LINES: usize = 512;

#[derive(Clone, Copy)]
pub struct Shape {
    pub rows: usize,
    pub tile_rows: usize,
    /// A packed row is kept in this many blocks, each of `block_lines` cache lines.
    pub blocks: usize,
    pub block_lines: usize,
    pub panels: usize,
    /// The panels that have to stay in one task.
    pub halves: usize,
}

pub struct Division {
    /// Of rows.
    pub tiles: Pieces,
    /// Of blocks.
    pub passes: Pieces,
    /// Of tiles.
    row_tasks: Pieces,
    task_panels: usize,
    panels: usize,
    /// Each thread packs the rows that it works on, which spares them a wait and a trip between cores. They are packed
    /// once for all if they would not stay in a core's own cache, or if many threads would pack the same ones.
    pub shares_input: bool,
}

pub struct Task {
    /// Tasks with the same one have the same tiles.
    pub row_task: usize,
    pub tiles: Range<usize>,
    pub panels: Range<usize>,
}

impl Division {
    pub fn new(shape: Shape, threads: usize) -> Self {
        let Shape { rows, tile_rows, blocks, block_lines, panels, halves } = shape;
        let tiles = Pieces::new(rows, tile_rows);
        // A lone tile uses each weight once, so nothing is gained by passes.
        let passes = Pieces::new(blocks, if tiles.count > 1 { PASS_LINES / block_lines } else { usize::MAX });
        let fewest = tiles.count.div_ceil(TASK_ROWS / tile_rows);
        let lines = rows.min(TASK_ROWS) * blocks * block_lines;
        let is_deep = passes.count > 1 && lines > RESIDENT_LINES && fewest * panels >= 4 * threads * WIDE_TASK_PANELS;
        let is_plentiful = passes.count == 1 && panels >= 32 * threads * WIDE_TASK_PANELS;
        let task_panels = if is_deep || is_plentiful { WIDE_TASK_PANELS } else { halves };
        // If they can, threads keep to their own rows, which then stay in their caches from one product to the next.
        let fewest = if fewest > threads { fewest.next_multiple_of(threads).min(tiles.count) } else { fewest };

        // More tasks of fewer rows even out the threads' work, but each has to read its weights, at about a tile's cost.
        let column_tasks = panels.div_ceil(task_panels);
        let time = |&count: &usize| (count * column_tasks).div_ceil(threads) * (tiles.count + count) * 1024 / count;
        let count = (fewest.max(1)..=tiles.count.min(fewest + threads)).min_by_key(time).unwrap_or(0);
        let is_packed_often = threads >= 4 * count && lines >= SHARED_LINES;
        let shares_input = lines > TASK_ROWS * PASS_LINES || is_packed_often;
        Self { tiles, passes, row_tasks: Pieces::exactly(tiles.count, count), task_panels, panels, shares_input }
    }

    pub fn tasks(&self) -> usize {
        self.row_tasks.count * self.panels.div_ceil(self.task_panels)
    }

    pub fn task(&self, index: usize) -> Task {
        let column_tasks = self.panels.div_ceil(self.task_panels);
        let (row_task, first) = (index / column_tasks, index % column_tasks * self.task_panels);
        Task { row_task, tiles: self.row_tasks.get(row_task), panels: first..self.panels.min(first + self.task_panels) }
    }

    /// The most that any task has.
    pub fn task_panels(&self) -> usize {
        self.task_panels
    }

    /// The panel and the block that a task reads after this pass over `panel`, or else that the next task starts with.
    #[inline(always)]
    pub fn after(panels: &Range<usize>, panel: usize, pass: &Range<usize>, blocks: usize) -> (usize, usize) {
        match (panel + 1 < panels.end, pass.end < blocks) {
            (true, _) => (panel + 1, pass.start),
            (false, true) => (panels.start, pass.end),
            (false, false) => (panels.end, 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Layers of SmolLM2-135M and -1.7B, an expert, a router and a head, as inputs, outputs and whether they are gated.
    const MATRICES: [(usize, usize, bool); 9] = [
        (576, 576, false),
        (576, 1536, true),
        (1536, 576, false),
        (2048, 2048, false),
        (2048, 8192, true),
        (8192, 2048, false),
        (2048, 768, true),
        (2048, 128, false),
        (2048, 49152, false),
    ];

    #[test]
    fn the_busiest_of_many_threads_has_little_more_than_its_share() {
        for (inputs, outputs, gated) in MATRICES {
            for (rows, threads) in [1, 16, 64, 200, 512].into_iter().flat_map(|rows| [2, 48, 64].map(|n| (rows, n))) {
                let halves = 1 + usize::from(gated);
                let panels = halves * outputs / 32;
                let shape = Shape { rows, tile_rows: 12, blocks: inputs / 32, block_lines: 1, panels, halves };
                let division = Division::new(shape, threads);
                let (mut done, mut work) = (vec![0; division.tiles.count * panels], vec![0; threads]);
                for index in 0..division.tasks() {
                    let Task { tiles, panels: own, .. } = division.task(index);
                    // Threads that run out of tasks take them from the others.
                    *work.iter_mut().min().unwrap() += tiles.len() * own.len();
                    tiles.for_each(|tile| own.clone().for_each(|panel| done[tile * panels + panel] += 1));
                }
                assert!(done.iter().all(|&times| times == 1));
                // No task is smaller than one tile by `halves` panels.
                let share = (done.len() / halves).div_ceil(threads) * halves;
                let busiest = work.into_iter().max().unwrap();
                assert!(busiest <= share * 5 / 4 + 2 * halves, "{inputs}x{outputs}, {rows} rows, {threads}: {busiest}");
            }
        }
    }

    #[test]
    fn many_threads_do_not_each_pack_the_same_rows() {
        let shape = Shape { rows: 16, tile_rows: 12, blocks: 64, block_lines: 1, panels: 192, halves: 1 };
        assert!(Division::new(shape, 64).shares_input && !Division::new(shape, 2).shares_input);
        assert!(!Division::new(Shape { rows: 1, ..shape }, 64).shares_input);
    }
}
