//! `/v1/completions`.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    options::{self, DIALECT, Delivery},
    ranking::Ranking,
    reply::Writer,
};
use crate::{
    api::{ApiError, body::fields, lazy::Lazy},
    engine::{Error, Generation, Output, Prompt, Request, ScoredToken, Scores},
    text::Token,
};

#[derive(Deserialize, JsonSchema)]
pub struct Body {
    /// A text, a list of token ids, or by default up to 64 of either.
    #[schemars(with = "Prompts")]
    #[allow(dead_code, reason = "it is required here, and read by `prompts`")]
    prompt: IgnoredAny,
    /// Puts the prompt before the text, and with `logprobs` scores it.
    echo: Option<bool>,
    /// Lists each token with its logprob, and so many of the likeliest; by default up to 20.
    logprobs: Option<LogprobsOption>,
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
#[allow(dead_code, reason = "it is described, and never built")]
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
enum LogprobsOption {
    Top(i64),
    Switch(bool),
}

pub fn translate(body: &Value) -> Result<(Request, Delivery, Vec<TextWriter>), ApiError> {
    let given: Body = fields(body)?;
    let expected = || Error::invalid("prompt", "must be a string, a list of token ids, or a list of either");
    let prompts = prompts(&body["prompt"]).ok_or_else(expected)?;
    let top_n = given.logprobs.and_then(|chosen| match chosen {
        LogprobsOption::Top(count) => Some(count),
        LogprobsOption::Switch(is_on) => is_on.then_some(0),
    });
    let (mut request, delivery) = options::translate(body, DIALECT, prompts)?;
    request.sampling.top_n = top_n;
    request.echo = given.echo == Some(true);
    request.score_prompt |= request.echo && top_n.is_some();
    let writers = request.prompts.iter().map(|prompt| TextWriter {
        echo: request.echo.then(|| match prompt {
            Prompt::Text(text) => Echo::Text(text.as_str().into()),
            _ => Echo::Tokens,
        }),
        top_n: top_n.map(|count| count as usize),
        skips_special: request.skip_special_tokens,
        offset: 0,
    });
    let writers = writers.collect();
    Ok((request, delivery, writers))
}

/// serde would try each shape on a copy of the whole value.
fn prompts(given: &Value) -> Option<Vec<Prompt>> {
    let text = |given: &Value| given.as_str().map(|text| Prompt::Text(text.to_owned()));
    let tokens = |given: &Value| Vec::deserialize(given).ok().map(Prompt::Tokens);
    let each = |read: &dyn Fn(&Value) -> Option<Prompt>| given.as_array()?.iter().map(read).collect();
    text(given).or_else(|| tokens(given)).map(|one| vec![one]).or_else(|| each(&text)).or_else(|| each(&tokens))
}

#[derive(Clone)]
pub struct TextWriter {
    /// Taken when it has been written.
    echo: Option<Echo>,
    /// Set if logprobs are wanted.
    top_n: Option<usize>,
    skips_special: bool,
    /// How many characters the tokens so far have, where logprobs are wanted.
    offset: usize,
}

#[derive(Clone)]
enum Echo {
    Text(Arc<str>),
    Tokens,
    /// What was kept of a text.
    Truncated,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Completion")]
pub struct Content {
    text: String,
    logprobs: Option<Logprobs>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionLogprobs")]
struct Logprobs {
    tokens: Lazy<String>,
    /// Null for a prompt's first token.
    token_logprobs: Lazy<Option<f32>>,
    #[schemars(with = "Vec<Option<BTreeMap<String, f32>>>")]
    top_logprobs: Lazy<Option<Ranking<String, f32>>>,
    /// In characters.
    text_offset: Lazy<usize>,
}

impl Writer for TextWriter {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;
    const LISTS_PROMPT_IN_CHOICES: bool = true;
    type Content = Content;

    fn for_sequence(&self, generation: &Generation) -> Self {
        let is_cut = generation.was_truncated() && matches!(self.echo, Some(Echo::Text(_)));
        Self { echo: if is_cut { Some(Echo::Truncated) } else { self.echo.clone() }, ..*self }
    }

    fn lists_tokens(&self) -> bool {
        self.top_n.is_some()
    }

    fn write(&mut self, output: Output, _: bool) -> Content {
        let echo = self.echo.take().zip(output.prompt.clone()).map(|(echo, prompt)| (echo.text(&prompt), prompt));
        let text = echo.iter().map(|(text, _)| &**text).chain(output.words()).collect();
        Content { text, logprobs: self.top_n.map(|top_n| self.logprobs(echo, output.tokens, top_n)) }
    }
}

impl TextWriter {
    fn logprobs(&mut self, echo: Option<(Arc<str>, Scores)>, tokens: Scores, top_n: usize) -> Logprobs {
        let all = |top_n| {
            let prompt = echo.as_ref().map(|(_, prompt)| prompt.iter(top_n));
            prompt.into_iter().flatten().chain(tokens.iter(top_n))
        };
        let skips_special = self.skips_special;
        let length = move |token: &Token| if token.special && skips_special { 0 } else { token.text.chars().count() };
        let start = self.offset + echo.as_ref().map_or(0, |(text, _)| text.chars().count());
        self.offset = start + tokens.iter(0).map(|scored| length(&scored.token)).sum::<usize>();
        let offsets = tokens
            .iter(0)
            .scan(start, move |offset, scored| Some(std::mem::replace(offset, *offset + length(&scored.token))));
        let prompt_offsets = echo.as_ref().map(|(text, prompt)| offsets_in(text.clone(), prompt));
        Logprobs {
            tokens: Lazy::new(all(0).map(|scored| scored.token.text)),
            token_logprobs: Lazy::new(all(0).map(|scored| scored.logprob)),
            top_logprobs: Lazy::new(all(top_n).map(by_text)),
            text_offset: Lazy::new(prompt_offsets.into_iter().flatten().chain(offsets)),
        }
    }
}

impl Echo {
    fn text(self, prompt: &Scores) -> Arc<str> {
        let mut tokens = prompt.iter(0).map(|scored| scored.token).peekable();
        match self {
            Self::Text(text) => return text,
            // The BOS.
            Self::Truncated => drop(tokens.next_if(|token| token.special)),
            Self::Tokens => {}
        }
        tokens.map(|token| token.text).collect::<String>().into()
    }
}

fn offsets_in(text: Arc<str>, prompt: &Scores) -> impl Iterator<Item = usize> + use<> {
    prompt.iter(0).scan((0, 0), move |(bytes, letters), ScoredToken { token, .. }| {
        let (offset, rest) = (*letters, &text[*bytes..]);
        // A special token that the tokenizer added is not in the text.
        if !token.special || rest.starts_with(&token.text) {
            for letter in rest.chars().take(token.text.chars().count()) {
                (*bytes, *letters) = (*bytes + letter.len_utf8(), *letters + 1);
            }
        }
        Some(offset)
    })
}

/// Best first. The token itself is always listed. Of several with one text, the likeliest stands.
fn by_text(ScoredToken { token, logprob, top }: ScoredToken) -> Option<Ranking<String, f32>> {
    let listed = top.into_iter().chain([(token, logprob?)]);
    Some(Ranking(listed.map(|(token, logprob)| (token.text, logprob)).collect()))
}
