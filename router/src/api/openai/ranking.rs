//! A JSON object of a few tokens, in the order of their likelihood.

use serde::{Serialize, Serializer};

/// Of several entries with one key, the first stands.
pub struct Ranking<Key, Entry>(pub Vec<(Key, Entry)>);

impl<Key: Serialize + PartialEq, Entry: Serialize> Serialize for Ranking<Key, Entry> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let firsts =
            self.0.iter().enumerate().filter(|(at, (key, _))| self.0[..*at].iter().all(|(other, _)| other != key));
        serializer.collect_map(firsts.map(|(_, (key, entry))| (key, entry)))
    }
}
