//! Server-sent events.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use axum::{
    body::{Body, Bytes},
    response::{IntoResponse, Response},
};
use futures_util::{Stream, StreamExt, future::ready, stream};
use serde::Serialize;
use serde_json::{Serializer, ser::Formatter};
use tokio::time::{Instant, interval_at};

use super::replies::{self, Pieces};
use crate::engine::{Error, Generation, Output, Reservation};

/// Proxies close a connection that is silent for long, so a comment is sent after this time.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];

pub enum Event {
    Whole(Bytes),
    InPieces(Pieces),
}

/// Ends OpenAI's streams.
pub fn done() -> Event {
    Event::Whole(Bytes::from_static(b"data: [DONE]\n\n"))
}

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
    let silences = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    let kept_alive = tokio_stream::StreamExt::timeout_repeating(events, silences);
    let bytes = kept_alive.flat_map(|event| match event.unwrap_or(Event::Whole(Bytes::from_static(b":\n\n"))) {
        Event::Whole(bytes) => stream::once(ready(Ok(bytes))).left_stream(),
        Event::InPieces(pieces) => pieces.right_stream(),
    });
    (HEADERS, Body::from_stream(bytes)).into_response()
}

pub fn json(value: &impl Serialize) -> Event {
    let mut bytes = Vec::with_capacity(256);
    write(&mut bytes, value).expect("replies have only string keys");
    Event::Whole(bytes.into())
}

/// For an event that may hold all of a reservation.
pub fn large_json(reservation: &Arc<Reservation>, value: impl Serialize + Send + 'static) -> Event {
    if !reservation.is_large() {
        return json(&value);
    }
    Event::InPieces(replies::in_pieces(reservation.clone(), move |output| write(output, &value)))
}

fn write(output: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    output.write_all(b"data: ")?;
    value.serialize(&mut Serializer::with_formatter(&mut *output, OneLine))?;
    output.write_all(b"\n\n")
}

/// JSON allows three line separators as they are, but clients that use Python's `splitlines` end the line at them.
struct OneLine;

impl Formatter for OneLine {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, output: &mut W, text: &str) -> io::Result<()> {
        let mut done = 0;
        for (at, separator) in
            text.char_indices().filter(|(_, letter)| matches!(letter, '\u{85}' | '\u{2028}' | '\u{2029}'))
        {
            write!(output, "{}\\u{:04x}", &text[done..at], u32::from(separator))?;
            done = at + separator.len_utf8();
        }
        output.write_all(&text.as_bytes()[done..])
    }
}
