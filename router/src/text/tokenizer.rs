//! A `tokenizer.json`, and the bytes that each of its tokens stands for.

use std::{path::Path, sync::OnceLock};

use tokenizers::{ModelWrapper, Result};

use super::encoder::Affixes;

/// What a token adds to a text. It may begin or end inside a character.
#[derive(Default)]
pub struct Piece {
    pub bytes: Box<[u8]>,
    pub special: bool,
}

pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    pub affixes: Affixes,
    /// By id. Each is worked out on first use, which keeps the start quick.
    pieces: Box<[OnceLock<Piece>]>,
    no_piece: Piece,
    frame: Option<Frame>,
}

/// An ordinary token to put on both sides of another. Decoders treat the ends of a text specially: SentencePiece drops
/// the leading space, which a continuation must keep.
struct Frame {
    id: u32,
    opening: String,
    closing: String,
}

impl Tokenizer {
    pub fn load(path: &Path) -> Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_file(path)?;
        inner.set_encode_special_tokens(splits_special_tokens(&path.with_file_name("tokenizer_config.json")));
        Self::new(inner)
    }

    pub fn new(mut inner: tokenizers::Tokenizer) -> Result<Self> {
        // Training leaves these in the file, and they would change prompts without a word.
        inner.with_truncation(None)?.with_padding(None);
        if let ModelWrapper::BPE(model) = inner.get_model()
            && model.dropout.is_some()
        {
            let mut model = model.clone();
            model.dropout = None;
            inner.with_model(model);
        }
        let size = inner.get_vocab(true).into_values().max().ok_or("it has no tokens")? + 1;
        let frame = inner.token_to_id("a").into_iter().chain(0..size).find_map(|id| Frame::new(&inner, id));
        let pieces = (0..size).map(|_| OnceLock::new()).collect();
        Ok(Self { affixes: Affixes::of(&inner)?, inner, pieces, no_piece: Piece::default(), frame })
    }

    /// One more than the largest id.
    pub fn size(&self) -> u32 {
        self.pieces.len() as u32
    }

    pub fn piece(&self, id: u32) -> &Piece {
        match self.pieces.get(id as usize) {
            Some(piece) => piece.get_or_init(|| self.find_piece(id).unwrap_or_default()),
            None => &self.no_piece,
        }
    }

    /// The tokens that were added to the vocabulary, and whether each is special.
    pub fn added(&self) -> impl Iterator<Item = (&str, bool)> {
        let tokens = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        tokens.map(|token| (&*token.content, token.special))
    }

    pub fn id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(name)
    }

    pub fn name(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub fn special_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(name).filter(|&id| self.piece(id).special)
    }

    /// What a token says as the first of a text, if that is whole characters.
    pub fn opening(&self, id: u32) -> Option<String> {
        self.inner.decode(&[id], false).ok().filter(|text| !text.contains(char::REPLACEMENT_CHARACTER))
    }

    fn find_piece(&self, id: u32) -> Option<Piece> {
        // By id, since the library names a `normalized` token as normalized, `▁</s>`, and takes that for an ordinary one.
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        if let Some(token) = added.filter(|token| token.special) {
            return Some(Piece { bytes: token.content.as_bytes().into(), special: true });
        }
        let name = self.inner.id_to_token(id)?;
        let framed = self.frame.as_ref().and_then(|frame| frame.decode(&self.inner, id));
        let text = framed.or_else(|| self.inner.decode(&[id], false).ok())?;
        // The library decodes only to whole characters, so a part of one has to be read from the token's name.
        let partial = text.contains(char::REPLACEMENT_CHARACTER).then(|| spelled_bytes(&name)).flatten();
        Some(Piece { bytes: partial.unwrap_or(text.into_bytes()).into(), special: false })
    }
}

impl Frame {
    fn new(tokenizer: &tokenizers::Tokenizer, id: u32) -> Option<Self> {
        let opening = tokenizer.decode(&[id], true).ok()?;
        let closing = tokenizer.decode(&[id, id], true).ok()?.strip_prefix(&opening)?.to_owned();
        (!opening.is_empty() && opening.chars().all(char::is_alphanumeric)).then_some(Self { id, opening, closing })
    }

    fn decode(&self, tokenizer: &tokenizers::Tokenizer, id: u32) -> Option<String> {
        let text = tokenizer.decode(&[self.id, id, self.id], false).ok()?;
        Some(text.strip_prefix(&self.opening)?.strip_suffix(&self.closing)?.to_owned())
    }
}

/// The one setting that a `tokenizer.json` cannot hold. The check before the start applies the others to that file, and
/// reports a config that cannot be read.
fn splits_special_tokens(config: &Path) -> bool {
    let config = std::fs::read(config).ok().and_then(|text| serde_json::from_slice::<serde_json::Value>(&text).ok());
    config.is_some_and(|config| config["split_special_tokens"] == true)
}

/// Reads SentencePiece's `<0xE2>`, or a name in the alphabet of byte-level BPE.
fn spelled_bytes(name: &str) -> Option<Vec<u8>> {
    match name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        Some(hex) => u8::from_str_radix(hex, 16).ok().map(|byte| vec![byte]),
        None => name.chars().map(byte_of_letter).collect(),
    }
}

/// Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100.
fn byte_of_letter(letter: char) -> Option<u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_visible),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_visible(byte)).nth(letter as usize - 0x100),
    }
}
