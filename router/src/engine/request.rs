//! The one request that every API translates to, and its checks.

use std::fmt::Debug;

use text_gen_proto as proto;

use super::Error;
use crate::{chat::Conversation, grammar::Grammar, limits::Limits, text::StopMode};

// Each sequence of a request gets its own copy of these.
const MAX_STOP_BYTES: usize = 4096;
const MAX_BIASES: usize = 16_384;

/// What differs between the APIs.
#[derive(Debug)]
pub struct Dialect {
    /// Its names for fields, so that an error speaks of what the client sent.
    pub prompt: &'static str,
    pub max_new_tokens: &'static str,
    pub min_new_tokens: &'static str,
    pub top_n: &'static str,
    pub copies: &'static str,
    pub grammar: &'static str,
    /// The caps that hold where no flag sets one.
    pub default_max_copies: u32,
    pub default_max_stops: u32,
    pub default_max_top_n: u32,
    pub stop_mode: StopMode,
    /// A `max_new_tokens` above this means "as many as fit". A smaller one has to fit.
    pub assured_new_tokens: u64,
}

#[derive(Debug)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

/// Numbers are as wide as clients can write them, so that one out of range is refused with its limit.
#[derive(Debug)]
pub struct Request {
    pub dialect: &'static Dialect,
    pub prompts: Vec<Prompt>,
    /// How many sequences to generate from each prompt. Unset: one.
    pub copies: Option<i64>,
    /// Keeps only this many tokens, from the end of the prompt.
    pub truncate: Option<i64>,
    /// Unset: all the room that is left.
    pub max_new_tokens: Option<i64>,
    /// Caps the prompt and its output together.
    pub max_length: Option<i64>,
    pub ignore_eos: bool,
    pub stop: Vec<String>,
    pub score_prompt: bool,
    pub grammar: Option<Grammar>,
    pub sampling: Sampling,
}

/// An unset field is off, but for the temperature, which is 1, and the seed, which is drawn.
#[derive(Debug, Default)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub logit_bias: Vec<(u32, f64)>,
    pub min_new_tokens: Option<i64>,
    pub seed: Option<u64>,
    pub top_n: Option<i64>,
    pub watermark: bool,
}

impl Prompt {
    /// About how many bytes there are to tokenize.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(_) => 0,
            Self::Chat(conversation) => conversation.size(),
        }
    }
}

impl Dialect {
    pub fn max_copies(&self, limits: &Limits) -> u32 {
        limits.flags.max_best_of.unwrap_or(self.default_max_copies)
    }

    pub fn max_stops(&self, limits: &Limits) -> u32 {
        limits.flags.max_stop_sequences.unwrap_or(self.default_max_stops)
    }

