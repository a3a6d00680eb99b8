//! Turns patterns with look-aheads, their intersection or their complement into one plain pattern.
//!
//! They become an NFA, whose derivatives are the states of a DFA, which `elimination` writes as a pattern again.

use std::collections::{BTreeMap, BTreeSet};

use regex_syntax::hir::{Capture, Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::{document::Work, elimination::Dfa};

/// How the names of the groups that stand for look-aheads begin.
pub const AHEAD: &str = "look_ahead_";
pub const NOT_AHEAD: &str = "negative_look_ahead_";
pub const TOO_INTRICATE: &str = "it is too intricate. Make it simpler";
const MAX_NODES: usize = 1000;
const MAX_STATES: usize = 300;

/// `None` if the group is no look-ahead.
pub fn is_negative(group: &Capture) -> Option<bool> {
    let name = group.name.as_deref()?;
    (name.starts_with(AHEAD) || name.starts_with(NOT_AHEAD)).then(|| name.starts_with(NOT_AHEAD))
}

/// Matches the strings in which each of the `conditions` is found, or with `is_negated` all others.
pub fn pattern(conditions: &[Hir], is_negated: bool, work: &Work) -> Result<String, String> {
    let mut nfa = Nfa { nodes: vec![Node::Accept], work };
    let starts = conditions.iter().map(|condition| nfa.search(condition).map(Formula::Node));
    let first = Formula::join(true, starts.collect::<Result<Vec<_>, _>>()?).negated_if(is_negated);
    let alphabet = nfa.alphabet()?;
    // The first state stands apart, since `^` holds only there.
    let (mut states, mut numbers) = (vec![first], BTreeMap::new());
    let (mut next, mut accepts) = (Vec::new(), Vec::new());
    while let Some(state) = states.get(next.len()).cloned() {
        let step = |letter| nfa.derive(&state, Position { letter, is_start: next.is_empty() });
        accepts.push(step(None)? == Formula::constant(true));
        let mut row = Vec::new();
        for class in &alphabet {
            row.push(*numbers.entry(step(Some(class.ranges()[0].start()))?).or_insert_with_key(|state: &Formula| {
                states.push(state.clone());
                states.len() - 1
            }));
        }
        next.push(row);
        if states.len() > MAX_STATES {
            return Err(TOO_INTRICATE.to_owned());
        }
    }
    Dfa { alphabet, next, accepts }.pattern(work)
}

/// Each number is that of the node that follows.
enum Node {
    /// Whatever the rest of the string is.
    Accept,
    Class(ClassUnicode, usize),
    Split(Vec<usize>),
    Start(usize),
    End(usize),
    Ahead {
        is_negative: bool,
        body: usize,
        next: usize,
    },
}

/// What the rest of a string has to satisfy.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Formula {
    Node(usize),
    Not(Box<Formula>),
    /// With `true` all of them, and with `false` any.
    Join(bool, BTreeSet<Formula>),
}

impl Formula {
    fn constant(value: bool) -> Self {
        Self::Join(value, BTreeSet::new())
    }

    fn join(is_all: bool, parts: impl IntoIterator<Item = Self>) -> Self {
        let mut joined = BTreeSet::new();
        for part in parts {
            match part {
                Self::Join(same, inner) if same == is_all => joined.extend(inner),
                Self::Join(_, ref inner) if inner.is_empty() => return part,
                _ => drop(joined.insert(part)),
            }
        }
        if joined.len() == 1 { joined.pop_first().expect("there is one") } else { Self::Join(is_all, joined) }
    }

    fn negated_if(self, is_negated: bool) -> Self {
        match self {
            _ if !is_negated => self,
            Self::Not(inner) => *inner,
            Self::Join(value, parts) if parts.is_empty() => Self::constant(!value),
            other => Self::Not(Box::new(other)),
        }
    }
}

#[derive(Clone, Copy)]
struct Position {
    /// None at the end.
    letter: Option<char>,
    is_start: bool,
}

struct Nfa<'a> {
    nodes: Vec<Node>,
    work: &'a Work,
}

