//! Server-sent events.

use std::convert::Infallible;

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;

use crate::engine::{Error, Generation, Output};

/// What `translate` makes of each token, or of the error. The sequence lives as long as the stream.
pub fn translated<T>(
    generation: Generation,
    translate: impl FnMut(&Generation, Result<Output, Error>) -> T,
) -> impl Stream<Item = T> {
    stream::unfold((generation, translate), |(mut generation, mut translate)| async move {
        let output = generation.next().await?;
        Some((translate(&generation, output), (generation, translate)))
    })
}

pub fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let body = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
    ([("x-accel-buffering", "no")], body).into_response()
}

pub fn json(value: &impl Serialize) -> Event {
    let mut line = serde_json::to_string(value).expect("replies have only string keys");
    // JSON allows these as they are, but clients that use Python's `splitlines` would end the line at them.
    for (separator, escape) in [('\u{85}', "\\u0085"), ('\u{2028}', "\\u2028"), ('\u{2029}', "\\u2029")] {
        if line.contains(separator) {
            line = line.replace(separator, escape);
        }
    }
    Event::default().data(line)
}
