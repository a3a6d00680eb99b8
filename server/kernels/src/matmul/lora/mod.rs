//! Low-rank terms beside a product, chosen by row.
//!
//! One parallel loop *shrinks* the input, by each row's A. The product's own tasks *expand* that, by B, as they finish
//! their sums. A row without an adapter is not touched, and every sum has one order whatever is beside it.

mod expand;
mod shrink;

use std::{io, ops::Range};

pub(super) use self::shrink::{find_runs, shrink};
use super::Matrix;
use crate::{
    Element, LowRank, MatrixUpdate, f16,
    memory::{Arena, Region},
};

/// A keeps this many of its rows side by side, which share the reading of the input.
const GROUP: usize = 4;

/// What an adapter changes in one matrix. The rows of its terms' A are stacked, and their number is its rank.
pub(crate) struct Update {
    /// Padded to whole groups.
    rank: usize,
    is_exact: bool,
    /// A as `[group][panel of inputs][row][input]`, and then the stretches of B.
    weights: Region,
    /// What the stored A and B have to be multiplied by.
    factor: f32,
    stretches: Vec<Stretch>,
    /// Both are in the order of the panels' columns.
    scales: Option<Vec<f32>>,
    bias: Option<Vec<f32>>,
}

/// Neighbouring panels of one half of a matrix that the same terms reach. Its B is `[panel][rank][column]`.
struct Stretch {
    half: usize,
    /// Counted within the half.
    panels: Range<usize>,
    ranks: Range<usize>,
    start: usize,
}

/// Neighbouring rows of a product that have the same adapter.
pub(super) struct Run<'a> {
    rows: Range<usize>,
    update: &'a Update,
    /// Where its shrunk rows start.
    start: usize,
}

/// Those of one product, in the order of their rows.
#[derive(Clone, Copy, Default)]
pub struct Runs<'a> {
    runs: &'a [Run<'a>],
    shrunk: &'a [f32],
}

impl<'a> Runs<'a> {
    pub(super) fn new(runs: &'a [Run<'a>], shrunk: &'a [f32]) -> Self {
        Self { runs, shrunk }
    }
}

/// Runs `body` with `E` standing for the type in which `update` keeps its weights.
macro_rules! with_stored {
    ($update:expr, |$element:ident| $body:expr) => {
        if $update.is_exact {
            type $element = f32;
            $body
        } else {
            type $element = half::f16;
            $body
        }
    };
}
use with_stored;

