//! An error in OpenAI's shape.

use axum::{
    Extension, Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    api::{ApiError, error::count_refusal, refusals::Reason},
    engine::Error,
};

pub struct Refusal {
    status: StatusCode,
    reason: Reason,
    pub body: OpenAiError,
}

#[derive(Serialize, JsonSchema)]
pub struct OpenAiError {
    error: Details,
    /// For TGI's clients. `error.code` is the same, unless OpenAI has a code of its own for the case.
    error_type: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Details {
    /// What is wrong, and what to do.
    message: String,
    #[schemars(extend("enum" = ["invalid_request_error", "rate_limit_error", "server_error"]))]
    r#type: &'static str,
    /// The field at fault.
    param: Option<String>,
    code: &'static str,
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        let (status, kind) = match error.status {
            StatusCode::UNPROCESSABLE_ENTITY => (StatusCode::BAD_REQUEST, "invalid_request_error"),
            StatusCode::TOO_MANY_REQUESTS => (error.status, "rate_limit_error"),
            StatusCode::FAILED_DEPENDENCY | StatusCode::SERVICE_UNAVAILABLE => (error.status, "server_error"),
            status => (status, "invalid_request_error"),
        };
        // Some agents go by the code, and others by these words.
        let (code, message) = match error.overflow {
            Some(_) => ("context_length_exceeded", format!("{}. The prompt exceeds the context window", error.message)),
            None => (error.code.unwrap_or(error.kind), error.message),
        };
        let details = Details { message, r#type: kind, param: error.field, code };
        Self { status, reason: error.reason, body: OpenAiError { error: details, error_type: error.kind } }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        ApiError::from(error).into()
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        count_refusal(self.body.error_type);
        (self.status, Extension(self.reason), Json(self.body)).into_response()
    }
}
