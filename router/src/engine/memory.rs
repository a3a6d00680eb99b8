//! Counts the memory that requests hold together, from a body's first byte until its reply is read.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::Error;
use crate::memory_limit::Use;

/// A share of this size is never refused, and a reply that small is quick to write.
const SMALL_BYTES: usize = 16 << 10;
pub const MAX_REQUEST_BYTES: usize = 128 << 20;

/// Past the limit for its use, requests for a large share are refused.
#[derive(Clone)]
pub struct Budget(Arc<Total>);

struct Total {
    bytes: AtomicUsize,
    held_for: Use,
    /// What it counts, for errors.
    what: &'static str,
}

/// One request's share. Its sequences and its reply hold it together.
pub struct Reservation {
    total: Arc<Total>,
    own: AtomicUsize,
}

impl Budget {
    pub fn new(held_for: Use, what: &'static str) -> Self {
        Self(Arc::new(Total { bytes: AtomicUsize::new(0), held_for, what }))
    }

    pub fn reserve(&self, bytes: usize) -> Result<Arc<Reservation>, Error> {
        let reservation = Reservation { total: self.0.clone(), own: AtomicUsize::new(0) };
        reservation.extend(bytes)?;
        Ok(Arc::new(reservation))
    }
}

impl Reservation {
    /// More of the shared memory, for a shorter time.
    pub fn beside(&self, bytes: usize) -> Self {
        let other = Self { total: self.total.clone(), own: AtomicUsize::new(0) };
        other.add(bytes);
        other
    }

    /// For memory that other limits bound.
    pub(super) fn add(&self, bytes: usize) {
        self.own.fetch_add(bytes, Relaxed);
        self.total.bytes.fetch_add(bytes, Relaxed);
    }

    /// For a request that has not started.
    pub fn extend(&self, bytes: usize) -> Result<(), Error> {
        self.add(bytes);
        if self.is_large() {
            check_fits(self.total.held_for, self.own.load(Relaxed))?;
        }
        self.check(1)
    }

    /// For one that is running, which may go on until twice the limit is held.
    pub(super) fn grow(&self, bytes: usize) -> Result<(), Error> {
        self.add(bytes);
        if self.own.load(Relaxed) > MAX_REQUEST_BYTES {
            let most = MAX_REQUEST_BYTES >> 20;
            return Err(Error::Generation(format!(
                "its logprobs take more than {most} MiB. Stream it, or ask for fewer choices, tokens or logprobs"
            )));
        }
        self.check(2)
    }

    pub fn is_large(&self) -> bool {
        self.own.load(Relaxed) > SMALL_BYTES
    }

    fn check(&self, times_limit: usize) -> Result<(), Error> {
        let held_for = self.total.held_for;
        // Where there is the memory, the ceiling alone does not keep out one request that the flags allow.
        let excused = self.own.load(Relaxed).saturating_sub(held_for.ceiling() / 2);
        if self.is_large() && self.total.bytes.load(Relaxed) - excused > times_limit * held_for.limit() {
            return Err(Error::Overloaded(format!("too many large {} are on their way at once", self.total.what)));
        }
        Ok(())
    }
}

/// Refuses a request that would not fit even if it were alone, so that its client does not try again.
pub fn check_fits(held_for: Use, bytes: usize) -> Result<(), Error> {
    let share = held_for.share();
    if bytes > share { Err(Error::TooLarge { needs: bytes.div_ceil(1 << 20), limit: share >> 20 }) } else { Ok(()) }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.bytes.fetch_sub(*self.own.get_mut(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_replies_share_a_bound_that_small_ones_never_meet() {
        let memory = Budget::new(Use::Replies, "replies");
        let held = [(); 2].map(|()| memory.reserve(MAX_REQUEST_BYTES).unwrap());
        assert!(matches!(memory.reserve(SMALL_BYTES + 1), Err(Error::Overloaded(_))));
        let running = [(); 3].map(|()| memory.reserve(0).unwrap());
        let grown = running.each_ref().map(|reservation| reservation.grow(MAX_REQUEST_BYTES).is_ok());
        assert_eq!(grown, [true, true, false]);
        assert!(memory.reserve(SMALL_BYTES).is_ok());
        assert!(matches!(held[0].grow(1), Err(Error::Generation(_))));
        drop((held, running));
        assert_eq!(memory.0.bytes.load(Relaxed), 0);
    }
}
