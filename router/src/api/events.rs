//! Server-sent events.

use std::convert::Infallible;

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;

use crate::engine::{Error, Generation, Output};

/// Streams what `translate` makes of each token, or of the error. The request lives as long as the response.
pub fn respond<Events>(
    generation: Generation,
    translate: impl FnMut(&Generation, Result<Output, Error>) -> Events + Send + 'static,
) -> Response
where
    Events: IntoIterator<Item = Event, IntoIter: Send> + Send + 'static,
{
    let batches = stream::unfold((generation, translate), |(mut generation, mut translate)| async move {
        let output = generation.next().await?;
        Some((stream::iter(translate(&generation, output)), (generation, translate)))
    });
    sse(batches.flatten())
}

fn sse(events: impl Stream<Item = Event> + Send + 'static) -> Response {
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