    /// Applies `truncate`, and checks what is left.
    pub(super) fn fit_prompt(
        &self,
        tokens: &mut Vec<u32>,
        truncate: Option<i64>,
        limits: &Limits,
        vocab_size: u32,
    ) -> Result<(), Error> {
        if let Some(keep) = truncate {
            tokens.drain(..tokens.len().saturating_sub(keep as usize));
        }
        let (length, limit) = (tokens.len(), limits.max_input_tokens);
        let problem = if length == 0 {
            "must have at least one token".to_owned()
        } else if length > limit as usize {
            format!("must have at most {limit} tokens. Given: {length}")
        } else if let Some(id) = tokens.iter().find(|&&id| id >= vocab_size) {
            format!("must have only token ids below {vocab_size}, the size of the model's vocabulary. Given: {id}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(self.prompt, problem))
    }

    /// How many tokens may follow a prompt that `fit_prompt` has passed.
    pub(super) fn fit_output(&self, asked: Option<i64>, prompt_length: usize, limits: &Limits) -> Result<usize, Error> {
        let total = limits.max_total_tokens;
        let room = u64::from(total) - prompt_length as u64;
        match asked.map(i64::unsigned_abs) {
            Some(asked) if asked.min(self.assured_new_tokens) > room => Err(Error::invalid(
                self.max_new_tokens,
                format!(
                    "must be at most {room}: `{}` has {prompt_length} tokens, and together they must be at most \
                     {total}. Given: {asked}",
                    self.prompt
                ),
            )),
            asked => Ok(asked.unwrap_or(room).min(room) as usize),
        }
    }
}

impl Request {
    /// How many sequences each prompt gets. Together they must fit an idle server, or no retry would help.
    pub(super) fn count_copies(&self, limits: &Limits) -> Result<usize, Error> {
        let (dialect, prompts, places) = (self.dialect, self.prompts.len(), limits.flags.max_concurrent_requests);
        let copies = within(dialect.copies, self.copies, 1, dialect.max_copies(limits))?.unwrap_or(1) as usize;
        let most = limits.flags.max_client_batch_size as usize;
        if !(1..=most).contains(&prompts) {
            let problem = format!("must hold from 1 to {most} prompts. Given: {prompts}");
            return Err(Error::invalid(dialect.prompt, problem));
        }
        if prompts * copies > places as usize {
            let field = if copies > 1 { dialect.copies } else { dialect.prompt };
            let problem = format!("makes {} sequences, but --max-concurrent-requests is {places}", prompts * copies);
            return Err(Error::invalid(field, problem));
        }
        Ok(copies)
    }

    /// Checks all that can be checked without tokenizing, and returns the sampling for the shards, but for its seed.
    pub(super) fn check(&self, limits: &Limits, vocab_size: u32) -> Result<proto::Sampling, Error> {
        let dialect = self.dialect;
        if self.prompts.iter().any(|prompt| matches!(prompt, Prompt::Text(text) if text.is_empty())) {
            return Err(Error::invalid(dialect.prompt, "cannot be empty"));
        }
        require(dialect.max_new_tokens, self.max_new_tokens, "at least 1", |count| count >= 1)?;
        within("truncate", self.truncate, 1, limits.max_input_tokens)?;
        let (stops, max_stops) = (self.stop.len(), dialect.max_stops(limits));
        if stops > max_stops as usize {
            return Err(Error::invalid("stop", format!("must have at most {max_stops} strings. Given: {stops}")));
        }
        if self.stop.iter().any(String::is_empty) {
            return Err(Error::invalid("stop", "cannot hold an empty string"));
        }
        let longest = self.stop.iter().map(String::len).max();
        require("stop", longest, &format!("strings of at most {MAX_STOP_BYTES} bytes"), |bytes| {
            bytes <= MAX_STOP_BYTES
        })?;
        let biases = Some(self.sampling.logit_bias.len());
        require("logit_bias", biases, &format!("for at most {MAX_BIASES} tokens"), |count| count <= MAX_BIASES)?;
        let max_top_n = limits.flags.max_top_n_tokens.unwrap_or(dialect.default_max_top_n);
        let top_n = within(dialect.top_n, self.sampling.top_n, 0, max_top_n)?.unwrap_or(0).min(vocab_size);
        let most = self.max_new_tokens.unwrap_or(i64::MAX).min(limits.max_total_tokens.into()) as u32;
        let min_new_tokens = within(dialect.min_new_tokens, self.sampling.min_new_tokens, 0, most)?.unwrap_or(0);
        self.check_constraint(limits, min_new_tokens)?;
        let (gamma, delta) = (limits.flags.watermark_gamma, limits.flags.watermark_delta);
        let watermark = self.sampling.watermark.then_some(proto::Watermark { gamma, delta });
        Ok(proto::Sampling { top_n, min_new_tokens, watermark, ..self.sampling.check(vocab_size)? })
    }

    /// How many tokens may follow a prompt under `max_length`.
    pub(super) fn room_after(&self, prompt_length: usize) -> Result<usize, Error> {
        let rule = format!("more than the prompt's {prompt_length} tokens");
        let length = require("max_length", self.max_length, &rule, |length| length > prompt_length as i64)?;
        Ok(length.map_or(usize::MAX, |length| length as usize - prompt_length))
    }

    /// The field that constrains the output, if any does.
    pub(super) fn constraint(&self) -> Option<&'static str> {
        let has_tools = matches!(self.prompts.first(), Some(Prompt::Chat(chat)) if chat.offer.is_some());
        if has_tools { Some("tools") } else { self.grammar.as_ref().map(|_| self.dialect.grammar) }
    }

    fn check_constraint(&self, limits: &Limits, min_new_tokens: u32) -> Result<(), Error> {
        let Some(field) = self.constraint() else { return Ok(()) };
        if !limits.flags.grammar_support {
            return Err(Error::invalid(field, "is not supported: the server runs with --disable-grammar-support"));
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

impl Sampling {
    fn check(&self, vocab_size: u32) -> Result<proto::Sampling, Error> {
        let share = |field, value| real(field, value, 1.0, "above 0 and at most 1", |p| p > 0.0 && p <= 1.0);
        let penalty = |field, value| real(field, value, 0.0, "from -2 to 2", |x| x.abs() <= 2.0);
        let bias = |&(id, bias): &(u32, f64)| {
            require("logit_bias", Some(id), &format!("keyed by token ids below {vocab_size}"), |id| id < vocab_size)?;
            Ok((id, real("logit_bias", Some(bias), 0.0, "from -100 to 100", |x| x.abs() <= 100.0)?))
        };
        let top_k = require("top_k", self.top_k, "at least 1", |k| k >= 1)?;
        let repetition = self.repetition_penalty;
        Ok(proto::Sampling {
            temperature: real("temperature", self.temperature, 1.0, "0 or more, and below 3e38", |t| t >= 0.0)?,
            top_k: top_k.filter(|&k| k < vocab_size.into()).unwrap_or(0) as u32,
            top_p: share("top_p", self.top_p)?,
            typical_p: share("typical_p", self.typical_p)?,
            min_p: real("min_p", self.min_p, 0.0, "from 0 to 1", |p| (0.0..=1.0).contains(&p))?,
            repetition_penalty: real("repetition_penalty", repetition, 1.0, "above 0, and below 3e38", |x| x > 0.0)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty)?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty)?,
            logit_bias: self.logit_bias.iter().map(bias).collect::<Result<_, Error>>()?,
            ..proto::Sampling::default()
        })
    }
}

fn require<T: Copy + Debug>(
    field: &'static str,
    value: Option<T>,
    rule: &str,
    holds: impl Fn(T) -> bool,
) -> Result<Option<T>, Error> {
    match value {
        Some(value) if !holds(value) => Err(Error::invalid(field, format!("must be {rule}. Given: {value:?}"))),
        _ => Ok(value),
    }
}

fn within(field: &'static str, value: Option<i64>, min: u32, max: u32) -> Result<Option<u32>, Error> {
    let range = i64::from(min)..=i64::from(max);
    Ok(require(field, value, &format!("from {min} to {max}"), |value| range.contains(&value))?
        .map(|value| value as u32))
}

/// Judges a number after rounding, as the shards will see it.
fn real(field: &'static str, value: Option<f64>, off: f32, rule: &str, holds: fn(f32) -> bool) -> Result<f32, Error> {
    let value = require(field, value, rule, |value| (value as f32).is_finite() && holds(value as f32))?;
    Ok(value.map_or(off, |value| value as f32))
}
