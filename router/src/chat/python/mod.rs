//! Makes minijinja behave as Jinja does in transformers.

mod source;
mod text;

use minijinja::{
    Environment, Error, State, Value,
    syntax::SyntaxConfig,
    value::{Serde, ValueKind, from_args},
};
use minijinja_contrib::pycompat;
pub use source::adapt as adapt_source;

use super::json::{self, fault};

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    // Otherwise errors would quote the conversation.
    environment.set_debug(false);
    environment.set_unknown_method_callback(call_method);
    environment.set_formatter(|output, state, value| Ok(write!(output, "{}", text::string(state, value)?)?));
    environment.add_filter("string", text::string);
    environment.add_filter("join", text::join);
    environment.add_filter("indent", text::indent);
    environment.add_filter("escape", text::escape);
    environment.add_filter("e", text::escape);
    environment.add_filter("namespace", minijinja::functions::namespace);
    // transformers lacks it, but the templates that llama.cpp has made for DeepSeek use it.
    environment.add_filter("from_json", |text: &str| {
        let value: serde_json::Value = serde_json::from_str(text).map_err(|_| fault("from_json was not given JSON"))?;
        Ok::<_, Error>(Value::from(Serde(value)))
    });
    environment.add_filter("tojson", json::dumps);
    environment.add_filter("trim", |state: &State, value: &Value, letters: Option<&str>| {
        let strips = |letter| letters.map_or_else(|| is_space(letter), |letters| letters.contains(letter));
        Ok::<_, Error>(text::string(state, value)?.as_str().unwrap_or_default().trim_matches(strips).to_owned())
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(fault(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| fault(error.to_string()))
    });
    environment
}

/// Python also counts the four ASCII separators.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&letter)
}

fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let affix = || from_args::<(&str,)>(arguments).map(|(affix,)| affix);
    let text = match (value.as_str(), method) {
        (Some(text), "strip") if arguments.is_empty() => text.trim_matches(is_space),
        (Some(text), "lstrip") if arguments.is_empty() => text.trim_start_matches(is_space),
        (Some(text), "rstrip") if arguments.is_empty() => text.trim_end_matches(is_space),
        (Some(text), "split") if arguments.is_empty() => {
            return Ok(text.split(is_space).filter(|word| !word.is_empty()).collect());
        }
        (Some(text), "title") if arguments.is_empty() => return Ok(title(text).into()),
        (Some(text), "partition" | "rpartition") => return Ok(partition(text, affix()?, method == "rpartition")),
        (Some(text), "rsplit") => return rsplit(text, arguments),
        (Some(text), "removeprefix") => text.strip_prefix(affix()?).unwrap_or(text),
        (Some(text), "removesuffix") => text.strip_suffix(affix()?).unwrap_or(text),
        _ => return pycompat::unknown_method_callback(state, value, method, arguments),
    };
    Ok(text.into())
}

fn partition(text: &str, separator: &str, from_right: bool) -> Value {
    let parts = match if from_right { text.rsplit_once(separator) } else { text.split_once(separator) } {
        Some((before, after)) => [before, separator, after],
        None if from_right => ["", "", text],
        None => [text, "", ""],
    };
    parts.into_iter().collect()
}

fn rsplit(text: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, most): (&str, Option<i64>) = from_args(arguments)?;
    let count = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
    Ok(text.rsplitn(count, separator).collect::<Vec<_>>().into_iter().rev().collect())
}

/// Unlike Jinja's filter, Python's method starts a word after anything that is not a letter.
fn title(text: &str) -> String {
    let (mut titled, mut is_in_word) = (String::new(), false);
    for letter in text.chars() {
        if is_in_word {
            titled.extend(letter.to_lowercase());
        } else {
            titled.extend(letter.to_uppercase());
        }
        is_in_word = letter.is_lowercase() || letter.is_uppercase();
    }
    titled
}
