//! Each format's template, parser and grammar against one another.

mod detection;
mod grammars;
mod parsing;
mod templates;

use serde_json::{Value, json};

use super::{examples::*, *};
use crate::{
    chat::{Compiled, JsonObject, ToolCall},
    fuzzing::{TOKENIZER, accepts_ids, guide},
    grammar::{Grammar, Guide},
};

fn named(name: &str) -> &'static Example {
    EXAMPLES.iter().find(|example| example.name.starts_with(name)).unwrap()
}

fn one_tool(parameters: Value, choice: Choice, strict: bool) -> Option<Tools> {
    Some(Tools { callable: vec![Tool { name: "f".to_owned(), parameters, strict }], choice, parallel: true })
}

/// What the model writes before its words or calls, if it thinks this.
fn thought(output: &OutputFormat, text: &str) -> String {
    let Some(tags) = &output.thinking else { return String::new() };
    let open = if output.is_thinking { String::new() } else { tags.open.text() };
    format!("{open}\n{text}\n{}", tags.close.text())
}

/// An answer that is only these calls, as the model writes it.
fn written(output: &OutputFormat, calls: &[(&str, Value)]) -> String {
    let calls: Vec<_> = calls.iter().map(|(name, arguments)| ToolCall::new(None, *name, arguments.clone())).collect();
    (if output.is_thinking { thought(output, "") } else { String::new() }) + &output.format.write_calls(&calls)
}

fn calls_of(answer: &Answer) -> Vec<(&str, Value)> {
    answer.calls.iter().map(|(name, json)| (&**name, serde_json::from_str(json).unwrap_or(json!(json)))).collect()
}

fn accepts(output: &OutputFormat, given: Option<&Grammar>, text: &str) -> bool {
    allows(guide(output, given).unwrap(), output, text)
}

fn allows(guide: Guide, output: &OutputFormat, text: &str) -> bool {
    // With the special tokens that this format has, and all others spelled out.
    let shown = output.tokens();
    let spell = |id| match TOKENIZER.piece(id) {
        piece if piece.special && !shown.iter().any(|token| token.as_bytes() == &*piece.bytes) => {
            piece.bytes.iter().map(|&byte| byte.into()).collect()
        }
        _ => vec![id],
    };
    accepts_ids(guide, &TOKENIZER.encode(text, false).unwrap().into_iter().flat_map(spell).collect::<Vec<_>>())
}
