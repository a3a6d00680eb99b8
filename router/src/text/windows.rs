//! Tokenizes a long text in overlapping windows, since the library takes up to 330 bytes for each byte that it is given.
//!
//! A window's tokens can be wrong near its edges. So two windows are joined only where they agree on every token in
//! the middle of their overlap. Where they do not, the first one grows.

use tokenizers::Result;

use super::Span;

#[derive(Clone, Copy)]
pub(super) struct Windows {
    pub bytes: usize,
    pub overlap: usize,
    pub max_bytes: usize,
}

pub(super) const WINDOWS: Windows = Windows { bytes: 64 << 10, overlap: 4 << 10, max_bytes: 512 << 10 };

/// About the most memory that the window and the tokens of a text take, if reading stops after `most` tokens.
pub fn encoding_bytes(text_bytes: usize, most: usize) -> usize {
    let tokens = text_bytes.min(most.saturating_add(WINDOWS.bytes));
    330 * text_bytes.min(WINDOWS.bytes) + tokens * (2 * size_of::<Span>() + size_of::<u32>())
}

impl Windows {
    /// The tokens of `text`, or only the first ones once there are more than `most`.
    pub fn tokenize(self, text: &str, most: usize, tokenize: impl Fn(&str) -> Result<Vec<Span>>) -> Result<Vec<Span>> {
        let boundary = |at: usize| (0..=at.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
        let window = |start: usize, bytes: usize| -> Result<Window> {
            let end = boundary(start + bytes);
            let mut spans = tokenize(&text[start..end])?;
            for span in &mut spans {
                (span.start, span.end) = (span.start + start as u32, span.end + start as u32);
            }
            Ok(Window { start, end, spans })
        };
        let (mut spans, mut done, mut current) = (Vec::new(), 0, window(0, self.bytes)?);
        while current.end < text.len() && spans.len() <= most {
            let (from, to) = (current.end - self.overlap * 3 / 4, current.end - self.overlap / 4);
            // From the end of a token, a run of one character is split as it was before.
            let latest = current.end - self.overlap;
            let ends = current.between(latest - self.overlap / 4, latest).iter().map(|span| span.end as usize);
            let start = ends.filter(|&end| end <= latest).max().unwrap_or(latest);
            let next = window(boundary(start), self.bytes)?;
            if current.between(from, to) == next.between(from, to) {
                spans.extend_from_slice(current.between(done, to));
                (done, current) = (to, next);
            } else if current.end - current.start > self.max_bytes / 2 {
                let problem = format!("over {} KiB of it form one word. Break it up", self.max_bytes >> 10);
                return Err(problem.into());
            } else {
                current = window(current.start, 2 * (current.end - current.start))?;
            }
        }
        if current.end == text.len() {
            spans.extend_from_slice(current.between(done, usize::MAX));
        }
        Ok(spans)
    }
}

struct Window {
    start: usize,
    end: usize,
    spans: Vec<Span>,
}

impl Window {
    /// The tokens that start in this range of the whole text.
    fn between(&self, from: usize, to: usize) -> &[Span] {
        let index = |at| self.spans.partition_point(|span| (span.start as usize) < at);
        &self.spans[index(from)..index(to)]
    }
}
