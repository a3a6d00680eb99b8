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
    engine::{Error, Gate, Output},
};

#[derive(Serialize, JsonSchema)]
pub struct Predictions {
    /// The text for each instance, in order.
    predictions: Vec<String>,
}

pub async fn invocations(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    let body = read_json(http, &gate).await?;
    match ["inputs", "messages", "prompt"].into_iter().find(|field| !body[field].is_null()) {
        Some("inputs") => tgi::answer_as_root(&gate, body).await,
        Some("messages") => Ok(openai::answer_chat(&gate, body).await.into_response()),
        Some(_) => Ok(openai::answer_completion(&gate, body).await.into_response()),
        None => Err(Error::invalid("inputs", "is missing. Send it, `messages` or `prompt`").into()),
    }
}

pub async fn vertex(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    let instances = read_json(http, &gate).await?.get_mut("instances").map(Value::take);
    let engine = gate.engine()?;
    let flags = &engine.profile.limits.flags;
    let most = flags.max_client_batch_size.min(flags.max_concurrent_requests) as usize;
    let instances = match instances {
        Some(Value::Array(instances)) if (1..=most).contains(&instances.len()) => instances,
        _ => return Err(Error::invalid("instances", format!("must list 1 to {most} requests")).into()),
    };
    let translate = |instance: Value| {
        if instance["inputs"].is_null() && !instance["messages"].is_null() {
            return Ok((openai::chat_request(&instance)?, String::new()));
        }
        tgi::translate(instance, false).map(|(request, wishes)| (request, wishes.preamble))
    };
    let (requests, preambles): (_, Vec<_>) = instances.into_iter().map(translate).collect::<Result<_, ApiError>>()?;
    let generations = engine.generate_all(requests).await?;
    let sequences = try_join_all(generations.into_iter().map(|generations| tgi::ranked(generations, false))).await?;
    Ok(replies::json(sequences[0][0].1.reservation(), move || {
        let texts = sequences.iter().zip(preambles).map(|(ranked, preamble)| preamble + &prediction(&ranked[0].0));
        Predictions { predictions: texts.collect() }
    }))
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
