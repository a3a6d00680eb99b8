//! The `tojson` filter, which in transformers is Python's `json.dumps`.

use minijinja::{
    Error, ErrorKind, Value,
    value::{Kwargs, Serde, ValueKind},
};

use crate::text::MARK;

/// The most that a template may write.
pub const MAX_TEXT_BYTES: usize = 16 << 20;
/// A namespace can hold itself.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: i64 = 1024;

struct Writer {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

pub fn dumps(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| match indent.as_i64() {
        Some(spaces) => " ".repeat(spaces.clamp(0, MAX_INDENT) as usize),
        None => indent.to_string(),
    });
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| fault("`separators` must be two strings"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut writer = Writer { text: String::new(), ensure_ascii, sort_keys, indent, comma, colon };
    writer.value(value, 0)?;
    Ok(writer.text)
}

/// An error that a template or its input has caused.
pub fn fault(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// JSON on one line, spaced as models have seen it in their training.
pub fn line(value: &serde_json::Value) -> String {
    let no_options = std::iter::empty::<(String, Value)>().collect();
    dumps(&Value::from(Serde(value)), None, no_options).unwrap_or_else(|_| value.to_string())
}

/// The value, if it is a finite number that is not an integer.
pub fn float(value: &Value) -> Option<f64> {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    is_float.then(|| f64::try_from(value.clone()).ok()).flatten().filter(|number| number.is_finite())
}

/// Python takes an exponent where Rust does, but gives it a sign and two digits.
pub fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() > MAX_TEXT_BYTES {
            return Err(fault("the value is too large for tojson"));
        }
        match value.kind() {
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.text += &float(value).map_or_else(|| value.to_string(), float_repr),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => self.items(['[', ']'], value.try_iter()?, None, depth)?,
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.items(['{', '}'], keys.into_iter(), Some(value), depth)?;
            }
            kind => return Err(fault(format!("tojson cannot write a value that is {kind}"))),
        }
        Ok(())
    }

    /// With a `map`, the items are its keys.
    fn items(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        map: Option<&Value>,
        depth: usize,
    ) -> Result<(), Error> {
        self.text.push(open);
        let mut is_empty = true;
        for mut item in items {
            if !is_empty {
                self.text += &self.comma;
            }
            is_empty = false;
            self.new_line(depth + 1);
            if let Some(map) = map {
                let quote = if item.kind() == ValueKind::String { "" } else { "\"" };
                self.text += quote;
                self.value(&item, depth + 1)?;
                self.text.extend([quote, &self.colon]);
                item = map.get_item(&item)?;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' && letter != MARK {
                self.text.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(letter);
            }
        }
    }
}
