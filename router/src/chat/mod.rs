//! Chats: from a conversation to a prompt, and from the model's text back to a message.

pub mod answer;
mod conversation;
mod escape;
mod files;
mod history;
mod json;
mod message;
mod python;
mod template;

use std::path::Path;

use answer::{MARKERS, OutputFormat, Tags, Thinking, ToolCallFormat};
pub use conversation::{Conversation, Effort, Ending, Reasoning, ToolConfig};
pub use files::eos_tokens;
pub use history::call_id;
pub use message::{Content, Message, REASONING_NAMES, Role, ToolCall};
use serde_json::{Map, Value};
pub use template::Compiled;

pub type JsonObject = Map<String, Value>;

/// A model's templates, or for each the reason why it does not work.
pub struct Template {
    default: Result<Compiled, String>,
    /// Some models keep a second one for conversations with tools.
    for_tools: Option<Result<Compiled, String>>,
}

impl Template {
    /// Reads the files beside a `tokenizer.json`. `config` takes the place of `tokenizer_config.json`.
    pub fn load(folder: &Path, config: Option<&Path>) -> Self {
        match files::read(folder, config) {
            Err(fault) => Self { default: Err(fault), for_tools: None },
            Ok(files::Sources { file, default, for_tools, special_tokens }) => {
                let compile = |text: String| Compiled::new(&file, &text, special_tokens.clone());
                Self { default: compile(default), for_tools: for_tools.map(compile) }
            }
        }
    }

    /// Why every chat will be refused.
    pub fn fault(&self) -> Option<&str> {
        self.default.as_ref().err().map(String::as_str)
    }

    /// Whether an added token gives a chat its structure, though the tokenizer does not call it special.
    pub fn is_markup(&self, token: &str) -> bool {
        // A template may put the name of a role between bars.
        let has_bars = token.starts_with("<|") || token.starts_with("<｜");
        let is_tag = token.starts_with(['<', '[']) && token.ends_with(['>', ']']);
        has_bars || MARKERS.contains(&token) || is_tag && self.sources().any(|source| source.contains(token))
    }

    /// What the templates spell between angle brackets, such as `<tools>`.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        let rests = self.sources().flat_map(|source| source.match_indices('<').map(move |(at, _)| &source[at..]));
        let tags = rests.filter_map(|rest| rest.split_inclusive('>').next());
        tags.filter(|tag| tag.ends_with('>') && !tag.contains([' ', '\n', '\'', '"']))
    }

    fn sources(&self) -> impl Iterator<Item = &str> {
        [Some(&self.default), self.for_tools.as_ref()].into_iter().flatten().flatten().map(|template| &*template.source)
    }

    pub fn bos_token(&self) -> Option<&str> {
        self.default.as_ref().ok()?.writes("bos_token")
    }

    /// The prompt, with all the special tokens that it needs, and the shape of its answer. Slow on a long chat.
    ///
    /// `is_token` tells of a model that thinks although its template does not show it.
    fn render(&self, chat: Conversation, is_token: impl Fn(&str) -> bool) -> Result<(String, OutputFormat), String> {
        let Conversation { mut messages, ending, mut variables, tool_config, .. } = chat;
        let template = self.for_tools.as_ref().filter(|_| tool_config.is_some()).unwrap_or(&self.default).as_ref()?;
        let format = ToolCallFormat::of_template(&template.source);
        if matches!(format, ToolCallFormat::Mistral | ToolCallFormat::MistralArgs) {
            messages.iter_mut().for_each(history::shorten_ids);
        }
        if variables.get("documents").and_then(Value::as_array).is_some_and(|all| !all.is_empty())
            && !template.reads("documents")
        {
            return Err("the chat template does not read `documents`. Put them into a message".to_owned());
        }
        // DeepSeek's and Granite's name for it.
        if let Some(thinks) = variables.get("enable_thinking").filter(|_| !template.reads("enable_thinking")).cloned() {
            variables.entry("thinking").or_insert(thinks);
        }
        variables.insert("add_generation_prompt".to_owned(), (ending == Ending::NewTurn).into());
        let knows_tools = template.reads("tools");
        if !knows_tools && !template.source.contains("tool_calls") {
            messages = history::spell_out_calls(messages);
        }
        let calls = tool_config.map(|ToolConfig { listed, prompt, mut tools }| {
            if let Some((message, prompt)) = messages.iter_mut().rfind(|message| message.role == Role::User).zip(prompt)
            {
                message.append("\n\n", &prompt);
            }
            if !knows_tools {
                history::describe_tools(&mut messages, &listed);
            }
            if ToolCallFormat::has_xml_arguments(&template.source) {
                tools.callable.iter_mut().for_each(|tool| tool.strict = true);
            }
            variables.insert("tools".to_owned(), listed.into());
            // Llama 3's template would refuse the conversation that follows several calls.
            tools.parallel &= !template.source.contains("single tool-call");
            (if knows_tools { format } else { ToolCallFormat::Plain }, tools)
        });
        let last = messages.last().filter(|_| ending == Ending::Open);
        let begun = last.map(|last| last.text().into_owned());
        let prompt = template.render(messages, variables, begun.as_deref())?;
        let is_used = |tag: &str| template.source.contains(tag) || is_token(tag) || prompt.trim_end().ends_with(tag);
        let tags = Tags::ALL.into_iter().find(|tags| is_used(tags.open) || is_used(tags.close));
        let thinking = tags.and_then(|tags| Thinking::after(tags, &prompt, begun.as_deref().unwrap_or_default()));
        Ok((prompt, OutputFormat { thinking, calls }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{
        answer::{Choice, Tool, Tools},
        *,
    };

    #[test]
    fn a_model_that_writes_xml_between_hermes_tags_is_held_to_json_and_the_schema() {
        for (how, strict) in [("<tool_call>", false), ("<tool_call><function=", true), ("<tool_call><arg_key>", true)] {
            let source = format!("{{{{ tools | length }}}} {how}");
            let template = Template { default: Compiled::new("file", &source, JsonObject::new()), for_tools: None };
            let callable = vec![Tool { name: "f".to_owned(), parameters: json!({}), strict: false }];
            let tools = Tools { callable, choice: Choice::Auto, parallel: true };
            let tool_config = Some(ToolConfig { listed: vec![json!({})], prompt: None, tools });
            let messages = Vec::new();
            let chat = Conversation { messages, tool_config, ..Conversation::default() };
            let (prompt, shape) = template.render(chat, |_| false).unwrap();
            let (format, tools) = shape.calls.unwrap();
            assert_eq!(
                (prompt, format, tools.callable[0].strict),
                (format!("1 {how}"), ToolCallFormat::Hermes, strict)
            );
        }
    }
}
