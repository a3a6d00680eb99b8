//! Makes minijinja behave as Jinja does in transformers.

use minijinja::{
    Environment, Error, State, Value,
    syntax::SyntaxConfig,
    value::{ValueKind, from_args},
};
use minijinja_contrib::pycompat;

use super::json::{self, fault};

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    // Otherwise errors would quote the conversation.
    environment.set_debug(false);
    environment.set_unknown_method_callback(call_method);
    environment.set_formatter(|output, _, value| {
        match json::float(value) {
            Some(number) => output.write_str(&json::float_repr(number)),
            None => write!(output, "{value}"),
        }
        .map_err(Error::from)
    });
    environment.add_filter("tojson", json::dumps);
    environment.add_filter("trim", |value: &Value, letters: Option<&str>| {
        let strips = |letter| letters.map_or_else(|| is_space(letter), |letters| letters.contains(letter));
        value.to_string().trim_matches(strips).to_owned()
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

/// Jinja reads every line ending as `\n`. transformers' `generation` tag only marks text, in a scope of its own.
pub fn adapt_source(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let adapt = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(adapt).collect()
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
