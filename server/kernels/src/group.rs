//! Collectives between the shards of one host, through shared memory.
//!
//! In each round a rank writes its mailbox, publishes the round's number, and reads every mailbox once its owner has
//! published too. Two sets of mailboxes take turns: nobody can be two rounds ahead of a rank that is still reading.

use std::{fs::File, io, slice};

use memmap2::{MmapOptions, MmapRaw};

use crate::{memory::Disjoint, pool::Pool, signal::Signal};

/// Values in a mailbox. Longer messages take several rounds, so the memory needed is fixed: 2 MiB a rank.
const MAILBOX: usize = 1 << 18;
/// A mailbox has a task for each of 64 threads.
const TASK_VALUES: usize = 4096;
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
        self.all_reduce_on(&mut Pool::alone(), values, out);
    }

    pub(crate) fn all_reduce_on(&mut self, pool: &mut Pool, values: &[f32], out: &mut [f32]) {
        assert_eq!(values.len(), out.len());
        for (values, sums) in values.chunks(MAILBOX).zip(out.chunks_mut(MAILBOX)) {
            let mailboxes = self.exchange(pool, values);
            pool.for_each_chunk(sums, TASK_VALUES, |task, sums, _| {
                sums.copy_from_slice(&mailboxes[0][task * TASK_VALUES..][..sums.len()]);
                for theirs in &mailboxes[1..] {
                    sums.iter_mut().zip(&theirs[task * TASK_VALUES..]).for_each(|(sum, value)| *sum += value);
                }
            });
        }
    }

    /// Joins the ranks' rows side by side. Those of rank r are `widths[r]` wide.
    pub(crate) fn all_gather(&mut self, pool: &mut Pool, values: &[f32], widths: &[usize], out: &mut [f32]) {
        let width: usize = widths.iter().sum();
        let rows = out.len() / width.max(1);
        assert!(widths.len() == self.size && values.len() == rows * widths[self.rank] && out.len() == rows * width);
        let (out, longest) = (Disjoint::new(out), rows * widths.iter().copied().max().unwrap_or(0));
        for offset in (0..longest).step_by(MAILBOX) {
            let mailboxes = self.exchange(pool, &values[offset.min(values.len())..values.len().min(offset + MAILBOX)]);
            pool.run(MAILBOX.min(longest - offset).div_ceil(TASK_VALUES), |task, _| {
                let (first, mut first_column) = (offset + task * TASK_VALUES, 0);
                for (theirs, &own_width) in mailboxes.iter().zip(widths) {
                    let (mut at, end) = (first, (rows * own_width).min(first + TASK_VALUES));
                    while at < end {
                        let (row, column) = (at / own_width, at % own_width);
                        let (to, count) = (row * width + first_column + column, (end - at).min(own_width - column));
                        // SAFETY: each value of each rank has a place of its own, and belongs to one task.
                        unsafe { out.part(to..to + count) }.copy_from_slice(&theirs[at - offset..][..count]);
                        at += count;
                    }
                    first_column += own_width;
                }
            });
        }
    }

    /// Gives every rank the `values` of rank 0.
    pub fn broadcast(&mut self, values: &mut [u32]) {
        for values in values.chunks_mut(MAILBOX) {
            let first = self.exchange(&mut Pool::alone(), bytemuck::cast_slice(values))[0];
            values.copy_from_slice(bytemuck::cast_slice(&first[..values.len()]));
        }
    }

    /// One round, which gives every rank's mailbox. It waits for as long as it takes: ending a group whose rank has
    /// died is the launcher's job.
    fn exchange(&mut self, pool: &mut Pool, mine: &[f32]) -> Vec<&[f32]> {
        let previous = self.round;
        self.round = previous.wrapping_add(1);
        // SAFETY: only this rank writes its mailbox. It was last used two rounds ago, and every rank has since
        // published a round, which it does only after it has finished reading.
        let mailbox = unsafe { slice::from_raw_parts_mut(self.mailbox(self.rank), MAILBOX) };
        pool.copy(mine, &mut mailbox[..mine.len()]);
        self.published(self.rank).add(1);
        let read = |rank| {
            self.published(rank).wait(|round| round != previous);
            // SAFETY: its owner has published it, and will not write it again before this rank publishes a round,
            // which the borrow of `self` prevents.
            unsafe { slice::from_raw_parts(self.mailbox(rank), MAILBOX) }
        };
        (0..self.size).map(read).collect()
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
