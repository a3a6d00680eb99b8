//! TGI's request. `null` means unset everywhere, and unknown fields are ignored.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::{grammar, shapes},
    engine::{Dialect, Error, Prompt, Request, Sampling},
    text::StopMode,
};

pub static DIALECT: Dialect = Dialect {
    prompt: "inputs",
    max_new_tokens: "max_new_tokens",
    min_new_tokens: "min_tokens",
    top_n: "top_n_tokens",
    copies: "best_of",
    grammar: "grammar",
    default_max_copies: 2,
    default_max_stops: 4,
    default_max_top_n: 5,
    stop_mode: StopMode::Keep,
    assured_new_tokens: 1024,
};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `inputs`")]
#[schemars(rename = "GenerateRequest")]
pub struct Body {
    /// The prompt. The tokenizer adds its special tokens.
    #[schemars(length(min = 1))]
    inputs: String,
    /// Left out, the output is sampled. Empty, it is greedy.
    parameters: Option<Parameters>,
    /// Only `POST /` and `/invocations` read this.
    pub stream: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Parameters {
    /// A temperature or a filter turns sampling on too.
    do_sample: Option<bool>,
    /// 0 is greedy.
    #[schemars(range(min = 0))]
    temperature: Option<f64>,
    /// Keeps the likeliest so many tokens.
    #[schemars(range(min = 1))]
    top_k: Option<i64>,
    /// Keeps the likeliest tokens that make up this share.
    #[schemars(extend("exclusiveMinimum" = 0, "maximum" = 1))]
    top_p: Option<f64>,
    /// Keeps the most typical tokens that make up this share.
    #[schemars(extend("exclusiveMinimum" = 0, "maximum" = 1))]
    typical_p: Option<f64>,
    /// Default: a random one, which `details.seed` shows.
    seed: Option<u64>,
    /// transformers' rule, over the prompt and the output. 1 is off.
    #[schemars(extend("exclusiveMinimum" = 0))]
    repetition_penalty: Option<f64>,
    /// Is taken from a token's logit once for each time that the output has it.
    #[schemars(range(min = -2, max = 2))]
    frequency_penalty: Option<f64>,
    /// Default: all the room left. It must fit beside the prompt; above 1024, only 1024 must.
    #[schemars(range(min = 1))]
    max_new_tokens: Option<i64>,
    /// By default up to 4. The token that completes one stays in the text.
    #[schemars(inner(length(min = 1)))]
    stop: Option<Vec<String>>,
    /// Keeps the last so many tokens of the prompt.
    #[schemars(range(min = 1))]
    truncate: Option<i64>,
    /// Puts `inputs` before the text.
    return_full_text: Option<bool>,
    /// Lists each token with its logprob.
    details: Option<bool>,
    /// Lists the prompt's tokens too. Not in a stream.
    decoder_input_details: Option<bool>,
    /// Lists the likeliest tokens of each step; by default up to 5.
    #[schemars(range(min = 0))]
    top_n_tokens: Option<i64>,
    /// Of so many sequences, by default up to 2, the likeliest wins. Needs sampling, no `seed` and no stream.
    #[schemars(range(min = 1))]
    best_of: Option<i64>,
    /// Favours a part of the vocabulary that the previous token chooses.
    watermark: Option<bool>,
    #[schemars(with = "Option<shapes::Grammar>")]
    grammar: Option<Value>,
    #[schemars(skip)]
    adapter_id: Option<String>,
}

/// What the client wants to see in the reply.
pub struct Wishes {
    /// Goes before the generated text.
    pub preamble: String,
    pub details: bool,
    pub prefill: bool,
    pub top_tokens: bool,
    pub input_characters: usize,
}

impl Body {
    /// `full_text` is the route's default for `return_full_text`.
    pub fn translate(self, full_text: bool) -> Result<(Request, Wishes), Error> {
        // TGI samples when there are no parameters at all, and is greedy when they are empty.
        let given = self.parameters.unwrap_or(Parameters { do_sample: Some(true), ..Parameters::default() });
        given.refuse_unsupported()?;
        let prefill = given.decoder_input_details == Some(true);
        let wishes = Wishes {
            preamble: if given.return_full_text.unwrap_or(full_text) { self.inputs.clone() } else { String::new() },
            details: prefill || given.details == Some(true),
            prefill,
            top_tokens: given.top_n_tokens.is_some_and(|count| count > 0),
            input_characters: self.inputs.chars().count(),
        };
        let request = Request {
            dialect: &DIALECT,
            prompts: vec![Prompt::Text(self.inputs)],
            copies: given.best_of,
            truncate: given.truncate,
            max_new_tokens: given.max_new_tokens,
            max_length: None,
            ignore_eos: false,
            score_prompt: prefill,
            grammar: grammar::read(DIALECT.grammar, given.grammar.as_ref())?,
            sampling: Sampling {
                temperature: if given.samples() { given.temperature } else { Some(0.0) },
                top_k: given.top_k,
                top_p: given.top_p,
                typical_p: given.typical_p,
                repetition_penalty: given.repetition_penalty,
                frequency_penalty: given.frequency_penalty,
                seed: given.seed,
                top_n: given.top_n_tokens,
                watermark: given.watermark == Some(true),
                ..Sampling::default()
            },
            stop: given.stop.unwrap_or_default(),
        };
        Ok((request, wishes))
    }
}

impl Parameters {
    /// Any filter turns sampling on, even against `do_sample: false`.
    fn samples(&self) -> bool {
        let is_on = |value: &Option<f64>| value.is_some_and(|value| value != 1.0);
        self.do_sample == Some(true)
            || self.top_k.is_some()
            || [self.temperature, self.top_p, self.typical_p].iter().any(is_on)
    }

    fn refuse_unsupported(&self) -> Result<(), Error> {
        if self.best_of.is_some_and(|count| count > 1) {
            if !self.samples() || self.temperature == Some(0.0) {
                return Err(Error::invalid(
                    "best_of",
                    "above 1 needs sampling. Set `do_sample`, and no temperature of 0",
                ));
            }
            if self.seed.is_some() {
                return Err(Error::invalid("best_of", "above 1 cannot go with `seed`. Leave one out"));
            }
        }
        Error::refuse_adapter(self.adapter_id.as_deref())
    }
}
