//! Turns prompts into tokens. All of it is slow on a long text, and runs off the I/O threads.

use std::{path::Path, sync::Arc};

use super::{Error, Prompt};
use crate::{
    chat::{Template, answer::Shape},
    text::{Span, Tokenizer},
};

pub struct Reader {
    pub tokenizer: Arc<Tokenizer>,
    pub template: Template,
}

/// A text as the model would get it.
pub struct Tokenized {
    pub text: String,
    pub spans: Vec<Span>,
}

impl Reader {
    /// Loads a `tokenizer.json`, and the chat template beside it.
    pub fn load(path: &Path, tokenizer_config: Option<&Path>) -> tokenizers::Result<Self> {
        let template = Template::load(path.parent().unwrap_or(path), tokenizer_config);
        Ok(Self { tokenizer: Arc::new(Tokenizer::load(path)?), template })
    }

    /// The tokens, and for a chat the shape of its answer. A text with far more than `most` is refused unread.
    pub(super) fn ids(
        &self,
        prompt: Prompt,
        field: &'static str,
        most: Option<usize>,
    ) -> Result<(Vec<u32>, Option<Shape>), Error> {
        if let Prompt::Tokens(ids) = prompt {
            return Ok((ids, None));
        }
        let (text, shape) = self.text(prompt, field)?;
        let encode = |text| self.tokenizer.encode(text, shape.is_none()).map_err(|error| untokenizable(field, error));
        if let Some(most) = most
            && let Some(start) = start_of_huge(&text, most)
            && encode(start)?.len() > 2 * most
        {
            let problem =
                format!("must have at most {most} tokens. Given: more than {}, in {} bytes", 2 * most, text.len());
            return Err(Error::invalid(field, problem));
        }
        Ok((encode(&text)?, shape))
    }

    pub(super) fn spans(&self, prompt: Prompt, field: &'static str) -> Result<Tokenized, Error> {
        let (text, shape) = self.text(prompt, field)?;
        let spans = self.tokenizer.spans(&text, shape.is_none()).map_err(|error| untokenizable(field, error))?;
        Ok(Tokenized { text, spans })
    }

    /// A text with no shape needs the tokenizer's special tokens. A template writes its own.
    fn text(&self, prompt: Prompt, field: &'static str) -> Result<(String, Option<Shape>), Error> {
        match prompt {
            Prompt::Text(text) => Ok((text, None)),
            Prompt::Chat(conversation) => {
                let rendered = self.template.render(conversation, |name| self.tokenizer.is_added(name));
                rendered.map(|(text, shape)| (text, Some(shape))).map_err(Error::Template)
            }
            Prompt::Tokens(_) => Err(Error::invalid(field, "must be text")),
        }
    }
}

/// Enough of a text to show that it has twice too many tokens, if that is at most half of it.
fn start_of_huge(text: &str, most: usize) -> Option<&str> {
    let length = (16 * most).max(64 << 10);
    (length..=text.len() / 2).find_map(|end| text.get(..end))
}

fn untokenizable(field: &'static str, error: tokenizers::Error) -> Error {
    Error::invalid(field, format!("cannot be tokenized: {error}"))
}
