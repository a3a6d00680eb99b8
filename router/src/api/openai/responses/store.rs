//! Keeps responses in memory, each with the items of its whole conversation, for later requests to refer to.
//!
//! An id is all that it takes to read a response or an item. So ids are 128 random bits, and none comes from a client.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::body::Bytes;
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use crate::memory_limit::Use;

/// What the maps and the allocator take for each response and each item.
const OVERHEAD_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(u128);

/// An item of input or output, as JSON. The responses of one conversation share it.
#[derive(Clone)]
pub struct Item {
    id: Id,
    json: Arc<RawValue>,
}

/// When it is full, the response that was used least recently goes.
pub struct Store {
    /// Unset: a share of the memory.
    limit: Option<usize>,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    responses: HashMap<Id, Stored>,
    /// Each with the number of times that responses list it.
    items: HashMap<Id, (Item, usize)>,
    by_last_use: BTreeMap<u64, Id>,
    clock: u64,
    bytes: usize,
}

struct Stored {
    body: Bytes,
    items: Box<[Item]>,
    last_use: u64,
}

impl Id {
    pub fn random() -> Self {
        Self(rand::random())
    }

    pub fn named(self, prefix: &str) -> String {
        format!("{prefix}_{:032x}", self.0)
    }

    fn parse(name: &str) -> Option<Self> {
        u128::from_str_radix(name.split_once('_')?.1, 16).ok().map(Self)
    }
}

impl Item {
    pub fn new(id: Id, item: &impl Serialize) -> Self {
        Self { id, json: to_raw_value(item).expect("items have only string keys").into() }
    }

    pub fn json(&self) -> &str {
        self.json.get()
    }

    pub fn bytes(&self) -> usize {
        OVERHEAD_BYTES + self.json().len()
    }
}

impl Serialize for Item {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl Store {
    pub fn new(limit: Option<usize>) -> Self {
        Self { limit, contents: Mutex::default() }
    }

    pub fn is_on(&self) -> bool {
        self.limit != Some(0)
    }

    pub fn why_absent(&self) -> &'static str {
        if self.is_on() {
            "it was not stored, was deleted, has made room for newer ones, or was made before a restart"
        } else {
            "the server stores none, as --response-store-size is 0"
        }
    }

    /// False if the response is larger than the whole store.
    pub fn insert(&self, id: Id, body: Vec<u8>, items: Vec<Item>) -> bool {
        let limit = self.limit.unwrap_or_else(|| Use::Store.limit());
        let stored = Stored { body: body.into_boxed_slice().into(), items: items.into(), last_use: 0 };
        if stored.own_bytes() + stored.items.iter().map(Item::bytes).sum::<usize>() > limit {
            return false;
        }
        let mut contents = self.contents();
        contents.add(id, stored);
        while contents.bytes > limit
            && let Some((_, oldest)) = contents.by_last_use.pop_first()
        {
            contents.remove(oldest);
        }
        true
    }

    /// As its client got it.
    pub fn response(&self, id: &str) -> Option<Bytes> {
        Some(self.contents().touch(Id::parse(id)?)?.body.clone())
    }

    /// All the input and output up to the end of a response.
    pub fn conversation(&self, id: &str) -> Option<Vec<Item>> {
        Some(self.contents().touch(Id::parse(id)?)?.items.to_vec())
    }

    pub fn item(&self, id: &str) -> Option<Item> {
        self.contents().items.get(&Id::parse(id)?).map(|(item, _)| item.clone())
    }

    /// Its items stay for as long as later responses list them.
    pub fn remove(&self, id: &str) -> bool {
        Id::parse(id).is_some_and(|id| self.contents().remove(id))
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("nothing panics under this lock")
    }
}

impl Stored {
    fn own_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.body.len() + size_of_val(&*self.items)
    }
}

impl Contents {
    fn add(&mut self, id: Id, stored: Stored) {
        self.bytes += stored.own_bytes();
        for item in &stored.items {
            let (_, count) = self.items.entry(item.id).or_insert_with(|| (item.clone(), 0));
            self.bytes += if *count == 0 { item.bytes() } else { 0 };
            *count += 1;
        }
        self.responses.insert(id, stored);
        self.touch(id);
    }

    fn touch(&mut self, id: Id) -> Option<&Stored> {
        let stored = self.responses.get_mut(&id)?;
        self.by_last_use.remove(&stored.last_use);
        self.clock += 1;
        stored.last_use = self.clock;
        self.by_last_use.insert(self.clock, id);
        Some(stored)
    }

    fn remove(&mut self, id: Id) -> bool {
        let Some(stored) = self.responses.remove(&id) else { return false };
        self.by_last_use.remove(&stored.last_use);
        self.bytes -= stored.own_bytes();
        for item in &stored.items {
            if let Entry::Occupied(mut listed) = self.items.entry(item.id) {
                listed.get_mut().1 -= 1;
                if listed.get().1 == 0 {
                    self.bytes -= listed.remove().0.bytes();
                }
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds a response with one item of 10 kB after `items`.
    fn add(store: &Store, mut items: Vec<Item>) -> String {
        let id = Id::random();
        items.push(Item::new(Id::random(), &"x".repeat(10_000)));
        assert!(store.insert(id, b"{}".to_vec(), items));
        id.named("resp")
    }

    #[test]
    fn a_conversation_takes_its_bytes_once_and_gives_them_all_back() {
        let store = Store::new(Some(150_000));
        let mut ids = vec![add(&store, Vec::new())];
        for _ in 1..12 {
            ids.push(add(&store, store.conversation(ids.last().unwrap()).unwrap()));
        }
        assert!(ids[..11].iter().all(|id| store.remove(id)));
        assert_eq!(store.conversation(&ids[11]).unwrap().len(), 12);
        assert!(store.remove(&ids[11]) && !store.remove(&ids[11]));
        let contents = store.contents();
        assert_eq!((contents.bytes, contents.items.len(), contents.by_last_use.len()), (0, 0, 0));
    }

    #[test]
    fn the_response_that_was_used_least_recently_makes_room() {
        let store = Store::new(Some(25_000));
        let [first, second] = [(); 2].map(|()| add(&store, Vec::new()));
        assert!(store.response(&first).is_some());
        let third = add(&store, Vec::new());
        assert!(!store.insert(Id::random(), vec![0; 25_000], Vec::new()));
        assert_eq!([first, second, third].map(|id| store.response(&id).is_some()), [true, false, true]);
    }
}
