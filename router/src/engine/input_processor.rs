//! Turns prompts into tokens. All of it is slow on a long text, and runs off the I/O threads.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use text_gen_proto::ImageSupport;

use super::{
    Error, Prompt, check_fits,
    images::{Expansion, ImageTokens, Placement},
    memory::MAX_REQUEST_BYTES,
};
use crate::{
    chat::{Rendered, Template, answer::OutputFormat, eos_tokens},
    memory_limit::Use,
    shards::span_of,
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
    /// Set once the shards have said that the model takes images.
    images: OnceLock<Result<ImageTokens, String>>,
}

/// How to read the prompts of one request.
#[derive(Clone, Copy)]
pub struct EncodeOptions {
    /// Names them in errors.
    pub field: &'static str,
    /// Unset: only to a plain text, since a template writes its own.
    pub add_special_tokens: Option<bool>,
    /// As in `Dialect`.
    pub markdown_images: bool,
}

/// A prompt as the scheduler gets it.
pub(super) struct Encoded {
    pub ids: Vec<u32>,
    /// In the order of their positions.
    pub images: Vec<Placement>,
    pub was_truncated: bool,
}

/// A prompt that is ready for the tokenizer.
struct Written<'a> {
    text: String,
    /// Set if these were escaped in the text.
    escaped: Option<&'a ControlTokens>,
    /// The shape of a chat's answer.
    format: Option<OutputFormat>,
    /// The indices of its images, in the order in which it has them.
    images: Vec<usize>,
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
        Ok(Self { tokenizer, template, end_ids, control, chat_bos, images: OnceLock::new() })
    }

    pub(super) fn learn_images(&self, support: &ImageSupport) {
        self.images
            .get_or_init(|| ImageTokens::new(support, &self.tokenizer, &self.control).map_err(|why| why.to_string()));
    }

    /// The tokens, and for a chat the shape of its answer. A text with far more than `most` is read only in part.
    pub(super) fn ids(
        &self,
        prompt: Prompt,
        expansions: &[Arc<Expansion>],
        options: EncodeOptions,
        most: Option<usize>,
    ) -> Result<(Encoded, Option<OutputFormat>), Error> {
        if let Prompt::Tokens(ids) = prompt {
            return Ok((Encoded { ids, images: Vec::new(), was_truncated: false }, None));
        }
        let written = self.write(prompt, expansions, options.field)?;
        let most = most.unwrap_or(usize::MAX);
        let enough = most.saturating_mul(2);
        check_fits(Use::Tokenizing, encoding_bytes(written.text.len(), enough))?;
        let ids = self.tokenizer.ids(written.input(options), enough);
        let too_long = || {
            let problem = format!("must have at most {most} tokens. Given: more than {enough}");
            Error::context_length(options.field, problem, enough, most)
        };
        let ids = ids.map_err(|error| untokenizable(options.field, error))?.ok_or_else(too_long)?;
        let mut images = Vec::new();
        if !expansions.is_empty() {
            let rows = written.images.iter().map(|&index| (index, expansions[index].rows));
            let problem = "has an image, and the tokenizer does not give it the tokens that the model's processor does";
            images =
                self.image_tokens(options.field)?.place(&ids, rows).ok_or(Error::invalid(options.field, problem))?;
        }
        Ok((Encoded { ids, images, was_truncated: false }, written.format))
    }

    /// Drops the earliest tokens until `keep` are left. A model needs its BOS, so that stays. An image that would be
    /// cut is dropped whole.
    pub(super) fn truncate(&self, Encoded { ids, images, was_truncated }: &mut Encoded, keep: usize) {
        if ids.len() <= keep {
            return;
        }
        let openings = [&self.tokenizer.affixes.before[..], self.chat_bos.as_slice()];
        let kept = openings.iter().filter(|opening| ids.starts_with(opening)).map(|opening| opening.len()).max();
        let kept = kept.unwrap_or(0).min(keep);
        let least = kept + ids.len() - keep;
        let dropped = images.drain(..images.partition_point(|image| image.positions[0] < least));
        let end = dropped.map(|image| span_of(&image.positions).end).fold(least, usize::max);
        images.iter_mut().flat_map(|image| &mut image.positions).for_each(|position| *position -= end - kept);
        ids.drain(kept..end);
        ids.shrink_to_fit();
        *was_truncated = true;
    }

    pub fn spans(
        &self,
        prompt: Prompt,
        expansions: &[Arc<Expansion>],
        options: EncodeOptions,
    ) -> Result<Tokenized, Error> {
        let written = self.write(prompt, expansions, options.field)?;
        check_fits(Use::Tokenizing, encoding_bytes(written.text.len(), MAX_SHOWN_TOKENS))?;
        let spans = self.tokenizer.spans(written.input(options), MAX_SHOWN_TOKENS);
        let too_long =
            || Error::invalid(options.field, format!("must have at most {MAX_SHOWN_TOKENS} tokens. Send it in parts"));
        let mut spans = spans.map_err(|error| untokenizable(options.field, error))?.ok_or_else(too_long)?;
        if written.escaped.is_none() {
            return Ok(Tokenized { text: written.text, spans });
        }
        let (text, moved) = text::unescape(&written.text);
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

    /// `expansions` has one for each of the prompt's images.
    fn write(&self, prompt: Prompt, expansions: &[Arc<Expansion>], field: &'static str) -> Result<Written<'_>, Error> {
        let tokens = (!expansions.is_empty()).then(|| self.image_tokens(field)).transpose()?;
        let mut written = match (prompt, tokens) {
            (Prompt::Text(text), _) => Written { text, escaped: None, format: None, images: Vec::new() },
            (Prompt::Pieces(pieces), Some(tokens)) => {
                let (text, images) = tokens.join(pieces);
                Written { text, escaped: Some(&tokens.in_text), format: None, images }
            }
            (Prompt::Chat(chat), _) => {
                check_fits(Use::Tokenizing, CHAT_COPIES * chat.size())?;
                let known = self.images.get().and_then(|tokens| tokens.as_ref().ok());
                let control = known.map_or(&self.control, |tokens| &tokens.in_chat);
                let rendered = self.template.render_escaped(*chat, control, tokens.map(|tokens| &tokens.spelling));
                let Rendered { text, format, images } = rendered.map_err(Error::Template)?;
                Written { text, escaped: Some(control), format: Some(format), images }
            }
            _ => return Err(Error::invalid(field, "must be text")),
        };
        if let Some(tokens) = tokens {
            written.text = tokens.expand(&written.text, written.images.iter().map(|&index| &*expansions[index]));
        }
        Ok(written)
    }

    fn image_tokens(&self, field: &'static str) -> Result<&ImageTokens, Error> {
        let tokens = self.images.get().expect("images are read only for a model that takes them");
        tokens.as_ref().map_err(|why| Error::invalid(field, format!("has an image, and {why}")))
    }
}

impl Written<'_> {
    fn input(&self, options: EncodeOptions) -> Input<'_> {
        let add_special_tokens = options.add_special_tokens.unwrap_or(self.format.is_none());
        Input { text: &self.text, escaped: self.escaped, add_special_tokens }
    }
}

fn untokenizable(field: &'static str, error: tokenizers::Error) -> Error {
    Error::invalid(field, format!("cannot be tokenized: {error}"))
}
