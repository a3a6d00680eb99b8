//! The one request that every API translates to, and its checks.

use text_gen_proto::{self as proto, SamplingDefaults};

use super::{
    EncodeOptions, Error, Sampling,
    checks::{require, strings, token_ids, within},
};
use crate::{
    chat::{Conversation, Piece},
    grammar::Grammar,
    limits::Limits,
    text::StopMode,
};

// Each sequence of a request gets its own copy of these.
const MAX_STOP_BYTES: usize = 4096;
const MAX_SALT_BYTES: usize = 1024;

/// What differs between the APIs.
#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    /// Its names for fields, so that an error speaks of what the client sent.
    pub prompt: &'static str,
    pub truncate: &'static str,
    pub max_new_tokens: &'static str,
    pub min_new_tokens: &'static str,
    pub stop: &'static str,
    pub top_n: &'static str,
    pub num_samples: &'static str,
    pub grammar: &'static str,
    /// The caps that hold where no flag sets one.
    pub default_max_num_samples: u32,
    pub default_max_stops: u32,
    pub default_max_top_n: u32,
    /// A `max_new_tokens` above this means "as many as fit". A smaller one has to fit.
    pub assured_new_tokens: u64,
    /// Whether `max_new_tokens` may be 0 if the reply shows the prompt.
    pub allows_empty_output: bool,
    /// Whether the model's generation config gives the defaults for sampling.
    pub takes_model_defaults: bool,
    /// Whether logprobs are the model's own, and not those that the token was drawn with.
    pub raw_logprobs: bool,
    /// Whether `![](URL)` in a plain prompt is an image, if the model takes any.
    pub markdown_images: bool,
}

#[derive(Debug)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
    /// What a text becomes once images have been found in it.
    Pieces(Vec<Piece>),
}

/// How many tokens to keep of a prompt. They are its last ones, after any BOS.
#[derive(Debug, Clone, Copy)]
pub enum Truncate {
    /// Has to be within the limit on a prompt.
    To(i64),
    /// Fewer, if the output would not fit otherwise.
    AtMost(u64),
}

/// Numbers are as wide as clients can write them, so that one out of range is refused with its limit.
#[derive(Debug)]
pub struct Request {
    pub dialect: Dialect,
    pub prompts: Vec<Prompt>,
    /// Either may name an adapter.
    pub model: Option<String>,
    pub adapter_id: Option<String>,
    /// Unset: to a plain text, and not to a chat.
    pub add_special_tokens: Option<bool>,
    pub truncate: Option<Truncate>,
    pub cache_salt: Option<String>,
    /// How many sequences to generate from each prompt. Unset: one.
    pub num_samples: Option<i64>,
    /// Unset: all the room that is left.
    pub max_new_tokens: Option<i64>,
    /// Caps the prompt and its output together.
    pub max_length: Option<i64>,
    pub ignore_eos: bool,
    pub stop: Vec<String>,
    pub stop_mode: StopMode,
    pub stop_token_ids: Vec<u32>,
    pub skip_special_tokens: bool,
    /// Whether the reply repeats the prompt.
    pub echo: bool,
    /// What else the reply keeps of the request until it is written.
    pub kept_bytes: usize,
    pub score_prompt: bool,
    /// As `sampling.top_n`, for `prompt_logprobs`.
    pub prompt_top_n: Option<i64>,
    pub grammar: Option<Grammar>,
    pub sampling: Sampling,
}

impl Prompt {
    /// About how many bytes it holds.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(ids) => ids.capacity() * size_of::<u32>(),
            Self::Chat(conversation) => conversation.size(),
            Self::Pieces(pieces) => pieces.iter().map(Piece::size).sum(),
        }
    }
}

impl Dialect {
    pub fn max_num_samples(&self, limits: &Limits) -> u32 {
        limits.flags.max_best_of.unwrap_or(self.default_max_num_samples)
    }

    pub fn max_stops(&self, limits: &Limits) -> u32 {
        limits.flags.max_stop_sequences.unwrap_or(self.default_max_stops)
    }

