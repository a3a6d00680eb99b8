//! One entry of the log, as text and as JSON.

use std::fmt::Write as _;

use clap::builder::styling::{AnsiColor, Style};
use serde_json::{Map, Value, json};
use tracing::Level;

/// Of the records that name none: the launcher's and, as in TGI, those of its Python children.
pub const OWN_TARGET: &str = "text_gen_launcher";

#[derive(Debug, PartialEq)]
pub struct Record {
    pub level: Level,
    pub message: String,
    /// The module that wrote it, which a filter in `LOG_LEVEL` can name.
    pub target: Option<String>,
    pub fields: Map<String, Value>,
    /// The work that it belongs to: a `name`, and that work's own fields.
    pub span: Option<Map<String, Value>>,
    pub filename: Option<String>,
    pub line_number: Option<u64>,
}

impl Record {
    pub fn new(level: Level, message: impl Into<String>) -> Self {
        let (message, fields) = (message.into(), Map::new());
        Self { level, message, target: None, fields, span: None, filename: None, line_number: None }
    }
}

pub fn render(time: &str, source: &str, record: &Record, color: bool) -> String {
    let hue = match record.level {
        Level::ERROR => AnsiColor::Red,
        Level::WARN => AnsiColor::Yellow,
        Level::INFO => AnsiColor::Green,
        _ => AnsiColor::Blue,
    };
    let (dim, hue) = if color { (Style::new().dimmed(), hue.on_default()) } else { Default::default() };
    // Later lines are indented, so that no text can pass for a record of its own.
    let message = printable(record.message.trim_end()).replace('\n', "\n    ");
    let level = record.level.as_str();
    let mut text = format!("{dim}{time}{dim:#} {hue}{level:>5}{hue:#} {dim}{source:<8}{dim:#} {message}");
    let of_span = record.span.iter().flatten().filter(|(name, _)| *name != "name");
    for (name, value) in record.fields.iter().chain(of_span) {
        let value = match value {
            Value::String(word) if !word.is_empty() && !word.contains(char::is_whitespace) => word.clone(),
            other => other.to_string(),
        };
        let _ = write!(text, " {dim}{name}={dim:#}{}", printable(&value));
    }
    text + "\n"
}

/// Has the keys of both of TGI's shapes, the launcher's and the router's, so that a query for either finds every line.
pub fn render_json(time: &str, source: &str, record: &Record) -> String {
    let mut fields = Map::from_iter([("message".into(), json!(record.message))]);
    fields.extend(record.fields.clone());
    let rank = source.strip_prefix("shard ").and_then(|rest| rest.split(' ').next()?.parse::<u32>().ok());
    let span = match (&record.span, rank) {
        (Some(span), _) => json!(span),
        (None, Some(rank)) => json!({"name": "shard-manager", "rank": rank}),
        (None, None) => json!({"name": if source == "model" { "download" } else { source }}),
    };
    let line = json!({
        "timestamp": time,
        "level": record.level.as_str(),
        "source": source,
        "message": record.message,
        "fields": fields,
        "target": record.target.as_deref().unwrap_or(OWN_TARGET),
        "filename": record.filename,
        "line_number": record.line_number,
        "span": span,
        "spans": [span],
    });
    format!("{line}\n")
}

/// Spells out the characters that a terminal would act on.
pub fn printable(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            result.extend(character.escape_default());
        } else {
            result.push(character);
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_one_entry_whatever_it_holds() {
        let mut record = Record::new(Level::WARN, "one\ntwo \x1b[2J\n");
        record.fields.extend([("n".into(), 3.into()), ("id".into(), "ab".into()), ("why".into(), "a\nb".into())]);
        assert_eq!(
            render("T", "shard 1", &record, false),
            "T  WARN shard 1  one\n    two \\u{1b}[2J n=3 id=ab why=\"a\\nb\"\n"
        );
    }
}
