//! Reads a request's sequences to their end, and has an API's reply written from them, whole or as a stream.

use std::collections::VecDeque;

use axum::response::Response;
use futures_util::{
    StreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use serde::Serialize;
use tokio::time::Interval;

use super::{
    events::{self, Event},
    replies,
};
use crate::engine::{Error, Generation, Output, Usage};

/// The events that have yet to be sent.
pub type Events = VecDeque<Event>;

/// The shape of one API's reply. Either `whole` is called, or the methods for a stream.
pub trait Reply: Send + 'static {
    type Whole: Serialize;

    /// The one that the client gets.
    fn id(&self) -> String;

    /// Whether `whole` needs each token, and not only the text.
    fn lists_tokens(&self) -> bool {
        false
    }

    fn whole(self, sequences: Vec<(Output, Usage)>) -> Self::Whole;

    fn begin(&mut self, _: &mut Events) {}

    /// The next token of the sequence at `index`.
    fn push(&mut self, index: usize, output: Output, usage: Usage, events: &mut Events);

    /// Ends a long silence.
    fn keep_alive(&mut self, events: &mut Events) {
        events.push_back(events::comment());
    }

    /// After the last token of all, or after an error, which ends every sequence.
    fn end(self, error: Option<Error>, events: &mut Events);
}

/// Dropping the future or the response cancels the sequences.
pub async fn respond(generations: Vec<Generation>, is_stream: bool, reply: impl Reply) -> Result<Response, Error> {
    generations[0].set_response_id(|| reply.id());
    if is_stream {
        return Ok(stream(generations, reply));
    }
    let (reservation, lists_tokens) = (generations[0].reservation(), reply.lists_tokens());
    let sequences = try_join_all(generations.into_iter().map(|generation| generation.collect(lists_tokens))).await?;
    Ok(replies::json(reservation, move || {
        reply.whole(sequences.into_iter().map(|(output, generation)| (output, generation.usage())).collect())
    }))
}

fn stream(generations: Vec<Generation>, mut reply: impl Reply) -> Response {
    let sequences = generations.into_iter().enumerate().map(|(index, generation)| {
        let numbered = move |generation: &Generation, output: Result<Output, Error>| {
            output.map(|output| (index, output, generation.usage()))
        };
        events::translated(generation, numbered).boxed()
    });
    let mut sequences: Vec<_> = sequences.collect();
    // Merging costs an allocation a token, which a lone sequence can do without.
    let outputs = if sequences.len() == 1 { sequences.remove(0) } else { stream::select_all(sequences).boxed() };
    let mut events = Events::new();
    reply.begin(&mut events);
    let driver = Box::new(Driver { running: Some((outputs, reply)), events, silences: events::silences() });
    events::respond_as_is(stream::unfold(driver, |mut driver| async move { Some((driver.next().await?, driver)) }))
}

type Outputs = BoxStream<'static, Result<(usize, Output, Usage), Error>>;

struct Driver<R> {
    running: Option<(Outputs, R)>,
    events: Events,
    silences: Interval,
}

impl<R: Reply> Driver<R> {
    async fn next(&mut self) -> Option<Event> {
        // A token may yield no event, so a silence counts from the last event.
        self.silences.reset();
        while self.events.is_empty() {
            let (outputs, reply) = self.running.as_mut()?;
            tokio::select! {
                biased;
                output = outputs.next() => match output.transpose() {
                    Ok(Some((index, output, usage))) => reply.push(index, output, usage, &mut self.events),
                    ended => self.running.take()?.1.end(ended.err(), &mut self.events),
                },
                _ = self.silences.tick() => reply.keep_alive(&mut self.events),
            }
        }
        self.events.pop_front()
    }
}
