//! For the OpenAPI document: the shapes of the fields that are read as plain JSON, because templates get them as
//! they were written, or because clients spell them in several ways.
#![allow(dead_code, reason = "these types are described, and never built")]

use schemars::JsonSchema;
use serde_json::{Map, Value};

type Object = Map<String, Value>;

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum Either<A, B> {
    First(A),
    Second(B),
}

/// What the output must match. It does not reach the prompt.
#[derive(JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Grammar {
    /// Anything.
    Text,
    /// A whole match of a pattern, in the syntax of Rust's `regex` crate.
    Regex { value: String },
    /// JSON that fits a schema. Without one, any object.
    Json { value: Option<Schema> },
    /// The same as `json`.
    JsonObject { value: Option<Schema> },
    /// JSON that fits a schema, which OpenAI gives under `json_schema` and TGI under `value`.
    JsonSchema { json_schema: Option<NamedSchema>, value: Option<NamedSchema> },
}

/// What the answer's words must match, in Responses and Messages. It does not reach the prompt.
#[derive(JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Format {
    /// Anything.
    Text,
    /// Any JSON object.
    JsonObject,
    /// JSON that fits the schema.
    JsonSchema { name: Option<String>, schema: Object },
}

/// A JSON schema, perhaps written into a string. A keyword that cannot be enforced is refused.
#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Schema {
    Object(Object),
    Text(String),
}

#[derive(JsonSchema)]
pub struct NamedSchema {
    name: Option<String>,
    schema: Option<Schema>,
}

/// Further fields reach the chat template too.
#[derive(JsonSchema)]
pub struct Message {
    /// `developer` becomes `system` unless the template names that role.
    #[schemars(extend("examples" = ["user", "assistant", "system", "developer", "tool"]))]
    role: String,
    content: Option<Content>,
    /// The assistant's earlier thinking.
    reasoning_content: Option<String>,
    /// Another name for `reasoning_content`.
    reasoning: Option<String>,
    /// The assistant's earlier calls.
    tool_calls: Option<Vec<EarlierCall>>,
    /// The call that a `tool` message answers.
    tool_call_id: Option<String>,
}

/// Texts are joined. Images need a model that takes them.
#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(inline)]
enum Part {
    Text { text: String },
    ImageUrl { image_url: Either<ImageUrl, String> },
}

#[derive(JsonSchema)]
#[schemars(inline)]
struct ImageUrl {
    /// A `data:` URL, or a public `https` one.
    url: String,
}

#[derive(JsonSchema)]
struct EarlierCall {
    id: Option<String>,
    function: Called,
}

#[derive(JsonSchema)]
#[schemars(inline)]
struct Called {
    name: String,
    /// A string of JSON, or the object itself.
    #[schemars(extend("type" = ["string", "object", "null"]))]
    arguments: Option<Value>,
}

#[derive(JsonSchema)]
pub struct Tool {
    #[schemars(extend("enum" = ["function", null]))]
    r#type: Option<String>,
    function: Function,
}

#[derive(JsonSchema)]
#[schemars(inline)]
struct Function {
    /// Has no space, quote or backslash.
    #[schemars(length(min = 1, max = 128))]
    name: String,
    description: Option<String>,
    /// A JSON schema of type object.
    parameters: Option<Object>,
    /// Holds the arguments to the schema also when the model chose the call itself.
    strict: Option<bool>,
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum ToolChoice {
    Mode(Mode),
    /// The name of the one tool to call.
    Name(String),
    /// The one tool to call.
    Function(ChosenTool),
    /// Narrows the choice, while the model still sees all tools.
    Among {
        #[schemars(extend("const" = "allowed_tools"))]
        r#type: String,
        allowed_tools: Allowed,
    },
}

#[derive(JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum Mode {
    Auto,
    None,
    Required,
}

#[derive(JsonSchema)]
pub struct ChosenTool {
    function: Named,
}

#[derive(JsonSchema)]
#[schemars(inline)]
struct Named {
    name: String,
}

#[derive(JsonSchema)]
#[schemars(inline)]
pub struct Allowed {
    #[schemars(extend("enum" = ["auto", "required"]))]
    mode: String,
    tools: Vec<ChosenTool>,
}
