//! Fits a history to a chat template, so that all of it reaches the prompt.
//!
//! A template is probed once, for the repairs that it needs. One that needs none gets a chat just as transformers would
//! give it.

mod calls;
mod probe;
mod repair;
mod schemas;
mod tools;
mod turns;

pub use calls::call_id;
use repair::{Repair::*, Repairs, Speaker};
use schemas::SchemaPart;
use serde_json::Value;
use tools::ToolsPlace;

use super::{
    Compiled, Content, Ending, ImageSpelling, JsonObject, Message, Piece, format::Format, images::Showing,
    template::is_too_much,
};

/// What one template needs.
pub struct History {
    /// Without tools, and with.
    shapes: [Shape; 2],
}

/// What is to be rendered.
#[derive(Clone, Copy)]
pub(super) struct Chat<'a> {
    pub messages: &'a [Message],
    pub tools: Option<&'a [Value]>,
    pub variables: &'a JsonObject,
    pub ending: Ending,
    pub images: Option<&'a Showing<'a>>,
}

#[derive(Clone)]
struct Shape {
    repairs: Repairs,
    tools: ToolsPlace,
}

impl History {
    pub fn probe(template: &Compiled, format: &Format) -> Self {
        Self { shapes: probe::shapes(template, format) }
    }

    /// No probe foresees all that a template can fail on, such as a kind of schema. So a chat that fails is tried again
    /// in plainer shapes, and the first error stands only if none renders.
    pub(super) fn render(&self, template: &Compiled, format: &Format, chat: Chat) -> Result<String, String> {
        let (shape, tools) = (&self.shapes[usize::from(chat.tools.is_some())], chat.tools);
        let render = |shape: &Shape, tools: Option<&[Value]>| shape.render(template, format, Chat { tools, ..chat });
        let error = match render(shape, tools) {
            Err(error) if !is_too_much(&error) => error,
            outcome => return outcome,
        };
        let completed = tools.map(|tools| Vec::from_iter(tools.iter().map(tools::completed)));
        let places = [(&shape.tools, tools), (&shape.tools, completed.as_deref()), (&ToolsPlace::Described, tools)];
        let with_text = shape.repairs.with(&Speaker::ALL.map(NullAsEmpty));
        for repairs in [with_text, shape.repairs.plainest()] {
            for &(place, tools) in places.iter().take(if tools.is_some() { places.len() } else { 1 }) {
                match render(&Shape { repairs: repairs.clone(), tools: place.clone() }, tools) {
                    Err(error) if !is_too_much(&error) => {}
                    outcome => return outcome,
                }
            }
        }
        Err(error)
    }

    /// Also returns, for each placeholder in the prompt, the index of its image.
    pub(super) fn render_with_images(
        &self,
        template: &Compiled,
        format: &Format,
        chat: Chat,
        spelling: &ImageSpelling,
    ) -> Result<(String, Vec<usize>), String> {
        for showing in spelling.showings() {
            let prompt = self.render(template, format, Chat { images: Some(&showing), ..chat })?;
            let order = showing.order.take();
            if prompt.matches(&spelling.placeholder).count() == order.len() {
                return Ok((prompt, order));
            }
        }
        Err("the chat template drops or repeats an image. Put the images into messages of the user".to_owned())
    }
}

impl Shape {
    fn render(&self, template: &Compiled, format: &Format, chat: Chat) -> Result<String, String> {
        let Chat { tools, ending, images, .. } = chat;
        let (mut messages, mut variables) = (chat.messages.to_vec(), chat.variables.clone());
        if let Some(tools) = tools {
            let mut dropped = SchemaPart::ALL.to_vec();
            // Our own list of the tools has their whole schemas.
            dropped.retain(|&part| self.repairs.has(SchemaInDescription(part)) && self.tools != ToolsPlace::Described);
            self.tools.put(&schemas::describe(tools, &dropped), &mut messages, &mut variables, format);
        }
        if self.repairs.has(DefaultVariables) {
            let today = jiff::ZonedDateTime::now().strftime("%b %d %Y").to_string();
            variables.entry("datetime").or_insert(today.into());
            variables.entry("functions").or_insert("".into());
        }
        variables.insert("add_generation_prompt".to_owned(), (ending == Ending::NewTurn).into());
        let mut messages = self.fit(messages, template, format);
        if let Some(showing) = images {
            showing.order.take();
            for message in &mut messages {
                let takes_parts = !self.repairs.has(JoinParts(Speaker::of(message)));
                showing.apply(message, takes_parts);
            }
        }
        let open = messages.len().checked_sub(1).filter(|_| ending == Ending::Open);
        let messages = messages.into_iter().enumerate().map(|(at, message)| self.to_json(message, Some(at) == open));
        template.render(messages.collect(), variables, open.is_some())
    }

