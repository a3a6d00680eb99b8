//! What the requests of chat completions and completions both have. `null` means unset.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::{
        ApiError,
        body::{Texts, fields},
        grammar, sampling, shapes,
    },
    engine::{Dialect, Error, Prompt, Request, Truncate},
    text::StopMode,
};

pub const DIALECT: Dialect = Dialect {
    prompt: "prompt",
    truncate: "truncate_prompt_tokens",
    max_new_tokens: "max_tokens",
    min_new_tokens: "min_tokens",
    stop: "stop",
    top_n: "logprobs",
    num_samples: "n",
    grammar: "response_format",
    default_max_num_samples: 16,
    default_max_stops: 32,
    default_max_top_n: 20,
    assured_new_tokens: 1024,
    allows_empty_output: true,
    takes_model_defaults: true,
    raw_logprobs: true,
    markdown_images: false,
};

#[derive(Deserialize, JsonSchema)]
pub struct Options {
    /// Default: all the room left. It must fit beside the prompt; above 1024, only 1024 must. 0 needs `echo` or
    /// `prompt_logprobs`.
    #[schemars(range(min = 0))]
    max_tokens: Option<i64>,
    /// Wins over `max_tokens`.
    #[schemars(range(min = 0))]
    max_completion_tokens: Option<i64>,
    /// Keeps at most so many tokens of the prompt: any BOS, and the last ones. -1 keeps as many as fit.
    #[schemars(range(min = -1))]
    truncate_prompt_tokens: Option<i64>,
    /// By default up to 32. They are left out of the text, and do not apply to thinking or calls.
    stop: Option<Texts>,
    /// Keeps the stop string or token in the text.
    include_stop_str_in_output: Option<bool>,
    /// Sends an event for each token.
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Choices for each prompt; by default up to 16.
    #[schemars(range(min = 1))]
    n: Option<i64>,
    #[schemars(skip)]
    best_of: Option<i64>,
    /// Scores the prompt, and lists so many of the likeliest tokens; by default up to 20. Not in a stream.
    #[schemars(range(min = 0))]
    prompt_logprobs: Option<i64>,
    #[schemars(with = "Option<shapes::Grammar>")]
    response_format: Option<Value>,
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

pub fn translate(body: &Value, mut dialect: Dialect, prompts: Vec<Prompt>) -> Result<(Request, Delivery), ApiError> {
    let given: Options = fields(body)?;
    if let Some(count) = given.best_of.filter(|&count| count != given.n.unwrap_or(1)) {
        return Err(Error::invalid("best_of", format!("must equal `n`, or be left out. Given: {count}")).into());
    }
    let include_usage = given.stream_options.is_some_and(|options| options.include_usage == Some(true));
    let delivery = if given.stream == Some(true) { Delivery::Stream { include_usage } } else { Delivery::Whole };
    if given.prompt_logprobs.is_some() && delivery != Delivery::Whole {
        return Err(Error::invalid("prompt_logprobs", "cannot be streamed. Leave out `stream`").into());
    }
    if given.max_completion_tokens.is_some() {
        dialect.max_new_tokens = "max_completion_tokens";
    }
    let truncate = given.truncate_prompt_tokens.map(|keep| match keep {
        -1 => Ok(Truncate::AtMost(u64::MAX)),
        1.. => Ok(Truncate::AtMost(keep.unsigned_abs())),
        _ => Err(Error::invalid(dialect.truncate, format!("must be -1, or at least 1. Given: {keep}"))),
    });
    let stop_mode = if given.include_stop_str_in_output == Some(true) { StopMode::Include } else { StopMode::Remove };
    let mut request = Request {
        num_samples: given.n,
        truncate: truncate.transpose()?,
        max_new_tokens: given.max_completion_tokens.or(given.max_tokens),
        stop: given.stop.map(Texts::into_list).unwrap_or_default(),
        score_prompt: given.prompt_logprobs.is_some(),
        prompt_top_n: given.prompt_logprobs,
        grammar: grammar::read(dialect.grammar, given.response_format.as_ref())?,
        ..Request::new(dialect, prompts, stop_mode)
    };
    sampling::apply(body, &mut request)?;
    Ok((request, delivery))
}
