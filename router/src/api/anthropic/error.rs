//! An error in Anthropic's shape.

use axum::{
    Extension, Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    api::{ApiError, error::count_refusal},
    engine::{Error, Overflow},
    request_id::RequestId,
};

pub struct Refusal(ApiError);

#[derive(Serialize, JsonSchema)]
pub struct AnthropicError {
    #[schemars(extend("const" = "error"))]
    r#type: &'static str,
    error: Details,
    request_id: String,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Details {
    #[schemars(example = &"invalid_request_error")]
    r#type: &'static str,
    /// What is wrong, and what to do.
    message: String,
}

impl AnthropicError {
    pub fn new(error: &ApiError, request_id: &RequestId) -> Self {
        let kind = match error.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::REQUEST_TIMEOUT => "timeout_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::FAILED_DEPENDENCY => "api_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            _ => "invalid_request_error",
        };
        let message = match error.overflow {
            // Agents look for these words, and read the numbers.
            Some(Overflow { given, most }) => {
                format!("prompt is too long: {given} tokens > {most} maximum. {}", error.message)
            }
            None => error.message.clone(),
        };
        Self { r#type: "error", error: Details { r#type: kind, message }, request_id: request_id.to_string() }
    }
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(error) = self;
        count_refusal(error.kind);
        let body = Json(AnthropicError::new(&error, &RequestId::current()));
        let status =
            if error.status == StatusCode::UNPROCESSABLE_ENTITY { StatusCode::BAD_REQUEST } else { error.status };
        (status, Extension(error.reason), body).into_response()
    }
}
