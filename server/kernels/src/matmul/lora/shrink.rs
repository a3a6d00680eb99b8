//! Multiplies each row of the input by its adapter's A.

use std::{array::from_fn, ops::Range, ptr};

use super::{GROUP, Run, with_height, with_stored};
use crate::{
    Cpu, Element,
    math::across_lanes,
    matmul::{Input, Product},
    memory::{Buffer, Disjoint, LINE, Line},
    simd::{Simd, dispatch, enter, prefetch},
};

/// With fewer tiles of rows than this for each thread, the ranks are divided among tasks too.
const TILES_PER_THREAD: usize = 4;
/// How far ahead of the reading of A its lines are fetched.
const AHEAD_BYTES: usize = 4096;

/// For each product, its runs whose adapter changes its matrix. Their shrunk rows lie end to end.
pub fn find_runs<'a>(products: &[Product<'a>]) -> Vec<Vec<Run<'a>>> {
    let of_product = |&Product { matrix, x, .. }: &Product<'a>| {
        assert!(x.adapters.is_empty() || x.adapters.len() == x.rows);
        let mut end = 0;
        let runs = x.adapters.chunk_by(|a, b| a.map(ptr::from_ref) == b.map(ptr::from_ref)).filter_map(|same| {
            end += same.len();
            Some(Run { rows: end - same.len()..end, update: same[0]?.of_linear(matrix)?, start: 0 })
        });
        runs.collect()
    };
    let (mut runs, mut end): (Vec<Vec<Run>>, _) = (products.iter().map(of_product).collect(), 0);
    for run in runs.iter_mut().flatten() {
        // Runs share no line, since different threads write them.
        (run.start, end) = (end, (end + run.rows.len() * run.update.rank).next_multiple_of(LINE));
    }
    runs
}

struct Task<'a> {
    x: &'a Input<'a>,
    inputs: usize,
    run: &'a Run<'a>,
    rows: Range<usize>,
    groups: Range<usize>,
}

/// Returns `[row][rank]` for each of the `runs`.
pub fn shrink<'b>(cpu: &mut Cpu, products: &[Product], runs: &[Vec<Run>], buffer: &'b mut Buffer) -> &'b [f32] {
    let (isa, height) = (cpu.isa, cpu.isa.tile_rows() / 3);
    let tiles: usize = runs.iter().flatten().map(|run| run.rows.len().div_ceil(height)).sum();
    let parts = (TILES_PER_THREAD * cpu.pool.threads()).div_ceil(tiles.max(1));
    let (mut tasks, mut len) = (Vec::with_capacity(tiles * parts), 0);
    for (Product { matrix, x, .. }, runs) in products.iter().zip(runs) {
        for run in runs {
            let groups = run.update.rank / GROUP;
            for rows in cut(run.rows.clone(), height) {
                let task = |groups| Task { x, inputs: matrix.inputs, run, rows: rows.clone(), groups };
                tasks.extend(cut(0..groups, groups.div_ceil(parts).max(2)).map(task));
            }
            len = run.start + run.rows.len() * run.update.rank;
        }
    }
    let shrunk = buffer.floats(len);
    let out = Disjoint::new(shrunk);
    cpu.pool.run(tasks.len(), |index, scratch| {
        let task = &tasks[index];
        let space = scratch.floats((task.rows.len() + 1) * task.inputs.next_multiple_of(isa.panel()));
        dispatch!(isa, |simd| task.run(simd, tasks.get(index + 1).unwrap_or(task), space, &out));
    });
    shrunk
}

fn cut(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(size).map(move |start| start..all.end.min(start + size))
}

impl Task<'_> {
    /// Its part of A.
    #[inline(always)]
    fn weights<S: Simd, E: Element>(&self) -> &[E] {
        let group_len = GROUP * self.inputs.next_multiple_of(S::PANEL);
        &self.run.update.weights.get()[self.groups.start * group_len..self.groups.end * group_len]
    }

    /// The thread will most likely go on to `next`.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, next: &Self, space: &mut [f32], out: &Disjoint<f32>) {
        let (update, depth) = (self.run.update, self.inputs.next_multiple_of(S::PANEL));
        let (spare, x) = space.split_at_mut(depth);
        for (row, padded) in self.rows.clone().zip(x.chunks_exact_mut(depth)) {
            padded[..self.inputs].copy_from_slice(self.x.row(simd, row, &mut spare[..self.inputs]));
            padded[self.inputs..].fill(0.0);
        }
        prefetch(update.stretches.as_ptr());
        let after = with_stored!(next.run.update, |E| next.weights::<S, E>().as_ptr().cast());
        with_stored!(update, |E| with_height!(self.rows.len(), |ROWS| {
            enter!(simd, self.multiply::<S, E, ROWS>(simd, x, after, out))
        }));
    }

    /// A dot product has a chain of sums in each lane, and then adds up the lanes.
    #[inline(always)]
    fn multiply<S: Simd, E: Element, const ROWS: usize>(
        &self,
        simd: S,
        x: &[f32],
        after: *const u8,
        out: &Disjoint<f32>,
    ) {
        let (Run { rows, update, start }, weights) = (self.run, self.weights::<S, E>());
        let (depth, step_bytes) = (x.len() / ROWS, GROUP * S::PANEL * size_of::<E>());
        let x: [&[f32]; ROWS] = from_fn(|row| &x[row * depth..][..depth]);
        let mut ahead = AHEAD_BYTES.min(size_of_val(weights));
        for (group, panels) in self.groups.clone().zip(weights.chunks_exact(GROUP * depth)) {
            let mut sums = [[simd.splat(0.0); GROUP]; ROWS];
            for (panel, a) in panels.chunks_exact(GROUP * S::PANEL).enumerate() {
                let fetched = match ahead.checked_sub(size_of_val(weights)) {
                    Some(past) => after.wrapping_add(past),
                    None => weights.as_ptr().cast::<u8>().wrapping_add(ahead),
                };
                (0..step_bytes).step_by(size_of::<Line>()).for_each(|line| prefetch(fetched.wrapping_add(line)));
                ahead += step_bytes;
                for index in 0..GROUP {
                    let a = E::load_row(simd, &a[index * S::PANEL..]);
                    for row in 0..ROWS {
                        let x = f32::load_row(simd, &x[row][panel * S::PANEL..][..S::PANEL]);
                        sums[row][index] = simd.mul_add(x[1], a[1], simd.mul_add(x[0], a[0], sums[row][index]));
                    }
                }
            }
            for (row, sums) in self.rows.clone().zip(sums) {
                let first = start + (row - rows.start) * update.rank + group * GROUP;
                // SAFETY: each group of each row is in one task.
                for (out, sum) in unsafe { out.part(first..first + GROUP) }.iter_mut().zip(sums) {
                    let mut lanes = [0.0; LINE];
                    simd.store(sum, &mut lanes);
                    *out = update.factor * across_lanes(lanes, |a, b| a + b);
                }
            }
        }
    }
}
