//! Thinking as the opaque string that clients send back: Responses' `encrypted_content`, and Messages' `signature`.
//!
//! It is encoded and not encrypted. Any client may ask to read its own thinking, and with no key any replica can read
//! the string, also after a restart.

use base64::{Engine, engine::general_purpose::STANDARD};

/// Tells ours from those of other servers. It is whole groups of Base64 itself.
const PREFIX: &str = "textgen1";

pub fn encode(thinking: &str) -> String {
    PREFIX.to_owned() + &STANDARD.encode(thinking)
}

/// Nothing if another server has made it.
pub fn decode(opaque: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(opaque.strip_prefix(PREFIX)?).ok()?).ok()
}
