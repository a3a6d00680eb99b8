//! Every route, with what the OpenAPI document says of it.

use schemars::JsonSchema;
use serde_json::{Value, json};

use super::{
    anthropic::{self, AnthropicError},
    error::ErrorReply,
    hosted::{self, Predictions},
    mii,
    openai::{
        self, ChatChunk, ChatReply, ChatRequest, CompletionReply, CompletionRequest, OpenAiError, adapters, responses,
    },
    openapi::{Api, Cause},
    shapes::Either,
    status, tgi, tokenize,
};

const UNAVAILABLE: Cause = (503, "The server is starting or stopping.");
const ANY_POST: [Cause; 6] = [
    (400, "The body is not JSON in UTF-8."),
    (408, "The body did not arrive within `--client-timeout`."),
    (413, "The body is larger than `--payload-limit`, or the request would not fit the memory."),
    (415, "The content type is not `application/json`, or the body is compressed."),
    (429, "The server is full. Try again shortly."),
    UNAVAILABLE,
];
const INVALID: Cause = (422, "A field is wrong, or the chat template refuses. The message says which and why.");
const OPENAI_INVALID: Cause = (400, "The body is not JSON, a field is wrong, or the chat template refuses.");
const UNKNOWN_MODEL: Cause = (404, "The server has adapters, and `model` names neither one of them nor the model.");
const FAILED: Cause = (424, "A shard failed the request.");
const DONE: Option<&str> = Some("[DONE]");

const HEADERS: [(&str, &str); 10] = [
    ("x-compute-type", "The number of shards and their device."),
    ("x-compute-characters", "Characters in `inputs`."),
    ("x-compute-time", "Seconds in all. This and the rest are absent from a stream."),
    ("x-prompt-tokens", "Tokens in the prompt."),
    ("x-generated-tokens", "Tokens generated."),
    ("x-total-time", "Milliseconds in all."),
    ("x-validation-time", "Milliseconds of checking and tokenizing."),
    ("x-queue-time", "Milliseconds in the queue."),
    ("x-inference-time", "Milliseconds of generating."),
    ("x-time-per-token", "Milliseconds for each token."),
];

type Invocation = Either<tgi::Body, Either<ChatRequest, CompletionRequest>>;
type InvocationReply = Either<[tgi::Reply; 1], Either<ChatReply, CompletionReply>>;
type InvocationEvent = Either<tgi::StreamEvent, Either<ChatChunk, CompletionReply>>;
type InvocationError = Either<ErrorReply, OpenAiError>;

#[derive(JsonSchema)]
#[allow(dead_code, reason = "it is described, and never built")]
struct Instances {
    /// Up to `--max-client-batch-size` bodies, each for `/generate` or for chat.
    #[schemars(length(min = 1))]
    instances: Vec<Either<tgi::Body, ChatRequest>>,
}

pub fn all(has_key: bool) -> Api {
    let mut api = Api::new(has_key);
    openai_routes(&mut api);
    adapter_routes(&mut api);
    responses_routes(&mut api);
    anthropic_routes(&mut api);
    tgi_routes(&mut api);
    hosted_routes(&mut api);
    mii_routes(&mut api);
    status_routes(&mut api);
    api
}

fn prompt() -> Value {
    json!({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}})
}

