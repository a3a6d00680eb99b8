//! Values as Python writes them, and the filters that depend on that.

use std::{fmt::Write, sync::LazyLock};

use minijinja::{
    Error, State, Value, filters,
    value::{Kwargs, StringInput, ValueKind},
};
use regex_syntax::hir::{Class, ClassUnicodeRange, HirKind};

use crate::{
    chat::json::{self, MAX_TEXT_BYTES, fault},
    text::MARK,
};

/// Where `str.splitlines` ends a line.
const LINE_BREAKS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];

/// Python's `str`.
pub fn string(state: &State, value: &Value) -> Result<Value, Error> {
    if let Some(number) = json::float(value) {
        return Ok(json::float_repr(number).into());
    }
    let text = filters::string(state, value)?;
    let is_container = matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable);
    Ok(if is_container { as_repr(text.as_str().unwrap_or_default()).into() } else { text })
}

/// minijinja writes a container as Python does, but for exponents and for letters that cannot be printed.
fn as_repr(written: &str) -> String {
    let (mut text, mut quote, mut is_escaped) = (String::new(), None, false);
    for (at, letter) in written.char_indices() {
        match u32::from(letter) {
            _ if letter.is_ascii() || letter == MARK || is_printable(letter) => write!(text, "{letter}"),
            code @ ..0x100 => write!(text, "\\x{code:02x}"),
            code @ ..0x10000 => write!(text, "\\u{code:04x}"),
            code => write!(text, "\\U{code:08x}"),
        }
        .expect("a string takes any text");
        let (before, after) = (&written[..at], &written[at + letter.len_utf8()..]);
        let is_digit = |letter: char| letter.is_ascii_digit();
        match (quote, letter) {
            (None, '\'' | '"') => quote = Some(letter),
            (None, 'e') if before.ends_with(is_digit) && after.starts_with(is_digit) => text.push('+'),
            (None, '-') if before.ends_with('e') && !after.get(1..).unwrap_or_default().starts_with(is_digit) => {
                text.push('0')
            }
            (Some(open), _) if letter == open && !is_escaped => quote = None,
            _ => {}
        }
        is_escaped = letter == '\\' && !is_escaped;
    }
    text
}

fn is_printable(letter: char) -> bool {
    static OTHERS: LazyLock<Vec<ClassUnicodeRange>> =
        LazyLock::new(|| match regex_syntax::parse(r"[\p{C}\p{Z}]").map(|class| class.into_kind()) {
            Ok(HirKind::Class(Class::Unicode(class))) => class.ranges().to_vec(),
            _ => unreachable!("it is a class"),
        });
    OTHERS.get(OTHERS.partition_point(|range| range.end() < letter)).is_none_or(|range| letter < range.start())
}

pub fn join(
    state: &mut State,
    items: &Value,
    separator: Option<StringInput<'_>>,
    attribute: Option<&str>,
    options: Kwargs,
) -> Result<Value, Error> {
    let is_list = items.kind() == ValueKind::Seq && attribute.is_none() && !options.has("attribute");
    let texts = is_list.then(|| items.try_iter()?.map(|item| string(state, &item)).collect::<Result<Value, _>>());
    filters::join(state, texts.transpose()?.as_ref().unwrap_or(items), separator, attribute, options)
}

/// As MarkupSafe does it.
pub fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let text =
        entities.iter().fold(string(state, value)?.to_string(), |text, (sign, entity)| text.replace(*sign, entity));
    Ok(Value::from_safe_string(text))
}

/// Unlike minijinja's, it keeps a line break at the end.
pub fn indent(
    text: &str,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let width = options.get::<Option<Value>>("width")?.or(width).unwrap_or(4.into());
    let [first, blank] = [("first", first), ("blank", blank)]
        .map(|(name, given)| Ok::<_, Error>(options.get::<Option<bool>>(name)?.or(given) == Some(true)));
    let (first, blank) = (first?, blank?);
    options.assert_all_used()?;
    let indent = width.as_usize().map_or_else(|| width.to_string(), |spaces| " ".repeat(spaces.min(MAX_TEXT_BYTES)));
    let mut indented = String::new();
    for (number, line) in text.replace("\r\n", "\n").split(LINE_BREAKS).enumerate() {
        let is_indented = if number == 0 { first } else { blank || !line.is_empty() };
        indented.extend([if number == 0 { "" } else { "\n" }, if is_indented { &indent } else { "" }, line]);
        if indented.len() > MAX_TEXT_BYTES {
            return Err(fault("the text is too large for indent"));
        }
    }
    Ok(indented)
}
