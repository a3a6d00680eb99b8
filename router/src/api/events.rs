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
use tokio::time::{Instant, Interval, interval_at};

use super::replies::{self, Pieces};
use crate::engine::{Error, Generation, Output, Reservation};

/// Proxies and clients give up on a connection that is silent for long, so something is sent after this time.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];

pub enum Event {
    Whole(Bytes),
    InPieces(Pieces),
}

/// Ends the streams of chat completions and completions.
pub fn done() -> Event {
    Event::Whole(Bytes::from_static(b"data: [DONE]\n\n"))
}

pub fn comment() -> Event {
    Event::Whole(Bytes::from_static(b":\n\n"))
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

/// Fills each long silence with a comment.
pub fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let kept_alive = tokio_stream::StreamExt::timeout_repeating(events, silences());
    respond_as_is(kept_alive.map(|event| event.unwrap_or_else(|_| comment())))
}

pub fn respond_as_is(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let bytes = events.flat_map(|event| match event {
        Event::Whole(bytes) => stream::once(ready(Ok(bytes))).left_stream(),
        Event::InPieces(pieces) => pieces.right_stream(),
    });
    (HEADERS, Body::from_stream(bytes)).into_response()
}

pub fn silences() -> Interval {
    interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE)
}

pub fn json(value: &impl Serialize) -> Event {
    named(None, value)
}

/// A name goes on the `event:` line.
pub fn named(name: Option<&str>, value: &impl Serialize) -> Event {
    let mut bytes = Vec::with_capacity(256);
    write(&mut bytes, name, value).expect("replies have only string keys");
    Event::Whole(bytes.into())
}

/// For an event that may hold all of a reservation.
pub fn large(
    reservation: &Arc<Reservation>,
    name: Option<&'static str>,
    value: impl Serialize + Send + 'static,
) -> Event {
    if !reservation.is_large() {
        return named(name, &value);
    }
    Event::InPieces(replies::in_pieces(reservation.clone(), move |output| write(output, name, &value)))
}

fn write(output: &mut impl Write, name: Option<&str>, value: &impl Serialize) -> io::Result<()> {
    if let Some(name) = name {
        writeln!(output, "event: {name}")?;
    }
    output.write_all(b"data: ")?;
    value.serialize(&mut Serializer::with_formatter(&mut *output, OneLine))?;
    output.write_all(b"\n\n")
}

/// JSON allows three line separators as they are, but clients that use Python's `splitlines` end the line at them.
struct OneLine;

impl Formatter for OneLine {
    fn write_raw_fragment<W: ?Sized + Write>(&mut self, output: &mut W, json: &str) -> io::Result<()> {
        self.write_string_fragment(output, json)
    }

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
