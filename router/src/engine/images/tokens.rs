//! How images stand in a prompt: first as placeholders, then as the text that the model's processor gives, and at last
//! as tokens.

use text_gen_proto::ImageSupport;

use crate::{
    chat::{ImageSpelling, Piece},
    text::{ControlTokens, EscapeScope, Tokenizer},
};

/// What the model's processor makes of one image.
pub struct Expansion {
    pub replacement: String,
    /// How many image tokens that has. At least one.
    pub rows: usize,
    pub grid_width: u32,
}

/// Where an image is among a prompt's tokens.
pub struct Placement {
    /// Among the request's images.
    pub index: usize,
    /// Those that hold the image token.
    pub positions: Vec<usize>,
}

pub struct ImageTokens {
    pub spelling: ImageSpelling,
    token_id: u32,
    /// What a client cannot write into a chat, whether or not the tokenizer calls it special.
    pub in_chat: ControlTokens,
    /// The same for a plain prompt, which keeps its other control tokens.
    pub in_text: ControlTokens,
}

impl ImageTokens {
    pub fn new(support: &ImageSupport, tokenizer: &Tokenizer, control: &ControlTokens) -> tokenizers::Result<Self> {
        let ImageSupport { placeholder, before, after, token_id, .. } = support.clone();
        let token = tokenizer.name(token_id).ok_or(format!("the tokenizer lacks the image token {token_id}"))?;
        let own = vec![placeholder.clone(), token];
        Ok(Self {
            spelling: ImageSpelling { whole: format!("{before}{placeholder}{after}"), placeholder },
            token_id,
            in_chat: control.with(&own)?,
            in_text: ControlTokens::new(own, &[])?,
        })
    }

    /// The escaped text of a plain prompt, and for each placeholder in it the index of its image.
    pub fn join(&self, pieces: Vec<Piece>) -> (String, Vec<usize>) {
        let (mut joined, mut order) = (String::new(), Vec::new());
        for piece in pieces {
            match piece {
                Piece::Text(mut text) => {
                    self.in_text.escape(&mut text, &[], EscapeScope::Spellings);
                    joined += &text;
                }
                Piece::Placeholder(index) => {
                    joined += &self.spelling.whole;
                    order.push(index);
                }
                Piece::Image(_) => unreachable!("the images have been taken out"),
            }
        }
        (joined, order)
    }

    /// There is an expansion for each placeholder in the text.
    pub fn expand<'a>(&self, text: &'a str, expansions: impl Iterator<Item = &'a Expansion>) -> String {
        let replacements = expansions.map(|expansion| expansion.replacement.as_str()).chain([""]);
        text.split(&self.spelling.placeholder).zip(replacements).flat_map(<[_; 2]>::from).collect()
    }

    /// Takes each image's index and rows. Unset if the prompt has another number of image tokens.
    pub fn place(&self, ids: &[u32], images: impl Iterator<Item = (usize, usize)>) -> Option<Vec<Placement>> {
        let mut all = (0..ids.len()).filter(|&position| ids[position] == self.token_id);
        let place = |(index, rows)| {
            let positions = Vec::from_iter(all.by_ref().take(rows));
            (positions.len() == rows).then_some(Placement { index, positions })
        };
        let placements = images.map(place).collect::<Option<_>>()?;
        all.next().is_none().then_some(placements)
    }
}
