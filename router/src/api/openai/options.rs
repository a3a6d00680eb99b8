//! What both of OpenAI's requests have. `null` means unset, and unknown fields are ignored, `model` among them.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use crate::{
    api::grammar,
    engine::{Dialect, Error, Prompt, Request, Sampling},
    text::StopMode,
};

pub const DIALECT: Dialect = Dialect {
    prompt: "prompt",
    max_new_tokens: "max_tokens",
    top_n: "logprobs",
    copies: "n",
    grammar: "response_format",
    default_max_copies: 16,
    default_max_stops: 32,
    default_max_top_n: 20,
    stop_mode: StopMode::Remove,
};

#[derive(Deserialize)]
pub struct Options {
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
    response_format: Option<Value>,
    // Other servers' names for a grammar.
    grammar: Option<IgnoredAny>,
    guided_json: Option<IgnoredAny>,
    guided_regex: Option<IgnoredAny>,
    guided_choice: Option<IgnoredAny>,
    guided_grammar: Option<IgnoredAny>,
    structured_outputs: Option<IgnoredAny>,
    adapter_id: Option<IgnoredAny>,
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

impl Options {
    pub fn translate(self, dialect: &'static Dialect, prompts: Vec<Prompt>) -> Result<(Request, Delivery), Error> {
        self.refuse_unsupported()?;
        let include_usage = self.stream_options.is_some_and(|options| options.include_usage == Some(true));
        let delivery = if self.stream == Some(true) { Delivery::Stream { include_usage } } else { Delivery::Whole };
        let request = Request {
            dialect,
            prompts,
            copies: self.n,
            truncate: None,
            max_new_tokens: self.max_tokens,
            ignore_eos: self.ignore_eos == Some(true),
            stop: match self.stop {
                None => Vec::new(),
                Some(Stops::One(stop)) => vec![stop],
                Some(Stops::Many(stops)) => stops,
            },
            score_prompt: false,
            grammar: grammar::read(dialect.grammar, self.response_format.as_ref())?,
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
                ..Sampling::default()
            },
        };
        Ok((request, delivery))
    }

    fn refuse_unsupported(&self) -> Result<(), Error> {
        if let Some(count) = self.best_of.filter(|&count| count != self.n.unwrap_or(1)) {
            return Err(Error::invalid("best_of", format!("must equal `n`, or be left out. Given: {count}")));
        }
        let grammars = [
            ("grammar", self.grammar),
            ("guided_json", self.guided_json),
            ("guided_regex", self.guided_regex),
            ("guided_choice", self.guided_choice),
            ("guided_grammar", self.guided_grammar),
            ("structured_outputs", self.structured_outputs),
        ];
        if let Some((field, _)) = grammars.into_iter().find(|(_, given)| given.is_some()) {
            return Err(Error::replaced(field, "response_format"));
        }
        Error::refuse_any([("adapter_id", self.adapter_id.is_some())])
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
