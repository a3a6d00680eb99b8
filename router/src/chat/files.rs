//! Finds a model's chat template and the names of its special tokens.

use std::{fs, io, path::Path};

use serde_json::Value;

use super::JsonObject;

const JINJA: &str = "chat_template.jinja";
const TOOL_JINJA: &str = "additional_chat_templates/tool_use.jinja";
const JSON: &str = "chat_template.json";
const CONFIG: &str = "tokenizer_config.json";
const TOKEN_MAP: &str = "special_tokens_map.json";

pub struct Sources {
    pub file: String,
    pub default: String,
    pub for_tools: Option<String>,
    /// `bos_token` and its like.
    pub special_tokens: JsonObject,
    /// How transformers parses the model's output, or null.
    pub response_template: Value,
}

/// The template and the tokens in the user's own `given_config` outrank those in the model's files.
pub fn read(folder: &Path, given_config: Option<&Path>) -> Result<Sources, String> {
    let config_path = given_config.map_or_else(|| folder.join(CONFIG), Path::to_owned);
    let config = read_object(&config_path)?;
    let in_config = || templates_in(&config, &config_path);
    let found = match given_config.map(|_| in_config()).transpose()?.flatten() {
        None => match read_text(&folder.join(JINJA))? {
            Some(text) => Some((JINJA.to_owned(), text, read_text(&folder.join(TOOL_JINJA))?)),
            None => match templates_in(&read_object(&folder.join(JSON))?, Path::new(JSON))? {
                None => in_config()?,
                found => found,
            },
        },
        found => found,
    };
    let (file, default, for_tools) = found.ok_or_else(|| {
        format!(
            "the model has no chat template. Send a plain prompt, put a {JINJA} in its folder, or start with \
             --tokenizer-config-path"
        )
    })?;
    // A given file often holds nothing but a template, which still needs the model's BOS.
    let mut settings = own_settings(folder)?;
    if given_config.is_some() {
        settings.extend(config);
    }
    let response_template = settings.remove("response_template").unwrap_or_default();
    Ok(Sources { file, default, for_tools, special_tokens: special_tokens(&settings).collect(), response_template })
}

/// The tokenizer's `eos_token`, and that of `given_config`, which often holds nothing but a template. A file that
/// cannot be read names none; `read` reports it.
pub fn eos_tokens(folder: &Path, given_config: Option<&Path>) -> Vec<String> {
    [own_settings(folder)]
        .into_iter()
        .chain(given_config.map(read_object))
        .filter_map(|settings| special_tokens(&settings.ok()?).find(|(name, _)| name == "eos_token"))
        .filter_map(|(_, token)| token.as_str().map(String::from))
        .collect()
}

/// As in transformers, the older `special_tokens_map.json` counts only beside a config of its own age, and then wins.
fn own_settings(folder: &Path) -> Result<JsonObject, String> {
    let mut settings = read_object(&folder.join(CONFIG))?;
    if !settings.contains_key("added_tokens_decoder") {
        settings.extend(read_object(&folder.join(TOKEN_MAP))?);
    }
    Ok(settings)
}

/// The file's name, its default template, and the one for tools.
fn templates_in(object: &JsonObject, path: &Path) -> Result<Option<(String, String, Option<String>)>, String> {
    let Some(given) = object.get("chat_template").filter(|given| !given.is_null()) else { return Ok(None) };
    let named = |name: &str| {
        let text = match given {
            Value::Array(all) => all.iter().find(|one| one["name"] == name).map(|one| &one["template"]),
            Value::Object(all) => all.get(name),
            text => (name == "default").then_some(text),
        };
        text.and_then(Value::as_str).map(String::from)
    };
    let file = name_of(path);
    let fault = || format!("`chat_template` in {file} is not a text, and has none named \"default\". Correct it");
    let default = named("default").ok_or_else(fault)?;
    Ok(Some((file, default, named("tool_use"))))
}

fn special_tokens(object: &JsonObject) -> impl Iterator<Item = (String, Value)> {
    let extras = object.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    object.iter().filter(|(name, _)| name.ends_with("_token")).chain(extras).filter_map(|(name, token)| {
        let text = token.get("content").unwrap_or(token).as_str()?;
        Some((name.clone(), text.into()))
    })
}

/// A file that is not there reads as empty.
fn read_object(path: &Path) -> Result<JsonObject, String> {
    let Some(text) = read_text(path)? else { return Ok(JsonObject::new()) };
    serde_json::from_str(&text).map_err(|error| format!("{} is not a JSON object: {error}. Correct it", name_of(path)))
}

fn read_text(path: &Path) -> Result<Option<String>, String> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("{} cannot be read: {error}", name_of(path))),
    }
}

/// Clients read these errors, so they show no folder.
fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
