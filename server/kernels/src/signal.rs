//! A counter that threads or processes wait on.
//!
//! A waiter spins for about as long as a gap inside a step lasts, and then sleeps. It does not yield: on a busy machine
//! that gives away a whole time slice, and it keeps the core from a preempted thread that is being waited for.

use std::{
    hint,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::{Duration, Instant},
};

const SPIN: Duration = Duration::from_micros(150);

/// All zeros is a valid value, so it can sit in new shared memory. It is aligned to two cache lines, which
/// processors fetch in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Signal {
    count: AtomicU32,
    sleepers: AtomicU32,
}

impl Signal {
    /// Wraps around. What was written before is visible to whoever sees the new count.
    pub fn add(&self, amount: u32) {
        self.add_and_wake(amount, i32::MAX as u32);
    }

    /// As `add`, but all except `most` of the sleepers sleep on.
    pub fn add_and_wake(&self, amount: u32, most: u32) {
        self.count.fetch_add(amount, SeqCst);
        self.wake(most);
    }

    pub fn wake(&self, most: u32) {
        if self.sleepers.load(SeqCst) > 0 {
            os::wake(&self.count, most);
        }
    }

    /// Returns the first count seen that is `ready`.
    pub fn wait(&self, ready: impl Fn(u32) -> bool) -> u32 {
        let mut since = None;
        loop {
            let count = self.count.load(SeqCst);
            if ready(count) {
                return count;
            }
            if since.get_or_insert_with(Instant::now).elapsed() < SPIN {
                hint::spin_loop();
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                os::sleep_while(&self.count, count);
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::{ptr, sync::atomic::AtomicU32};

    fn futex(word: &AtomicU32, operation: i32, value: u32) {
        // SAFETY: the word is alive for the call, and waiting and waking only read it. Any early return is harmless,
        // since the caller looks again.
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, ptr::null::<libc::timespec>()) };
    }

    pub fn sleep_while(word: &AtomicU32, value: u32) {
        futex(word, libc::FUTEX_WAIT, value);
    }

    pub fn wake(word: &AtomicU32, most: u32) {
        futex(word, libc::FUTEX_WAKE, most);
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::{sync::atomic::AtomicU32, thread, time::Duration};

    pub fn sleep_while(_word: &AtomicU32, _value: u32) {
        thread::sleep(Duration::from_micros(200));
    }

    pub fn wake(_word: &AtomicU32, _most: u32) {}
}
