//! Closes a model's thought once it has had its share of tokens.

use std::sync::Arc;

use llguidance::{Matcher, toktrie::SimpleVob};

/// The grammar says where the thought lies, by captures with the names below.
#[derive(Clone)]
pub struct ThinkingBudget {
    left: u32,
    /// Whether the prompt has opened the thought.
    is_open: bool,
    closing: Arc<[u32]>,
    /// How many of those tokens have been written.
    written: usize,
}

impl ThinkingBudget {
    pub const OPENED: &str = "opened";
    pub const CLOSED: &str = "closed";

    pub fn new(tokens: u32, is_open: bool, closing: Vec<u32>) -> Self {
        Self { left: tokens, is_open, closing: closing.into(), written: 0 }
    }

    /// Before the matcher has read the token.
    pub(super) fn count(&mut self, token: u32, matcher: &Matcher) {
        match self.left {
            _ if !self.is_thinking(matcher) => {}
            0 if self.closing.get(self.written) == Some(&token) => self.written += 1,
            0 => self.written = 0,
            _ => self.left -= 1,
        }
    }

    /// Inside a character the grammar bars the closing, which then waits for the character's end.
    pub(super) fn restrict(&self, allowed: &mut SimpleVob, matcher: &Matcher) {
        let next = self.closing.get(self.written).filter(|_| self.left == 0 && self.is_thinking(matcher));
        if let Some(&token) = next.filter(|&&token| allowed.is_allowed(token)) {
            allowed.set_all(false);
            allowed.allow_token(token);
        }
    }

    fn is_thinking(&self, matcher: &Matcher) -> bool {
        (self.is_open || matcher.get_capture(Self::OPENED).is_some()) && matcher.get_capture(Self::CLOSED).is_none()
    }
}
