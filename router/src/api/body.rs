//! Reads a JSON body, and says what is wrong with one that cannot be read.

use std::{panic::resume_unwind, sync::Arc, time::Duration};

use axum::{
    body::BodyDataStream,
    extract::Request,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_ENCODING, CONTENT_TYPE},
    },
};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::timeout;

use super::ApiError;
use crate::{
    engine::{Budget, Reservation, SerialWorker, ServerState, check_fits},
    json_size::{self, Counts},
    memory_limit::Use,
};

/// How long a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(2);
/// What each body may hold by itself. The rest comes out of a budget that all of them share.
const OWN_BYTES: usize = 64 << 10;
/// A body with more bytes or values takes over a millisecond to parse.
const QUICK_BYTES: usize = 512 << 10;
const QUICK_VALUES: usize = 8192;
/// Parsed, a list or an object takes some 400 bytes. A body may have one for every so many bytes of its limit.
const BYTES_PER_CONTAINER: usize = 32;
const MIN_CONTAINERS: usize = 65_536;
/// Translating a body copies a field up to three times, but a copy has no spare capacity and so is half as large.
const PEAK_PER_PARSED_BYTE: usize = 3;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
/// Above this, a float does not tell which integer was meant.
const MAX_EXACT_INTEGER: f64 = (1u64 << 53) as f64;

/// Bounds the time and the memory of the bodies that are being read.
#[derive(Clone)]
pub struct BodyReader {
    timeout: Duration,
    memory: Budget,
    /// Slow bodies are parsed in turn, since each takes many times its length until it is translated.
    parser: Arc<SerialWorker>,
}

impl BodyReader {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            memory: Budget::new(Use::Bodies, "bodies"),
            parser: Arc::new(SerialWorker::new("large bodies")),
        }
    }
}

/// Gives the body to `translate`. For a large one, that runs on another thread.
pub async fn read_json<T: Send + 'static>(
    request: Request,
    server: &ServerState,
    translate: impl FnOnce(Value) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    read_json_or_more(request, server, |_| false, translate).await
}

/// As `read_json`. A small body counts as large if it `brings_more`, such as stored items that it refers to.
pub async fn read_json_or_more<T: Send + 'static>(
    request: Request,
    server: &ServerState,
    brings_more: impl FnOnce(&Value) -> bool,
    translate: impl FnOnce(Value) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (head, body) = request.into_parts();
    let reader: &BodyReader = head.extensions.get().expect("every route is under the layer that adds it");
    let mut chunks = body.into_data_stream();
    let reading = timeout(reader.timeout, read(&head.headers, &mut chunks, server, &reader.memory)).await;
    let (bytes, share, limit) = match reading.map_err(|_| ApiError::late("body", reader.timeout))? {
        Ok(read) => read,
        Err(error) => {
            discard(chunks).await;
            return Err(error);
        }
    };
    if bytes.len() <= QUICK_BYTES && Counts::of(&bytes).values <= QUICK_VALUES {
        let body = parse(&bytes)?;
        if embedded_bytes(&body) <= QUICK_BYTES && !brings_more(&body) {
            return translate(body);
        }
    }
    let work = move || {
        let (counts, most, _share) = (Counts::of(&bytes), MIN_CONTAINERS.max(limit / BYTES_PER_CONTAINER), share);
        if counts.containers > most {
            let problem = format!("the body must have at most {most} lists and objects. --payload-limit sets that");
            return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, problem.clone()).logged_as(problem));
        }
        check_fits(Use::Parsing, PEAK_PER_PARSED_BYTE * counts.bytes)?;
        let body = parse(&bytes)?;
        check_fits(Use::Parsing, PEAK_PER_PARSED_BYTE * (counts.bytes + embedded_bytes(&body)))?;
        translate(body)
    };
    reader.parser.run(work).await.unwrap_or_else(|panic| resume_unwind(panic))
}

/// About the most memory that it takes to translate a value, with the value itself.
pub fn peak_bytes(value: &Value) -> usize {
    PEAK_PER_PARSED_BYTE * (json_size::of_value(value) + embedded_bytes(value))
}

/// What the strings take that hold JSON themselves, and that a translation will parse.
fn embedded_bytes(value: &Value) -> usize {
    let of_field = |(name, field): (&String, &Value)| match (name.as_str(), field.as_str()) {
        ("arguments", Some(text)) => Counts::of(text.as_bytes()).bytes,
        // A schema may be in a string inside this one, where its values cannot be counted.
        ("value" | "json_schema" | "schema", Some(text)) if text.trim_start().starts_with(['{', '[']) => {
            text.len() * json_size::MOST_PER_BYTE
        }
        _ => embedded_bytes(field),
    };
    match value {
        Value::Array(items) => items.iter().map(embedded_bytes).sum(),
        Value::Object(fields) => fields.iter().map(of_field).sum(),
        _ => 0,
    }
}

