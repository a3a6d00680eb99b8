//! The fields for sampling that all the APIs under `/v1` take.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{
    ApiError,
    body::fields,
    extensions::{self, Extensions},
};
use crate::engine::{Request, Sampling};

#[derive(Deserialize, JsonSchema)]
pub struct SamplingFields {
    /// The model may not end before so many.
    #[schemars(range(min = 0))]
    min_tokens: Option<i64>,
    /// 0 is greedy. Default, here and for the filters and `repetition_penalty`: the model's `generation_config.json`.
    #[schemars(range(min = 0))]
    temperature: Option<f64>,
    /// False is greedy.
    do_sample: Option<bool>,
    /// Keeps the likeliest so many tokens. 0 and -1 keep all.
    #[schemars(range(min = -1))]
    top_k: Option<i64>,
    /// Keeps the likeliest tokens that make up this share. 0 is greedy.
    #[schemars(range(min = 0, max = 1))]
    top_p: Option<f64>,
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
}

// OpenAI's seed is signed, and TGI's is not.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
#[schemars(inline)]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

/// Sets the request's sampling from these fields, and applies `model` and the extensions.
pub fn apply(body: &Value, request: &mut Request) -> Result<(), ApiError> {
    let given: SamplingFields = fields(body)?;
    let is_greedy = given.top_p == Some(0.0) || given.do_sample == Some(false);
    request.sampling = Sampling {
        temperature: if is_greedy { Some(0.0) } else { given.temperature.or(given.do_sample.map(|_| 1.0)) },
        // Clients written for other servers say "no limit" with either.
        top_k: given.top_k.map(|k| if matches!(k, -1 | 0) { i64::MAX } else { k }),
        top_p: given.top_p.filter(|&share| share != 0.0),
        typical_p: given.typical_p,
        repetition_penalty: given.repetition_penalty,
        frequency_penalty: given.frequency_penalty,
        min_new_tokens: given.min_tokens,
        seed: given.seed.map(|seed| match seed {
            Seed::Unsigned(seed) => seed,
            Seed::Signed(seed) => seed.cast_unsigned(),
        }),
        ..Sampling::default()
    };
    request.model = extensions::model(body);
    Ok(fields::<Extensions>(body)?.apply(request)?)
}
