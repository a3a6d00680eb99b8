//! Text to tokens and back.

mod decoder;
mod stops;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use decoder::{Decoder, Token};
pub use stops::{StopMatcher, StopMode};
pub use tokenizer::{Span, Tokenizer};
