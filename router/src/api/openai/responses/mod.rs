//! OpenAI's Responses API.

mod input;
mod output;
mod reply;
mod request;
mod shapes;
mod store;
mod tools;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Extension, Json,
    extract::{Path, Query, Request, State, rejection::PathRejection},
    http::{StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
pub use request::Body;
use schemars::JsonSchema;
use serde::Serialize;
pub use shapes::{Snapshot, StreamEvent};
pub use store::Store;

use super::Refusal;
use crate::{
    api::{ApiError, body::read_json_or_more, driver},
    engine::{Error, ServerState},
};

type IdInPath = Result<Path<String>, PathRejection>;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DeletedResponse")]
pub struct Deleted {
    id: String,
    #[schemars(extend("const" = "response"))]
    object: &'static str,
    deleted: bool,
}

pub async fn create(
    State(server): State<Arc<ServerState>>,
    Extension(store): Extension<Arc<Store>>,
    http: Request,
) -> Result<Response, Refusal> {
    let (ready, shared) = (server.engine(), store.clone());
    let translate = move |body| request::translate(body, shared, ready?.info.limits.body_bytes);
    let (request, options, hosted_tools) =
        read_json_or_more(http, &server, |body| input::refers_to(body, &store), translate).await?;
    let engine = server.engine()?;
    let generations = engine.generate(request).await?;
    hosted_tools.log();
    let (is_stream, writer) = (options.is_stream, reply::Writer::new(&generations[0], options));
    Ok(driver::respond(generations, is_stream, writer).await?)
}

pub async fn retrieve(Extension(store): Extension<Arc<Store>>, id: IdInPath, uri: Uri) -> Result<Response, Refusal> {
    let query = Query::<HashMap<String, String>>::try_from_uri(&uri).unwrap_or_default();
    Error::refuse_any([("stream", query.get("stream").is_some_and(|value| value.eq_ignore_ascii_case("true")))])?;
    let body = id.ok().and_then(|Path(id)| store.response(&id)).ok_or_else(|| absent(&store))?;
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

pub async fn delete(Extension(store): Extension<Arc<Store>>, id: IdInPath) -> Result<Json<Deleted>, Refusal> {
    let Path(id) = id.ok().filter(|Path(id)| store.remove(id)).ok_or_else(|| absent(&store))?;
    Ok(Json(Deleted { id, object: "response", deleted: true }))
}

fn absent(store: &Store) -> ApiError {
    ApiError::http(StatusCode::NOT_FOUND, "not_found", format!("There is no such response: {}", store.why_absent()))
}
