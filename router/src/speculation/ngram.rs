//! N-gram speculation, also called prompt lookup: guesses that the text goes on as it did after the same tokens before.

use super::Proposer;

/// The lengths of the n-grams, in rising order. The longest that has occurred before decides.
const ORDERS: [usize; 3] = [2, 4, 8];
/// A long prompt is indexed over several calls, each of which then takes some tens of microseconds.
const POSITIONS_PER_CALL: usize = 2048;
/// The table stays at most half full.
const SLOTS_PER_TOKEN: usize = 2 * ORDERS.len();
const MIN_SLOTS: usize = 8192;

#[derive(Default)]
pub struct NgramProposer {
    /// By an n-gram's hash, the position after its last occurrence. A collision overwrites, which only loses a guess.
    table: Vec<u32>,
    /// The n-grams that end before this position are in the table.
    indexed: usize,
    /// The match that is being followed: how far back it lies, and up to which position it is known to hold.
    following: Option<(usize, usize)>,
    /// A token that the prompt is full of, and that the model does not write.
    barred: Option<u32>,
}

impl Proposer for NgramProposer {
    fn propose(&mut self, tokens: &[u32], most: usize) -> Vec<u32> {
        self.index(tokens);
        let end = tokens.len();
        // A match is kept while it holds, since a later occurrence of the last few tokens may go on in another way.
        let held = self.following.filter(|&(distance, from)| tokens[from..] == tokens[from - distance..end - distance]);
        let distance = held.map(|(distance, _)| distance).or_else(|| Some(end - self.look_up(tokens)?));
        self.following = distance.map(|distance| (distance, end));
        // A match that reaches the end of the text is a loop.
        let guess = tokens[end - distance.unwrap_or(0)..].iter().copied().cycle().take(most);
        guess.take_while(|&token| Some(token) != self.barred).collect()
    }
}

impl NgramProposer {
    pub fn barring(barred: Option<u32>) -> Self {
        Self { barred, ..Self::default() }
    }

    fn index(&mut self, tokens: &[u32]) {
        let slots = (tokens.len() * SLOTS_PER_TOKEN).max(MIN_SLOTS);
        if slots > self.table.len() {
            // The size doubles, so all the rebuilding together is linear in the tokens.
            (self.table, self.indexed) = (vec![0; slots.next_power_of_two()], 0);
        }
        let until = tokens.len().min(self.indexed + POSITIONS_PER_CALL);
        for end in self.indexed..until {
            for order in ORDERS.into_iter().filter(|&order| order <= end) {
                let slot = self.slot(&tokens[end - order..end]);
                self.table[slot] = end as u32;
            }
        }
        self.indexed = until;
    }

    /// The position after an earlier occurrence of the last tokens.
    fn look_up(&self, tokens: &[u32]) -> Option<usize> {
        ORDERS.into_iter().rev().find_map(|order| {
            let ngram = &tokens[tokens.len().checked_sub(order)?..];
            Some(self.table[self.slot(ngram)] as usize).filter(|&end| tokens[..end].ends_with(ngram))
        })
    }

    /// Fibonacci hashing, whose top bits are the well mixed ones.
    fn slot(&self, ngram: &[u32]) -> usize {
        let mix =
            |hash: u64, &token: &u32| (hash.rotate_left(26) ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (ngram.iter().fold(1, mix) >> (u64::BITS - self.table.len().ilog2())) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The guess after the whole text, by a proposer that has seen it grow.
    fn guess(text: &str) -> String {
        let (mut proposer, tokens) = (NgramProposer::default(), Vec::from_iter(text.bytes().map(u32::from)));
        let guesses: Vec<_> = (1..=tokens.len()).map(|end| proposer.propose(&tokens[..end], 4)).collect();
        guesses[tokens.len() - 1].iter().map(|&token| char::from(token as u8)).collect()
    }

    #[test]
    fn the_text_goes_on_as_it_did_before() {
        assert_eq!(guess("abcdefg ab"), "cdef");
        assert_eq!(guess("abcdefg b"), "");
        assert_eq!(guess("xyzxy"), "zxyz");
        // The match that is being followed beats a later one, and is given up at its first miss.
        assert_eq!(guess("abcd1234 cd5678 abcd"), "1234");
        assert_eq!(guess("abcd1234 cd5678 abcd56"), "78 a");
    }

    #[test]
    fn the_longest_ngram_decides() {
        let tokens = [1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4];
        assert_eq!(NgramProposer::default().propose(&tokens, 1), [5]);
    }

    #[test]
    fn a_guess_ends_before_an_image() {
        assert_eq!(NgramProposer::barring(Some(9)).propose(&[1, 2, 3, 9, 9, 4, 1, 2], 4), [3]);
    }

    #[test]
    fn a_long_prompt_is_indexed_a_little_at_a_time() {
        let tokens: Vec<u32> = (0..100_000).chain(99_000..99_010).collect();
        let mut proposer = NgramProposer::default();
        let calls = (1..1000).find(|_| proposer.propose(&tokens, 2) == [99_010, 99_011]);
        assert_eq!(calls, Some(99_011_usize.div_ceil(POSITIONS_PER_CALL)));
        assert!(proposer.table.len() <= 2 * SLOTS_PER_TOKEN * tokens.len());
    }
}
