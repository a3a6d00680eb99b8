//! Adds each row's shrunk input times its adapter's B to a panel of sums.

use std::ops::Range;

use super::{Run, Runs, Update, with_height, with_stored};
use crate::{
    Element, Matrix,
    memory::Line,
    simd::{Simd, enter, prefetch},
    tile::Sums,
};

impl<'a> Runs<'a> {
    #[inline(always)]
    pub(in crate::matmul) fn is_empty(self) -> bool {
        self.runs.is_empty()
    }

    #[inline(always)]
    fn among(self, rows: &Range<usize>) -> &'a [Run<'a>] {
        let rest = &self.runs[self.runs.partition_point(|run| run.rows.end <= rows.start)..];
        &rest[..rest.partition_point(|run| run.rows.start < rows.end)]
    }

    /// Fetches B for the panels that make these outputs, so that it arrives while their sums are computed.
    #[inline(never)]
    pub(in crate::matmul) fn prefetch(self, matrix: &Matrix, rows: Range<usize>, first_output: usize) {
        let width = matrix.panel_width;
        for Run { update, .. } in self.among(&rows) {
            for half in 0..matrix.halves() {
                let (ranks, start) = update.b_of(half, first_output / width, width);
                with_stored!(update, |E| {
                    let b = &update.weights.get::<E>()[start..][..ranks.len() * width];
                    b.chunks(size_of::<Line>() / size_of::<E>()).for_each(|line| prefetch(line.as_ptr()));
                });
            }
        }
    }

    /// `sums` is `[panel][row][column]`, and has no bias yet.
    #[inline(always)]
    pub(in crate::matmul) fn expand<S: Simd>(
        self,
        simd: S,
        matrix: &Matrix,
        rows: Range<usize>,
        first_panel: usize,
        sums: &mut [f32],
    ) {
        let (runs, halves) = (self.among(&rows), matrix.halves());
        enter!(simd, {
            for (panel, sums) in (first_panel..).zip(sums.chunks_exact_mut(rows.len() * S::PANEL)) {
                let (half, index) = (panel % halves, panel / halves);
                for Run { rows: all, update, start } in runs {
                    let (ranks, b) = update.b_of(half, index, S::PANEL);
                    let (mut row, end) = (all.start.max(rows.start), all.end.min(rows.end));
                    while row < end {
                        let height = (end - row).min(4);
                        let shrunk = &self.shrunk[start + (row - all.start) * update.rank + ranks.start..];
                        let sums = &mut sums[(row - rows.start) * S::PANEL..];
                        with_stored!(update, |E| with_height!(height, |ROWS| {
                            let b = &update.weights.get::<E>()[b..][..ranks.len() * S::PANEL];
                            update.add_to::<S, E, ROWS>(simd, panel, shrunk, b, sums)
                        }));
                        row += height;
                    }
                }
            }
        });
    }
}

impl Update {
    #[inline(always)]
    fn add_to<S: Simd, E: Element, const ROWS: usize>(
        &self,
        simd: S,
        panel: usize,
        shrunk: &[f32],
        b: &[E],
        sums: &mut [f32],
    ) {
        let mut terms = Sums::<S, ROWS>::zero(simd);
        if let Some(bias) = &self.bias {
            terms.0 = [f32::load_row(simd, &bias[panel * S::PANEL..]); ROWS];
        }
        let mut rows = [shrunk; ROWS];
        for (row, own) in rows.iter_mut().enumerate() {
            *own = &shrunk[row * self.rank..][..b.len() / S::PANEL];
        }
        for (rank, b) in b.chunks_exact(S::PANEL).enumerate() {
            let [low, high] = E::load_row(simd, b);
            for (terms, shrunk) in terms.0.iter_mut().zip(rows) {
                let x = simd.splat(shrunk[rank]);
                *terms = [simd.mul_add(x, low, terms[0]), simd.mul_add(x, high, terms[1])];
            }
        }
        let scales = match &self.scales {
            Some(scales) => f32::load_row(simd, &scales[panel * S::PANEL..]),
            None => [simd.splat(1.0); 2],
        };
        let own = Sums::<S, ROWS>::load(simd, sums, S::PANEL);
        for (terms, [low, high]) in terms.0.iter_mut().zip(own.0) {
            *terms = [simd.mul_add(low, scales[0], terms[0]), simd.mul_add(high, scales[1], terms[1])];
        }
        terms.store(simd, sums, S::PANEL);
    }
}
