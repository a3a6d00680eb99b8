//! Turns prompts into tokens. All of it is slow on a long text, and runs off the I/O threads.

use std::{path::Path, sync::Arc};

use super::{Error, Prompt, check_fits, memory::MAX_REQUEST_BYTES};
use crate::{
    chat::{Template, answer::OutputFormat, eos_tokens},
    memory_limit::Use,
    text::{self, ControlTokens, Input, Span, Tokenizer, encoding_bytes},
};

/// Half of what one reply may hold. The rest is for the text.
const MAX_SHOWN_TOKENS: usize = MAX_REQUEST_BYTES / 2 / size_of::<Span>();
/// A chat is escaped in two ways, and then converted for the template and rendered.
const CHAT_COPIES: usize = 8;

pub struct InputProcessor {
    pub tokenizer: Arc<Tokenizer>,
    pub template: Template,
    /// The tokenizer's `eos_token`. The model's configs may name others.
    pub end_ids: Vec<u32>,
    control: ControlTokens,
    /// The BOS that the chat template writes.
    chat_bos: Option<u32>,
}

/// How to read the prompts of one request.
#[derive(Clone, Copy)]
pub struct EncodeOptions {
    /// Names them in errors.
    pub field: &'static str,
    /// Unset: only to a plain text, since a template writes its own.
    pub add_special_tokens: Option<bool>,
}

/// A text as the model would get it.
pub struct Tokenized {
    pub text: String,
    pub spans: Vec<Span>,
}

impl InputProcessor {
    /// Loads a `tokenizer.json`, and the chat template beside it.
    pub fn load(path: &Path, tokenizer_config: Option<&Path>) -> tokenizers::Result<Self> {
        let folder = path.parent().unwrap_or(path);
        let tokenizer = Arc::new(Tokenizer::load(path)?);
        let added: Vec<_> = tokenizer.added().map(|(name, _)| name).collect();
        let template = Template::load(folder, tokenizer_config, &added);
        let (control, others): (Vec<_>, Vec<_>) =
            tokenizer.added().partition(|(name, is_special)| *is_special || template.is_markup(name));
        let tags: Vec<_> = others.into_iter().map(|(name, _)| name).chain(template.tags()).collect();
        let control = ControlTokens::new(control.into_iter().map(|(name, _)| name.to_owned()).collect(), &tags)?;
        let chat_bos = template.bos_token().and_then(|name| tokenizer.special_id(name));
        let end_ids = eos_tokens(folder, tokenizer_config).iter().filter_map(|name| tokenizer.id(name)).collect();
        Ok(Self { tokenizer, template, end_ids, control, chat_bos })
    }

    /// The tokens, and for a chat the shape of its answer. A text with far more than `most` is read only in part.
    pub(super) fn ids(
        &self,
        prompt: Prompt,
        options: EncodeOptions,
        most: Option<usize>,
    ) -> Result<(Vec<u32>, Option<OutputFormat>), Error> {
        if let Prompt::Tokens(ids) = prompt {
            return Ok((ids, None));
        }
        let (text, format) = self.text(prompt, options.field)?;
        let most = most.unwrap_or(usize::MAX);
        let enough = most.saturating_mul(2);
        check_fits(Use::Tokenizing, encoding_bytes(text.len(), enough))?;
        let ids = self.tokenizer.ids(self.input(&text, format.is_some(), options), enough);
        let too_long = || {
            let problem = format!("must have at most {most} tokens. Given: more than {enough}");
            Error::context_length(options.field, problem, enough, most)
        };
        Ok((ids.map_err(|error| untokenizable(options.field, error))?.ok_or_else(too_long)?, format))
    }

    /// Drops the earliest tokens until `keep` are left. A model needs its BOS, so that stays.
    pub(super) fn truncate(&self, ids: &mut Vec<u32>, keep: usize) {
        let openings = [&self.tokenizer.affixes.before[..], self.chat_bos.as_slice()];
        let kept = openings.iter().filter(|opening| ids.starts_with(opening)).map(|opening| opening.len()).max();
        let (kept, excess) = (kept.unwrap_or(0).min(keep), ids.len().saturating_sub(keep));
        ids.drain(kept..kept + excess);
        ids.shrink_to_fit();
    }

    pub fn spans(&self, prompt: Prompt, options: EncodeOptions) -> Result<Tokenized, Error> {
        let (text, format) = self.text(prompt, options.field)?;
        check_fits(Use::Tokenizing, encoding_bytes(text.len(), MAX_SHOWN_TOKENS))?;
        let spans = self.tokenizer.spans(self.input(&text, format.is_some(), options), MAX_SHOWN_TOKENS);
        let too_long =
            || Error::invalid(options.field, format!("must have at most {MAX_SHOWN_TOKENS} tokens. Send it in parts"));
        let mut spans = spans.map_err(|error| untokenizable(options.field, error))?.ok_or_else(too_long)?;
        if format.is_none() {
            return Ok(Tokenized { text, spans });
        }
        let (text, moved) = text::unescape(&text);
        spans.iter_mut().for_each(|span| (span.start, span.end) = (moved(span.start), moved(span.end)));
        Ok(Tokenized { text, spans })
    }

    /// The ways in which a model may write a word: at the start of a line, and after a space.
    pub(super) fn spellings(&self, word: &str, field: &'static str) -> Result<Vec<Vec<u32>>, Error> {
        let word = word.trim_start();
        let encode = |text: &str| self.tokenizer.encode(text, false).map_err(|error| untokenizable(field, error));
        let mut spellings = vec![encode(word)?, encode(&format!(" {word}"))?];
        spellings.retain(|ids| !ids.is_empty());
        spellings.dedup();
        Ok(spellings)
    }

    /// A chat's text is escaped, and comes with a shape.
    fn text(&self, prompt: Prompt, field: &'static str) -> Result<(String, Option<OutputFormat>), Error> {
        match prompt {
            Prompt::Text(text) => Ok((text, None)),
            Prompt::Chat(conversation) => {
                check_fits(Use::Tokenizing, CHAT_COPIES * conversation.size())?;
                let rendered = self.template.render_escaped(*conversation, &self.control);
                rendered.map(|(text, format)| (text, Some(format))).map_err(Error::Template)
            }
            Prompt::Tokens(_) => Err(Error::invalid(field, "must be text")),
        }
    }

    fn input<'a>(&'a self, text: &'a str, is_chat: bool, options: EncodeOptions) -> Input<'a> {
        let add_special_tokens = options.add_special_tokens.unwrap_or(!is_chat);
        Input { text, escaped: is_chat.then_some(&self.control), add_special_tokens }
    }
}

fn untokenizable(field: &'static str, error: tokenizers::Error) -> Error {
    Error::invalid(field, format!("cannot be tokenized: {error}"))
}
