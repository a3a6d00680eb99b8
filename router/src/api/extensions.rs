//! Fields that TGI's routes and OpenAI's both take, under the names that vLLM gave them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::engine::{Error, Request};

#[derive(Deserialize, JsonSchema)]
pub struct Extensions {
    /// Keeps the tokens that have this share of the likeliest one's probability.
    #[schemars(range(min = 0, max = 1))]
    pub min_p: Option<f64>,
    /// Is taken from the logit of each token that the output has.
    #[schemars(range(min = -2, max = 2))]
    presence_penalty: Option<f64>,
    /// By token id, a number from -100 to 100 that is added to its logit.
    #[schemars(with = "Option<BTreeMap<u32, f64>>")]
    logit_bias: Option<Value>,
    /// Only these tokens may be generated.
    #[schemars(length(min = 1))]
    allowed_token_ids: Option<Vec<u32>>,
    /// Up to 1,024 words that are never generated, with or without a space before them.
    #[schemars(inner(length(min = 1)))]
    bad_words: Option<Vec<String>>,
    /// Each of these tokens ends the output.
    stop_token_ids: Option<Vec<u32>>,
    /// Goes on past the end-of-sequence token.
    ignore_eos: Option<bool>,
    /// False shows special tokens in the text.
    skip_special_tokens: Option<bool>,
    /// Whether the tokenizer adds its special tokens, such as BOS. Default: to a text, and not to a chat.
    add_special_tokens: Option<bool>,
    /// Only requests with the same salt share cached prefixes.
    #[schemars(length(min = 1))]
    cache_salt: Option<String>,
    /// The LoRA adapter that is to answer. `GET /v1/models` lists them.
    adapter_id: Option<String>,
}

impl Extensions {
    pub fn apply(self, request: &mut Request) -> Result<(), Error> {
        request.adapter_id = self.adapter_id;
        request.sampling.min_p = self.min_p;
        request.sampling.presence_penalty = self.presence_penalty;
        request.sampling.logit_bias = logit_bias(self.logit_bias)?;
        request.sampling.allowed_token_ids = self.allowed_token_ids;
        request.sampling.bad_words = self.bad_words.unwrap_or_default();
        request.stop_token_ids = self.stop_token_ids.unwrap_or_default();
        request.ignore_eos = self.ignore_eos == Some(true);
        request.skip_special_tokens = self.skip_special_tokens != Some(false);
        request.add_special_tokens = self.add_special_tokens;
        request.cache_salt = self.cache_salt;
        Ok(())
    }
}

/// A number may be an adapter's name too, so no value is taken for none.
pub fn model(body: &Value) -> Option<String> {
    let given = body.get("model").filter(|given| !given.is_null())?;
    Some(given.as_str().map_or_else(|| given.to_string(), String::from))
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
