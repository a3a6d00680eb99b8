//! Turns text into tokens. All of it is slow on a long text, so call it off the I/O threads.

use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Result, Token};

use super::{
    ControlTokens, MARK, Tokenizer,
    control::unescaper,
    windows::{WINDOWS, Windows},
};

/// A token, and the bytes of the text that it covers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Span {
    pub id: u32,
    pub start: u32,
    pub end: u32,
}

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub text: &'a str,
    /// Set if these were escaped in the text.
    pub escaped: Option<&'a ControlTokens>,
    pub add_special_tokens: bool,
}

/// The special tokens that a tokenizer puts around a text.
#[derive(Default)]
pub struct Affixes {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
}

impl Affixes {
    pub(super) fn of(tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, "a".to_owned(), (0, 1))], 0);
        let whole = tokenizer.post_process(text, None, true)?;
        let mut sides = whole.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
        Ok(Self { before: sides.next().unwrap_or_default(), after: sides.next_back().unwrap_or_default() })
    }
}

impl Tokenizer {
    /// For a text that is short or trusted.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec())
    }

    /// The tokens. A long text is given up, with `None`, once it has more than `most`.
    pub fn ids(&self, input: Input, most: usize) -> Result<Option<Vec<u32>>> {
        // Offsets take time, and one window needs none.
        if input.text.len() <= WINDOWS.bytes {
            let ids = match input.escaped {
                Some(control) => {
                    self.encode_escaped(input.text, control, OffsetType::None, input.add_special_tokens)?
                }
                None => self.inner.encode_fast(input.text, input.add_special_tokens)?,
            };
            return Ok(Some(ids.get_ids().to_vec()));
        }
        Ok(self.spans(input, most)?.map(|spans| spans.iter().map(|span| span.id).collect()))
    }

    /// As `ids`, with offsets.
    pub fn spans(&self, input: Input, most: usize) -> Result<Option<Vec<Span>>> {
        Ok(Some(self.spans_in(WINDOWS, input, most)?).filter(|spans| spans.len() <= most))
    }

    /// Stops early once there are more than `most`.
    pub(super) fn spans_in(&self, windows: Windows, input: Input, most: usize) -> Result<Vec<Span>> {
        if u32::try_from(input.text.len()).is_err() {
            return Err("it is larger than 4 GiB".into());
        }
        let mut spans = windows.tokenize(input.text, most, |text| {
            let encoding = match input.escaped {
                Some(control) => self.encode_escaped(text, control, OffsetType::Byte, false)?,
                None => self.inner.encode(text, false)?,
            };
            let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
            Ok(tokens.map(|(&id, &(start, end))| Span { id, start: start as u32, end: end as u32 }).collect())
        })?;
        if input.add_special_tokens {
            let added = |&id: &u32| Span { id, start: 0, end: 0 };
            spans.splice(..0, self.affixes.before.iter().map(added));
            spans.extend(self.affixes.after.iter().map(added));
        }
        Ok(spans)
    }

    /// The library's own stages, with the marks dropped once the added tokens have been found.
    fn encode_escaped(
        &self,
        text: &str,
        control: &ControlTokens,
        offsets: OffsetType,
        add_special_tokens: bool,
    ) -> Result<Encoding> {
        let mut words = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        words.normalize(|word| {
            if word.get().contains(MARK) {
                word.filter(unescaper());
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        // With `split_special_tokens`, the template's own tokens reach the model too, and it may keep them whole.
        match self.inner.get_encode_special_tokens() {
            true => words.tokenize(|word| self.inner.get_model().tokenize(word.get()))?,
            false => words.tokenize(|word| self.ordinary_tokens(word.get(), control))?,
        }
        self.inner.post_process(words.into_encoding(None, 0, offsets)?, None, add_special_tokens)
    }

    /// A Unigram model, among others, has the control tokens in its own vocabulary too. Those are split further.
    fn ordinary_tokens(&self, word: &str, control: &ControlTokens) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in self.inner.get_model().tokenize(word)? {
            let (start, end) = token.offsets;
            let Some(spelled) = word.get(start..end).filter(|spelled| control.contains(spelled)) else {
                tokens.push(token);
                continue;
            };
            let (first, rest) = spelled.split_at(spelled.chars().next().map_or(0, char::len_utf8));
            for (at, part) in [(start, first), (start + first.len(), rest)] {
                let shifted = |token: Token| Token { offsets: (at + token.offsets.0, at + token.offsets.1), ..token };
                tokens.extend(self.ordinary_tokens(part, control)?.into_iter().map(shifted));
            }
        }
        Ok(tokens)
    }
}
