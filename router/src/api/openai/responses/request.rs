//! A request of the Responses API.

use std::sync::{Arc, LazyLock};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    input::{self, Reader},
    reply::Options,
    shapes::Echo,
    store::{Item, Store},
    tools::{self, Tools},
};
use crate::{
    api::{
        ApiError,
        body::fields,
        conversation::{self, TemplateFields},
        extensions::Extensions,
        grammar,
        hosted_tools::HostedTools,
        openai,
        sampling::{self, SamplingFields},
        shapes::{self, Either},
        text_or::TextOr,
        unsupported::Supported,
    },
    chat::{Ending, JsonObject, Message, Role},
    engine::{Dialect, Error, Prompt, Request},
    text::StopMode,
};

const DIALECT: Dialect =
    Dialect { prompt: "input", max_new_tokens: "max_output_tokens", grammar: "text.format", ..openai::DIALECT };

static SUPPORTED: LazyLock<Supported> = LazyLock::new(|| Supported::of::<Body>(&[]));

#[derive(JsonSchema)]
#[schemars(rename = "ResponsesRequest")]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct Body {
    /// The model or one of its adapters. A server with no adapters takes any name.
    model: Option<String>,
    /// What the user says, or the items of a conversation.
    input: Option<TextOr<Either<input::Item, input::Message>>>,
    /// `auto`, the default, `none`, `required`, `allowed_tools`, or a tool's `type` and `name`.
    tool_choice: Option<Either<shapes::Mode, JsonObject>>,
    #[serde(flatten)]
    fields: Fields,
    #[serde(flatten)]
    template: TemplateFields,
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    extensions: Extensions,
}

#[derive(Deserialize, JsonSchema)]
struct Fields {
    /// A system message. Later responses do not inherit it.
    instructions: Option<String>,
    /// The input and output of this stored response, and of those before it, go before `input`.
    previous_response_id: Option<String>,
    #[schemars(with = "Option<Vec<tools::Tool>>")]
    tools: Option<Vec<Value>>,
    /// False allows one call at most.
    parallel_tool_calls: Option<bool>,
    /// Default: all the room left. It must fit beside the prompt; above 1024, only 1024 must.
    #[schemars(range(min = 1))]
    max_output_tokens: Option<i64>,
    text: Option<Text>,
    /// `reasoning.encrypted_content` adds that field to reasoning items.
    include: Option<Vec<String>>,
    /// Default: true.
    store: Option<bool>,
    stream: Option<bool>,
    /// Comes back as it is.
    metadata: Option<JsonObject>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
#[schemars(inline)]
struct Text {
    #[schemars(with = "Option<shapes::Format>")]
    format: Option<Value>,
}

/// `max_bytes` bounds the stored items that the request may bring.
pub fn translate(
    mut body: Value,
    store: Arc<Store>,
    max_bytes: usize,
) -> Result<(Request, Options, HostedTools), ApiError> {
    let values = conversation::check_size(&body, DIALECT.prompt)?;
    let given: Fields = fields(&body)?;
    let includes = |name: &str| given.include.iter().flatten().any(|included| included == name);
    refuse_unsupported(&body, includes("message.output_text.logprobs"))?;
    let encodes_reasoning = includes("reasoning.encrypted_content");

    let mut reader = Reader::new(&store, given.store != Some(false) && store.is_on(), max_bytes, values);
    if let Some(instructions) = given.instructions.as_deref().filter(|text| !text.is_empty()) {
        reader.turns.0.push(Message::new(Role::System, instructions));
    }
    if let Some(id) = &given.previous_response_id {
        reader.read_previous(id)?;
    } else if body["input"].is_null() {
        return Err(Error::invalid("input", "is missing. Send a text or a list of items").into());
    }
    reader.read_input(body["input"].take())?;
    let Reader { turns, tools: more_tools, items, .. } = reader;
    let mut messages = turns.finish();
    if body["reasoning"]["context"] == "current_turn" {
        let earlier = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        messages[..earlier].iter_mut().for_each(|message| message.reasoning = None);
    }

    let (mut listed, is_parallel) = (given.tools.unwrap_or_default(), given.parallel_tool_calls != Some(false));
    let choice = if body["tool_choice"].is_null() { json!("auto") } else { body["tool_choice"].take() };
    let mut tools = Tools::read(&listed, &more_tools)?;
    let tool_config = tools.config(&choice, is_parallel)?;
    let conversation = conversation::read(&body, DIALECT.prompt, messages, Ending::NewTurn, tool_config)?;

    let format = given.text.and_then(|text| text.format);
    let mut request = Request {
        max_new_tokens: given.max_output_tokens,
        grammar: grammar::read(DIALECT.grammar, format.as_ref())?,
        ..Request::new(DIALECT, Vec::new(), StopMode::Remove)
    };
    sampling::apply(&body, &mut request)?;

    listed.retain(tools::is_served);
    let echo = Echo::new([
        ("instructions", given.instructions.into()),
        ("previous_response_id", given.previous_response_id.into()),
        ("tools", listed.into()),
        ("tool_choice", choice),
        ("parallel_tool_calls", is_parallel.into()),
        ("max_output_tokens", given.max_output_tokens.into()),
        ("text", json!({"format": format.unwrap_or_else(|| json!({"type": "text"}))})),
        ("reasoning", json!({"effort": conversation.reasoning.effort, "summary": null})),
        ("temperature", body["temperature"].take()),
        ("top_p", body["top_p"].take()),
        // Also for `auto`: a prompt that fits needs none, and one that does not is refused, so nothing is lost.
        ("truncation", "disabled".into()),
        ("metadata", given.metadata.unwrap_or_default().into()),
    ]);
    request.prompts.push(Prompt::Chat(Box::new(conversation)));
    request.kept_bytes = echo.bytes() + items.iter().flatten().map(Item::bytes).sum::<usize>();
    let (is_stream, stored) = (given.stream == Some(true), items.map(|items| (store, items)));
    Ok((request, Options { is_stream, echo, encodes_reasoning, tools: tools.originals, stored }, tools.hosted))
}

fn refuse_unsupported(body: &Value, includes_logprobs: bool) -> Result<(), Error> {
    SUPPORTED.refuse_others(body)?;
    if includes_logprobs || body["top_logprobs"].as_f64().is_some_and(|count| count != 0.0) {
        let field = if includes_logprobs { "include" } else { "top_logprobs" };
        return Err(Error::invalid(field, "asks for logprobs, which this route lacks. Use /v1/chat/completions"));
    }
    let differs = |value: &Value, neutral: Value| !value.is_null() && *value != neutral;
    if differs(&body["conversation"], Value::Null) {
        return Err(Error::replaced("conversation", "previous_response_id"));
    }
    Error::refuse_any([
        ("background", differs(&body["background"], false.into())),
        ("context_management", differs(&body["context_management"], json!([]))),
        ("moderation", differs(&body["moderation"], Value::Null)),
        ("prompt", differs(&body["prompt"], Value::Null)),
    ])
}
