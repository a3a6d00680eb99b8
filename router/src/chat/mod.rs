//! Chats: from a conversation to a prompt, and from the model's text back to a message.

pub mod answer;
mod conversation;
mod effort;
mod escape;
mod files;
pub mod format;
mod history;
mod images;
mod json;
mod message;
mod python;
mod template;

use std::{path::Path, sync::Arc};

use answer::OutputFormat;
pub use conversation::{Conversation, Effort, Ending, Reasoning, ToolConfig};
use effort::Efforts;
pub use files::eos_tokens;
use format::Format;
pub use history::call_id;
use history::{Chat, History};
pub use images::{ImageSpelling, NOT_TEXT, take_images};
pub use message::{Content, Message, Piece, REASONING_NAMES, Role, ToolCall};
use serde_json::{Map, Value};
pub use template::Compiled;

pub type JsonObject = Map<String, Value>;

/// A model's templates, or for each the reason why it does not work.
pub struct Template {
    default: Result<Probed, String>,
    /// Some models keep a second one for conversations with tools.
    for_tools: Option<Result<Probed, String>>,
    /// What the model writes without tools, and with them.
    formats: [Arc<Format>; 2],
}

pub struct Rendered {
    /// The prompt, with all the special tokens that it needs.
    pub text: String,
    /// The shape of its answer.
    pub format: OutputFormat,
    /// For each placeholder in the text, the index of its image.
    pub images: Vec<usize>,
}

/// A template, and what probing it has shown.
struct Probed {
    template: Compiled,
    format: Arc<Format>,
    history: History,
    efforts: Efforts,
}

impl Template {
    /// Reads the files beside a `tokenizer.json`, whose added tokens are `added`. `config` takes the place of
    /// `tokenizer_config.json`.
    pub fn load(folder: &Path, config: Option<&Path>, added: &[&str]) -> Self {
        match files::read(folder, config) {
            Err(fault) => Self { default: Err(fault), for_tools: None, formats: Default::default() },
            Ok(files::Sources { file, default, for_tools, special_tokens, response_template }) => {
                let probe = |text: String| {
                    let template = Compiled::new(&file, &text, special_tokens.clone())?;
                    let format = Arc::new(Format::detect(&template, &response_template, added));
                    let (history, efforts) = (History::probe(&template, &format), Efforts::probe(&template));
                    Ok(Probed { template, format, history, efforts })
                };
                let (default, for_tools) = (probe(default), for_tools.map(probe));
                let usual = default.as_ref().map(|probed| probed.format.clone()).unwrap_or_default();
                let with_tools = for_tools.iter().flatten().next().map_or(&usual, |probed| &probed.format).clone();
                Self { default, for_tools, formats: [usual, with_tools] }
            }
        }
    }

    pub fn format(&self, has_tools: bool) -> &Arc<Format> {
        &self.formats[usize::from(has_tools)]
    }

    /// The added tokens that an answer's parser may have to read.
    pub fn format_tokens(&self) -> Vec<&str> {
        self.formats.iter().flat_map(|format| format.tokens()).map(String::as_str).collect()
    }

    /// The tags that the model writes inside its turn.
    fn markers(&self) -> Vec<&str> {
        self.formats.iter().flat_map(|format| format.markers()).map(String::as_str).collect()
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
        has_bars || self.markers().contains(&token) || is_tag && self.sources().any(|source| source.contains(token))
    }

    /// What the templates spell between angle brackets, such as `<tools>`.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        let rests = self.sources().flat_map(|source| source.match_indices('<').map(move |(at, _)| &source[at..]));
        let tags = rests.filter_map(|rest| rest.split_inclusive('>').next());
        tags.filter(|tag| tag.ends_with('>') && !tag.contains([' ', '\n', '\'', '"']))
    }

    fn sources(&self) -> impl Iterator<Item = &str> {
        [Some(&self.default), self.for_tools.as_ref()].into_iter().flatten().flatten().map(|it| &*it.template.source)
    }

    pub fn bos_token(&self) -> Option<&str> {
        self.default.as_ref().ok()?.template.writes("bos_token")
    }

    /// `spelling` is set if the chat has images. Slow on a long chat.
    fn render(&self, chat: Conversation, spelling: Option<&ImageSpelling>) -> Result<Rendered, String> {
        let Conversation { mut messages, ending, mut variables, tool_config, reasoning } = chat;
        let probed = self.for_tools.as_ref().filter(|_| tool_config.is_some()).unwrap_or(&self.default).as_ref()?;
        let Probed { template, format, history, efforts } = probed;
        if variables.get("documents").and_then(Value::as_array).is_some_and(|all| !all.is_empty())
            && !template.reads("documents")
        {
            return Err("the chat template does not read `documents`. Put them into a message".to_owned());
        }
        efforts.apply(reasoning, template, &mut variables);
        let with_prompt = |ToolConfig { listed, prompt, tools }| {
            if let Some((message, prompt)) = messages.iter_mut().rfind(|message| message.role == Role::User).zip(prompt)
            {
                message.append("\n\n", &prompt);
            }
            (listed, tools)
        };
        let (listed, tools) = tool_config.map(with_prompt).unzip();
        let begun = messages.last().filter(|_| ending == Ending::Open).map(Message::text);
        let chat = Chat { messages: &messages, tools: listed.as_deref(), variables: &variables, ending, images: None };
        let (text, images) = match spelling {
            None => (history.render(template, format, chat)?, Vec::new()),
            Some(spelling) => history.render_with_images(template, format, chat, spelling)?,
        };
        let format = OutputFormat::new(format, &text, begun.as_deref().unwrap_or_default(), tools, reasoning.budget);
        Ok(Rendered { text, format, images })
    }
}
