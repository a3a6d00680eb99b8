//! Bounds the memory that replies hold, from a request's arrival until its client has read the last byte.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::Error;

/// A reply of this size is never refused, and is quick to write.
const SMALL_BYTES: usize = 16 << 10;
pub const MAX_REQUEST_BYTES: usize = 128 << 20;
/// Past this, requests for large replies are refused. Those that are running may grow until twice as much is held.
const SHARED_BYTES: usize = 256 << 20;

/// What all replies hold together.
#[derive(Default)]
pub(super) struct ReplyMemory(Arc<AtomicUsize>);

/// One request's share. Its sequences and its reply hold it together.
pub struct Reservation {
    total: Arc<AtomicUsize>,
    own: AtomicUsize,
}

impl ReplyMemory {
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
        self.total.fetch_add(bytes, Relaxed);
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
        if self.is_large() && self.total.load(Relaxed) > limit {
            return Err(Error::Overloaded("too many large replies are on their way at once".to_owned()));
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(*self.own.get_mut(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_replies_share_a_bound_that_small_ones_never_meet() {
        let memory = ReplyMemory::default();
        let held = [(); 2].map(|()| memory.reserve(MAX_REQUEST_BYTES).unwrap());
        assert!(matches!(memory.reserve(SMALL_BYTES + 1), Err(Error::Overloaded(_))));
        let running = [(); 3].map(|()| memory.reserve(0).unwrap());
        let grown = running.each_ref().map(|reservation| reservation.grow(MAX_REQUEST_BYTES).is_ok());
        assert_eq!(grown, [true, true, false]);
        assert!(memory.reserve(SMALL_BYTES).is_ok());
        assert!(matches!(held[0].grow(1), Err(Error::Generation(_))));
        drop((held, running));
        assert_eq!(memory.0.load(Relaxed), 0);
    }
}
