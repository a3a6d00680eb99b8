//! A page for trying the model. Its files are part of the program, and are served as they are written.

use axum::{
    Router,
    http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::Redirect,
    routing::get,
};

/// Only this server's files and routes. With trusted types, a browser refuses to turn any string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// They link to each other and to the API by relative paths, so that they work behind a proxy that adds a prefix.
const FILES: [(&str, &str, &str); 6] = [
    ("/playground", "text/html; charset=utf-8", include_str!("page.html")),
    ("/playground/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/playground/main.js", SCRIPT, include_str!("main.js")),
    ("/playground/server.js", SCRIPT, include_str!("server.js")),
    ("/playground/answer.js", SCRIPT, include_str!("answer.js")),
    ("/playground/pictures.js", SCRIPT, include_str!("pictures.js")),
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let routes = Router::new().route("/playground/", get(Redirect::temporary("../playground")));
    FILES.into_iter().fold(routes, |routes, (path, media_type, text)| {
        let headers =
            [(CONTENT_TYPE, media_type), (CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
        routes.route(path, get((headers, text)))
    })
}