/// Many clients send all of a body before they look for a reply, and would see only a broken pipe.
pub async fn discard(mut chunks: BodyDataStream) {
    drop(timeout(DISCARD_TIME, async { while let Some(Ok(_)) = chunks.next().await {} }).await);
}

/// The body, its share of the budget, and the limit on its length.
async fn read(
    headers: &HeaderMap,
    chunks: &mut BodyDataStream,
    server: &ServerState,
    memory: &Budget,
) -> Result<(Vec<u8>, Arc<Reservation>, usize), ApiError> {
    let limit = server.engine()?.info.limits.body_bytes;
    check_content_type(headers)?;
    check_content_encoding(headers)?;
    let (mut bytes, share) = (Vec::new(), memory.reserve(0)?);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| refuse(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        let length = bytes.len() + chunk.len();
        if length > limit {
            let problem = format!("the body must be at most {limit} bytes. --payload-limit sets that");
            return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, problem.clone()).logged_as(problem));
        }
        if length > bytes.capacity() {
            let capacity = length.next_power_of_two().min(limit);
            share.extend(capacity.max(OWN_BYTES) - bytes.capacity().max(OWN_BYTES))?;
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, share, limit))
}

fn check_content_encoding(headers: &HeaderMap) -> Result<(), ApiError> {
    let mut encodings = headers.get_all(CONTENT_ENCODING).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
    match encodings.find(|encoding| !encoding.is_empty() && !encoding.eq_ignore_ascii_case("identity")) {
        Some(encoding) => Err(compressed(&format!("`Content-Encoding` is {encoding}"))),
        None => Ok(()),
    }
}

fn compressed(sign: &str) -> ApiError {
    let problem = format!("the body is compressed: {sign}. Send it uncompressed");
    refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem).logged_as("the body is compressed")
}

/// Taking any other type would let a web page post without a CORS preflight.
fn check_content_type(headers: &HeaderMap) -> Result<(), ApiError> {
    let given = headers.get(CONTENT_TYPE).map_or("none".into(), |value| String::from_utf8_lossy(value.as_bytes()));
    let essence = given.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    if essence == "application/json" || essence.starts_with("application/") && essence.ends_with("+json") {
        return Ok(());
    }
    let problem = format!("`Content-Type` must be application/json. Given: {given}");
    Err(refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem).logged_as("`Content-Type` is not application/json"))
}

fn parse(bytes: &[u8]) -> Result<Value, ApiError> {
    if bytes.starts_with(GZIP_MAGIC) {
        return Err(compressed("it is a gzip file"));
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let bad = |problem| refuse(StatusCode::BAD_REQUEST, problem).logged_as("the body is not JSON in UTF-8");
    let text = str::from_utf8(bytes).map_err(|error| bad(format!("the body must be UTF-8: {error}")))?;
    let mut value = serde_json::from_str(text).map_err(|error| match error.to_string() {
        error if error.starts_with("recursion limit") => bad("the body must be nested at most 127 deep".to_owned()),
        error => bad(format!("the body is not valid JSON: {error}")),
    })?;
    make_whole(&mut value);
    Ok(value)
}

/// Reads 20.0 as 20, except in what a chat template may print.
fn make_whole(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole),
        Value::Object(fields) => fields
            .iter_mut()
            .filter(|(name, _)| !matches!(name.as_str(), "messages" | "tools" | "documents" | "chat_template_kwargs"))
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
        let problem = "a request must be a JSON object";
        return Err(refuse(StatusCode::UNPROCESSABLE_ENTITY, problem.to_owned()).logged_as(problem));
    }
    serde_path_to_error::deserialize(body).map_err(|error| {
        let field = (error.path().iter().len() > 0).then(|| error.path().to_string());
        let error = error.into_inner();
        let problem = field.as_ref().map_or_else(|| error.to_string(), |field| format!("`{field}`: {error}"));
        // The path can hold a key that the client made up, so the log does not get it.
        ApiError { field, ..refuse(StatusCode::UNPROCESSABLE_ENTITY, problem) }
            .logged_as("a field is missing, unknown or of the wrong type")
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
#[schemars(inline)]
pub enum Texts {
    One(String),
    Many(Vec<String>),
}

impl Texts {
    pub fn into_list(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::Many(texts) => texts,
        }
    }
}

fn refuse(status: StatusCode, problem: String) -> ApiError {
    ApiError::http(status, "validation", format!("Input validation error: {problem}"))
}
