//! Finds stop strings in text that arrives in pieces.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StopMode {
    /// The piece that completes a stop string is kept whole.
    Keep,
    /// The text ends before the stop string, so a possible start of one is held back.
    Remove,
    /// The text ends with the stop string.
    Include,
}

pub struct StopMatcher {
    patterns: Vec<Pattern>,
    mode: StopMode,
    held: String,
    /// The index of the pattern that was found last.
    found: Option<usize>,
}

impl StopMatcher {
    /// No stop string may be empty.
    pub fn new(stops: Vec<String>, mode: StopMode) -> Self {
        Self { patterns: stops.into_iter().map(Pattern::new).collect(), mode, held: String::new(), found: None }
    }

    pub fn mode(&self) -> StopMode {
        self.mode
    }

    /// Whether a special token spells a stop string, which then counts as found.
    pub fn is_stop(&mut self, token: &str) -> bool {
        self.found = self.patterns.iter().position(|pattern| pattern.text == token);
        self.found.is_some()
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| &*self.patterns[index].text)
    }

    /// Returns the text that can now be released, and whether a stop string ends it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let found = self.find(piece);
        match (self.mode, found) {
            (StopMode::Include, Some((end, _))) => return (piece[..end].to_owned(), true),
            (StopMode::Keep | StopMode::Include, _) => return (piece.to_owned(), found.is_some()),
            (StopMode::Remove, _) => {}
        }
        let piece_start = self.held.len();
        self.held.push_str(piece);
        if let Some((end, length)) = found {
            self.held.truncate(piece_start + end - length);
            return (self.flush(), true);
        }
        let undecided = self.patterns.iter().map(|pattern| pattern.matched).max().unwrap_or(0);
        (self.held.drain(..self.held.len() - undecided).collect(), false)
    }

    /// Releases what was held back, where the text ends or something else interrupts it.
    pub fn flush(&mut self) -> String {
        self.patterns.iter_mut().for_each(|pattern| pattern.matched = 0);
        std::mem::take(&mut self.held)
    }

    /// Where in `piece` the first stop string ends, and its length. Of several that end together, the longest.
    fn find(&mut self, piece: &str) -> Option<(usize, usize)> {
        piece.bytes().enumerate().find_map(|(at, byte)| {
            let ends =
                self.patterns.iter_mut().zip(0..).filter_map(|(pattern, index)| Some((pattern.push(byte)?, index)));
            let (length, index) = ends.max()?;
            self.found = Some(index);
            Some((at + 1, length))
        })
    }
}

/// Knuth-Morris-Pratt, so that a long stop string costs no more a byte than a short one.
struct Pattern {
    text: String,
    /// For each prefix, the length of the longest shorter prefix that also ends it.
    borders: Vec<usize>,
    matched: usize,
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self { borders: vec![0; text.len()], text, matched: 0 };
        for at in 1..pattern.text.len() {
            pattern.borders[at] = pattern.extend(pattern.borders[at - 1], pattern.text.as_bytes()[at]);
        }
        pattern
    }

    /// The pattern's length, if this byte completes it.
    fn push(&mut self, byte: u8) -> Option<usize> {
        self.matched = self.extend(self.matched, byte);
        (self.matched == self.text.len()).then_some(self.matched)
    }

    fn extend(&self, mut matched: usize, byte: u8) -> usize {
        while self.text.as_bytes().get(matched) != Some(&byte) {
            if matched == 0 {
                return 0;
            }
            matched = self.borders[matched - 1];
        }
        matched + 1
    }
}
