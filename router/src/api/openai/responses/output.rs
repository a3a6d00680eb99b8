//! An item of the output while it is being generated, and the events that tell of it.

use std::collections::HashMap;

use super::{
    shapes::{Call, Change, ContentPart, EventBody, ItemBody, OutputItem, Status},
    store::{Id, Item},
    tools::{Original, custom_input},
};
use crate::{
    api::opaque,
    chat::{answer::Part, call_id},
};

/// An event's type and body.
pub type Update = (&'static str, EventBody);

pub struct OpenItem {
    id: Id,
    index: usize,
    kind: Kind,
    text: String,
}

enum Kind {
    Message,
    Reasoning { is_encoded: bool },
    FunctionCall(Call),
    CustomToolCall(Call),
}

impl OpenItem {
    /// The empty item that `part` starts, at `index` of the output.
    pub fn new(part: &Part, index: usize, tools: &HashMap<String, Original>, encodes_reasoning: bool) -> Self {
        let kind = match part {
            Part::Reasoning(_) => Kind::Reasoning { is_encoded: encodes_reasoning },
            Part::Call(name) => {
                let unknown = || Original { name: name.clone(), namespace: None, is_custom: false };
                let Original { name, namespace, is_custom } = tools.get(name).cloned().unwrap_or_else(unknown);
                let call = Call { call_id: format!("call_{}", call_id(rand::random())), name, namespace };
                if is_custom { Kind::CustomToolCall(call) } else { Kind::FunctionCall(call) }
            }
            Part::Content(_) | Part::Arguments(_) => Kind::Message,
        };
        Self { id: Id::random(), index, kind, text: String::new() }
    }

    pub fn is_continued_by(&self, part: &Part) -> bool {
        matches!(
            (&self.kind, part),
            (Kind::Message, Part::Content(_)) | (Kind::Reasoning { .. }, Part::Reasoning(_)) | (_, Part::Arguments(_))
        )
    }

    pub fn opening(&self) -> impl Iterator<Item = Update> + use<> {
        let item = EventBody::Item { output_index: self.index, item: self.item(Status::InProgress) };
        let part = self.part().map(|part| self.update("response.content_part.added", Change::Part { part }));
        [("response.output_item.added", item)].into_iter().chain(part)
    }

    pub fn grow(&mut self, part: Part) -> Option<Update> {
        let (Part::Content(delta) | Part::Reasoning(delta) | Part::Arguments(delta)) = part else { return None };
        self.text += &delta;
        let name = match self.kind {
            Kind::Message => "response.output_text.delta",
            Kind::Reasoning { .. } => "response.reasoning_text.delta",
            Kind::FunctionCall(_) => "response.function_call_arguments.delta",
            // Its input is inside a JSON string, which is decoded when it is whole.
            Kind::CustomToolCall(_) => return None,
        };
        Some(self.update(name, Change::Delta { delta }))
    }

    pub fn close(self, status: Status) -> (Item, Vec<Update>) {
        let text = self.text.clone();
        let mut updates = match &self.kind {
            Kind::Message => vec![self.update("response.output_text.done", Change::Text { text })],
            Kind::Reasoning { .. } => vec![self.update("response.reasoning_text.done", Change::Text { text })],
            Kind::FunctionCall(call) => {
                let change = Change::Arguments { name: call.name.clone(), arguments: text };
                vec![self.update("response.function_call_arguments.done", change)]
            }
            Kind::CustomToolCall(_) => {
                let input = custom_input(&text);
                vec![
                    self.update("response.custom_tool_call_input.delta", Change::Delta { delta: input.clone() }),
                    self.update("response.custom_tool_call_input.done", Change::Input { input }),
                ]
            }
        };
        updates.extend(self.part().map(|part| self.update("response.content_part.done", Change::Part { part })));
        let item = self.item(status);
        updates.push(("response.output_item.done", EventBody::Item { output_index: self.index, item: item.clone() }));
        (item, updates)
    }

    fn name(&self) -> String {
        self.id.named(match self.kind {
            Kind::Message => "msg",
            Kind::Reasoning { .. } => "rs",
            Kind::FunctionCall(_) => "fc",
            Kind::CustomToolCall(_) => "ctc",
        })
    }

    fn part(&self) -> Option<ContentPart> {
        match self.kind {
            Kind::Message => Some(ContentPart::OutputText { text: self.text.clone(), annotations: [], logprobs: [] }),
            Kind::Reasoning { .. } => Some(ContentPart::ReasoningText { text: self.text.clone() }),
            Kind::FunctionCall(_) | Kind::CustomToolCall(_) => None,
        }
    }

    fn item(&self, status: Status) -> Item {
        let has_ended = status != Status::InProgress;
        let content = Vec::from_iter(self.part().filter(|_| has_ended));
        let body = match &self.kind {
            Kind::Message => ItemBody::Message { role: "assistant", content },
            Kind::Reasoning { is_encoded } => {
                let encrypted_content = (*is_encoded && has_ended).then(|| opaque::encode(&self.text));
                ItemBody::Reasoning { summary: [], content, encrypted_content }
            }
            Kind::FunctionCall(call) => ItemBody::FunctionCall { call: call.clone(), arguments: self.text.clone() },
            Kind::CustomToolCall(call) => {
                ItemBody::CustomToolCall { call: call.clone(), input: custom_input(&self.text) }
            }
        };
        Item::new(self.id, &OutputItem { body, id: self.name(), status })
    }

    fn update(&self, name: &'static str, change: Change) -> Update {
        let content_index = matches!(self.kind, Kind::Message | Kind::Reasoning { .. }).then_some(0);
        let logprobs = name.starts_with("response.output_text.").then_some([]);
        (name, EventBody::InItem { item_id: self.name(), output_index: self.index, content_index, change, logprobs })
    }
}
