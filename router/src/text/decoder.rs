//! Turns tokens into text one at a time, at a cost that does not depend on what came before.

use std::sync::Arc;

use super::Tokenizer;

#[derive(Debug, Clone, PartialEq)]
pub struct Token {
    pub id: u32,
    /// What the token adds: nothing while a character is incomplete. For a special token, its name.
    pub text: String,
    pub special: bool,
}

#[derive(Clone)]
pub struct Decoder {
    tokenizer: Arc<Tokenizer>,
    /// The start of a character: three bytes at most.
    pending: Vec<u8>,
    /// Whether the next ordinary token is the first of a new text.
    is_opening: bool,
}

impl Decoder {
    /// A decoder for what follows `context`, which may end inside a character.
    pub fn new(tokenizer: Arc<Tokenizer>, context: &[u32]) -> Self {
        let mut decoder = Self { tokenizer, pending: Vec::new(), is_opening: false };
        for &id in &context[context.len().saturating_sub(3)..] {
            decoder.push(id);
        }
        decoder
    }

    /// A decoder for a text that continues nothing, so that SentencePiece's leading space is dropped.
    pub fn for_new_text(tokenizer: Arc<Tokenizer>) -> Self {
        Self { tokenizer, pending: Vec::new(), is_opening: true }
    }

    pub fn push(&mut self, id: u32) -> Token {
        let token = decode(&self.tokenizer, &mut self.pending, id, self.is_opening);
        self.is_opening &= token.special;
        token
    }

    /// What `push` would return.
    pub fn peek(&self, id: u32) -> Token {
        decode(&self.tokenizer, &mut self.pending.clone(), id, self.is_opening)
    }

    pub fn bytes_of(&self, id: u32) -> &[u8] {
        &self.tokenizer.piece(id).bytes
    }

    /// Whether the text so far ends inside a character.
    pub fn is_mid_character(&self) -> bool {
        !self.pending.is_empty()
    }
}

fn decode(tokenizer: &Tokenizer, pending: &mut Vec<u8>, id: u32, is_opening: bool) -> Token {
    let piece = tokenizer.piece(id);
    if piece.special {
        return Token { id, text: String::from_utf8_lossy(&piece.bytes).into_owned(), special: true };
    }
    if is_opening && let Some(text) = tokenizer.opening(id) {
        return Token { id, text, special: false };
    }
    pending.extend_from_slice(&piece.bytes);
    let tail = pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let can_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let settled = pending.len() - if can_complete { tail.len() } else { 0 };
    let text = String::from_utf8_lossy(&pending[..settled]).into_owned();
    pending.drain(..settled);
    Token { id, text, special: false }
}
