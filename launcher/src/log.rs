//! The one log into which every process's lines are merged.

use std::{
    env,
    fmt::Write as _,
    io::{self, IsTerminal, Write as _},
};

use clap::builder::styling::{AnsiColor, Style};
use serde_json::{Map, Value, json};
use text_gen_control::Failure;
use tracing::Level;
use tracing_subscriber::{
    filter::Targets,
    fmt::{
        format::Writer,
        time::{FormatTime, SystemTime},
    },
};

use crate::{flags::Config, progress::Progress};

#[derive(Debug, PartialEq)]
pub struct Record {
    pub level: Level,
    pub message: String,
    /// The module that wrote it, which a filter in `LOG_LEVEL` can name.
    pub target: Option<String>,
    pub fields: Map<String, Value>,
}

impl Record {
    pub fn new(level: Level, message: impl Into<String>) -> Self {
        Self { level, message: message.into(), target: None, fields: Map::new() }
    }
}

pub struct Log {
    filter: Targets,
    progress: Progress,
    color: bool,
    json: bool,
    /// Standard output is kept for the result of `--check`.
    to_stderr: bool,
}

impl Log {
    pub fn new(config: &Config) -> Self {
        let setting = env::var("LOG_LEVEL").unwrap_or_default();
        let filter = parse_filter(&setting);
        let understood = filter.is_some();
        let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
        let (json, to_stderr) = (config.json_output, config.check_only);
        let color = if to_stderr { wants_color(&io::stderr()) } else { wants_color(&io::stdout()) };
        let log = Self { filter, progress: Progress::new(), color, json, to_stderr };
        if !understood {
            log.warn(format!("LOG_LEVEL is {setting:?}, which is neither a level nor a filter; using info"));
        }
        log
    }

    /// `LOG_LEVEL` in its standard spelling, for children.
    pub fn filter(&self) -> String {
        self.filter.to_string()
    }

    pub fn info(&self, message: impl Into<String>) {
        self.write("launcher", &Record::new(Level::INFO, message));
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.write("launcher", &Record::new(Level::WARN, message));
    }

    pub fn write(&self, source: &str, record: &Record) {
        if self.filter.would_enable(record.target.as_deref().unwrap_or("text_gen"), &record.level) {
            let text = if self.json {
                render_json(&timestamp(), source, record)
            } else {
                render(&timestamp(), source, record, self.color)
            };
            let stream: &mut dyn io::Write = if self.to_stderr { &mut io::stderr() } else { &mut io::stdout() };
            // A log that nobody reads any more is no reason to stop serving.
            let _ = self.progress.suspend(|| stream.write_all(text.as_bytes()));
        }
    }

    pub fn progress(&self, source: &str, task: &str, done: u64, total: u64) {
        if self.filter.would_enable("text_gen", &Level::INFO)
            && let Some(line) = self.progress.update(source, &printable(task), done, total)
        {
            self.write(source, &Record::new(Level::INFO, line));
        }
    }

    pub fn end_progress(&self, source: &str) {
        self.progress.end(source);
    }

    /// The launcher's last words. They go to standard error, whatever the level.
    pub fn failure(&self, failure: &Failure) {
        if self.json {
            let mut record = Record::new(Level::ERROR, &failure.what);
            record.fields.extend([("why".into(), json!(failure.why)), ("remedy".into(), json!(failure.remedy))]);
            let _ = io::stderr().write_all(render_json(&timestamp(), "launcher", &record).as_bytes());
            return;
        }
        let color = wants_color(&io::stderr());
        let mut text = String::from("\n");
        for (label, part) in [("error:", &failure.what), ("  why:", &failure.why), ("  fix:", &failure.remedy)] {
            let style = if color { AnsiColor::Red.on_default().bold() } else { Style::new() };
            let _ = writeln!(text, "{style}{label}{style:#} {}", printable(part).replace('\n', "\n       "));
        }
        let _ = self.progress.suspend(|| io::stderr().write_all(text.as_bytes()));
    }
}

/// Takes Python's names for levels as well as Rust's.
pub fn parse_level(name: &str) -> Option<Level> {
    match name.to_ascii_lowercase().as_str() {
        "warning" => Some(Level::WARN),
        "critical" => Some(Level::ERROR),
        name => name.parse().ok(),
    }
}

fn parse_filter(setting: &str) -> Option<Targets> {
    let filter = match setting.trim() {
        "" => Targets::new(),
        // To tracing any other single word is a module's name, so a misspelt level would pass unnoticed.
        word if !word.contains(['=', ',']) && word != "off" => Targets::new().with_default(parse_level(word)?),
        filter => filter.parse().ok()?,
    };
    Some(if filter.default_level().is_some() { filter } else { filter.with_default(Level::INFO) })
}

fn wants_color(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// UTC, to the millisecond.
fn timestamp() -> String {
    let mut text = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut text));
    text.truncate("2000-01-01T00:00:00.000".len());
    text + "Z"
}

fn render(time: &str, source: &str, record: &Record, color: bool) -> String {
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
    for (name, value) in &record.fields {
        let value = match value {
            Value::String(word) if !word.is_empty() && !word.contains(char::is_whitespace) => word.clone(),
            other => other.to_string(),
        };
        let _ = write!(text, " {dim}{name}={dim:#}{}", printable(&value));
    }
    text + "\n"
}

fn render_json(time: &str, source: &str, record: &Record) -> String {
    let mut line =
        json!({"timestamp": time, "level": record.level.as_str(), "source": source, "message": record.message});
    for (name, value) in &record.fields {
        line[name] = value.clone();
    }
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

    #[test]
    fn log_level_is_a_level_or_a_filter() {
        let shows = |setting, target, level| parse_filter(setting).unwrap().would_enable(target, &level);
        assert!(shows("", "a", Level::INFO) && !shows("", "a", Level::DEBUG));
        assert!(shows("WARNING", "a", Level::WARN) && !shows("WARNING", "a", Level::INFO));
        assert!(shows("a=debug", "a::b", Level::DEBUG) && shows("a=debug", "c", Level::INFO));
        assert!(!shows("error,a=debug", "c", Level::WARN) && !shows("off", "c", Level::ERROR));
        assert!(parse_filter("verbose").is_none() && parse_filter("a=loud").is_none());
    }
}
