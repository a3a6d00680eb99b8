//! A thread pool for hundreds of parallel loops a millisecond.
//!
//! Each thread starts on its own contiguous share of a loop, so that it reads memory in one stream, and then takes
//! from the far end of the others'. A loop never waits for a thread to arrive: the router and its clients share these
//! cores, and may be keeping one away.

use std::{
    hint, io,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::memory::{Buffer, Disjoint};

/// Long enough to bridge the gaps inside a step, and short enough to leave the core to others between steps.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(100);

type Work<'a> = &'a (dyn Fn(usize, &mut Buffer) + Sync);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Buffer,
}

struct Shared {
    shares: Box<[Padded<Share>]>,
    /// Points to a `Work` on the stack of `run`.
    work: AtomicPtr<()>,
    loops_started: Padded<AtomicUsize>,
    tasks_left: Padded<AtomicUsize>,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// Keeps a value off its neighbours' cache lines, which processors fetch in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

/// The unclaimed tasks `first..end` of one thread, in one word.
#[derive(Default)]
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
            shares: (0..threads.max(1)).map(|_| Padded::default()).collect(),
            work: AtomicPtr::default(),
            loops_started: Padded::default(),
            tasks_left: Padded::default(),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new(), scratch: Buffer::default() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers
                .push(thread::Builder::new().name(format!("kernel-{index}")).spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    /// Calls `work(task, scratch)` once for each task, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, &mut Buffer) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(task, &mut self.scratch));
        }
        assert!(u32::try_from(tasks).is_ok());
        let work: Work = &work;
        let shared = &*self.shared;
        shared.work.store(ptr::from_ref(&work).cast_mut().cast(), Ordering::Relaxed);
        shared.tasks_left.0.store(tasks, Ordering::Relaxed);
        let threads = shared.shares.len();
        for (index, share) in shared.shares.iter().enumerate() {
            share.0.set((index * tasks).div_ceil(threads), ((index + 1) * tasks).div_ceil(threads));
        }
        self.wake_workers();
        shared.work_on_loop(0, &mut self.scratch);
        wait_until(|| shared.tasks_left.0.load(Ordering::Acquire) == 0);
        assert!(!shared.panicked.swap(false, Ordering::Relaxed), "a kernel panicked");
    }

    /// Calls `work(index, chunk, scratch)` for each chunk of `values`.
    pub fn for_each_chunk<T: Send>(
        &mut self,
        values: &mut [T],
        size: usize,
        work: impl Fn(usize, &mut [T], &mut Buffer) + Sync,
    ) {
        let (len, size) = (values.len(), size.max(1));
        let values = Disjoint::new(values);
        self.run(len.div_ceil(size), |index, scratch| {
            // SAFETY: chunks do not overlap, and each index is given out once.
            work(index, unsafe { values.part(index * size..len.min((index + 1) * size)) }, scratch);
        });
    }

    fn wake_workers(&self) {
        self.shared.loops_started.0.fetch_add(1, Ordering::Release);
        for worker in &self.workers {
            // No system call unless it is asleep.
            worker.thread().unpark();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::Relaxed);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut scratch = Buffer::default();
        let mut seen = 0;
        while !self.closed.load(Ordering::Relaxed) {
            let idle_since = Instant::now();
            while self.loops_started.0.load(Ordering::Acquire) == seen {
                if idle_since.elapsed() < SPIN_BEFORE_SLEEP { hint::spin_loop() } else { thread::park() }
            }
            seen = self.loops_started.0.load(Ordering::Acquire);
            self.work_on_loop(index, &mut scratch);
        }
    }

    fn work_on_loop(&self, index: usize, scratch: &mut Buffer) {
        let mut done = 0;
        for offset in 0..self.shares.len() {
            let share = &self.shares[(index + offset) % self.shares.len()].0;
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
            self.tasks_left.0.fetch_sub(done, Ordering::Release);
        }
    }
}

/// Waits for another thread or process that should be nearly done, but may need this very core to get there.
pub fn wait_until(done: impl Fn() -> bool) {
    const SPINS: usize = 256;
    const YIELD_FOR: Duration = Duration::from_millis(20);
    for _ in 0..SPINS {
        if done() {
            return;
        }
        hint::spin_loop();
    }
    let since = Instant::now();
    while !done() {
        if since.elapsed() < YIELD_FOR { thread::yield_now() } else { thread::sleep(Duration::from_micros(200)) }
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
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let mut pool = Pool::new(2).unwrap();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| pool.run(8, |task, _| assert_ne!(task, 7))));
        assert!(outcome.is_err());
        let mut values = [0; 8];
        pool.for_each_chunk(&mut values, 3, |_, chunk, _| chunk.fill(1));
        assert_eq!(values, [1; 8]);
    }
}
