//! TGI's form of an image in a plain prompt: `![](URL)`.

use crate::chat::Piece;

pub const OPENING: &str = "![](";
/// Any other link stays text, as in a document that is quoted.
const SCHEMES: [&str; 3] = ["data:", "https://", "http://"];

pub fn split(text: &str) -> Vec<Piece> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (at, _) in text.match_indices(OPENING) {
        let rest = &text[at + OPENING.len()..];
        if at < done || !SCHEMES.iter().any(|scheme| rest.starts_with(scheme)) {
            continue;
        }
        let Some((url, after)) = rest.split_once(')') else { break };
        pieces.extend([Piece::Text(text[done..at].to_owned()), Piece::Image(url.to_owned())]);
        done = text.len() - after.len();
    }
    pieces.push(Piece::Text(text[done..].to_owned()));
    pieces
}
