//! What both of OpenAI's requests have. `null` means unset, and unknown fields are ignored, `model` among them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use crate::{
    api::{body::Texts, grammar, shapes},
    engine::{Dialect, Error, Prompt, Request, Sampling},
    text::StopMode,
};

pub const DIALECT: Dialect = Dialect {
    prompt: "prompt",
    max_new_tokens: "max_tokens",
    min_new_tokens: "min_tokens",
    top_n: "logprobs",
    copies: "n",
    grammar: "response_format",
    default_max_copies: 16,
    default_max_stops: 32,
    default_max_top_n: 20,
    stop_mode: StopMode::Remove,
    assured_new_tokens: 1024,
};

#[derive(Deserialize, JsonSchema)]
pub struct Options {
    /// Default: all the room left. It must fit beside the prompt; above 1024, only 1024 must.
    #[schemars(range(min = 1))]
    max_tokens: Option<i64>,
    /// The model may not end before so many.
    #[schemars(range(min = 0))]
    min_tokens: Option<i64>,
    /// Goes on past the end-of-sequence token.
    ignore_eos: Option<bool>,
    /// By default up to 32. They are left out of the text.
    stop: Option<Texts>,
    /// Sends an event for each token.
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Default: 1. 0 is greedy.
    #[schemars(range(min = 0))]
    temperature: Option<f64>,
    /// Keeps the likeliest so many tokens. 0 and -1 keep all.
    #[schemars(range(min = -1))]
    top_k: Option<i64>,
    /// Keeps the likeliest tokens that make up this share.
    #[schemars(extend("exclusiveMinimum" = 0, "maximum" = 1))]
    top_p: Option<f64>,
    /// Keeps the tokens that have this share of the likeliest one's probability.
    #[schemars(range(min = 0, max = 1))]
    min_p: Option<f64>,
    /// Keeps the most typical tokens that make up this share.
    #[schemars(extend("exclusiveMinimum" = 0, "maximum" = 1))]
    typical_p: Option<f64>,
    /// Each further choice of a prompt uses the next one.
    seed: Option<Seed>,
    /// transformers' rule, over the prompt and the output. 1 is off.
    #[schemars(extend("exclusiveMinimum" = 0))]
    repetition_penalty: Option<f64>,
    /// Is taken from a token's logit once for each time that the output has it.
    #[schemars(range(min = -2, max = 2))]
    frequency_penalty: Option<f64>,
    /// Is taken from the logit of each token that the output has.
    #[schemars(range(min = -2, max = 2))]
    presence_penalty: Option<f64>,
    /// By token id, a number from -100 to 100 that is added to its logit.
    #[schemars(with = "Option<BTreeMap<u32, f64>>")]
    logit_bias: Option<Value>,
    /// Choices for each prompt; by default up to 16.
    #[schemars(range(min = 1))]
    n: Option<i64>,
    #[schemars(skip)]
    best_of: Option<i64>,
    #[schemars(with = "Option<shapes::Grammar>")]
    response_format: Option<Value>,
    // Other servers' names for a grammar.
    #[schemars(skip)]
    grammar: Option<IgnoredAny>,
    #[schemars(skip)]
    guided_json: Option<IgnoredAny>,
    #[schemars(skip)]
    guided_regex: Option<IgnoredAny>,
    #[schemars(skip)]
    guided_choice: Option<IgnoredAny>,
    #[schemars(skip)]
    guided_grammar: Option<IgnoredAny>,
    #[schemars(skip)]
    structured_outputs: Option<IgnoredAny>,
    #[schemars(skip)]
    adapter_id: Option<String>,
}

// OpenAI's seed is signed, and TGI's is not.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
#[schemars(inline)]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
#[schemars(inline)]
struct StreamOptions {
    /// Adds a last chunk with the usage and no choices.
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
            max_length: None,
            ignore_eos: self.ignore_eos == Some(true),
            stop: self.stop.map(Texts::into_list).unwrap_or_default(),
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
        Error::refuse_adapter(self.adapter_id.as_deref())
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
