//! `/v1/chat/completions`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    options::{self, Delivery},
    reply::Writer,
};
use crate::{
    api::{ApiError, body::fields, lazy::Lazy},
    chat::{Conversation, answer::Part, call_id},
    engine::{Dialect, Error, Output, Prompt, Request, Scores},
    text::Token,
};

const DIALECT: Dialect = Dialect { prompt: "messages", top_n: "top_logprobs", ..options::DIALECT };

#[derive(Deserialize, JsonSchema)]
pub struct OutputFields {
    /// Lists each token with its logprob.
    logprobs: Option<bool>,
    /// Lists the likeliest tokens of each step; by default up to 20. Needs `logprobs`.
    #[schemars(range(min = 0))]
    top_logprobs: Option<i64>,
}

pub fn translate(body: &Value, conversation: Conversation) -> Result<(Request, Delivery, MessageWriter), ApiError> {
    let given: OutputFields = fields(body)?;
    let wants_logprobs = given.logprobs == Some(true);
    if !wants_logprobs && given.top_logprobs.is_some_and(|count| count != 0) {
        return Err(Error::invalid("top_logprobs", "needs `logprobs` to be true").into());
    }
    let (mut request, delivery) = options::translate(body, DIALECT, vec![Prompt::Chat(Box::new(conversation))])?;
    request.sampling.top_n = given.top_logprobs;
    let top_n = wants_logprobs.then(|| given.top_logprobs.unwrap_or(0) as usize);
    let skips_special = request.skip_special_tokens;
    Ok((request, delivery, MessageWriter { top_n, skips_special, role: Some("assistant"), calls: 0 }))
}

#[derive(Clone)]
pub struct MessageWriter {
    /// Set if logprobs are wanted.
    top_n: Option<usize>,
    skips_special: bool,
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
    content: Lazy<Position>,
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
    const LISTS_PROMPT_IN_CHOICES: bool = false;
    type Content = Content;

    fn lists_tokens(&self) -> bool {
        self.top_n.is_some()
    }

    fn write(&mut self, output: Output, is_chunk: bool) -> Content {
        let logprobs = self.top_n.map(|top_n| Logprobs::of(output.tokens, top_n, self.skips_special));
        let message = self.message(output.parts, is_chunk);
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

impl Logprobs {
    fn of(tokens: Scores, top_n: usize, skips_special: bool) -> Self {
        let shown = tokens.iter(top_n).filter(move |scored| !(skips_special && scored.token.special));
        let candidate = move |(token, logprob): (Token, f32)| Candidate {
            bytes: tokens.bytes_of(token.id).to_vec(),
            token: token.text,
            logprob,
        };
        let positions = shown.filter_map(move |scored| {
            let top_logprobs = scored.top.into_iter().map(&candidate).collect();
            Some(Position { chosen: candidate((scored.token, scored.logprob?)), top_logprobs })
        });
        Self { content: Lazy::new(positions) }
    }
}

impl MessageWriter {
    fn message(&mut self, parts: Vec<Part>, is_chunk: bool) -> Message {
        let mut message = Message { role: self.role.take(), ..Message::default() };
        for part in parts {
            match part {
                Part::Reasoning(text) => message.reasoning_content += &text,
                Part::Content(text) => *message.content.get_or_insert_default() += &text,
                Part::Call(name) => {
                    message.tool_calls.push(Call {
                        index: is_chunk.then_some(self.calls),
                        id: Some(call_id(rand::random())),
                        kind: Some("function"),
                        function: Function { name: Some(name), arguments: String::new() },
                    });
                    self.calls += 1;
                }
                Part::Arguments(text) => {
                    if message.tool_calls.is_empty() {
                        message.tool_calls.push(Call { index: Some(self.calls - 1), ..Call::default() });
                    }
                    message.tool_calls.last_mut().expect("a call was just added").function.arguments += &text;
                }
            }
        }
        if self.calls == 0 && message.reasoning_content.is_empty() {
            message.content.get_or_insert_default();
        }
        message
    }
}
