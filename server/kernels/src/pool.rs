//! A thread pool for hundreds of parallel loops a millisecond.
//!
//! Each thread starts on its own contiguous share of a loop, so that it reads memory in one stream, and then takes
//! from the far end of the others'. A loop never waits for a thread to arrive: the router and its clients share these
//! cores, and may be keeping one away.
//!
//! No thread visits every share. Each share sets itself up at its first claim, and the shares are the leaves of a
//! binary tree, whose nodes say where no task is left and gather the finished shares in pairs.

use std::{
    io,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
};

use crate::{
    memory::{Disjoint, Scratch},
    signal::Signal,
};

type Work<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// A share counts its claims from each end in 16 bits.
const MOST_TASKS_A_SHARE: usize = u16::MAX as usize;
/// Every share is stamped this often, so that no stamp grows old enough to be taken for the present loop's.
const LOOPS_BETWEEN_STAMPS: u32 = 1 << 12;
/// Each thread wakes this many more, so that the caller does not wake them one after another.
const WAKES_A_THREAD: u32 = 2;
const COPY_BYTES_A_TASK: usize = 32 << 10;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
    loops: u32,
}

struct Shared {
    shares: Box<[Share]>,
    /// The node over a range of shares has the index of the first share of its second half.
    nodes: Box<[Node]>,
    /// Points to a `Work` on the stack of `run`.
    work: AtomicPtr<()>,
    /// The latest `Loop`.
    current: AtomicU64,
    loops_started: Signal,
    /// Counts the finished halves of the tree, two for each loop.
    halves_done: Signal,
    panicked: AtomicBool,
    closed: AtomicBool,
}

#[derive(Clone, Copy)]
struct Loop {
    number: u32,
    tasks: usize,
    /// No share is empty, so a small loop leaves out some threads.
    shares: usize,
}

impl Loop {
    fn share(self, index: usize) -> Range<usize> {
        (index * self.tasks).div_ceil(self.shares)..((index + 1) * self.tasks).div_ceil(self.shares)
    }
}

/// One thread's tasks, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    /// A loop's number, and how many of its tasks are claimed from the far end and from the near end.
    claims: AtomicU64,
    done: AtomicU32,
}

