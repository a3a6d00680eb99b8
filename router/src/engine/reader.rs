//! Turns prompts into tokens. All of it is slow on a long text, and runs off the I/O threads.

use std::{path::Path, sync::Arc};

use super::{Error, Prompt};
use crate::{
    chat::Template,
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
    pub fn load(path: &Path) -> tokenizers::Result<Self> {
        let template = Template::load(path.parent().unwrap_or(path));
        Ok(Self { tokenizer: Arc::new(Tokenizer::load(path)?), template })
    }

    pub(super) fn ids(&self, prompt: Prompt, field: &'static str) -> Result<Vec<u32>, Error> {
        if let Prompt::Tokens(ids) = prompt {
            return Ok(ids);
        }
        let (text, add_special_tokens) = self.text(prompt, field)?;
        self.tokenizer.encode(&text, add_special_tokens).map_err(|error| untokenizable(field, error))
    }

    pub(super) fn spans(&self, prompt: Prompt, field: &'static str) -> Result<Tokenized, Error> {
        let (text, add_special_tokens) = self.text(prompt, field)?;
        let spans = self.tokenizer.spans(&text, add_special_tokens).map_err(|error| untokenizable(field, error))?;
        Ok(Tokenized { text, spans })
    }

    /// The text, and whether it needs the tokenizer's special tokens. A template writes its own.
    fn text(&self, prompt: Prompt, field: &'static str) -> Result<(String, bool), Error> {
        match prompt {
            Prompt::Text(text) => Ok((text, true)),
            Prompt::Chat(conversation) => Ok((self.template.render(conversation).map_err(Error::Template)?, false)),
            Prompt::Tokens(_) => Err(Error::invalid(field, "must be text")),
        }
    }
}

fn untokenizable(field: &'static str, error: tokenizers::Error) -> Error {
    Error::invalid(field, format!("cannot be tokenized: {error}"))
}
