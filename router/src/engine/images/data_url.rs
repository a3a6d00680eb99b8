//! Reads the file in a `data:` URL. Its media type is ignored, since clients often give a wrong one.

use base64::{
    Engine,
    alphabet::STANDARD,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use percent_encoding::percent_decode_str;

const SCHEME: &str = "data:";
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub fn is_one(url: &str) -> bool {
    url.trim_start().get(..SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(SCHEME))
}

/// The error continues a sentence about the image.
pub fn decode(url: &str) -> Result<Vec<u8>, String> {
    let (head, data) = url.split_once(',').ok_or("has no comma in its URL. Write it as data:image/png;base64,DATA")?;
    if !head.rsplit(';').next().is_some_and(|last| last.trim().eq_ignore_ascii_case("base64")) {
        return Ok(percent_decode_str(data).collect());
    }
    // The `base64` command breaks lines, and some libraries use the alphabet for URLs, or escape the usual one.
    let cleaned = |_| {
        let letters = percent_decode_str(data).filter(|letter| !letter.is_ascii_whitespace());
        let usual = |letter| match letter {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        };
        BASE64.decode(Vec::from_iter(letters.map(usual)))
    };
    BASE64.decode(data).or_else(cleaned).map_err(|error| format!("is not valid Base64: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base64_is_read_as_tools_write_it() {
        for rest in ["image/png;base64,+/8AAQ==", ";BASE64,-_8AAQ", "a;b=c;base64,%2B/8A\r\nAQ%3D=\n", ",%FB%FF%00%01"]
        {
            assert_eq!(decode(&format!("data:{rest}")), Ok(vec![0xfb, 0xff, 0, 1]), "{rest}");
        }
        assert!(decode("data:image/png;base64").is_err() && decode("data:;base64,b'AAAA'").is_err());
    }
}
