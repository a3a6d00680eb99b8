//! Writes a response, or the events that build one, and stores it.

use std::{collections::HashMap, sync::Arc};

use super::{
    output::{OpenItem, Update},
    shapes::{Echo, EventBody, Failure, Incomplete, Snapshot, Status, StreamEvent},
    store::{Id, Item, Store},
    tools::Original,
};
use crate::{
    api::{
        driver::{Events, Reply},
        events,
        openai::reply::now,
    },
    engine::{Error, FinishReason, Generation, Output, Reservation, Usage},
};

pub struct Options {
    pub is_stream: bool,
    pub echo: Echo,
    pub encodes_reasoning: bool,
    /// By the name that the model knows.
    pub tools: HashMap<String, Original>,
    /// If it is to be stored: where, and the items that come before its output.
    pub stored: Option<(Arc<Store>, Vec<Item>)>,
}

pub struct Writer {
    id: Id,
    /// Its output has the items that are closed.
    response: Snapshot,
    open: Option<OpenItem>,
    options: Options,
    reservation: Arc<Reservation>,
    sequence_number: u64,
}

impl Writer {
    pub fn new(generation: &Generation, options: Options) -> Self {
        let id = Id::random();
        let response = Snapshot {
            id: id.named("resp"),
            object: "response",
            created_at: now(),
            completed_at: None,
            status: Status::InProgress,
            error: None,
            incomplete_details: None,
            model: generation.model().to_owned(),
            output: Vec::new(),
            usage: None,
            store: options.stored.is_some(),
            echo: options.echo.clone(),
        };
        Self { id, response, open: None, options, reservation: generation.reservation(), sequence_number: 0 }
    }

    /// Adds an output to the response, and returns what a stream is to say of that.
    fn add(&mut self, output: Output, usage: Usage) -> Vec<Update> {
        let mut updates = Vec::new();
        for part in output.parts {
            if !self.open.as_ref().is_some_and(|open| open.is_continued_by(&part)) {
                self.close_item(Status::Completed, &mut updates);
                let index = self.response.output.len();
                let item = OpenItem::new(&part, index, &self.options.tools, self.options.encodes_reasoning);
                updates.extend(self.open.insert(item).opening());
            }
            updates.extend(self.open.as_mut().and_then(|open| open.grow(part)));
        }
        if let Some(finish) = output.finish {
            let is_cut = finish == FinishReason::Length;
            self.response.status = if is_cut { Status::Incomplete } else { Status::Completed };
            self.close_item(self.response.status, &mut updates);
            self.response.incomplete_details = is_cut.then_some(Incomplete { reason: "max_output_tokens" });
            self.response.completed_at = (!is_cut).then(now);
            self.response.usage = Some(usage.into());
            self.store();
        }
        updates
    }

    fn close_item(&mut self, status: Status, updates: &mut Vec<Update>) {
        if let Some((item, closing)) = self.open.take().map(|open| open.close(status)) {
            self.response.output.push(item);
            updates.extend(closing);
        }
    }

    fn store(&mut self) {
        if let Some((store, mut items)) = self.options.stored.take() {
            items.extend_from_slice(&self.response.output);
            let body = serde_json::to_vec(&self.response).expect("replies have only string keys");
            self.response.store = store.insert(self.id, body, items);
        }
    }

    fn numbered(&mut self, (name, body): Update) -> StreamEvent {
        self.sequence_number += 1;
        StreamEvent { r#type: name, sequence_number: self.sequence_number - 1, body }
    }

    fn send_response(&mut self, name: &'static str, events: &mut Events) {
        let event = self.numbered((name, EventBody::Response { response: Box::new(self.response.clone()) }));
        events.push_back(events::large(&self.reservation, Some(name), event));
    }
}

impl Reply for Writer {
    type Whole = Snapshot;

    fn id(&self) -> String {
        self.response.id.clone()
    }

    fn whole(mut self, mut sequences: Vec<(Output, Usage)>) -> Snapshot {
        let (output, usage) = sequences.remove(0);
        self.add(output, usage);
        self.response
    }

    fn begin(&mut self, events: &mut Events) {
        self.send_response("response.created", events);
        self.send_response("response.in_progress", events);
    }

    fn push(&mut self, _: usize, output: Output, usage: Usage, events: &mut Events) {
        for update in self.add(output, usage) {
            let event = self.numbered(update);
            events.push_back(events::named(Some(event.r#type), &event));
        }
    }

    /// Codex gives up on a stream that has only comments.
    fn keep_alive(&mut self, events: &mut Events) {
        self.send_response("response.in_progress", events);
    }

    /// After an error the open item stays open, since agents run a call as soon as it is closed.
    fn end(mut self, error: Option<Error>, events: &mut Events) {
        if let Some(error) = error {
            self.response.error = Some(Failure { code: "server_error", message: error.to_string() });
            (self.response.status, self.response.store) = (Status::Failed, false);
        }
        let name = match self.response.status {
            Status::Failed => "response.failed",
            Status::Incomplete => "response.incomplete",
            Status::Completed | Status::InProgress => "response.completed",
        };
        self.send_response(name, events);
    }
}
