//! Writes a DFA as a pattern, by eliminating its states one after another.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use regex_syntax::hir::{Class, ClassUnicode, Hir};

use super::{automaton::TOO_INTRICATE, document::Work};

const MAX_PATTERN_BYTES: usize = 64 << 10;

/// It starts in state 0.
pub struct Dfa {
    pub alphabet: Vec<ClassUnicode>,
    /// For each state, and each class of the alphabet.
    pub next: Vec<Vec<usize>>,
    pub accepts: Vec<bool>,
}

impl Dfa {
    pub fn pattern(&self, work: &Work) -> Result<String, String> {
        let merged = self.merged_states(work)?;
        let (start, end) = (merged.len(), merged.len() + 1);
        let mut classes: BTreeMap<_, ClassUnicode> = BTreeMap::new();
        let mut edges = BTreeMap::from([((start, merged[0]), String::new())]);
        for (state, row) in self.next.iter().enumerate() {
            for (class, &next) in self.alphabet.iter().zip(row) {
                classes.entry((merged[state], merged[next])).or_insert_with(ClassUnicode::empty).union(class);
            }
            if self.accepts[state] {
                edges.insert((merged[state], end), String::new());
            }
        }
        edges.extend(classes.into_iter().map(|(ends, class)| (ends, Hir::class(Class::Unicode(class)).to_string())));

        let mut left = BTreeSet::from_iter(merged);
        while !left.is_empty() {
            work.spend(edges.len() / 4)?;
            // The state with the fewest paths through it keeps the pattern short.
            let mut degrees = vec![(0, 0); end + 1];
            for &(from, to) in edges.keys().filter(|(from, to)| from != to) {
                degrees[from].0 += 1;
                degrees[to].1 += 1;
            }
            let state = *left.iter().min_by_key(|&&state| degrees[state].0 * degrees[state].1).expect("one is left");
            left.remove(&state);
            let repeated = edges.remove(&(state, state)).map_or_else(String::new, |it| format!("(?:{it})*"));
            let (touching, others): (BTreeMap<_, _>, _) =
                edges.into_iter().partition(|((from, to), _)| *from == state || *to == state);
            edges = others;
            for ((from, _), before) in touching.iter().filter(|((_, to), _)| *to == state) {
                for ((_, to), after) in touching.range((state, 0)..=(state, end)) {
                    let path = format!("{before}{repeated}{after}");
                    let edge =
                        edges.entry((*from, *to)).and_modify(|it| *it = format!("(?:{it}|{path})")).or_insert(path);
                    work.spend(1 + edge.len() / 64)?;
                    if edge.len() > MAX_PATTERN_BYTES {
                        return Err(TOO_INTRICATE.to_owned());
                    }
                }
            }
        }
        edges.remove(&(start, end)).map(|pattern| format!("^{pattern}$")).ok_or_else(|| "no string fits".to_owned())
    }

    /// For each state a number, which those share that accept the same strings.
    fn merged_states(&self, work: &Work) -> Result<Vec<usize>, String> {
        let (mut merged, mut count) = (Vec::from_iter(self.accepts.iter().map(|&accepts| usize::from(accepts))), 0);
        loop {
            work.spend(self.next.len() * (1 + self.alphabet.len() / 8))?;
            let mut numbers = HashMap::new();
            let refined = self.next.iter().enumerate().map(|(state, row)| {
                let (behaviour, number) =
                    ((merged[state], Vec::from_iter(row.iter().map(|&next| merged[next]))), numbers.len());
                *numbers.entry(behaviour).or_insert(number)
            });
            merged = refined.collect();
            if numbers.len() == count {
                return Ok(merged);
            }
            count = numbers.len();
        }
    }
}
