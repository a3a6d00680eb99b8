//! Finds a model's chat template and the names of its special tokens.

use std::{fs, io, path::Path};

use serde_json::Value;

use super::Fields;

const JINJA: &str = "chat_template.jinja";
const JSON: &str = "chat_template.json";
const CONFIG: &str = "tokenizer_config.json";
const TOKEN_MAP: &str = "special_tokens_map.json";

pub struct Source {
    pub file: &'static str,
    pub text: String,
    /// `bos_token` and its like.
    pub special_tokens: Fields,
}

pub fn read(folder: &Path) -> Result<Source, String> {
    let config = read_object(folder, CONFIG)?;
    let (file, text) = if let Some(text) = read_text(folder, JINJA)? {
        (JINJA, text)
    } else if let Some(text) = template_in(&read_object(folder, JSON)?, JSON)? {
        (JSON, text)
    } else if let Some(text) = template_in(&config, CONFIG)? {
        (CONFIG, text)
    } else {
        return Err(format!("the model has no chat template. Send a plain prompt, or put a {JINJA} in its folder"));
    };
    // As in transformers, the older file wins only over a config of its own age.
    let (mut first, mut last) = (read_object(folder, TOKEN_MAP)?, config);
    if !last.contains_key("added_tokens_decoder") {
        (first, last) = (last, first);
    }
    Ok(Source { file, text, special_tokens: special_tokens(&first).chain(special_tokens(&last)).collect() })
}

fn template_in(object: &Fields, file: &str) -> Result<Option<String>, String> {
    let text = match object.get("chat_template") {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::Array(named)) => named.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
        Some(Value::Object(named)) => named.get("default"),
        text => text,
    };
    let fault = || format!("`chat_template` in {file} is not a text, and has none named \"default\". Correct it");
    Ok(Some(text.and_then(Value::as_str).ok_or_else(fault)?.to_owned()))
}

fn special_tokens(object: &Fields) -> impl Iterator<Item = (String, Value)> {
    let extras = object.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    object.iter().filter(|(name, _)| name.ends_with("_token")).chain(extras).filter_map(|(name, token)| {
        let text = token.get("content").unwrap_or(token).as_str()?;
        Some((name.clone(), text.into()))
    })
}

/// A file that is not there reads as empty.
fn read_object(folder: &Path, file: &str) -> Result<Fields, String> {
    let Some(text) = read_text(folder, file)? else { return Ok(Fields::new()) };
    serde_json::from_str(&text).map_err(|error| format!("{file} is not a JSON object: {error}. Correct it"))
}

fn read_text(folder: &Path, file: &str) -> Result<Option<String>, String> {
    match fs::read_to_string(folder.join(file)) {
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("{file} cannot be read: {error}")),
    }
}
