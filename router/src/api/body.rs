//! Reads a JSON body, and says what is wrong with one that cannot be read.

use axum::{
    body::BodyDataStream,
    extract::Request,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::ApiError;
use crate::engine::Gate;

/// How much of a refused body is read and thrown away. Many clients send it all before they look for a reply, and
/// would see only a broken pipe.
const DISCARD_LIMIT: usize = 64 << 20;
/// Above this, a float does not tell which integer was meant.
const MAX_EXACT_INTEGER: f64 = (1u64 << 53) as f64;

pub async fn read_json(request: Request, gate: &Gate) -> Result<Value, ApiError> {
    let (head, body) = request.into_parts();
    let mut chunks = body.into_data_stream();
    let bytes = read(&head.headers, &mut chunks, gate).await;
    let mut discarded = 0;
    while bytes.is_err()
        && discarded < DISCARD_LIMIT
        && let Some(Ok(chunk)) = chunks.next().await
    {
        discarded += chunk.len();
    }
    let bytes = bytes?;
    parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
}

async fn read(headers: &HeaderMap, chunks: &mut BodyDataStream, gate: &Gate) -> Result<Vec<u8>, ApiError> {
    let limit = gate.engine()?.group.limits.body_bytes;
    check_content_type(headers)?;
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| refuse(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        if bytes.len() + chunk.len() > limit {
            return Err(refuse(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body must be at most {limit} bytes. --payload-limit sets that"),
            ));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn check_content_type(headers: &HeaderMap) -> Result<(), ApiError> {
    let given = headers.get(CONTENT_TYPE).map_or("none".into(), |value| String::from_utf8_lossy(value.as_bytes()));
    let essence = given.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    if essence == "application/json" || essence.starts_with("application/") && essence.ends_with("+json") {
        return Ok(());
    }
    Err(refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("`Content-Type` must be application/json. Given: {given}")))
}

fn parse(bytes: &[u8]) -> Result<Value, ApiError> {
    let bad = |problem| refuse(StatusCode::BAD_REQUEST, problem);
    let text = str::from_utf8(bytes).map_err(|error| bad(format!("the body must be UTF-8: {error}")))?;
    let mut value = serde_json::from_str(text).map_err(|error| bad(format!("the body is not valid JSON: {error}")))?;
    make_whole(&mut value);
    Ok(value)
}

/// Reads 20.0 as 20, except in what a chat template may print.
fn make_whole(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole),
        Value::Object(fields) => fields
            .iter_mut()
            .filter(|(name, _)| !matches!(name.as_str(), "messages" | "tools" | "chat_template_kwargs"))
            .for_each(|(_, field)| make_whole(field)),
        Value::Number(number) => {
            if let Some(real) = number.as_f64().filter(|real| real.fract() == 0.0 && real.abs() < MAX_EXACT_INTEGER) {
                *number = (real as i64).into();
            }
        }
        _ => {}
    }
}

/// The fields of a body that `T` knows. An error names the one at fault.
pub fn fields<T: DeserializeOwned>(body: &Value) -> Result<T, ApiError> {
    if !body.is_object() {
        return Err(refuse(StatusCode::UNPROCESSABLE_ENTITY, "a request must be a JSON object".to_owned()));
    }
    serde_path_to_error::deserialize(body).map_err(|error| {
        let field = (error.path().iter().len() > 0).then(|| error.path().to_string());
        let error = error.into_inner();
        let problem = field.as_ref().map_or_else(|| error.to_string(), |field| format!("`{field}`: {error}"));
        ApiError { field, ..refuse(StatusCode::UNPROCESSABLE_ENTITY, problem) }
    })
}

fn refuse(status: StatusCode, problem: String) -> ApiError {
    ApiError::http(status, "validation", format!("Input validation error: {problem}"))
}
