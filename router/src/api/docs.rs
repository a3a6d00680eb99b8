//! The OpenAPI document, and Swagger UI for it. The page's files are part of the program.

use axum::{
    Router,
    body::Bytes,
    http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    response::{Html, Redirect},
    routing::get,
};
use serde_json::Value;
use swagger_ui_redist::{SwaggerUi, SwaggerUiStaticFile};

/// Keeps the page from loading or calling anything but this server.
const POLICY: &str = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'";
/// Its links are relative, so that it works behind a proxy that adds a prefix.
const PAGE: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>text-gen API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
"#;
const START: &str = r##"fetch("api-doc/openapi.json").then(async (reply) => {
  const spec = { ...(await reply.json()), servers: [{ url: new URL(".", location).href }] };
  SwaggerUIBundle({ dom_id: "#api", spec, deepLinking: true, validatorUrl: null });
});"##;
const SCRIPT: &str = "text/javascript; charset=utf-8";

pub fn routes<S: Clone + Send + Sync + 'static>(document: &Value) -> Router<S> {
    let file = |media_type: &'static str, bytes: Bytes| get(([(CONTENT_TYPE, media_type)], bytes));
    let library = |wanted| {
        let found = SwaggerUi::static_files().iter().find(|(name, _)| *name == wanted);
        Bytes::from_static(found.expect("the crate has each file that it names").1)
    };
    Router::new()
        .route("/api-doc/openapi.json", file("application/json", document.to_string().into()))
        .route("/docs", get(([(CONTENT_SECURITY_POLICY, POLICY)], Html(PAGE))))
        .route("/docs/", get(Redirect::temporary("../docs")))
        .route("/docs/start.js", file(SCRIPT, START.into()))
        .route("/docs/swagger-ui-bundle.js", file(SCRIPT, library(SwaggerUiStaticFile::Js)))
        .route("/docs/swagger-ui.css", file("text/css; charset=utf-8", library(SwaggerUiStaticFile::Css)))
}