/// The most rows that share the reading of a weight.
macro_rules! with_height {
    ($rows:expr, |$constant:ident| $body:expr) => {
        with_height!(@ $rows, $constant, $body, 1 2 3 4)
    };
    (@ $rows:expr, $constant:ident, $body:expr, $($height:literal)*) => {
        match $rows {
            $($height => {
                const $constant: usize = $height;
                $body
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
use with_height;

impl Update {
    pub fn pack(memory: &mut Arena, matrix: &Matrix, source: &MatrixUpdate, is_exact: bool) -> io::Result<Self> {
        let (terms, width, rows) = (&source.terms[..], matrix.panel_width, matrix.halves() * matrix.outputs);
        assert!(terms.iter().all(|term| term.rank > 0 && term.a.len() == term.rank * matrix.inputs));
        assert!(terms.iter().all(|term| term.b.len().is_multiple_of(term.rank) && term.rows().end <= rows));
        assert!(terms.is_sorted_by(|before, after| before.rows().end <= after.first));
        assert!([source.scales, source.bias].into_iter().flatten().all(|values| values.len() == rows));

        let rank = terms.iter().map(|term| term.rank).sum::<usize>().next_multiple_of(GROUP);
        let mut values = pack_a(terms, matrix.inputs, width);
        let a_len = values.len();
        let stretches = pack_b(terms, matrix, &mut values);
        let (a, b) = values.split_at_mut(a_len);
        let factor = if is_exact { 1.0 } else { fit_float16(a) * fit_float16(b) };
        let mut weights = memory.allocate(values.len() * if is_exact { size_of::<f32>() } else { size_of::<f16>() })?;
        if is_exact {
            f32::narrow(&values, weights.get_mut());
        } else {
            f16::narrow(&values, weights.get_mut());
        }
        let by_panel = |values: &[f32]| {
            let mut ordered = vec![0.0; matrix.panel_count() * width];
            for (panel, ordered) in ordered.chunks_exact_mut(width).enumerate() {
                let own = &values[matrix.rows_of_panel(panel)];
                ordered[..own.len()].copy_from_slice(own);
            }
            ordered
        };
        let (scales, bias) = (source.scales.map(by_panel), source.bias.map(by_panel));
        Ok(Self { rank, is_exact, weights, factor, stretches, scales, bias })
    }

    /// The ranks that reach a panel of a half, and where its B starts.
    #[inline(always)]
    fn b_of(&self, half: usize, panel: usize, width: usize) -> (Range<usize>, usize) {
        let found = self.stretches.iter().find(|stretch| stretch.half == half && stretch.panels.contains(&panel));
        found.map_or((0..0, 0), |Stretch { panels, ranks, start, .. }| {
            (ranks.clone(), start + (panel - panels.start) * ranks.len() * width)
        })
    }
}

impl LowRank<'_> {
    fn rows(&self) -> Range<usize> {
        self.first..self.first + self.b.len() / self.rank
    }
}

fn pack_a(terms: &[LowRank], inputs: usize, width: usize) -> Vec<f32> {
    let (rank, depth) = (terms.iter().map(|term| term.rank).sum::<usize>(), inputs.next_multiple_of(width));
    let mut packed = vec![0.0; rank.next_multiple_of(GROUP) * depth];
    for (row, values) in terms.iter().flat_map(|term| term.a.chunks_exact(inputs)).enumerate() {
        for (panel, values) in values.chunks(width).enumerate() {
            let start = row / GROUP * GROUP * depth + (panel * GROUP + row % GROUP) * width;
            packed[start..][..values.len()].copy_from_slice(values);
        }
    }
    packed
}

/// Appends to `packed`. A panel in which two terms meet has the ranks of both, with zeros in the other's columns.
fn pack_b(terms: &[LowRank], matrix: &Matrix, packed: &mut Vec<f32>) -> Vec<Stretch> {
    let (width, halves) = (matrix.panel_width, matrix.halves());
    let mut stretches: Vec<Stretch> = Vec::new();
    for (half, panel) in (0..halves).flat_map(|half| (0..matrix.panel_count() / halves).map(move |own| (half, own))) {
        let (rows, start) = (matrix.rows_of_panel(panel * halves + half), packed.len());
        let first = terms.partition_point(|term| term.rows().end <= rows.start);
        for term in terms[first..].iter().take_while(|term| term.first < rows.end) {
            let at = packed.len();
            packed.resize(at + term.rank * width, 0.0);
            for row in rows.start.max(term.first)..rows.end.min(term.rows().end) {
                let b = &term.b[(row - term.first) * term.rank..][..term.rank];
                packed[at + row - rows.start..].iter_mut().step_by(width).zip(b).for_each(|(to, b)| *to = *b);
            }
        }
        let first_rank: usize = terms[..first].iter().map(|term| term.rank).sum();
        let ranks = first_rank..first_rank + (packed.len() - start) / width;
        match stretches.last_mut() {
            _ if ranks.is_empty() => {}
            Some(last) if (last.half, last.panels.end, &last.ranks) == (half, panel, &ranks) => last.panels.end += 1,
            _ => stretches.push(Stretch { half, panels: panel..panel + 1, ranks, start }),
        }
    }
    stretches
}

/// Divides by the power of two that it returns, which brings the largest value to the top of float16's range.
fn fit_float16(values: &mut [f32]) -> f32 {
    let largest = values.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    let scale = (largest.log2().ceil() - 15.0).clamp(-60.0, 60.0).exp2();
    values.iter_mut().for_each(|value| *value /= scale);
    scale
}
