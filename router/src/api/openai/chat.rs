//! `/v1/chat/completions`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    messages::conversation,
    options::{self, Delivery, Options},
    reply::Writer,
};
use crate::{
    api::{ApiError, body::fields},
    chat::{answer::Part, call_id},
    engine::{Dialect, Error, Generation, Output, Prompt, Request},
    text::Token,
};

const DIALECT: Dialect = Dialect { prompt: "messages", top_n: "top_logprobs", ..options::DIALECT };
const NEWER_DIALECT: Dialect = Dialect { max_new_tokens: "max_completion_tokens", ..DIALECT };

#[derive(Deserialize, JsonSchema)]
pub struct OutputFields {
    /// Wins over `max_tokens`.
    #[schemars(range(min = 1))]
    max_completion_tokens: Option<i64>,
    /// Lists each token with its logprob.
    logprobs: Option<bool>,
    /// Lists the likeliest tokens of each step; by default up to 20. Needs `logprobs`.
    #[schemars(range(min = 0))]
    top_logprobs: Option<i64>,
}

pub fn translate(body: &Value) -> Result<(Request, Delivery, MessageWriter), ApiError> {
    let given: OutputFields = fields(body)?;
    let wants_logprobs = given.logprobs == Some(true);
    if !wants_logprobs && given.top_logprobs.is_some_and(|count| count != 0) {
        return Err(Error::invalid("top_logprobs", "needs `logprobs` to be true").into());
    }
    let dialect = if given.max_completion_tokens.is_some() { &NEWER_DIALECT } else { &DIALECT };
    let conversation = conversation(body)?;
    let has_tools = conversation.offer.is_some();
    let (mut request, delivery) = fields::<Options>(body)?.translate(dialect, vec![Prompt::Chat(conversation)])?;
    if has_tools && request.grammar.is_some() {
        return Err(Error::Tool("`tools` cannot go with `response_format`. Leave one out".to_owned()).into());
    }
    request.max_new_tokens = given.max_completion_tokens.or(request.max_new_tokens);
    request.sampling.top_n = given.top_logprobs;
    Ok((request, delivery, MessageWriter { wants_logprobs, role: Some("assistant"), calls: 0 }))
}

#[derive(Clone)]
pub struct MessageWriter {
    wants_logprobs: bool,
    /// Taken when it has been written, since clients join the strings of all deltas.
    role: Option<&'static str>,
    /// How many calls have begun.
    calls: usize,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Content {
    Whole(Whole),
    Chunk(Chunk),
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatCompletion")]
pub struct Whole {
    message: Message,
    logprobs: Option<Logprobs>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatCompletionChunk")]
pub struct Chunk {
    delta: Message,
    logprobs: Option<Logprobs>,
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "Answer")]
pub struct Message {
    /// In a stream, only the first chunk has it.
    #[schemars(example = &"assistant")]
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Null beside calls or reasoning, if there is no text.
    content: Option<String>,
    /// The model's thinking.
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// In a stream, only the first piece of a call has its id, type and name.
#[derive(Default, Serialize, JsonSchema)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(inline)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON.
    arguments: String,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobs")]
pub struct Logprobs {
    content: Vec<Position>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Position {
    #[serde(flatten)]
    chosen: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Serialize, JsonSchema)]
struct Candidate {
    token: String,
    logprob: f32,
    /// In UTF-8, and perhaps only part of a character.
    bytes: Vec<u8>,
}

impl Writer for MessageWriter {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Content = Content;

    fn write(&mut self, generation: &Generation, outputs: &[Output], is_chunk: bool) -> Content {
        let candidate = |token: &Token, logprob: f32| Candidate {
            token: token.text.clone(),
            logprob,
            bytes: generation.bytes_of(token.id).to_vec(),
        };
        let positions = outputs.iter().filter(|output| !output.token.special).map(|output| Position {
            chosen: candidate(&output.token, output.logprob),
            top_logprobs: output.top.iter().map(|(token, logprob)| candidate(token, *logprob)).collect(),
        });
        let logprobs = self.wants_logprobs.then(|| Logprobs { content: positions.collect() });
        let message = self.message(outputs.iter().flat_map(|output| &output.parts), is_chunk);
        if is_chunk {
            Content::Chunk(Chunk { delta: message, logprobs })
        } else {
            Content::Whole(Whole { message, logprobs })
        }
    }

    fn stop_reason(&self) -> &'static str {
        if self.calls > 0 { "tool_calls" } else { "stop" }
    }
}

impl MessageWriter {
    fn message<'a>(&mut self, parts: impl Iterator<Item = &'a Part>, is_chunk: bool) -> Message {
        let mut message = Message { role: self.role.take(), ..Message::default() };
        for part in parts {
            match part {
                Part::Reasoning(text) => message.reasoning_content += text,
                Part::Content(text) => *message.content.get_or_insert_default() += text,
                Part::Call(name) => {
                    message.tool_calls.push(Call {
                        index: is_chunk.then_some(self.calls),
                        id: Some(call_id(rand::random())),
                        kind: Some("function"),
                        function: Function { name: Some(name.clone()), arguments: String::new() },
                    });
                    self.calls += 1;
                }
                Part::Arguments(text) => {
                    if message.tool_calls.is_empty() {
                        message.tool_calls.push(Call { index: Some(self.calls - 1), ..Call::default() });
                    }
                    message.tool_calls.last_mut().expect("a call was just added").function.arguments += text;
                }
            }
        }
        if self.calls == 0 && message.reasoning_content.is_empty() {
            message.content.get_or_insert_default();
        }
        message
    }
}
