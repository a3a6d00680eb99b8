//! The routes that SageMaker and Vertex AI call.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures_util::future::try_join_all;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{ApiError, body::read_json, openai, replies, tgi};
use crate::{
    chat::answer::Part,
    engine::{self, Engine, Error, Output, ServerState},
};

#[derive(Serialize, JsonSchema)]
pub struct Predictions {
    /// The text for each instance, in order.
    predictions: Vec<String>,
}

enum Invocation {
    Tgi((engine::Request, tgi::ReplyOptions)),
    /// An error is kept, to be told in OpenAI's shape.
    OpenAi(Result<openai::Translated, ApiError>),
}

pub async fn invocations(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, ApiError> {
    let full_text = tgi::root_full_text(&server);
    let translate =
        move |body: Value| match ["inputs", "messages", "prompt"].into_iter().find(|field| !body[field].is_null()) {
            Some("inputs") => tgi::translate(body, full_text).map(Invocation::Tgi),
            Some("messages") => Ok(Invocation::OpenAi(openai::Translated::chat(body))),
            Some(_) => Ok(Invocation::OpenAi(openai::Translated::completion(body))),
            None => Err(Error::invalid("inputs", "is missing. Send it, `messages` or `prompt`").into()),
        };
    match read_json(http, &server, translate).await? {
        Invocation::Tgi((request, reply_options)) => {
            tgi::answer_as_root(&*server.engine()?, request, reply_options).await
        }
        Invocation::OpenAi(Ok(request)) => Ok(request.answer(&server).await.into_response()),
        Invocation::OpenAi(Err(error)) => Ok(openai::Refusal::from(error).into_response()),
    }
}

pub async fn vertex(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, ApiError> {
    let ready = server.engine();
    let (requests, preambles) = read_json(http, &server, |body| translate_instances(body, &*ready?)).await?;
    let engine = server.engine()?;
    let generations = engine.generate_all(requests).await?;
    let sequences = try_join_all(generations.into_iter().map(|generations| tgi::ranked(generations, false))).await?;
    Ok(replies::json(sequences[0][0].1.reservation(), move || {
        let texts = sequences.iter().zip(preambles).map(|(ranked, preamble)| preamble + &prediction(&ranked[0].0));
        Predictions { predictions: texts.collect() }
    }))
}

/// The requests, and what goes before the text of each.
fn translate_instances(mut body: Value, engine: &Engine) -> Result<(Vec<engine::Request>, Vec<String>), ApiError> {
    let flags = &engine.info.limits.flags;
    let most = flags.max_client_batch_size.min(flags.max_concurrent_requests) as usize;
    let instances = match body.get_mut("instances").map(Value::take) {
        Some(Value::Array(instances)) if (1..=most).contains(&instances.len()) => instances,
        _ => return Err(Error::invalid("instances", format!("must list 1 to {most} requests")).into()),
    };
    let translate = |instance: Value| {
        if instance["inputs"].is_null() && !instance["messages"].is_null() {
            return Ok((openai::chat_request(&instance)?, String::new()));
        }
        tgi::translate(instance, false).map(|(request, reply_options)| (request, reply_options.preamble))
    };
    instances.into_iter().map(translate).collect()
}

/// The words of an answer, and then each of its calls as a line of JSON.
fn prediction(output: &Output) -> String {
    let mut text: String = output.words().collect();
    for (index, part) in output.parts.iter().enumerate() {
        if let Part::Call(name) = part {
            let arguments = output.parts.get(index + 1).filter(|next| matches!(next, Part::Arguments(_)));
            let (gap, arguments) = (if text.is_empty() { "" } else { "\n" }, arguments.map_or("{}", Part::text));
            text += &format!("{gap}{{\"name\": {}, \"arguments\": {arguments}}}", Value::from(&**name));
        }
    }
    text
}
