//! Collectives between the shards of one host, through shared memory.
//!
//! In each round a rank writes its mailbox, publishes the round's number, and reads every mailbox once its owner has
//! published too. Two sets of mailboxes take turns: nobody can be two rounds ahead of a rank that is still reading.

use std::{fs::File, io, slice};

use memmap2::{MmapOptions, MmapRaw};

use crate::signal::Signal;

/// Values in a mailbox. Longer messages take several rounds, so the memory needed is fixed: 512 KiB a rank.
const MAILBOX: usize = 1 << 16;
const RANK_BYTES: usize = size_of::<Signal>() + 2 * MAILBOX * size_of::<f32>();

pub struct Group {
    memory: MmapRaw,
    rank: usize,
    size: usize,
    round: u32,
}

impl Group {
    /// Every rank joins through the same file, which must be new and empty.
    pub fn join(file: &File, rank: usize, size: usize) -> io::Result<Self> {
        assert!(rank < size);
        file.set_len((size * RANK_BYTES) as u64)?;
        Ok(Self { memory: MmapOptions::new().len(size * RANK_BYTES).map_raw(file)?, rank, size, round: 0 })
    }

    /// Sums `values` over the ranks, in rank order, so that all get the same bits.
    pub fn all_reduce(&mut self, values: &[f32], out: &mut [f32]) {
        assert_eq!(values.len(), out.len());
        for (values, sums) in values.chunks(MAILBOX).zip(out.chunks_mut(MAILBOX)) {
            self.exchange(values, |rank, theirs| match rank {
                0 => sums.copy_from_slice(&theirs[..sums.len()]),
                _ => sums.iter_mut().zip(theirs).for_each(|(sum, value)| *sum += value),
            });
        }
    }

    /// Joins the ranks' `values` end to end. Rank r brings `lengths[r]` of them.
    pub fn all_gather(&mut self, values: &[f32], lengths: &[usize], out: &mut [f32]) {
        assert!(lengths.len() == self.size && values.len() == lengths[self.rank] && out.len() == lengths.iter().sum());
        for offset in (0..lengths.iter().copied().max().unwrap_or(0)).step_by(MAILBOX) {
            let part = |length: usize| offset.min(length)..(offset + MAILBOX).min(length);
            let mut start = 0;
            self.exchange(&values[part(values.len())], |rank, theirs| {
                let to = &mut out[start..][part(lengths[rank])];
                to.copy_from_slice(&theirs[..to.len()]);
                start += lengths[rank];
            });
        }
    }

    /// Gives every rank the `values` of rank 0.
    pub fn broadcast(&mut self, values: &mut [u32]) {
        for values in values.chunks_mut(MAILBOX) {
            let mine = bytemuck::cast_slice(values).to_vec();
            self.exchange(&mine, |rank, theirs| {
                if rank == 0 {
                    values.copy_from_slice(bytemuck::cast_slice(&theirs[..values.len()]));
                }
            });
        }
    }

    /// One round. It waits for as long as it takes: ending a group whose rank has died is the launcher's job.
    fn exchange(&mut self, mine: &[f32], mut read: impl FnMut(usize, &[f32])) {
        let previous = self.round;
        self.round = previous.wrapping_add(1);
        // SAFETY: only this rank writes its mailbox. It was last used two rounds ago, and every rank has since
        // published a round, which it does only after it has finished reading.
        unsafe { slice::from_raw_parts_mut(self.mailbox(self.rank), MAILBOX)[..mine.len()].copy_from_slice(mine) };
        self.published(self.rank).add(1);
        for rank in 0..self.size {
            self.published(rank).wait(|round| round != previous);
            // SAFETY: its owner has published it, and will not write it again before this rank publishes a round.
            read(rank, unsafe { slice::from_raw_parts(self.mailbox(rank), MAILBOX) });
        }
    }

    fn published(&self, rank: usize) -> &Signal {
        // SAFETY: each rank's part of the mapping is aligned for a signal, starts as zeros, and is only used as one.
        unsafe { &*self.memory.as_ptr().add(rank * RANK_BYTES).cast() }
    }

    fn mailbox(&self, rank: usize) -> *mut f32 {
        let first = self.memory.as_mut_ptr().wrapping_add(rank * RANK_BYTES + size_of::<Signal>());
        first.cast::<f32>().wrapping_add(self.round as usize % 2 * MAILBOX)
    }
}
