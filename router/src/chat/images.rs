//! Carries the images of a conversation through the repairs of its history, and into the template.
//!
//! Repairs join and move texts. So in a text an image is a marker with its index, which no escaped text can spell. Just
//! before the template runs, a marker becomes an image part again, or else the text that stands for an image.

use std::{cell::RefCell, mem};

use super::{Content, Conversation, Message, Piece, Role};
use crate::text::IMAGE_MARK;

/// The model has asked for it, so the model is told. A refusal would fail every later turn too.
pub const NOT_TEXT: &str = "[Left out: an image or a file. Only text can be shown here.]";
/// Ends a marker.
const END: char = ';';

/// How a model's prompt spells an image.
pub struct ImageSpelling {
    pub placeholder: String,
    /// The placeholder, with what a template would write around it.
    pub whole: String,
}

/// One way to hand a conversation's images to a template.
pub(super) struct Showing<'a> {
    /// The images of other roles are written out as `spelling`.
    as_parts: &'a [Role],
    spelling: &'a str,
    /// The images' indices, in the order in which the template has got them.
    pub order: RefCell<Vec<usize>>,
}

pub(super) fn marker(index: usize) -> String {
    format!("{IMAGE_MARK}{index}{END}")
}

/// Puts placeholders in the images' places, and returns their URLs.
pub fn take_images<'a>(pieces: impl Iterator<Item = &'a mut Piece>) -> Vec<String> {
    let mut urls = Vec::new();
    for piece in pieces {
        if let Piece::Image(url) = piece {
            urls.push(mem::take(url));
            *piece = Piece::Placeholder(urls.len() - 1);
        }
    }
    urls
}

impl Conversation {
    pub fn pieces_mut(&mut self) -> impl Iterator<Item = &mut Piece> {
        self.messages.iter_mut().flat_map(Message::pieces_mut)
    }

    /// For a model that takes no images.
    pub fn leave_out_images_of_tools(&mut self) {
        for message in self.messages.iter_mut().filter(|message| message.role == Role::Tool) {
            if message.pieces_mut().iter().any(|piece| matches!(piece, Piece::Image(_))) {
                let pieces = message.pieces_mut().iter();
                let texts = pieces.map(|piece| if let Piece::Text(text) = piece { text } else { NOT_TEXT });
                message.content = Content::Text(Vec::from_iter(texts).join("\n\n"));
            }
        }
    }
}

impl Message {
    fn pieces_mut(&mut self) -> &mut [Piece] {
        if let Content::Parts(pieces) = &mut self.content { pieces } else { &mut [] }
    }
}

impl ImageSpelling {
    /// Most templates drop the images of some role without a word, so each of these is tried until all are there.
    pub(super) fn showings(&self) -> impl Iterator<Item = Showing<'_>> {
        const ROLES: [&[Role]; 3] = [&[Role::User, Role::Tool], &[Role::User], &[]];
        ROLES.into_iter().map(|as_parts| Showing { as_parts, spelling: &self.whole, order: RefCell::default() })
    }
}

impl Showing<'_> {
    /// Replaces the markers in a message. `takes_parts` is whether the template can have its content in parts.
    pub fn apply(&self, message: &mut Message, takes_parts: bool) {
        let pieces = match &message.content {
            Content::Null => return,
            Content::Text(text) => split(text),
            Content::Parts(parts) => parts.iter().flat_map(|part| split(&part.text())).collect(),
        };
        let index = |piece: &Piece| if let Piece::Placeholder(index) = piece { Some(*index) } else { None };
        if pieces.iter().all(|piece| index(piece).is_none()) {
            return;
        }
        self.order.borrow_mut().extend(pieces.iter().filter_map(index));
        message.content = if takes_parts && self.as_parts.contains(&message.role) {
            Content::Parts(pieces)
        } else {
            let texts = pieces.iter().map(|piece| if let Piece::Text(text) = piece { text } else { self.spelling });
            Content::Text(texts.collect())
        };
    }
}

/// Cuts an escaped text at its markers.
fn split(text: &str) -> Vec<Piece> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (at, mark) in text.match_indices(IMAGE_MARK) {
        let rest = &text[at + mark.len()..];
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let Ok(index) = rest[..digits].parse() else { continue };
        pieces.extend((done < at).then(|| Piece::Text(text[done..at].to_owned())));
        pieces.push(Piece::Placeholder(index));
        done = at + marker(index).len();
    }
    pieces.extend((done < text.len() || pieces.is_empty()).then(|| Piece::Text(text[done..].to_owned())));
    pieces
}
