//! Bounds the memory that requests hold together: prompts until they are tokenized, and replies until they are read.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::Error;

/// A share of this size is never refused, and a reply that small is quick to write.
const SMALL_BYTES: usize = 16 << 10;
pub const MAX_REQUEST_BYTES: usize = 128 << 20;
/// Past this, requests for a large share are refused. Those that are running may grow until twice as much is held.
const SHARED_BYTES: usize = 256 << 20;

pub(super) struct Budget(Arc<Total>);

struct Total {
    bytes: AtomicUsize,
    /// What it counts, for errors.
    what: &'static str,
}

/// One request's share. Its sequences and its reply hold it together.
pub struct Reservation {
    total: Arc<Total>,
    own: AtomicUsize,
}

impl Budget {
    pub fn new(what: &'static str) -> Self {
        Self(Arc::new(Total { bytes: AtomicUsize::new(0), what }))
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
    pub(super) fn extend(&self, bytes: usize) -> Result<(), Error> {
        self.add(bytes);
        self.check(SHARED_BYTES)
    }

    /// For one that is running.
    pub(super) fn grow(&self, bytes: usize) -> Result<(), Error> {
        self.add(bytes);
        if self.own.load(Relaxed) > MAX_REQUEST_BYTES {
            let most = MAX_REQUEST_BYTES >> 20;
            return Err(Error::Generation(format!(
                "its logprobs take more than {most} MiB. Stream it, or ask for fewer choices, tokens or logprobs"
            )));
        }
        self.check(2 * SHARED_BYTES)
    }

    pub fn is_large(&self) -> bool {
        self.own.load(Relaxed) > SMALL_BYTES
    }

    fn check(&self, limit: usize) -> Result<(), Error> {
        if self.is_large() && self.total.bytes.load(Relaxed) > limit {
            return Err(Error::Overloaded(format!("too many large {} are on their way at once", self.total.what)));
        }
        Ok(())
    }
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
        let memory = Budget::new("replies");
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
