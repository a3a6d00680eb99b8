//! Text to tokens and back.

mod control;
mod decoder;
mod encoder;
#[cfg(test)]
mod encoder_tests;
mod stops;
#[cfg(test)]
mod tests;
mod tokenizer;
mod windows;

pub use control::{ControlTokens, EscapeScope, IMAGE_MARK, MARK, unescape};
pub use decoder::{Decoder, Token};
pub use encoder::{Input, Span};
pub use stops::{StopMatcher, StopMode};
pub use tokenizer::Tokenizer;
pub use windows::encoding_bytes;
