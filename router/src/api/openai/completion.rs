//! `/v1/completions`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use super::{
    options::{DIALECT, Delivery, Options},
    reply::Writer,
};
use crate::{
    api::{ApiError, body::fields},
    engine::{Error, Generation, Output, Prompt, PromptToken, Request},
    text::Token,
};

#[derive(Deserialize, JsonSchema)]
pub struct Body {
    /// A text, a list of token ids, or by default up to 64 of either.
    prompt: Prompts,
    /// Puts the prompt before the text, and with `logprobs` scores it.
    echo: Option<bool>,
    /// Lists each token with its logprob, and so many of the likeliest; by default up to 20.
    logprobs: Option<LogprobsWish>,
    #[schemars(skip)]
    suffix: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
#[schemars(inline)]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

// Some clients send the switch that chat has.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a whole number")]
#[schemars(inline)]
enum LogprobsWish {
    Top(i64),
    Switch(bool),
}

pub fn translate(body: &Value) -> Result<(Request, Delivery, Vec<TextWriter>), ApiError> {
    let given: Body = fields(body)?;
    Error::refuse_any([("suffix", given.suffix.is_some_and(|suffix| !suffix.is_empty()))])?;
    let prompts = match given.prompt {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
    };
    let top_n = given.logprobs.and_then(|wish| match wish {
        LogprobsWish::Top(count) => Some(count),
        LogprobsWish::Switch(is_on) => is_on.then_some(0),
    });
    let echoes = given.echo == Some(true);
    let writers = prompts.iter().map(|prompt| TextWriter {
        echo: echoes.then(|| if let Prompt::Text(text) = prompt { Echo::Text(text.clone()) } else { Echo::Tokens }),
        wants_logprobs: top_n.is_some(),
        offset: 0,
    });
    let writers = writers.collect();
    let (mut request, delivery) = fields::<Options>(body)?.translate(&DIALECT, prompts)?;
    request.sampling.top_n = top_n;
    request.score_prompt = echoes && top_n.is_some();
    Ok((request, delivery, writers))
}

#[derive(Clone)]
pub struct TextWriter {
    /// Taken when it has been written.
    echo: Option<Echo>,
    wants_logprobs: bool,
    /// How many characters the tokens so far have, where logprobs are wanted.
    offset: usize,
}

#[derive(Clone)]
enum Echo {
    Text(String),
    Tokens,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Completion")]
pub struct Content {
    text: String,
    logprobs: Option<Logprobs>,
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "CompletionLogprobs")]
struct Logprobs {
    tokens: Vec<String>,
    /// Null for a prompt's first token.
    token_logprobs: Vec<Option<f32>>,
    #[schemars(with = "Vec<Option<BTreeMap<String, f32>>>")]
    top_logprobs: Vec<Option<Top>>,
    /// In characters.
    text_offset: Vec<usize>,
}

/// Logprobs by text, best first.
struct Top(Vec<(String, f32)>);

impl Writer for TextWriter {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;
    type Content = Content;

    fn write(&mut self, generation: &Generation, outputs: &[Output], _: bool) -> Content {
        let mut logprobs = self.wants_logprobs.then(Logprobs::default);
        let mut text = match self.echo.take() {
            None => String::new(),
            Some(echo) => {
                let text = match echo {
                    Echo::Text(text) => text,
                    Echo::Tokens => generation.prompt_tokens().map(|scored| scored.token.text).collect(),
                };
                if let Some(logprobs) = &mut logprobs {
                    logprobs.push_prompt(&text, generation);
                    self.offset = text.chars().count();
                }
                text
            }
        };
        for Output { token, logprob, top, text: more, .. } in outputs {
            text += more;
            if let Some(logprobs) = &mut logprobs {
                logprobs.push(token, Some(*logprob), top, self.offset);
                self.offset += if token.special { 0 } else { token.text.chars().count() };
            }
        }
        Content { text, logprobs }
    }
}

impl Logprobs {
    fn push_prompt(&mut self, text: &str, generation: &Generation) {
        let (mut rest, mut offset) = (text, 0);
        for PromptToken { token, logprob, top } in generation.prompt_tokens() {
            self.push(&token, logprob, &top, offset);
            // A special token that the tokenizer added is not in the text.
            if !token.special || rest.starts_with(&token.text) {
                let mut letters = rest.chars();
                offset += letters.by_ref().take(token.text.chars().count()).count();
                rest = letters.as_str();
            }
        }
    }

    fn push(&mut self, token: &Token, logprob: Option<f32>, top: &[(Token, f32)], offset: usize) {
        self.tokens.push(token.text.clone());
        self.token_logprobs.push(logprob);
        self.text_offset.push(offset);
        self.top_logprobs.push(logprob.map(|logprob| {
            // The token itself is always listed. Of several with one text, the likeliest stands.
            let mut listed: Vec<(String, f32)> = Vec::new();
            for (token, logprob) in top.iter().map(|(token, logprob)| (token, *logprob)).chain([(token, logprob)]) {
                if listed.iter().all(|(text, _)| *text != token.text) {
                    listed.push((token.text.clone(), logprob));
                }
            }
            Top(listed)
        }));
    }
}

impl Serialize for Top {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}
