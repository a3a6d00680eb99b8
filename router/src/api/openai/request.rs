//! OpenAI's completion request. `null` means unset everywhere, and unknown fields are ignored, `model` among them.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use crate::{
    engine::{Dialect, Error, Prompt, Request, Sampling},
    text::StopMode,
};

static DIALECT: Dialect = Dialect {
    prompt: "prompt",
    max_new_tokens: "max_tokens",
    top_n: "logprobs",
    default_max_stops: 32,
    default_max_top_n: 20,
    stop_mode: StopMode::Remove,
};

#[derive(Deserialize)]
#[serde(expecting = "an object with `prompt`")]
pub struct Body {
    prompt: Prompts,
    max_tokens: Option<i64>,
    min_tokens: Option<i64>,
    ignore_eos: Option<bool>,
    stop: Option<Stops>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    typical_p: Option<f64>,
    seed: Option<Seed>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    logit_bias: Option<Value>,
    n: Option<i64>,
    best_of: Option<i64>,
    echo: Option<bool>,
    logprobs: Option<Value>,
    suffix: Option<String>,
    response_format: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list that holds one of those")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

/// OpenAI's seed is signed, and TGI's is not.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    Stream { include_usage: bool },
}

impl Body {
    pub fn translate(self) -> Result<(Request, Delivery), Error> {
        self.refuse_unsupported()?;
        let include_usage = self.stream_options.is_some_and(|options| options.include_usage == Some(true));
        let delivery = if self.stream == Some(true) { Delivery::Stream { include_usage } } else { Delivery::Whole };
        let request = Request {
            dialect: &DIALECT,
            prompt: self.prompt.into_single()?,
            truncate: None,
            max_new_tokens: self.max_tokens,
            ignore_eos: self.ignore_eos == Some(true),
            stop: match self.stop {
                None => Vec::new(),
                Some(Stops::One(stop)) => vec![stop],
                Some(Stops::Many(stops)) => stops,
            },
            score_prompt: false,
            sampling: Sampling {
                temperature: self.temperature,
                // Clients written for other servers say "no limit" with either.
                top_k: self.top_k.filter(|k| !matches!(k, -1 | 0)),
                top_p: self.top_p,
                min_p: self.min_p,
                typical_p: self.typical_p,
                repetition_penalty: self.repetition_penalty,
                frequency_penalty: self.frequency_penalty,
                presence_penalty: self.presence_penalty,
                logit_bias: logit_bias(self.logit_bias)?,
                min_new_tokens: self.min_tokens,
                seed: self.seed.map(|seed| match seed {
                    Seed::Unsigned(seed) => seed,
                    Seed::Signed(seed) => seed.cast_unsigned(),
                }),
                top_n: None,
            },
        };
        Ok((request, delivery))
    }

    fn refuse_unsupported(&self) -> Result<(), Error> {
        for (field, count) in [("n", self.n), ("best_of", self.best_of)] {
            if let Some(count) = count.filter(|&count| count != 1) {
                return Err(Error::invalid(field, format!("must be 1. Given: {count}")));
            }
        }
        Error::refuse_any([
            ("echo", self.echo == Some(true)),
            ("logprobs", self.logprobs.as_ref().is_some_and(|logprobs| *logprobs != Value::Bool(false))),
            ("suffix", self.suffix.as_ref().is_some_and(|suffix| !suffix.is_empty())),
            ("response_format", self.response_format.is_some()),
        ])
    }
}

impl Prompts {
    fn into_single(self) -> Result<Prompt, Error> {
        let prompts: Vec<_> = match self {
            Self::Text(text) => vec![Prompt::Text(text)],
            Self::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
            Self::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
            Self::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
        };
        let [prompt] = prompts.try_into().map_err(|prompts: Vec<_>| {
            Error::invalid("prompt", format!("must hold one prompt; send a request for each. Given: {}", prompts.len()))
        })?;
        Ok(prompt)
    }
}

fn logit_bias(given: Option<Value>) -> Result<Vec<(u32, f64)>, Error> {
    let entries = match given {
        None => Some(Vec::new()),
        // TGI's own client sends an empty list.
        Some(Value::Array(list)) if list.is_empty() => Some(Vec::new()),
        Some(Value::Object(map)) => map.iter().map(|(id, bias)| id.parse().ok().zip(bias.as_f64())).collect(),
        Some(_) => None,
    };
    entries.ok_or_else(|| Error::invalid("logit_bias", "must be an object that maps token ids to numbers"))
}
