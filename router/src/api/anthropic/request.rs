//! A request of the Messages API.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{messages::MessageFields, reply::Options, tools::ToolFields};
use crate::{
    api::{
        ApiError,
        body::fields,
        conversation::{self, TemplateFields},
        extensions::Extensions,
        grammar,
        hosted_tools::HostedTools,
        openai, reasoning,
        sampling::{self, SamplingFields},
        shapes,
        unsupported::Supported,
    },
    chat::{Conversation, Effort, Reasoning},
    engine::{Dialect, Error, Prompt, Request},
    text::StopMode,
};

const DIALECT: Dialect =
    Dialect { prompt: "messages", stop: "stop_sequences", grammar: "output_config.format", ..openai::DIALECT };

static SUPPORTED: LazyLock<Supported> = LazyLock::new(|| Supported::of::<Body>(&[]));

#[derive(JsonSchema)]
#[schemars(rename = "MessagesRequest")]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct Body {
    #[serde(flatten)]
    prompt: CountBody,
    #[serde(flatten)]
    output: OutputFields,
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    extensions: Extensions,
}

#[derive(JsonSchema)]
#[schemars(rename = "TokenCountRequest")]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct CountBody {
    /// The model or one of its adapters. A server with no adapters takes any name.
    model: Option<String>,
    #[serde(flatten)]
    messages: MessageFields,
    #[serde(flatten)]
    tools: ToolFields,
    #[serde(flatten)]
    config: ConfigField,
    #[serde(flatten)]
    template: TemplateFields,
}

#[derive(Deserialize, JsonSchema)]
struct OutputFields {
    /// It must fit beside the prompt; above 1024, only 1024 must.
    #[schemars(range(min = 1))]
    max_tokens: i64,
    /// By default up to 32. They are left out of the text, and do not apply to thinking or calls.
    stop_sequences: Option<Vec<String>>,
    stream: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct ConfigField {
    output_config: Option<OutputConfig>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct OutputConfig {
    pub effort: Option<Effort>,
    #[schemars(with = "Option<shapes::Format>")]
    format: Option<Value>,
}

pub fn translate(body: &Value) -> Result<(Request, Options, HostedTools), ApiError> {
    let (conversation, hosted_tools) = conversation(body)?;
    let given: OutputFields = fields(body)?;
    // `output_format` is its name in an earlier version of the API.
    let format = fields::<ConfigField>(body)?.output_config.and_then(|config| config.format);
    let format = format.as_ref().or(body.get("output_format").filter(|given| !given.is_null()));
    let mut request = Request {
        max_new_tokens: Some(given.max_tokens),
        stop: given.stop_sequences.unwrap_or_default(),
        grammar: grammar::read(DIALECT.grammar, format)?,
        ..Request::new(DIALECT, vec![Prompt::Chat(Box::new(conversation))], StopMode::Remove)
    };
    sampling::apply(body, &mut request)?;
    request.kept_bytes = request.stop.iter().map(String::len).sum();
    let options = Options {
        is_stream: given.stream == Some(true),
        max_tokens: given.max_tokens as usize,
        stop_sequences: request.stop.clone(),
        shows_thinking: body["thinking"]["display"] != "omitted",
    };
    Ok((request, options, hosted_tools))
}

/// The part of a request that decides the prompt.
pub fn conversation(body: &Value) -> Result<(Conversation, HostedTools), ApiError> {
    SUPPORTED.refuse_others(body)?;
    Error::refuse_any(["compaction", "resumption", "thread"].map(|field| (field, !body[field].is_null())))?;
    conversation::check_size(body, DIALECT.prompt)?;
    let history = fields::<MessageFields>(body)?.history()?;
    let (tool_config, hosted_tools) = fields::<ToolFields>(body)?.tool_config(history.tool_changes)?;
    let ending = conversation::prefill_ending(&history.messages);
    let mut conversation = conversation::read(body, DIALECT.prompt, history.messages, ending, tool_config)?;
    let effort = history.effort.or(fields::<ConfigField>(body)?.output_config.and_then(|config| config.effort));
    reasoning::set(&mut conversation.reasoning.effort, "output_config.effort", effort)?;
    // A client that has not asked for thinking expects the first block to be text.
    if conversation.reasoning == Reasoning::default() {
        conversation.reasoning.enabled = Some(false);
    }
    Ok((conversation, hosted_tools))
}
