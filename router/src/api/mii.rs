//! DeepSpeed-MII's REST gateway. The Python API speaks it too, so MII's rules for arguments stand only here.

use std::sync::Arc;

use axum::{
    extract::{self, State},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, future::try_join_all, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    ApiError,
    body::{Texts, fields, read_json},
    events, openai, replies, shapes, status,
};
use crate::{
    engine::{Dialect, Error, FinishReason, Generation, Prompt, Request, Sampling, ServerState},
    grammar::Grammar,
    text::StopMode,
};

const DIALECT: Dialect = Dialect {
    prompt: "prompts",
    truncate: "",
    max_new_tokens: "max_new_tokens",
    min_new_tokens: "min_new_tokens",
    stop: "stop",
    top_n: "",
    num_samples: "",
    grammar: "json_schema",
    default_max_num_samples: 1,
    default_max_stops: 32,
    default_max_top_n: 0,
    assured_new_tokens: 1,
    allows_empty_output: false,
    takes_model_defaults: false,
    raw_logprobs: false,
    markdown_images: false,
};
const DEFAULT_TOP_P: f64 = 0.9;

/// As in MII, an unknown field is an error.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `prompts`")]
#[schemars(rename = "MiiRequest")]
pub struct Body {
    prompts: Option<Texts>,
    /// A conversation to answer, in place of `prompts`.
    #[schemars(with = "Option<Vec<shapes::Message>>")]
    messages: Option<Value>,
    /// Variables for the chat template.
    chat_template_kwargs: Option<serde_json::Map<String, Value>>,
    /// The LoRA adapter that is to answer.
    adapter_id: Option<String>,
    /// Tokens in a prompt and its output. The lowest of the limits wins.
    max_length: Option<i64>,
    max_new_tokens: Option<i64>,
    min_new_tokens: Option<i64>,
    /// True by default. False is greedy, whatever else is set.
    do_sample: Option<bool>,
    /// 0.9 by default.
    top_p: Option<f64>,
    top_k: Option<i64>,
    temperature: Option<f64>,
    seed: Option<u64>,
    /// Left out of the text.
    stop: Option<Texts>,
    ignore_eos: Option<bool>,
    return_full_text: Option<bool>,
    /// What the output must fit.
    json_schema: Option<serde_json::Map<String, Value>>,
    /// For one prompt: an event for each piece of text, and then an empty one with the reason.
    stream: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MiiResponse")]
pub struct Reply {
    generated_text: String,
    prompt_length: usize,
    /// In a stream, the tokens so far.
    generated_length: u32,
    /// `stop` or `length`, and in a stream `none` until the end.
    finish_reason: &'static str,
}

pub async fn generate(State(server): State<Arc<ServerState>>, http: extract::Request) -> Result<Response, ApiError> {
    let translate = |body| fields(&body).and_then(|body: Body| Ok((body.stream == Some(true), body.translate()?)));
    let (streams, (request, mut preambles)) = read_json(http, &server, translate).await?;
    if streams && request.prompts.len() > 1 {
        return Err(Error::invalid("stream", "takes only one prompt").into());
    }
    let mut generations = server.engine()?.generate(request).await?;
    if streams {
        return Ok(stream(generations.remove(0), preambles.remove(0)));
    }
    let reservation = generations[0].reservation();
    let sequences = try_join_all(generations.into_iter().map(|generation| generation.collect(false))).await?;
    let replies = sequences.into_iter().zip(preambles).map(|((output, generation), mut text)| {
        text.extend(output.words());
        Reply::new(&generation, text, output.finish)
    });
    Ok(replies::json(reservation, || replies.collect::<Vec<_>>()))
}

pub async fn health(server: State<Arc<ServerState>>) -> Response {
    let response = status::health(server).await;
    if response.status().is_success() { "ok".into_response() } else { response }
}

fn stream(generation: Generation, mut text: String) -> Response {
    let pieces = events::translated(generation, move |generation, output| {
        let output = match output {
            Ok(output) => output,
            Err(error) => return vec![events::json(&ApiError::from(error).body())],
        };
        text.extend(output.words());
        let piece = (!text.is_empty()).then(|| Reply::new(generation, std::mem::take(&mut text), None));
        let end = output.finish.map(|reason| Reply::new(generation, String::new(), Some(reason)));
        piece.iter().chain(&end).map(events::json).collect()
    });
    events::respond(pieces.flat_map(stream::iter))
}

impl Body {
    /// Also returns what goes before each prompt's output.
    fn translate(self) -> Result<(Request, Vec<String>), ApiError> {
        let prompts: Vec<_> = match (self.prompts, self.messages) {
            (Some(texts), None) => texts.into_list().into_iter().map(Prompt::Text).collect(),
            (None, Some(messages)) => {
                Error::refuse_any([("return_full_text", self.return_full_text == Some(true))])?;
                let chat = json!({"messages": messages, "chat_template_kwargs": self.chat_template_kwargs});
                vec![Prompt::Chat(Box::new(openai::conversation(&chat)?))]
            }
            _ => return Err(Error::invalid("prompts", "or else `messages` must be given, and not both").into()),
        };
        let preambles = prompts.iter().map(|prompt| match prompt {
            Prompt::Text(text) if self.return_full_text == Some(true) => text.clone(),
            _ => String::new(),
        });
        let preambles = preambles.collect();
        let request = Request {
            adapter_id: self.adapter_id,
            max_new_tokens: self.max_new_tokens,
            max_length: self.max_length,
            ignore_eos: self.ignore_eos == Some(true),
            stop: self.stop.map(Texts::into_list).unwrap_or_default(),
            echo: self.return_full_text == Some(true),
            grammar: self.json_schema.map(|schema| Grammar::Schema(schema.into())),
            sampling: Sampling {
                temperature: if self.do_sample == Some(false) { Some(0.0) } else { self.temperature },
                top_k: self.top_k,
                top_p: self.top_p.or(Some(DEFAULT_TOP_P)),
                min_new_tokens: self.min_new_tokens,
                seed: self.seed,
                ..Sampling::default()
            },
            ..Request::new(DIALECT, prompts, StopMode::Remove)
        };
        Ok((request, preambles))
    }
}

impl Reply {
    fn new(generation: &Generation, generated_text: String, finish: Option<FinishReason>) -> Self {
        let finish_reason = match finish {
            None => "none",
            Some(FinishReason::Length) => "length",
            Some(FinishReason::EndOfSequence | FinishReason::StopSequence) => "stop",
        };
        let (prompt_length, generated_length) = (generation.prompt_length(), generation.generated_tokens());
        Self { generated_text, prompt_length, generated_length, finish_reason }
    }
}