    fn fit(&self, messages: Vec<Message>, template: &Compiled, format: &Format) -> Vec<Message> {
        let repairs = &self.repairs;
        let mut messages = turns::fit_roles(messages, repairs, template);
        messages = turns::merge_where(messages, |first, second| match (first, second) {
            (Speaker::Calls, _) => repairs.has(MergeAfterCalls),
            (_, Speaker::Calls) => repairs.has(MergeAnswerAndCalls),
            _ => false,
        });
        if repairs.has(OneCallInTurn) {
            messages = calls::one_in_each_turn(messages);
        }
        calls::fit_fields(&mut messages, repairs, format);
        for message in messages.iter_mut().filter(|message| repairs.has(ThinkingIntoContent(Speaker::of(message)))) {
            move_thinking(message, template, format);
        }
        calls::write_as_text(&mut messages, repairs, format);
        let messages =
            turns::merge_where(calls::move_words(messages, repairs), |first, second| match (first, second) {
                (Speaker::User, _) => repairs.has(MergeUsers),
                (Speaker::Answer, Speaker::Answer) => repairs.has(MergeAnswers),
                _ => false,
            });
        turns::fit_order(messages, repairs)
    }

    fn to_json(&self, mut message: Message, is_open: bool) -> Value {
        let (repairs, speaker) = (&self.repairs, Speaker::of(&message));
        message.tool_calls.iter_mut().for_each(|call| calls::fit_arguments(call, repairs));
        let is_empty = message.text().is_empty();
        if is_empty && !is_open && speaker == Speaker::Calls && repairs.has(EmptyAsNull) {
            message.content = Content::Null;
        } else if is_empty && !is_open && repairs.has(EmptyAsSpace(speaker)) {
            message.content = Content::Text(" ".to_owned());
        }
        let needs_text = match &message.content {
            Content::Null => is_open || repairs.has(NullAsEmpty(speaker)),
            _ => is_empty || repairs.has(JoinParts(speaker)),
        };
        if needs_text {
            message.text_mut();
        }
        if repairs.has(ContentAsParts) && !matches!(message.content, Content::Parts(_)) {
            message.content = Content::Parts(vec![Piece::Text(message.text().into_owned())]);
        }
        let (thinking, is_null) = (message.reasoning.clone(), message.content == Content::Null);
        let mut json = Value::from(message);
        if is_null && speaker == Speaker::Calls && repairs.has(ExplicitNull) {
            json["content"] = Value::Null;
        }
        for repair in &repairs.0 {
            if let (ThinkingField(name), Some(thinking)) = (repair, &thinking) {
                json[name] = thinking.as_str().into();
            }
        }
        json
    }
}

/// Puts it before the content, as the model wrote it.
fn move_thinking(message: &mut Message, template: &Compiled, format: &Format) {
    // The content would then stand inside other tags.
    let is_wrapped = format.has_channels || !format.answer.open.text().is_empty();
    let Some(tags) = format.thinking.as_ref().filter(|_| !is_wrapped) else { return };
    let (open, close) = (tags.open.text(), tags.close.text());
    // Some clients leave it in the content as well.
    let is_there = message.text().contains(&close);
    let Some(thought) = message.reasoning.take_if(|thought| !thought.is_empty() && !is_there) else { return };
    // Words, and tags in the manner of XML, stand on lines of their own, and the template shows if an empty line follows.
    let gap = if close.starts_with("</") || open.contains(' ') { "\n" } else { "" };
    let more = if template.source.contains(&format!(r"{close}\n\n")) { gap } else { "" };
    message.text_mut().insert_str(0, &format!("{open}{gap}{thought}{gap}{close}{gap}{more}"));
}
