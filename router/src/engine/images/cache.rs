//! The images that have been seen, by the SHA-256 of salt and file. It also counts the embeddings of open requests.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard},
};

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::Expansion;
use crate::{engine::Error, memory_limit::Use, metrics::METRICS};

/// This bounds the expansions, which take up to some tens of kilobytes each.
const MAX_ENTRIES: usize = 1024;

/// Of several requests that need a cell, one fills it and the others wait. If it leaves or fails, the next one tries.
pub struct CachedImage {
    pub hash: [u8; 32],
    pub expansion: OnceCell<Arc<Expansion>>,
    pub embeddings: OnceCell<Bytes>,
}

pub struct ImageCache {
    /// Unset: a share of the memory.
    limit: Option<usize>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: HashMap<[u8; 32], Entry>,
    /// Counts look-ups.
    clock: u64,
}

struct Entry {
    image: Arc<CachedImage>,
    last_used: u64,
    /// What is set aside for its embeddings.
    bytes: usize,
}

impl ImageCache {
    pub fn new(limit: Option<usize>) -> Self {
        Self { limit, state: Mutex::default() }
    }

    /// An image is not evicted while anybody holds it.
    pub fn get(&self, hash: [u8; 32]) -> Arc<CachedImage> {
        let mut state = self.state();
        state.clock += 1;
        let last_used = state.clock;
        let new = || Arc::new(CachedImage { hash, expansion: OnceCell::new(), embeddings: OnceCell::new() });
        let entry = state.entries.entry(hash).or_insert_with(|| Entry { image: new(), last_used, bytes: 0 });
        entry.last_used = last_used;
        let image = entry.image.clone();
        while state.entries.len() > MAX_ENTRIES && state.evict(|_| true) {}
        METRICS.image_cache_bytes.set(state.bytes(|_| true) as i64);
        image
    }

    /// Sets aside the memory for the embeddings of one request's images: for all of them, or for none.
    pub fn reserve(&self, field: &'static str, images: &[(&CachedImage, usize)]) -> Result<(), Error> {
        let (limit, mut seen) = (self.limit.unwrap_or_else(|| Use::Images.limit()), HashSet::new());
        let own: usize = images.iter().filter(|(image, _)| seen.insert(image.hash)).map(|(_, bytes)| bytes).sum();
        if own > limit {
            let problem = format!(
                "has images whose embeddings take {own} bytes, and --image-cache-size is {limit}. Send fewer or smaller \
                 ones, or raise that flag"
            );
            return Err(Error::invalid(field, problem));
        }
        let mut state = self.state();
        if own + state.bytes(|entry| entry.is_held() && !seen.contains(&entry.image.hash)) > limit {
            return Err(Error::Overloaded("the images of open requests fill --image-cache-size".to_owned()));
        }
        for (image, bytes) in images {
            state.entries.get_mut(&image.hash).expect("an image that is held stays").bytes = *bytes;
        }
        while state.bytes(|_| true) > limit && state.evict(|entry| entry.bytes > 0) {}
        METRICS.image_cache_bytes.set(state.bytes(|_| true) as i64);
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

impl State {
    fn bytes(&self, counts: impl Fn(&Entry) -> bool) -> usize {
        self.entries.values().filter(|entry| counts(entry)).map(|entry| entry.bytes).sum()
    }

    /// Drops the least recently used of those that `helps` accepts and that nobody holds. False if there is none.
    fn evict(&mut self, helps: impl Fn(&Entry) -> bool) -> bool {
        let free = self.entries.values().filter(|entry| !entry.is_held() && helps(entry));
        let oldest = free.min_by_key(|entry| entry.last_used).map(|entry| entry.image.hash);
        oldest.and_then(|hash| self.entries.remove(&hash)).is_some()
    }
}

impl Entry {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.image) > 1
    }
}

/// Its embeddings, which hold the image in the cache, and so stay counted, for as long as a job has them.
pub fn held_embeddings(image: Arc<CachedImage>) -> Bytes {
    struct Held(Arc<CachedImage>);
    impl AsRef<[u8]> for Held {
        fn as_ref(&self) -> &[u8] {
            self.0.embeddings.get().expect("it has been encoded")
        }
    }
    Bytes::from_owner(Held(image))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stands for a request whose image has 10 bytes of embeddings.
    fn encode(cache: &ImageCache, name: u8) -> Result<Bytes, Error> {
        let image = cache.get([name; 32]);
        cache.reserve("inputs", &[(&image, 10), (&image, 10)])?;
        drop(image.embeddings.set(vec![name; 10].into()));
        Ok(held_embeddings(image))
    }

    fn encoded(cache: &ImageCache) -> Vec<u8> {
        let has = |name: &u8| cache.state().entries.get(&[*name; 32]).is_some_and(|it| it.bytes > 0);
        (0..=u8::MAX).filter(has).collect()
    }

    #[test]
    fn the_least_recently_used_goes_unless_a_job_holds_it() {
        let cache = ImageCache::new(Some(30));
        let held = encode(&cache, 1).unwrap();
        [2, 3, 2, 4].into_iter().for_each(|name| drop(encode(&cache, name).unwrap()));
        assert_eq!((encoded(&cache), &held[..]), (vec![1, 2, 4], &[1; 10][..]));
        drop(held);
        encode(&cache, 5).unwrap();
        assert_eq!(encoded(&cache), [2, 4, 5]);
    }

    #[test]
    fn open_requests_never_hold_more_than_the_limit() {
        let cache = ImageCache::new(Some(20));
        let held = [1, 2, 1].map(|name| encode(&cache, name).unwrap());
        assert!(matches!(encode(&cache, 3), Err(Error::Overloaded(_))));
        assert!(matches!(cache.reserve("inputs", &[(&cache.get([3; 32]), 21)]), Err(Error::Validation { .. })));
        drop(held);
        assert!(encode(&cache, 3).is_ok());
    }

    #[test]
    fn files_that_were_never_encoded_do_not_pile_up() {
        let cache = ImageCache::new(Some(20));
        let _held = encode(&cache, 1).unwrap();
        (0..MAX_ENTRIES + 9).for_each(|_| drop(cache.get(rand::random())));
        assert_eq!(cache.state().entries.len(), MAX_ENTRIES);
        assert_eq!(encoded(&cache), [1]);
    }
}
