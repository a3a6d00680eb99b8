//! `/v1/models`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    http::StatusCode,
};
use schemars::JsonSchema;
use serde::Serialize;

use super::Refusal;
use crate::{
    api::ApiError,
    engine::{Error, ServerState},
};

#[derive(Serialize, JsonSchema)]
pub struct Models {
    #[schemars(extend("const" = "list"))]
    object: &'static str,
    data: [Model; 1],
}

#[derive(Serialize, JsonSchema)]
pub struct Model {
    id: String,
    #[schemars(extend("const" = "model"))]
    object: &'static str,
    created: u64,
    owned_by: String,
}

pub async fn list(State(server): State<Arc<ServerState>>) -> Result<Json<Models>, Refusal> {
    Ok(Json(Models { object: "list", data: [served(&server)?] }))
}

pub async fn one(
    State(server): State<Arc<ServerState>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, Refusal> {
    let model = served(&server)?;
    // A folder's name begins with a slash, which clients may not double.
    if id.is_ok_and(|Path(id)| id.trim_matches('/') == model.id.trim_matches('/')) {
        return Ok(Json(model));
    }
    let message = format!("There is no such model. This server has `{}`", model.id);
    Err(ApiError::http(StatusCode::NOT_FOUND, "model_not_found", message).into())
}

fn served(server: &ServerState) -> Result<Model, Error> {
    let id = &server.engine()?.model.id;
    Ok(Model { id: id.clone(), object: "model", created: 0, owned_by: id.clone() })
}
