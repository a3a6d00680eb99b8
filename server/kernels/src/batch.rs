//! The ragged batch of one step.

use std::ops::Range;

/// Positions in a cache block: a whole number of panels on every instruction set.
pub const BLOCK_SIZE: usize = 32;

/// One request's part of a step.
pub struct Sequence<'a> {
    /// The positions to compute. Earlier ones are in the cache.
    pub positions: Range<usize>,
    /// How many of the last positions hold drafts, which may yet be rejected.
    pub drafts: usize,
    /// A block table for each cache group, end to end. Entries behind a window are stale.
    pub tables: &'a [u32],
    pub table_len: usize,
}

impl<'a> Sequence<'a> {
    #[inline(always)]
    pub(crate) fn table(&self, group: usize) -> &'a [u32] {
        &self.tables[group * self.table_len..][..self.table_len]
    }
}

/// The tokens of all sequences, end to end, are the rows of every activation.
#[derive(Default)]
pub struct Batch<'a> {
    pub sequences: Vec<Sequence<'a>>,
    pub tokens: &'a [u32],
    /// The rows whose output is needed, ascending.
    pub logits_indices: &'a [u32],
    pub images: BatchImages<'a>,
}

/// `text_gen.backends.base.BatchImages`. All are empty in a batch that has none.
#[derive(Default)]
pub struct BatchImages<'a> {
    pub indices: &'a [u32],
    pub embeddings: &'a [f32],
    pub visible_ends: &'a [u32],
}

impl Batch<'_> {
    /// Each row's sequence and position.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (&Sequence<'_>, usize)> {
        self.sequences.iter().flat_map(|sequence| sequence.positions.clone().map(move |position| (sequence, position)))
    }

    pub(crate) fn needs_logits_in(&self, rows: Range<usize>) -> bool {
        let next = self.logits_indices.partition_point(|&row| (row as usize) < rows.start);
        self.logits_indices.get(next).is_some_and(|&row| (row as usize) < rows.end)
    }

    /// Panics unless the batch is whole.
    pub(crate) fn check(&self) {
        assert_eq!(self.rows().count(), self.tokens.len());
        assert!(self.logits_indices.is_sorted_by(|a, b| a < b));
        let mut ends = self.rows().zip(self.images.visible_ends);
        assert!(ends.all(|((own, position), &end)| (position + 1..=own.positions.end).contains(&(end as usize))));
        assert!(self.sequences.iter().all(|sequence| sequence.drafts < sequence.positions.len()));
    }

    /// Panics if two sequences write keys to one block of a group, which would be a race between threads.
    pub(crate) fn check_writes(&self, group: usize) {
        let mut written = Vec::new();
        for sequence in &self.sequences {
            let Range { start, end } = sequence.positions;
            written.extend_from_slice(&sequence.table(group)[start / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE)]);
        }
        written.sort_unstable();
        assert!(written.is_sorted_by(|a, b| a < b), "two rows write to one cache block");
    }
}
