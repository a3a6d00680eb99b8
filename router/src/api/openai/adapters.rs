//! vLLM's routes for loading and unloading LoRA adapters.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::StatusCode,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Refusal;
use crate::{
    api::{
        ApiError,
        body::{fields, read_json},
    },
    engine::{Engine, Error, ServerState},
};

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "LoadAdapterRequest")]
pub struct Load {
    /// What requests will call it.
    lora_name: String,
    /// Its folder, which must be inside `--lora-directory`. A relative path starts there.
    lora_path: String,
    /// Replaces an adapter that has this name.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "UnloadAdapterRequest")]
pub struct Unload {
    lora_name: String,
}

pub async fn load(State(server): State<Arc<ServerState>>, http: Request) -> Result<String, Refusal> {
    let Load { lora_name, lora_path, load_inplace } = read_json(http, &server, |body| fields(&body)).await?;
    changeable(&server)?.load_adapter(&lora_name, &lora_path, load_inplace == Some(true)).await?;
    Ok(format!("Success: requests can now name the adapter {lora_name:?}."))
}

pub async fn unload(State(server): State<Arc<ServerState>>, http: Request) -> Result<String, Refusal> {
    let Unload { lora_name } = read_json(http, &server, |body| fields(&body)).await?;
    let refusal = |error: Error| ApiError { field: Some("lora_name".to_owned()), ..error.into() };
    changeable(&server)?.adapters.unload(&lora_name).map_err(refusal)?;
    Ok(format!("Success: the adapter {lora_name:?} takes no more requests."))
}

fn changeable(server: &ServerState) -> Result<Arc<Engine>, ApiError> {
    let problem = "Adapters cannot be loaded or unloaded: the server was started without --lora-directory";
    let forbidden = || ApiError::http(StatusCode::FORBIDDEN, "forbidden", problem.to_owned()).logged_as(problem);
    Some(server.engine()?).filter(|engine| engine.adapters.are_changeable()).ok_or_else(forbidden)
}