    pub(super) fn check_prompt(&self, tokens: &[u32], limits: &Limits, vocab_size: u32) -> Result<(), Error> {
        let (length, limit) = (tokens.len(), limits.max_input_tokens);
        let problem = if length == 0 {
            "must have at least one token".to_owned()
        } else if length > limit as usize {
            let problem = format!("must have at most {limit} tokens. Given: {length}");
            return Err(Error::context_length(self.prompt, problem, length, limit as usize));
        } else if let Some(id) = tokens.iter().find(|&&id| id >= vocab_size) {
            format!("must have only token ids below {vocab_size}, the size of the model's vocabulary. Given: {id}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(self.prompt, problem))
    }
}

impl Request {
    /// One sequence for each prompt, with nothing else set.
    pub fn new(dialect: Dialect, prompts: Vec<Prompt>, stop_mode: StopMode) -> Self {
        Self {
            dialect,
            prompts,
            model: None,
            adapter_id: None,
            add_special_tokens: None,
            truncate: None,
            cache_salt: None,
            num_samples: None,
            max_new_tokens: None,
            max_length: None,
            ignore_eos: false,
            stop: Vec::new(),
            stop_mode,
            stop_token_ids: Vec::new(),
            skip_special_tokens: true,
            echo: false,
            kept_bytes: 0,
            score_prompt: false,
            prompt_top_n: None,
            grammar: None,
            sampling: Sampling::default(),
        }
    }

    pub(super) fn encode_options(&self) -> EncodeOptions {
        let Dialect { prompt: field, markdown_images, .. } = self.dialect;
        EncodeOptions { field, add_special_tokens: self.add_special_tokens, markdown_images }
    }

    /// About how many bytes it holds until it is tokenized, once `check` has passed.
    pub(super) fn size(&self) -> usize {
        let prompts: usize = self.prompts.iter().map(Prompt::size).sum();
        let ids = self.stop_token_ids.capacity() + self.sampling.allowed_token_ids.as_ref().map_or(0, Vec::capacity);
        // The reply's writer has a copy of what it repeats.
        let copies = prompts * usize::from(self.echo) + self.kept_bytes;
        prompts + copies + ids * size_of::<u32>() + self.grammar.as_ref().map_or(0, Grammar::size)
    }

    /// How many sequences each prompt gets. Together they must fit an idle server.
    pub(super) fn check_num_samples(&self, limits: &Limits) -> Result<usize, Error> {
        let (dialect, prompts, permits) = (self.dialect, self.prompts.len(), limits.flags.max_concurrent_requests);
        let num_samples =
            within(dialect.num_samples, self.num_samples, 1, dialect.max_num_samples(limits))?.unwrap_or(1) as usize;
        let most = limits.flags.max_client_batch_size as usize;
        if !(1..=most).contains(&prompts) {
            let problem = format!("must hold from 1 to {most} prompts. Given: {prompts}");
            return Err(Error::invalid(dialect.prompt, problem));
        }
        if prompts * num_samples > permits as usize {
            let field = if num_samples > 1 { dialect.num_samples } else { dialect.prompt };
            let problem =
                format!("makes {} sequences, but --max-concurrent-requests is {permits}", prompts * num_samples);
            return Err(Error::invalid(field, problem));
        }
        Ok(num_samples)
    }

    /// Checks all that can be checked without tokenizing, and returns the sampling for the shards, but for its seed
    /// and its bad words.
    pub(super) fn check(&self, limits: &Limits, vocab_size: u32) -> Result<proto::Sampling, Error> {
        let dialect = self.dialect;
        if self.prompts.iter().any(|prompt| matches!(prompt, Prompt::Text(text) if text.is_empty())) {
            return Err(Error::invalid(dialect.prompt, "cannot be empty"));
        }
        let least = i64::from(!(dialect.allows_empty_output && (self.echo || self.score_prompt)));
        require(dialect.max_new_tokens, self.max_new_tokens, &format!("at least {least}"), |count| count >= least)?;
        if let Some(Truncate::To(keep)) = self.truncate {
            within(dialect.truncate, Some(keep), 1, limits.max_input_tokens)?;
        }
        let (salt, rule) =
            (self.cache_salt.as_ref().map(String::len), format!("from 1 to {MAX_SALT_BYTES} bytes long"));
        require("cache_salt", salt, &rule, |bytes| (1..=MAX_SALT_BYTES).contains(&bytes))?;
        strings(dialect.stop, &self.stop, dialect.max_stops(limits) as usize, MAX_STOP_BYTES)?;
        let stop_token_ids = token_ids("stop_token_ids", &self.stop_token_ids, vocab_size)?;
        let max_top_n = limits.flags.max_top_n_tokens.unwrap_or(dialect.default_max_top_n);
        let top_n = within(dialect.top_n, self.sampling.top_n, 0, max_top_n)?;
        // The likeliest token tells whether the prompt's own has the first rank.
        let prompt_top_n = within("prompt_logprobs", self.prompt_top_n, 0, max_top_n)?.map(|count| count.max(1));
        let top_n = top_n.max(prompt_top_n).unwrap_or(0).min(vocab_size);
        let most = self.max_new_tokens.unwrap_or(i64::MAX).min(limits.max_total_tokens.into()) as u32;
        let min_new_tokens = within(dialect.min_new_tokens, self.sampling.min_new_tokens, 0, most)?.unwrap_or(0);
        self.check_constraint(limits, min_new_tokens)?;
        let (gamma, delta) = (limits.flags.watermark_gamma, limits.flags.watermark_delta);
        let watermark = self.sampling.watermark.then_some(proto::Watermark { gamma, delta });
        let defaults =
            if dialect.takes_model_defaults { &limits.sampling_defaults } else { &SamplingDefaults::default() };
        let (sampling, raw_logprobs) = (self.sampling.check(defaults, vocab_size)?, dialect.raw_logprobs);
        // A grammar decides the end by itself.
        let takes_default = self.sampling.min_new_tokens.is_none() && self.constraint().is_none();
        let min_new_tokens = if takes_default { defaults.min_new_tokens() } else { min_new_tokens };
        Ok(proto::Sampling { top_n, min_new_tokens, watermark, stop_token_ids, raw_logprobs, ..sampling })
    }

    /// How many tokens are kept of a longer prompt, once `check` has passed.
    pub(super) fn kept_tokens(&self, limits: &Limits) -> Option<usize> {
        let output = self.max_new_tokens.map_or(1, i64::unsigned_abs).min(self.dialect.assured_new_tokens);
        let room = u64::from(limits.max_total_tokens).saturating_sub(output).clamp(1, limits.max_input_tokens.into());
        self.truncate.map(|truncate| match truncate {
            Truncate::To(keep) => keep as usize,
            Truncate::AtMost(keep) => keep.min(room) as usize,
        })
    }

    /// How many tokens may follow a prompt that `check_prompt` has passed.
    pub(super) fn room_after(&self, prompt_length: usize, limits: &Limits) -> Result<usize, Error> {
        let (dialect, total) = (self.dialect, limits.max_total_tokens);
        let (asked, room) = (self.max_new_tokens.map(i64::unsigned_abs), u64::from(total) - prompt_length as u64);
        if let Some(asked) = asked.filter(|&asked| asked.min(dialect.assured_new_tokens) > room) {
            let problem = format!(
                "must be at most {room}: `{}` has {prompt_length} tokens, and together they must be at most {total}. \
                 Given: {asked}",
                dialect.prompt
            );
            return Err(match u64::from(total).saturating_sub(asked.min(dialect.assured_new_tokens)) {
                0 => Error::invalid(dialect.max_new_tokens, problem),
                most => Error::context_length(dialect.max_new_tokens, problem, prompt_length, most as usize),
            });
        }
        let rule = format!("more than the prompt's {prompt_length} tokens");
        let length = require("max_length", self.max_length, &rule, |length| length > prompt_length as i64)?;
        let under_length = length.map_or(usize::MAX, |length| length as usize - prompt_length);
        Ok((asked.unwrap_or(room).min(room) as usize).min(under_length))
    }

    /// The field that constrains the output, if any does.
    pub(super) fn constraint(&self) -> Option<&'static str> {
        let chat = if let Some(Prompt::Chat(chat)) = self.prompts.first() { Some(chat) } else { None };
        let tools = chat.and_then(|chat| chat.tool_config.as_ref());
        let budget = chat.and_then(|chat| chat.reasoning.budget).map(|_| "thinking budget");
        match (tools, &self.grammar) {
            // A tool that is not strict cannot be what fails.
            (Some(config), Some(_)) if config.tools.callable.iter().all(|tool| !tool.strict) => {
                Some(self.dialect.grammar)
            }
            (Some(_), _) => Some("tools"),
            (None, Some(_)) => Some(self.dialect.grammar),
            (None, None) => budget,
        }
    }

    fn check_constraint(&self, limits: &Limits, min_new_tokens: u32) -> Result<(), Error> {
        let Some(field) = self.constraint() else { return Ok(()) };
        if !limits.flags.grammar_support {
            return Err(Error::invalid(field, "is not supported: the server runs with --disable-grammar-support"));
        }
        if self.sampling.allowed_token_ids.is_some() {
            return Err(Error::invalid(
                "allowed_token_ids",
                format!("cannot go with `{field}`, which decides the tokens"),
            ));
        }
        match [("ignore_eos", self.ignore_eos), (self.dialect.min_new_tokens, min_new_tokens > 0)]
            .iter()
            .find(|(_, is_on)| *is_on)
        {
            Some((other, _)) => Err(Error::invalid(other, format!("cannot go with `{field}`, which decides the end"))),
            None => Ok(()),
        }
    }
}
