//! What `/chat_tokenize` does, without a server or weights, for checking many chat templates.

use std::path::Path;

use super::openai;
use crate::engine::{EncodeOptions, InputProcessor, Prompt};

pub struct PromptRenderer(InputProcessor);

impl PromptRenderer {
    /// Loads a `tokenizer.json`, and the chat template beside it.
    pub fn load(tokenizer: &Path) -> Result<Self, String> {
        InputProcessor::load(tokenizer, None).map(Self).map_err(|error| error.to_string())
    }

    /// The prompt and its tokens, for the JSON of a chat request.
    pub fn render(&self, body: &str) -> Result<(String, Vec<u32>), String> {
        let body = serde_json::from_str(body).map_err(|error| error.to_string())?;
        let chat = openai::conversation(&body).map_err(|error| error.message)?;
        let options = EncodeOptions { field: "messages", add_special_tokens: None, markdown_images: false };
        let prompt = self.0.spans(Prompt::Chat(Box::new(chat)), &[], options).map_err(|error| error.to_string())?;
        Ok((prompt.text, prompt.spans.iter().map(|span| span.id).collect()))
    }
}
