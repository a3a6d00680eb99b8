//! Builds the router and its OpenAPI document together, so that no route is left out of the document.

use std::sync::Arc;

use axum::{
    Router,
    handler::Handler,
    http::StatusCode,
    routing::{delete, get, post},
};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};
use text_gen_control::VERSION;

use super::{access, outcome::retry_after};
use crate::engine::ServerState;

const JSON: &str = "application/json";
const ABOUT: &str = "TGI's, OpenAI's and Anthropic's routes. A body is JSON in UTF-8, `null` means unset, and \
    unknown fields are ignored, unless they would change the output or go to MII's route. A client that disconnects \
    cancels its request. `GET /info` has this server's limits. Every reply has an `X-Request-Id`, which is the request's own if it sent one.";

pub struct Api {
    router: Router<Arc<ServerState>>,
    paths: Value,
    sections: Vec<Value>,
    /// A type's optional fields differ between reading and writing it.
    requests: SchemaGenerator,
    replies: SchemaGenerator,
    has_key: bool,
}

/// The description of the route that was added last.
pub struct Operation<'a> {
    fields: &'a mut Value,
    replies: &'a mut SchemaGenerator,
}

/// An error's status, and what causes it.
pub type Cause = (u16, &'static str);

impl Api {
    pub fn new(has_key: bool) -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        Self {
            router: Router::new(),
            paths: json!({}),
            sections: Vec::new(),
            requests: settings.clone().for_deserialize().into_generator(),
            replies: settings.for_serialize().into_generator(),
            has_key,
        }
    }

    /// Heads the routes that follow.
    pub fn section(&mut self, name: &str, about: &str) {
        self.sections.push(json!({"name": name, "description": about}));
    }

    pub fn get<T: 'static>(
        &mut self,
        path: &str,
        handler: impl Handler<T, Arc<ServerState>>,
        summary: &str,
    ) -> Operation<'_> {
        self.router = std::mem::take(&mut self.router).route(path, get(handler));
        self.describe("get", path, summary)
    }

    pub fn delete<T: 'static>(
        &mut self,
        path: &str,
        handler: impl Handler<T, Arc<ServerState>>,
        summary: &str,
    ) -> Operation<'_> {
        self.router = std::mem::take(&mut self.router).route(path, delete(handler));
        self.describe("delete", path, summary)
    }

    pub fn post<Body: JsonSchema, T: 'static>(
        &mut self,
        path: &str,
        handler: impl Handler<T, Arc<ServerState>>,
        summary: &str,
    ) -> Operation<'_> {
        self.router = std::mem::take(&mut self.router).route(path, post(handler));
        let schema = self.requests.subschema_for::<Body>();
        let operation = self.describe("post", path, summary);
        operation.fields["requestBody"] = json!({"required": true, "content": {JSON: {"schema": schema}}});
        operation
    }

    fn describe(&mut self, method: &str, path: &str, summary: &str) -> Operation<'_> {
        let path = &path.replace("{*", "{");
        let rest = path.split_once('{').map(|(_, rest)| rest.trim_end_matches('}'));
        let name = if path == "/" { "_root".to_owned() } else { path.replace('/', "_").replace(['{', '}'], "") };
        let fields = &mut self.paths[path][method];
        *fields = json!({
            "operationId": format!("{method}{name}"),
            "tags": Vec::from_iter(self.sections.last().map(|section| &section["name"])),
            "summary": summary,
            "responses": {"200": {"description": "Success."}},
        });
        if self.has_key && !(method == "get" && access::is_open(path)) {
            fields["security"] = json!([{"key": []}, {"header": []}]);
            fields["responses"]["401"] = json!({"description": "The key is missing or wrong."});
        }
        if let Some(name) = rest {
            fields["parameters"] = json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string", "pattern": "^[a-z]+$"}}]);
        }
        Operation { fields, replies: &mut self.replies }
    }

    pub fn finish(mut self) -> (Router<Arc<ServerState>>, Value) {
        let mut schemas: Map<_, _> = self.requests.take_definitions(true);
        for (name, schema) in self.replies.take_definitions(true) {
            assert!(schemas.insert(name, schema).is_none(), "a request's type and a reply's have one name");
        }
        schemas.sort_keys();
        let mut components = json!({"schemas": schemas});
        if self.has_key {
            let scheme = json!({"type": "http", "scheme": "bearer", "description": "The value of `--api-key`."});
            let header = json!({"type": "apiKey", "in": "header", "name": access::API_KEY, "description": "The same."});
            components["securitySchemes"] = json!({"key": scheme, "header": header});
        }
        let document = json!({
            "openapi": "3.1.0",
            "info": {"title": "text-gen", "version": VERSION, "description": ABOUT},
            "tags": self.sections,
            "paths": self.paths,
            "components": components,
        });
        (self.router, document)
    }
}

impl Operation<'_> {
    pub fn about(self, text: &str) -> Self {
        self.fields["description"] = text.into();
        self
    }

    pub fn example(self, name: &str, body: Value) -> Self {
        self.fields["requestBody"]["content"][JSON]["examples"][name]["value"] = body;
        self
    }

    pub fn gives<Reply: JsonSchema>(self) -> Self {
        let schema = self.replies.subschema_for::<Reply>();
        self.fields["responses"]["200"]["content"][JSON] = json!({"schema": schema});
        self
    }

    pub fn gives_text(self, media_type: &str) -> Self {
        self.fields["responses"]["200"]["content"][media_type] = json!({"schema": {"type": "string"}});
        self
    }

    /// The schema is that of one event. `last` is the data of a closing event that is not JSON.
    pub fn streams<Event: JsonSchema, Error: JsonSchema>(self, last: Option<&str>) -> Self {
        let payloads = [self.replies.subschema_for::<Event>(), self.replies.subschema_for::<Error>()];
        let mut data = json!({"type": "string", "contentMediaType": JSON, "contentSchema": {"anyOf": payloads}});
        if let Some(last) = last {
            data = json!({"anyOf": [data, {"const": last}]});
        }
        let event = json!({"type": "object", "required": ["data"], "properties": {"data": data}});
        self.fields["responses"]["200"]["content"]["text/event-stream"] = json!({"schema": event});
        self
    }

    pub fn headers(self, headers: &[(&str, &str)]) -> Self {
        for (name, about) in headers {
            let header = json!({"description": about, "schema": {"type": "string"}});
            self.fields["responses"]["200"]["headers"][name] = header;
        }
        self
    }

    pub fn fails<Error: JsonSchema>(self, causes: &[Cause]) -> Self {
        let (schema, responses) = (self.replies.subschema_for::<Error>(), &mut self.fields["responses"]);
        for (status, cause) in causes {
            responses[status.to_string()] = json!({"description": cause, "content": {JSON: {"schema": schema}}});
            if StatusCode::from_u16(*status).ok().and_then(retry_after).is_some() {
                let header =
                    json!({"description": "Seconds to wait.", "required": true, "schema": {"type": "integer"}});
                responses[status.to_string()]["headers"]["Retry-After"] = header;
            }
        }
        responses.as_object_mut().expect("it has the success").sort_keys();
        self
    }
}
