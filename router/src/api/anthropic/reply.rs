//! Writes the reply of the Messages API: a message of blocks, or the events that build one.

use std::mem;

use serde_json::value::RawValue;

use super::{
    AnthropicError,
    shapes::{Block, Delta, EventBody, Message, Stop, StreamEvent},
};
use crate::{
    api::{
        driver::{Events, Reply},
        events, opaque,
    },
    chat::{answer::Part, call_id},
    engine::{self, Error, FinishReason, Generation, Output},
    request_id::RequestId,
};

pub struct Options {
    pub is_stream: bool,
    pub max_tokens: usize,
    pub stop_sequences: Vec<String>,
    /// If not, the thinking travels in the signature.
    pub shows_thinking: bool,
}

pub struct Writer {
    request_id: RequestId,
    model: String,
    options: Options,
    usage: engine::Usage,
    stop: Stop,
    has_calls: bool,
    /// The block that a stream is in, with the thinking that it has not shown.
    open: Option<Open>,
    /// How many blocks a stream has closed.
    index: usize,
}

enum Open {
    Text,
    Thinking(String),
    ToolUse,
}

impl Writer {
    pub fn new(generation: &Generation, options: Options) -> Self {
        let (request_id, model, usage) = (RequestId::current(), generation.model().to_owned(), generation.usage());
        Self { request_id, model, options, usage, stop: Stop::default(), has_calls: false, open: None, index: 0 }
    }

    fn message(&mut self, content: Vec<Block>) -> Message {
        let (id, model, stop) = (self.id(), self.model.clone(), mem::take(&mut self.stop));
        Message { id, r#type: "message", role: "assistant", model, content, stop, usage: self.usage.into() }
    }

    /// Takes in all of an output but its parts, which it returns.
    fn note(&mut self, output: Output, usage: engine::Usage) -> Vec<Part> {
        self.usage = usage;
        self.has_calls |= output.parts.iter().any(|part| matches!(part, Part::Call(_)));
        // The model's own stop strings end its turn.
        let stop_sequence = output.stop.filter(|found| !self.has_calls && self.options.stop_sequences.contains(found));
        let stop_reason = output.finish.map(|finish| match finish {
            FinishReason::Length if usage.generated < self.options.max_tokens => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
            _ if self.has_calls => "tool_use",
            _ if stop_sequence.is_some() => "stop_sequence",
            _ => "end_turn",
        });
        self.stop = Stop { stop_reason, stop_sequence };
        output.parts
    }

    fn open(&mut self, open: Open, content_block: Block, events: &mut Events) {
        self.close(events);
        self.open = Some(open);
        send(events, "content_block_start", EventBody::BlockStart { index: self.index, content_block });
    }

    fn grow(&self, delta: Delta, events: &mut Events) {
        send(events, "content_block_delta", EventBody::BlockDelta { index: self.index, delta });
    }

    fn close(&mut self, events: &mut Events) {
        let Some(open) = self.open.take() else { return };
        if let Open::Thinking(omitted) = open {
            self.grow(Delta::Signature { signature: opaque::encode(&omitted) }, events);
        }
        send(events, "content_block_stop", EventBody::BlockStop { index: self.index });
        self.index += 1;
    }
}

impl Reply for Writer {
    type Whole = Message;

    fn id(&self) -> String {
        format!("msg_{}", self.request_id)
    }

    fn whole(mut self, mut sequences: Vec<(Output, engine::Usage)>) -> Message {
        let (output, usage) = sequences.remove(0);
        let mut content = Vec::new();
        for part in self.note(output, usage) {
            match part {
                Part::Content(text) => content.push(Block::Text { text }),
                Part::Reasoning(text) => {
                    let (thinking, omitted) =
                        if self.options.shows_thinking { (text, String::new()) } else { (String::new(), text) };
                    content.push(Block::Thinking { thinking, signature: opaque::encode(&omitted) });
                }
                Part::Call(name) => content.push(tool_use(name)),
                // An input that was cut off stays empty, since it has to be an object.
                Part::Arguments(json) => {
                    let object = RawValue::from_string(json).ok().filter(|json| json.get().starts_with('{'));
                    if let (Some(Block::ToolUse { input, .. }), Some(object)) = (content.last_mut(), object) {
                        *input = object;
                    }
                }
            }
        }
        self.message(content)
    }

    fn begin(&mut self, events: &mut Events) {
        send(events, "message_start", EventBody::MessageStart { message: self.message(Vec::new()) });
    }

    fn push(&mut self, _: usize, output: Output, usage: engine::Usage, events: &mut Events) {
        for part in self.note(output, usage) {
            match part {
                Part::Content(text) => {
                    if !matches!(self.open, Some(Open::Text)) {
                        self.open(Open::Text, Block::Text { text: String::new() }, events);
                    }
                    self.grow(Delta::Text { text }, events);
                }
                Part::Reasoning(thinking) => {
                    if !matches!(self.open, Some(Open::Thinking(_))) {
                        let block = Block::Thinking { thinking: String::new(), signature: String::new() };
                        self.open(Open::Thinking(String::new()), block, events);
                    }
                    match &mut self.open {
                        Some(Open::Thinking(omitted)) if !self.options.shows_thinking => *omitted += &thinking,
                        _ => self.grow(Delta::Thinking { thinking }, events),
                    }
                }
                Part::Call(name) => self.open(Open::ToolUse, tool_use(name), events),
                Part::Arguments(partial_json) => self.grow(Delta::InputJson { partial_json }, events),
            }
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        send(events, "ping", EventBody::Empty {});
    }

    fn end(mut self, error: Option<Error>, events: &mut Events) {
        if let Some(error) = error {
            return events
                .push_back(events::named(Some("error"), &AnthropicError::new(&error.into(), &self.request_id)));
        }
        self.close(events);
        send(events, "message_delta", EventBody::MessageDelta { delta: self.stop, usage: self.usage.into() });
        send(events, "message_stop", EventBody::Empty {});
    }
}

fn tool_use(name: String) -> Block {
    let input = RawValue::from_string("{}".to_owned()).expect("it is JSON");
    Block::ToolUse { id: format!("toolu_{}", call_id(rand::random())), name, input }
}

fn send(events: &mut Events, name: &'static str, body: EventBody) {
    events.push_back(events::named(Some(name), &StreamEvent { r#type: name, body }));
}