#[derive(Default)]
#[repr(align(128))]
struct Node {
    /// A loop in which all the tasks below were claimed.
    drained_in: AtomicU32,
    has_one_half_done: AtomicBool,
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self::with_shares(threads.max(1));
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers
                .push(thread::Builder::new().name(format!("kernel-{index}")).spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    /// Only the caller works.
    pub fn alone() -> Self {
        Self::with_shares(1)
    }

    fn with_shares(count: usize) -> Self {
        Self { shared: Arc::new(Shared::new(count)), workers: Vec::new(), scratch: Scratch::default(), loops: 0 }
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    pub fn copy<T: Copy + Send + Sync>(&mut self, from: &[T], to: &mut [T]) {
        assert_eq!(from.len(), to.len());
        let size = COPY_BYTES_A_TASK / size_of::<T>();
        self.for_each_chunk(to, size, |task, to, _| to.copy_from_slice(&from[task * size..][..to.len()]));
    }

    /// Calls `work(task, scratch)` once for each task, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, &mut Scratch) + Sync) {
        let most = MOST_TASKS_A_SHARE * self.shared.shares.len();
        for first in (0..tasks).step_by(most) {
            self.run_loop(most.min(tasks - first), &|task, scratch| work(first + task, scratch));
        }
    }

    fn run_loop(&mut self, tasks: usize, work: Work) {
        if tasks == 1 || self.workers.is_empty() {
            self.scratch.forget();
            return (0..tasks).for_each(|task| work(task, &mut self.scratch));
        }
        let shared = &*self.shared;
        self.loops = self.loops.wrapping_add(1);
        shared.start(self.loops, tasks, &work);
        shared.work_on_loop(0, &mut self.scratch);
        shared.halves_done.wait(|halves| halves == self.loops.wrapping_mul(2));
        if self.loops.is_multiple_of(LOOPS_BETWEEN_STAMPS) {
            for (share, node) in shared.shares.iter().zip(&shared.nodes) {
                share.claims.store(u64::from(self.loops) << 32 | u64::from(u32::MAX), Ordering::Relaxed);
                node.drained_in.store(self.loops, Ordering::Relaxed);
            }
        }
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
    fn new(threads: usize) -> Self {
        Self {
            shares: (0..threads).map(|_| Share::default()).collect(),
            nodes: (0..threads).map(|_| Node::default()).collect(),
            work: AtomicPtr::default(),
            current: AtomicU64::default(),
            loops_started: Signal::default(),
            halves_done: Signal::default(),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }
    }

    /// `work` must stay where it is until the loop is done.
    fn start(&self, number: u32, tasks: usize, work: &Work) {
        self.work.store(ptr::from_ref(work).cast_mut().cast(), Ordering::Relaxed);
        let tasks = u32::try_from(tasks).expect("tasks are counted in 32 bits");
        self.current.store(u64::from(number) << 32 | u64::from(tasks), Ordering::Release);
        self.loops_started.add_and_wake(1, WAKES_A_THREAD);
    }

    fn current(&self) -> Loop {
        let word = self.current.load(Ordering::Acquire);
        let tasks = word as u32 as usize;
        Loop { number: (word >> 32) as u32, tasks, shares: tasks.min(self.shares.len()) }
    }

    fn serve(&self, index: usize) {
        let mut scratch = Scratch::default();
        let mut seen = 0;
        while !self.closed.load(Ordering::Relaxed) {
            seen = self.loops_started.wait(|started| started != seen);
            self.loops_started.wake(WAKES_A_THREAD);
            self.work_on_loop(index, &mut scratch);
        }
    }

    /// Returns how many shares and nodes it looked at.
    fn work_on_loop(&self, thread: usize, scratch: &mut Scratch) -> usize {
        let current = self.current();
        scratch.forget();
        if thread < current.shares { self.drain(current, 0..current.shares, thread, scratch) } else { 0 }
    }

    /// Does the unclaimed tasks of these shares, the thread's own first. Elsewhere the bits of its number pick the first
    /// half, so that threads spread out.
    fn drain(&self, current: Loop, shares: Range<usize>, thread: usize, scratch: &mut Scratch) -> usize {
        if shares.len() == 1 {
            self.drain_share(current, shares.start, shares.start == thread, scratch);
            return 1;
        }
        let middle = shares.start.midpoint(shares.end);
        let drained_in = &self.nodes[middle].drained_in;
        if drained_in.load(Ordering::Relaxed) == current.number {
            return 1;
        }
        let mut halves = [shares.start..middle, middle..shares.end];
        let level = shares.len().ilog2() - 1;
        let from_second = if shares.contains(&thread) { thread >= middle } else { thread >> level & 1 == 1 };
        if from_second {
            halves.reverse();
        }
        let mut looks = 1;
        for half in halves {
            looks += self.drain(current, half, thread, scratch);
            if drained_in.load(Ordering::Relaxed) == current.number {
                return looks;
            }
        }
        drained_in.store(current.number, Ordering::Relaxed);
        looks
    }

    fn drain_share(&self, current: Loop, index: usize, own: bool, scratch: &mut Scratch) {
        let (share, tasks) = (&self.shares[index], current.share(index));
        let mut done = 0;
        while let Some(task) = self.claim(share, current.number, &tasks, own) {
            // SAFETY: `start` stored the pointer before it published this loop, and `run_loop` does not return until
            // the claimed task is counted below.
            let work = unsafe { *self.work.load(Ordering::Relaxed).cast::<Work>() };
            if panic::catch_unwind(AssertUnwindSafe(|| work(task, scratch))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            done += 1;
        }
        if done > 0 && (share.done.fetch_add(done, Ordering::AcqRel) + done) as usize == tasks.len() {
            share.done.store(0, Ordering::Relaxed);
            let middle = current.shares / 2;
            if self.finish(if index < middle { 0..middle } else { middle..current.shares }, index) {
                self.halves_done.add(1);
            }
        }
    }

    fn claim(&self, share: &Share, number: u32, tasks: &Range<usize>, own: bool) -> Option<usize> {
        let mut task = 0;
        let next = |word: u64| {
            // Another stamp is an earlier loop's, unless this thread is late and its loop is over.
            let word = match (word >> 32) as u32 == number {
                true => word,
                false => (self.current().number == number).then_some(u64::from(number) << 32)?,
            };
            let (near, far) = (word as u16 as usize, (word >> 16) as u16 as usize);
            (near + far < tasks.len()).then(|| {
                task = if own { tasks.start + near } else { tasks.end - 1 - far };
                word + if own { 1 } else { 1 << 16 }
            })
        };
        share.claims.fetch_update(Ordering::AcqRel, Ordering::Acquire, next).ok().map(|_| task)
    }

    /// Notes that a share is done, and says whether it was the last of these.
    fn finish(&self, shares: Range<usize>, index: usize) -> bool {
        let middle = shares.start.midpoint(shares.end);
        shares.len() == 1
            || self.finish(if index < middle { shares.start..middle } else { middle..shares.end }, index)
                && self.nodes[middle].has_one_half_done.fetch_xor(true, Ordering::AcqRel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        for (threads, rounds) in [(2, 2 * LOOPS_BETWEEN_STAMPS as usize), (5, 3000), (64, 200)] {
            let mut pool = Pool::new(threads).unwrap();
            for tasks in (0..rounds).map(|round| round * 7 % 101).chain([2 * MOST_TASKS_A_SHARE + 1]) {
                let mut runs = vec![0; tasks];
                pool.for_each_chunk(&mut runs, 1, |index, chunk, _| chunk[0] += index + 1);
                assert!(runs.iter().copied().eq(1..=tasks));
            }
        }
    }

    #[test]
    fn threads_that_keep_pace_look_at_few_shares() {
        for threads in [64usize, 96, 512] {
            let (shared, scratch) = (Shared::new(threads), &mut Scratch::default());
            let work: Work = &|_, _| {};
            shared.start(1, 4 * threads, &work);
            (0..threads).for_each(|thread| shared.drain_share(shared.current(), thread, true, scratch));
            assert_eq!(shared.halves_done.wait(|_| true), 2);
            let looks: usize = (0..threads).map(|thread| shared.work_on_loop(thread, scratch)).sum();
            assert!(looks <= 3 * threads, "{looks} looks by {threads} threads");
        }
    }

    #[test]
    fn a_late_thread_claims_nothing_of_the_next_loop() {
        let (shared, scratch, runs) = (Shared::new(4), &mut Scratch::default(), AtomicU32::new(0));
        let work: Work = &|_, _| _ = runs.fetch_add(1, Ordering::Relaxed);
        shared.start(1, 8, &work);
        let stale = shared.current();
        shared.work_on_loop(0, scratch);
        shared.start(2, 3, &work);
        shared.drain_share(shared.current(), 0, true, scratch);
        shared.drain(stale, 0..4, 3, scratch);
        (0..4).for_each(|share| shared.drain_share(stale, share, false, scratch));
        assert_eq!(runs.load(Ordering::Relaxed), 9);
        shared.work_on_loop(0, scratch);
        assert_eq!((runs.load(Ordering::Relaxed), shared.halves_done.wait(|_| true)), (11, 4));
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