fn chat() -> Value {
    json!({"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 40})
}

fn city() -> Value {
    json!({"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]})
}

fn with(mut body: Value, field: &str, value: Value) -> Value {
    body[field] = value;
    body
}

fn openai_routes(api: &mut Api) {
    api.section("OpenAI", "For the `openai` client.");
    let format = json!({"type": "json_schema", "json_schema": {"name": "place", "schema": city()}});
    let tool = json!({"type": "function", "function": {"name": "weather", "parameters": city()}});
    api.post::<ChatRequest, _>("/v1/chat/completions", openai::chat_completions, "Answer a conversation")
        .about("With `stream`, each token is an event that holds a ChatCompletionChunk, and `[DONE]` comes last.")
        .example("A question", chat())
        .example("A stream", with(chat(), "stream", true.into()))
        .example("JSON that fits a schema", with(chat(), "response_format", format))
        .example("A call of a tool", with(with(chat(), "tools", json!([tool])), "tool_choice", "required".into()))
        .gives::<ChatReply>()
        .streams::<ChatChunk, OpenAiError>(DONE)
        .fails::<OpenAiError>(&ANY_POST)
        .fails::<OpenAiError>(&[OPENAI_INVALID, UNKNOWN_MODEL, FAILED]);
    api.post::<CompletionRequest, _>("/v1/completions", openai::completions, "Continue a text")
        .about("With `stream`, each token is an event that holds a Completion, and `[DONE]` comes last.")
        .example("A text", json!({"prompt": "1, 2, 3,", "max_tokens": 20, "temperature": 0}))
        .example("A prompt's scores", json!({"prompt": "1, 2, 3,", "max_tokens": 1, "echo": true, "logprobs": 1}))
        .gives::<CompletionReply>()
        .streams::<CompletionReply, OpenAiError>(DONE)
        .fails::<OpenAiError>(&ANY_POST)
        .fails::<OpenAiError>(&[OPENAI_INVALID, UNKNOWN_MODEL, FAILED]);
    api.get("/v1/models", openai::models::list, "List the names of the model, and its adapters")
        .gives::<openai::models::Models>()
        .fails::<OpenAiError>(&[UNAVAILABLE]);
    api.get("/v1/models/{*model}", openai::models::one, "Show the model or an adapter")
        .gives::<openai::models::Model>()
        .fails::<OpenAiError>(&[(404, "The server has another model."), UNAVAILABLE]);
}

fn adapter_routes(api: &mut Api) {
    api.section("Adapters", "vLLM's routes for LoRA adapters. They need `--lora-directory`.");
    let closed = (403, "The server was started without `--lora-directory`.");
    api.post::<adapters::Load, _>("/v1/load_lora_adapter", adapters::load, "Add an adapter")
        .about("It is checked now. Each replica loads it when a request first needs it there.")
        .example("A checkpoint", json!({"lora_name": "sql", "lora_path": "sql/checkpoint-500"}))
        .gives_text("text/plain")
        .fails::<OpenAiError>(&ANY_POST)
        .fails::<OpenAiError>(&[(400, "A field is wrong, or the adapter cannot be used."), closed, FAILED]);
    api.post::<adapters::Unload, _>("/v1/unload_lora_adapter", adapters::unload, "Remove an adapter")
        .about("Its open requests finish.")
        .example("By its name", json!({"lora_name": "sql"}))
        .gives_text("text/plain")
        .fails::<OpenAiError>(&ANY_POST)
        .fails::<OpenAiError>(&[closed, (404, "There is no such adapter.")]);
}

fn responses_routes(api: &mut Api) {
    api.section("Responses", "OpenAI's API for agents.");
    let question = || json!({"input": "Name a city.", "max_output_tokens": 40});
    let format = json!({"format": {"type": "json_schema", "name": "place", "schema": city()}});
    let tools = json!([{"type": "function", "name": "weather", "parameters": city()}]);
    let absent = (404, "No response with this id is stored.");
    api.post::<responses::Body, _>("/v1/responses", responses::create, "Answer a list of items")
        .about("With `stream`, events are named by their `type`. The last holds the whole response.")
        .example("A question", question())
        .example("A stream", with(question(), "stream", true.into()))
        .example("JSON that fits a schema", with(question(), "text", format))
        .example("A call of a tool", with(with(question(), "tools", tools), "tool_choice", "required".into()))
        .gives::<responses::Snapshot>()
        .streams::<responses::StreamEvent, OpenAiError>(None)
        .fails::<OpenAiError>(&ANY_POST)
        .fails::<OpenAiError>(&[OPENAI_INVALID, UNKNOWN_MODEL, FAILED]);
    api.get("/v1/responses/{id}", responses::retrieve, "Show a stored response")
        .gives::<responses::Snapshot>()
        .fails::<OpenAiError>(&[(400, "`stream` is set."), absent]);
    api.delete("/v1/responses/{id}", responses::delete, "Forget a stored response")
        .gives::<responses::Deleted>()
        .fails::<OpenAiError>(&[absent, (429, "The server is full. Try again shortly.")]);
}

fn anthropic_routes(api: &mut Api) {
    api.section("Anthropic", "For the `anthropic` client.");
    let tools = json!([{"name": "weather", "input_schema": city()}]);
    let causes = [OPENAI_INVALID, (401, "The key is missing or wrong.")];
    api.post::<anthropic::Body, _>("/v1/messages", anthropic::create, "Answer a conversation")
        .about("With `stream`, events are named by their `type`, and `message_stop` or `error` comes last.")
        .example("A question", chat())
        .example("A stream", with(chat(), "stream", true.into()))
        .example("A call of a tool", with(with(chat(), "tools", tools), "tool_choice", json!({"type": "any"})))
        .gives::<anthropic::Message>()
        .streams::<anthropic::StreamEvent, AnthropicError>(None)
        .fails::<AnthropicError>(&ANY_POST)
        .fails::<AnthropicError>(&causes)
        .fails::<AnthropicError>(&[UNKNOWN_MODEL, FAILED]);
    api.post::<anthropic::CountBody, _>(
        "/v1/messages/count_tokens",
        anthropic::count_tokens,
        "Count a prompt's tokens",
    )
    .example("A question", json!({"messages": chat()["messages"]}))
    .gives::<anthropic::Count>()
    .fails::<AnthropicError>(&ANY_POST)
    .fails::<AnthropicError>(&causes);
}

fn tgi_routes(api: &mut Api) {
    api.section("TGI", "For `huggingface_hub` and `text-generation`.");
    let parameters = |parameters| with(prompt(), "parameters", parameters);
    api.post::<tgi::Body, _>("/generate", tgi::generate, "Continue a text")
        .example("Greedy", prompt())
        .example("Sampled, with details", parameters(json!({"max_new_tokens": 20, "top_p": 0.9, "details": true})))
        .example("A regex", parameters(json!({"grammar": {"type": "regex", "value": " [A-Z][a-z]{2,9}\\."}})))
        .gives::<tgi::Reply>()
        .headers(&HEADERS)
        .fails::<ErrorReply>(&ANY_POST)
        .fails::<ErrorReply>(&[INVALID, UNKNOWN_MODEL, FAILED]);
    api.post::<tgi::Body, _>("/generate_stream", tgi::generate_stream, "Continue a text, token by token")
        .about("Each event holds a StreamEvent. The last has `generated_text`, or is an Error. There is no `[DONE]`.")
        .example("Greedy", prompt())
        .streams::<tgi::StreamEvent, ErrorReply>(None)
        .headers(&HEADERS[..2])
        .fails::<ErrorReply>(&ANY_POST)
        .fails::<ErrorReply>(&[INVALID, UNKNOWN_MODEL, FAILED]);
    api.post::<tgi::Body, _>("/", tgi::root, "Continue a text, as a pipeline of transformers does")
        .about("Gives a list of one reply, or with `stream` events. `return_full_text` is on by default.")
        .example("Greedy", prompt())
        .example("A stream", with(prompt(), "stream", true.into()))
        .gives::<[tgi::Reply; 1]>()
        .streams::<tgi::StreamEvent, ErrorReply>(None)
        .headers(&HEADERS)
        .fails::<ErrorReply>(&ANY_POST)
        .fails::<ErrorReply>(&[INVALID, UNKNOWN_MODEL, FAILED]);
    api.post::<tokenize::Body, _>("/tokenize", tokenize::text, "Show a text's tokens")
        .example("A text", json!({"inputs": "Voilà a cat"}))
        .gives::<Vec<tokenize::Token>>()
        .fails::<ErrorReply>(&ANY_POST)
        .fails::<ErrorReply>(&[INVALID]);
    api.post::<ChatRequest, _>("/chat_tokenize", tokenize::chat, "Show a conversation's prompt and tokens")
        .example("A question", chat())
        .gives::<tokenize::ChatReply>()
        .fails::<ErrorReply>(&ANY_POST)
        .fails::<ErrorReply>(&[INVALID]);
}

fn hosted_routes(api: &mut Api) {
    api.section("Hosts", "What SageMaker and Vertex AI call.");
    api.post::<Invocation, _>("/invocations", hosted::invocations, "Answer a request of any kind")
        .about("`inputs` sends a body to `/`, else `messages` to chat, else `prompt` to completions.")
        .example("A text", prompt())
        .example("A question", chat())
        .gives::<InvocationReply>()
        .streams::<InvocationEvent, InvocationError>(DONE)
        .fails::<InvocationError>(&ANY_POST)
        .fails::<InvocationError>(&[OPENAI_INVALID, INVALID, UNKNOWN_MODEL, FAILED]);
    api.post::<Instances, _>("/vertex", hosted::vertex, "Answer several requests with a text each")
        .about("Also served at the path in `AIP_PREDICT_ROUTE`.")
        .example("A text and a question", json!({"instances": [prompt(), chat()]}))
        .gives::<Predictions>()
        .fails::<ErrorReply>(&ANY_POST)
        .fails::<ErrorReply>(&[INVALID, UNKNOWN_MODEL, FAILED]);
}

fn mii_routes(api: &mut Api) {
    api.section("MII", "DeepSpeed-MII's REST gateway.");
    api.post::<mii::Body, _>("/mii/{*deployment}", mii::generate, "Continue several texts")
        .about("The deployment may have any name. With `stream`, each event holds a MiiResponse.")
        .example("Two texts", json!({"prompts": ["A harbour is", "Tides are"], "max_new_tokens": 20}))
        .gives::<Vec<mii::Reply>>()
        .streams::<mii::Reply, ErrorReply>(None)
        .fails::<ErrorReply>(&ANY_POST)
        .fails::<ErrorReply>(&[INVALID, FAILED]);
    api.get("/healthz", mii::health, "As /health, with the text `ok`")
        .gives_text("text/plain")
        .fails::<status::Unhealthy>(&[(503, "It cannot generate now.")]);
}

fn status_routes(api: &mut Api) {
    api.section("Status", "For probes and scrapers. These take no place in the queue, and the probes need no key.");
    for (path, summary) in [("/health", "Ask whether it is ready"), ("/ping", "As /health"), ("/", "As /health")] {
        api.get(path, status::health, summary).fails::<status::Unhealthy>(&[(503, "It cannot generate now.")]);
    }
    api.get("/live", status::live, "Ask whether it is alive")
        .about("Also succeeds while it starts or recovers.")
        .fails::<status::Unhealthy>(&[(503, "Request after request crashes the shards.")]);
    api.get("/info", status::info, "Show the model and the limits")
        .gives::<status::Info>()
        .fails::<ErrorReply>(&[UNAVAILABLE]);
    api.get("/metrics", status::metrics, "Export metrics for Prometheus").gives_text("text/plain");
}
