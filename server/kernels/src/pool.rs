//! A thread pool for hundreds of parallel loops a millisecond.
//!
//! Each thread starts on its own contiguous share of a loop, so that it reads memory in one stream, and then takes
//! from the far end of the others'. A loop never waits for a thread to arrive: the router and its clients share these
//! cores, and may be keeping one away.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
};

use crate::{
    memory::{Disjoint, Scratch},
    signal::Signal,
};

type Work<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
    tasks_started: u32,
}

struct Shared {
    shares: Box<[Share]>,
    /// Points to a `Work` on the stack of `run`.
    work: AtomicPtr<()>,
    loops_started: Signal,
    tasks_done: Signal,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// The unclaimed tasks `first..end` of one thread, in one word, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

impl Share {
    fn set(&self, first: usize, end: usize) {
        self.0.store((end as u64) << 32 | first as u64, Ordering::Release);
    }

    fn claim(&self, own: bool) -> Option<usize> {
        let bounds = |word: u64| (word as u32 as usize, (word >> 32) as usize);
        let shrink = |word| {
            let (first, end) = bounds(word);
            (first < end).then(|| if own { word + 1 } else { word - (1 << 32) })
        };
        let (first, end) = bounds(self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, shrink).ok()?);
        Some(if own { first } else { end - 1 })
    }
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            shares: (0..threads.max(1)).map(|_| Share::default()).collect(),
            work: AtomicPtr::default(),
            loops_started: Signal::default(),
            tasks_done: Signal::default(),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new(), scratch: Scratch::default(), tasks_started: 0 };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers
                .push(thread::Builder::new().name(format!("kernel-{index}")).spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    /// Calls `work(task, scratch)` once for each task, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, &mut Scratch) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            self.scratch.forget();
            return (0..tasks).for_each(|task| work(task, &mut self.scratch));
        }
        self.tasks_started = self.tasks_started.wrapping_add(tasks.try_into().expect("tasks are counted in 32 bits"));
        let work: Work = &work;
        let shared = &*self.shared;
        shared.work.store(ptr::from_ref(&work).cast_mut().cast(), Ordering::Relaxed);
        let threads = shared.shares.len();
        for (index, share) in shared.shares.iter().enumerate() {
            share.set((index * tasks).div_ceil(threads), ((index + 1) * tasks).div_ceil(threads));
        }
        self.shared.loops_started.add(1);
        shared.work_on_loop(0, &mut self.scratch);
        shared.tasks_done.wait(|done| done == self.tasks_started);
        assert!(!shared.panicked.swap(false, Ordering::Relaxed), "a kernel panicked");
    }

    /// Calls `work(index, chunk, scratch)` for each chunk of `values`.
    pub fn for_each_chunk<T: Send>(
        &mut self,
        values: &mut [T],
        size: usize,
        work: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let (len, size) = (values.len(), size.max(1));
        let values = Disjoint::new(values);
        self.run(len.div_ceil(size), |index, scratch| {
            // SAFETY: chunks do not overlap, and each index is given out once.
            work(index, unsafe { values.part(index * size..len.min((index + 1) * size)) }, scratch);
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::Relaxed);
        self.shared.loops_started.add(1);
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut scratch = Scratch::default();
        let mut seen = 0;
        while !self.closed.load(Ordering::Relaxed) {
            seen = self.loops_started.wait(|started| started != seen);
            self.work_on_loop(index, &mut scratch);
        }
    }

    fn work_on_loop(&self, index: usize, scratch: &mut Scratch) {
        // A loop does not end until the tasks done here are counted, so they all belong to one loop.
        scratch.forget();
        let mut done = 0;
        for offset in 0..self.shares.len() {
            let share = &self.shares[(index + offset) % self.shares.len()];
            while let Some(task) = share.claim(offset == 0) {
                // SAFETY: `run` stored the pointer before it published this task, and does not return until the task
                // is counted below.
                let work = unsafe { *self.work.load(Ordering::Relaxed).cast::<Work>() };
                if panic::catch_unwind(AssertUnwindSafe(|| work(task, scratch))).is_err() {
                    self.panicked.store(true, Ordering::Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.tasks_done.add(done);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut pool = Pool::new(4).unwrap();
        for round in 0..3000 {
            let mut runs = vec![0; round % 37];
            pool.for_each_chunk(&mut runs, 1, |index, chunk, _| chunk[0] += index + 1);
            assert!(runs.iter().copied().eq(1..=runs.len()));
        }
    }

    #[test]
    fn a_label_lasts_for_one_loop() {
        for threads in [1, 3] {
            let mut pool = Pool::new(threads).unwrap();
            for round in 0..3000 {
                let mut kept = [false; 8];
                pool.for_each_chunk(&mut kept, 1, |task, kept, scratch| {
                    let (lines, is_kept) = scratch.labelled(task / 4, 1);
                    let mark = (2 * round + task / 4) as f32;
                    assert!(!is_kept || lines[0].0[0] == mark);
                    (lines[0].0[0], kept[0]) = (mark, is_kept);
                });
                assert!(threads > 1 || kept == [false, true, true, true, false, true, true, true]);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let mut pool = Pool::new(2).unwrap();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| pool.run(8, |task, _| assert_ne!(task, 7))));
        assert!(outcome.is_err());
        let mut values = [0; 8];
        pool.for_each_chunk(&mut values, 3, |_, chunk, _| chunk.fill(1));
        assert_eq!(values, [1; 8]);
    }
}
