//! TGI's request. `null` means unset everywhere.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{
        ApiError,
        body::fields,
        extensions::{self, Extensions},
        grammar, shapes,
        unsupported::Supported,
    },
    engine::{Dialect, Error, Prompt, Request, Sampling, Truncate},
    text::StopMode,
};

pub const DIALECT: Dialect = Dialect {
    prompt: "inputs",
    truncate: "truncate",
    max_new_tokens: "max_new_tokens",
    min_new_tokens: "min_new_tokens",
    stop: "stop",
    top_n: "top_n_tokens",
    num_samples: "best_of",
    grammar: "grammar",
    default_max_num_samples: 2,
    default_max_stops: 4,
    default_max_top_n: 5,
    assured_new_tokens: 1024,
    allows_empty_output: false,
    takes_model_defaults: false,
    raw_logprobs: false,
    markdown_images: true,
};

static SUPPORTED: LazyLock<Supported> = LazyLock::new(|| Supported::of::<AllParameters>(&[]));

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `inputs`")]
#[schemars(rename = "GenerateRequest")]
pub struct Body {
    /// The prompt. The tokenizer adds its special tokens. If the model takes images, `![](URL)` is one.
    #[schemars(length(min = 1))]
    inputs: String,
    /// Left out, the output is sampled. Empty, it is greedy. A parameter may also stand beside `inputs`.
    #[schemars(with = "Option<AllParameters>")]
    parameters: Parameters,
    /// Only `POST /` and `/invocations` read this.
    stream: Option<bool>,
}

// They are read in parts, since serde's `flatten` would hide which field is at fault.
#[derive(JsonSchema)]
#[schemars(rename = "Parameters")]
#[allow(dead_code, reason = "it is described, and never built")]
struct AllParameters {
    #[serde(flatten)]
    own: Parameters,
    #[serde(flatten)]
    extensions: Extensions,
}

#[derive(Deserialize)]
struct Extended {
    parameters: Extensions,
}

#[derive(Deserialize, JsonSchema)]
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
    /// The model may not end before so many.
    #[schemars(range(min = 0))]
    min_new_tokens: Option<i64>,
    /// By default up to 4. The token that completes one stays in the text.
    #[schemars(inner(length(min = 1)))]
    stop: Option<Vec<String>>,
    /// The same as `stop`.
    #[schemars(inner(length(min = 1)))]
    stop_sequences: Option<Vec<String>>,
    /// Keeps so many tokens of the prompt: any BOS, and the last ones.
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
}

/// What the client wants to see in the reply.
pub struct ReplyOptions {
    /// Goes before the generated text.
    pub preamble: String,
    pub stream: bool,
    pub details: bool,
    pub prefill: bool,
    pub top_tokens: bool,
    pub input_characters: usize,
}

/// `full_text` is the route's default for `return_full_text`.
pub fn translate(mut body: Value, full_text: bool) -> Result<(Request, ReplyOptions), ApiError> {
    gather_parameters(&mut body)?;
    let Body { inputs, parameters: given, stream } = fields(&body)?;
    let Extended { parameters: extensions } = fields(&body)?;
    SUPPORTED.refuse_others(&body["parameters"])?;
    let samples = given.samples() || extensions.min_p.is_some_and(|share| share != 0.0);
    given.check_best_of(samples)?;
    let (prefill, echo) = (given.decoder_input_details == Some(true), given.return_full_text.unwrap_or(full_text));
    let reply_options = ReplyOptions {
        preamble: if echo { inputs.clone() } else { String::new() },
        stream: stream == Some(true),
        details: prefill || given.details == Some(true),
        prefill,
        top_tokens: given.top_n_tokens.is_some_and(|count| count > 0),
        input_characters: inputs.chars().count(),
    };
    let mut stop = given.stop.unwrap_or_default();
    if let Some(more) = given.stop_sequences.filter(|more| *more != stop) {
        stop.extend(more);
    }
    let mut request = Request {
        model: extensions::model(&body),
        num_samples: given.best_of,
        truncate: given.truncate.map(Truncate::To),
        max_new_tokens: given.max_new_tokens,
        stop,
        echo,
        score_prompt: prefill,
        grammar: grammar::read(DIALECT.grammar, given.grammar.as_ref())?,
        sampling: Sampling {
            temperature: if samples { given.temperature } else { Some(0.0) },
            top_k: given.top_k,
            top_p: given.top_p,
            typical_p: given.typical_p,
            repetition_penalty: given.repetition_penalty,
            frequency_penalty: given.frequency_penalty,
            min_new_tokens: given.min_new_tokens,
            seed: given.seed,
            top_n: given.top_n_tokens,
            watermark: given.watermark == Some(true),
            ..Sampling::default()
        },
        ..Request::new(DIALECT, vec![Prompt::Text(inputs)], StopMode::Keep)
    };
    extensions.apply(&mut request)?;
    Ok((request, reply_options))
}

/// Moves the parameters that stand beside `inputs` to the others.
fn gather_parameters(body: &mut Value) -> Result<(), ApiError> {
    let Some(body) = body.as_object_mut() else { return Ok(()) };
    let mut parameters = body.swap_remove("parameters").unwrap_or_default();
    // TGI samples when there are no parameters at all, and is greedy when they are empty.
    if parameters.is_null() {
        parameters =
            json!({"do_sample": body.get("do_sample").filter(|given| !given.is_null()).unwrap_or(&json!(true))});
    }
    // Hugging Face's hosted API has `options`, which are about waiting and caching.
    let beside =
        body.iter_mut().filter(|(name, value)| SUPPORTED.knows(name) && *name != "options" && !value.is_null());
    for (name, value) in beside {
        let Some(parameters) = parameters.as_object_mut() else { break };
        let inside = parameters.entry(name).or_insert(Value::Null);
        if !inside.is_null() && inside != value {
            return Err(
                Error::invalid("parameters", format!("has another `{name}` than the body. Leave one out")).into()
            );
        }
        *inside = value.take();
    }
    body.insert("parameters".to_owned(), parameters);
    Ok(())
}

impl Parameters {
    /// Any filter turns sampling on, even against `do_sample: false`.
    fn samples(&self) -> bool {
        let is_on = |value: &Option<f64>| value.is_some_and(|value| value != 1.0);
        self.do_sample == Some(true)
            || self.top_k.is_some()
            || [self.temperature, self.top_p, self.typical_p].iter().any(is_on)
    }

    fn check_best_of(&self, samples: bool) -> Result<(), Error> {
        let problem = match self.best_of {
            None | Some(..=1) => return Ok(()),
            _ if !samples || self.temperature == Some(0.0) => {
                "above 1 needs sampling. Set `do_sample`, and no temperature of 0"
            }
            _ if self.seed.is_some() => "above 1 cannot go with `seed`. Leave one out",
            _ => return Ok(()),
        };
        Err(Error::invalid("best_of", problem))
    }
}
