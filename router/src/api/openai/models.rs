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
    engine::{Engine, ServerState},
};

#[derive(Serialize, JsonSchema)]
pub struct Models {
    #[schemars(extend("const" = "list"))]
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, JsonSchema)]
pub struct Model {
    id: String,
    #[schemars(extend("const" = "model"))]
    object: &'static str,
    created: u64,
    owned_by: String,
    /// For an adapter, the model that it adapts.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
}

pub async fn list(State(server): State<Arc<ServerState>>) -> Result<Json<Models>, Refusal> {
    Ok(Json(Models { object: "list", data: served(&*server.engine()?).collect() }))
}

pub async fn one(
    State(server): State<Arc<ServerState>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, Refusal> {
    let engine = server.engine()?;
    // A folder's name begins with a slash, which clients may not double.
    let is_asked = |model: &Model| id.as_ref().is_ok_and(|Path(id)| id.trim_matches('/') == model.id.trim_matches('/'));
    let model = served(&engine).find(is_asked);
    model.map(Json).ok_or_else(|| {
        let message = format!("There is no such model. This server has `{}`", engine.adapters.model_names.join("`, `"));
        ApiError::http(StatusCode::NOT_FOUND, "model_not_found", message).into()
    })
}

fn served(engine: &Engine) -> impl Iterator<Item = Model> {
    let names = &engine.adapters.model_names;
    let adapters = engine.adapters.named().into_iter().map(|it| (it.files.name.clone(), Some(names[0].clone())));
    let all = names.iter().map(|name| (name.clone(), None)).chain(adapters);
    all.map(|(id, parent)| Model { id, object: "model", created: 0, owned_by: engine.model.id.clone(), parent })
}
