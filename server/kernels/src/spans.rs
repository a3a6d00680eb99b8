//! What recurrent kernels share: each sequence's rows and state, and the inputs of drafts until they are verified.
//!
//! A state cannot be cut back. So a run leaves it as it is before the drafts, and the accepted ones are run again.

use std::ops::Range;

use crate::{Batch, BlockPool, Cpu, Placement};

/// One sequence's part of a run.
pub(crate) struct Span {
    /// Where its state starts among the pool's floats.
    pub state: usize,
    /// The rows that enter the state.
    pub known: Range<usize>,
    /// The rows after those, which do not.
    pub drafts: Range<usize>,
    /// It starts at position 0, so its block still holds another sequence's state.
    pub is_new: bool,
}

impl Span {
    /// Panics if two sequences have the same block, which would be a race between threads.
    pub fn of(batch: &Batch, placement: Placement, pool: &BlockPool) -> Vec<Self> {
        let mut blocks: Vec<u32> = batch.sequences.iter().map(|sequence| sequence.table(placement.group)[0]).collect();
        let mut end = 0;
        let spans = batch.sequences.iter().zip(&blocks).map(|(sequence, &block)| {
            let start = end;
            end += sequence.positions.len();
            Self {
                state: (block as usize * pool.block_bytes() + placement.offset) / size_of::<f32>(),
                known: start..end - sequence.drafts,
                drafts: end - sequence.drafts..end,
                is_new: sequence.positions.start == 0,
            }
        });
        let spans = spans.collect();
        blocks.sort_unstable();
        assert!(blocks.is_sorted_by(|a, b| a < b), "two rows write to one recurrent state");
        spans
    }
}

/// The last run's drafts.
#[derive(Default)]
pub(crate) struct HeldDrafts {
    /// Their rows of each operand.
    operands: Vec<Vec<f32>>,
    /// For each sequence: its state, and its rows of `operands`.
    sequences: Vec<(usize, Range<usize>)>,
}

impl HeldDrafts {
    /// Each operand comes with its width.
    pub fn hold(&mut self, cpu: &mut Cpu, spans: &[Span], operands: &[(&[f32], usize)]) {
        let mut rows = Vec::new();
        self.sequences.clear();
        for span in spans {
            self.sequences.push((span.state, rows.len()..rows.len() + span.drafts.len()));
            rows.extend(span.drafts.clone());
        }
        self.operands.resize_with(operands.len(), Vec::new);
        for (held, &(values, width)) in self.operands.iter_mut().zip(operands) {
            held.resize(rows.len() * width, 0.0);
            cpu.for_each_row(held, width, |row, held| held.copy_from_slice(&values[rows[row] * width..][..width]));
        }
    }

    /// The first `counts[i]` drafts of sequence i, as rows of the held operands.
    pub fn accept(&mut self, counts: &[u32]) -> Vec<Span> {
        assert_eq!(counts.len(), self.sequences.len());
        let accepted = self.sequences.drain(..).zip(counts).filter(|&(_, &count)| count > 0);
        let spans = accepted.map(|((state, rows), &count)| {
            let end = rows.start + count as usize;
            assert!(end <= rows.end);
            Span { state, known: rows.start..end, drafts: end..end, is_new: false }
        });
        spans.collect()
    }

    pub fn operand(&self, index: usize) -> &[f32] {
        &self.operands[index]
    }
}