impl Nfa<'_> {
    const ACCEPT: usize = 0;

    fn add(&mut self, node: Node) -> Result<usize, String> {
        self.nodes.push(node);
        if self.nodes.len() > MAX_NODES { Err(TOO_INTRICATE.to_owned()) } else { Ok(self.nodes.len() - 1) }
    }

    fn search(&mut self, item: &Hir) -> Result<usize, String> {
        let (found, start) = (self.build(item, Self::ACCEPT)?, self.nodes.len());
        self.add(Node::Split(vec![found, start + 1]))?;
        self.add(Node::Class(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]), start))?;
        Ok(start)
    }

    /// The node that matches `item`, and then goes on to `next`.
    fn build(&mut self, item: &Hir, mut next: usize) -> Result<usize, String> {
        self.work.spend(1)?;
        let node = match item.kind() {
            HirKind::Empty => return Ok(next),
            HirKind::Literal(bytes) => {
                let only = |letter| ClassUnicode::new([ClassUnicodeRange::new(letter, letter)]);
                let text = String::from_utf8_lossy(&bytes.0);
                return text.chars().rev().try_fold(next, |next, letter| self.add(Node::Class(only(letter), next)));
            }
            HirKind::Concat(items) => return items.iter().rev().try_fold(next, |next, item| self.build(item, next)),
            HirKind::Class(Class::Unicode(class)) => Node::Class(class.clone(), next),
            HirKind::Class(Class::Bytes(class)) => Node::Class(class.to_unicode_class().ok_or(TOO_INTRICATE)?, next),
            HirKind::Look(Look::Start) => Node::Start(next),
            HirKind::Look(Look::End) => Node::End(next),
            HirKind::Look(_) => return Err("it has a boundary of words or of lines".to_owned()),
            HirKind::Alternation(items) => {
                Node::Split(items.iter().map(|item| self.build(item, next)).collect::<Result<_, _>>()?)
            }
            HirKind::Capture(group) => match is_negative(group) {
                Some(is_negative) => Node::Ahead { is_negative, body: self.build(&group.sub, Self::ACCEPT)?, next },
                None => return self.build(&group.sub, next),
            },
            HirKind::Repetition(repeated) => {
                let after = next;
                if repeated.max.is_none() {
                    next = self.add(Node::Split(Vec::new()))?;
                    self.nodes[next] = Node::Split(vec![self.build(&repeated.sub, next)?, after]);
                }
                for _ in repeated.min..repeated.max.unwrap_or(0) {
                    let once = self.build(&repeated.sub, next)?;
                    next = self.add(Node::Split(vec![once, after]))?;
                }
                return (0..repeated.min).try_fold(next, |next, _| self.build(&repeated.sub, next));
            }
        };
        self.add(node)
    }

    /// All letters, in classes that no node tells apart.
    fn alphabet(&self) -> Result<Vec<ClassUnicode>, String> {
        let mut alphabet = vec![ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])];
        for node in &self.nodes {
            let Node::Class(class, _) = node else { continue };
            self.work.spend(alphabet.len() * class.ranges().len())?;
            let split = |mut inside: ClassUnicode| {
                let mut outside = inside.clone();
                inside.intersect(class);
                outside.difference(class);
                [inside, outside]
            };
            alphabet = alphabet.into_iter().flat_map(split).filter(|part| !part.ranges().is_empty()).collect();
        }
        Ok(alphabet)
    }

    /// What is left to satisfy after a letter. At the end, that is true or false.
    fn derive(&self, formula: &Formula, at: Position) -> Result<Formula, String> {
        Ok(match formula {
            Formula::Node(node) => self.follow(*node, at, &mut Vec::new())?,
            Formula::Not(inner) => self.derive(inner, at)?.negated_if(true),
            Formula::Join(is_all, parts) => {
                Formula::join(*is_all, parts.iter().map(|part| self.derive(part, at)).collect::<Result<Vec<_>, _>>()?)
            }
        })
    }

    /// `path` has the nodes that led here without a letter, since a loop may match nothing.
    fn follow(&self, node: usize, at: Position, path: &mut Vec<usize>) -> Result<Formula, String> {
        self.work.spend(1 + path.len() / 32)?;
        if path.contains(&node) {
            return Ok(Formula::constant(false));
        }
        path.push(node);
        let has = |class: &ClassUnicode, letter| {
            let ranges = class.ranges();
            ranges
                .get(ranges.partition_point(|range| range.end() < letter))
                .is_some_and(|range| range.start() <= letter)
        };
        let rest = match &self.nodes[node] {
            Node::Accept => Formula::constant(true),
            Node::Class(class, next) if at.letter.is_some_and(|letter| has(class, letter)) => Formula::Node(*next),
            Node::Start(next) if at.is_start => self.follow(*next, at, path)?,
            Node::End(next) if at.letter.is_none() => self.follow(*next, at, path)?,
            Node::Class(..) | Node::Start(_) | Node::End(_) => Formula::constant(false),
            Node::Split(all) => Formula::join(
                false,
                all.iter().map(|next| self.follow(*next, at, path)).collect::<Result<Vec<_>, _>>()?,
            ),
            Node::Ahead { is_negative, body, next } => {
                let ahead = self.follow(*body, at, path)?.negated_if(*is_negative);
                Formula::join(true, [ahead, self.follow(*next, at, path)?])
            }
        };
        path.pop();
        Ok(rest)
    }
}
