//! An error as HTTP sees it. On its own it answers in TGI's shape.

use std::{borrow::Cow, time::Duration};

use axum::{
    Extension, Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::Serialize;

use super::refusals::Reason;
use crate::{
    engine::{Error, Overflow},
    metrics::METRICS,
};

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    /// TGI's `error_type`.
    pub kind: &'static str,
    pub message: String,
    pub field: Option<String>,
    /// OpenAI's `code`, where its clients act on one.
    pub code: Option<&'static str>,
    /// Set if a shorter prompt would have been served.
    pub overflow: Option<Overflow>,
    pub reason: Reason,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorReply {
    /// What is wrong, and what to do.
    error: String,
    /// Such as `validation`, `template_error`, `tool_error`, `overloaded`, `generation` or `unavailable`.
    error_type: &'static str,
}

impl ApiError {
    pub fn http(status: StatusCode, kind: &'static str, message: String) -> Self {
        Self {
            status,
            kind,
            message,
            field: None,
            code: None,
            overflow: None,
            reason: Reason::new(status.canonical_reason().unwrap_or(kind)),
        }
    }

    /// `reason` must quote nothing of the request.
    pub fn logged_as(self, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { reason: Reason::new(reason), ..self }
    }

    pub fn late(part: &str, timeout: Duration) -> Self {
        let problem = format!("the {part} must arrive within {} s. --client-timeout sets that", timeout.as_secs());
        Self::http(StatusCode::REQUEST_TIMEOUT, "validation", format!("Input validation error: {problem}"))
            .logged_as(problem)
    }

    pub fn body(&self) -> ErrorReply {
        ErrorReply { error: self.message.clone(), error_type: self.kind }
    }
}

/// Counts a request that was turned away with this `error_type`. One that was queued has counted itself.
pub fn count_refusal(kind: &str) {
    let label = match kind {
        "validation" | "tool_error" => "validation",
        "template_error" => "template",
        "overloaded" => kind,
        _ => return,
    };
    METRICS.requests.inc();
    METRICS.count_failure(label);
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, field) = match &error {
            Error::Validation { field, .. } | Error::ContextLength { field, .. } => {
                (StatusCode::UNPROCESSABLE_ENTITY, Some((*field).to_owned()))
            }
            Error::Template(_) | Error::Tool(_) => (StatusCode::UNPROCESSABLE_ENTITY, None),
            Error::UnknownModel(_) => (StatusCode::NOT_FOUND, Some("model".to_owned())),
            Error::TooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, None),
            Error::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, None),
            Error::Unavailable { .. } => (StatusCode::SERVICE_UNAVAILABLE, None),
            Error::Generation(_) => (StatusCode::FAILED_DEPENDENCY, None),
        };
        let reason = match &error {
            Error::Validation { field, .. } => Reason::new(format!("`{field}` is not valid")),
            Error::ContextLength { .. } => Reason::new("the prompt is too long"),
            Error::TooLarge { .. } | Error::Overloaded(_) | Error::Unavailable { .. } => Reason::new(error.to_string()),
            Error::UnknownModel(_) => Reason::new("it names no model or adapter of this server"),
            Error::Template(_) => Reason::new("the chat template cannot render the messages"),
            Error::Tool(_) => Reason::new("the tools cannot be used"),
            Error::Generation(_) => Reason::new("the shards cannot generate its answer"),
        };
        let overflow = if let Error::ContextLength { overflow, .. } = error { Some(overflow) } else { None };
        let code = matches!(error, Error::UnknownModel(_)).then_some("model_not_found");
        Self { status, kind: error.kind(), message: error.to_string(), field, code, overflow, reason }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        count_refusal(self.kind);
        let body = Json(self.body());
        (self.status, Extension(self.reason), body).into_response()
    }
}
