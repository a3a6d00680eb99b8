//! The one log into which every process's lines are merged.

mod progress;
mod record;
mod sink;

use std::{
    env,
    fmt::Write as _,
    io::{self, IsTerminal, Write as _},
    sync::Arc,
};

use clap::builder::styling::{AnsiColor, Style};
use serde_json::json;
use text_gen_control::Failure;
use tracing::Level;
use tracing_subscriber::filter::Targets;

pub use self::record::{Record, printable};
use self::{
    progress::Progress,
    record::{OWN_TARGET, render, render_json},
    sink::Sink,
};
use crate::flags::Config;

pub struct Log {
    filter: Targets,
    progress: Arc<Progress>,
    sink: Sink,
    color: bool,
    json: bool,
}

impl Log {
    pub fn new(config: &Config) -> Self {
        let setting = env::var("LOG_LEVEL").unwrap_or_default();
        let filter = parse_filter(&setting);
        let understood = filter.is_some();
        let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
        // Standard output is kept for the result of `--check`.
        let (json, to_stderr) = (config.report.json_output, config.report.check);
        let color = if to_stderr { wants_color(&io::stderr()) } else { wants_color(&io::stdout()) };
        let progress = Arc::new(Progress::new());
        let bars = progress.clone();
        let sink = Sink::new(move |text| {
            let stream: &mut dyn io::Write = if to_stderr { &mut io::stderr() } else { &mut io::stdout() };
            // A log that nobody reads any more is no reason to stop serving.
            let _ = bars.suspend(|| stream.write_all(text.as_bytes()));
        });
        let log = Self { filter, progress, sink, color, json };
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

    pub fn error(&self, message: impl Into<String>) {
        self.write("launcher", &Record::new(Level::ERROR, message));
    }

    pub fn write(&self, source: &str, record: &Record) {
        if self.filter.would_enable(record.target.as_deref().unwrap_or(OWN_TARGET), &record.level) {
            self.print(source, record);
        }
    }

    fn print(&self, source: &str, record: &Record) {
        let notice =
            |count| Record::new(Level::WARN, format!("{count} lines were dropped: the log was not being read"));
        self.sink.send(self.render(source, record), |count| self.render("launcher", &notice(count)));
    }

    fn render(&self, source: &str, record: &Record) -> String {
        let time = format!("{:.3}", jiff::Timestamp::now());
        if self.json { render_json(&time, source, record) } else { render(&time, source, record, self.color) }
    }

    /// To be called before the launcher exits, or writes past the log.
    pub fn flush(&self) {
        self.sink.flush();
    }

    pub fn progress(&self, source: &str, task: &str, done: u64, total: u64) {
        if self.filter.would_enable(OWN_TARGET, &Level::INFO)
            && let Some(line) = self.progress.update(source, &printable(task), done, total)
        {
            self.write(source, &Record::new(Level::INFO, line));
        }
    }

    pub fn end_progress(&self, source: &str) {
        self.progress.end(source);
    }

    /// The launcher's last words, whatever the level. As text they go to standard error.
    pub fn failure(&self, failure: &Failure) {
        if self.json {
            let mut record = Record::new(Level::ERROR, &failure.what);
            record.fields.extend([("why".into(), json!(failure.why)), ("remedy".into(), json!(failure.remedy))]);
            return self.print("launcher", &record);
        }
        let color = wants_color(&io::stderr());
        let mut text = String::from("\n");
        for (label, part) in [("error:", &failure.what), ("  why:", &failure.why), ("  fix:", &failure.remedy)] {
            let style = if color { AnsiColor::Red.on_default().bold() } else { Style::new() };
            let _ = writeln!(text, "{style}{label}{style:#} {}", printable(part).replace('\n', "\n       "));
        }
        let _ = io::stderr().write_all(text.as_bytes());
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
        // TGI's crates are text_generation_launcher and text_generation_router.
        filter => filter.replace("text_generation_", "text_gen_").parse().ok()?,
    };
    Some(if filter.default_level().is_some() { filter } else { filter.with_default(Level::INFO) })
}

fn wants_color(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_level_is_a_level_or_a_filter() {
        let shows = |setting, target, level| parse_filter(setting).unwrap().would_enable(target, &level);
        assert!(shows("", "a", Level::INFO) && !shows("", "a", Level::DEBUG));
        assert!(shows("WARNING", "a", Level::WARN) && !shows("WARNING", "a", Level::INFO));
        assert!(shows("a=debug", "a::b", Level::DEBUG) && shows("a=debug", "c", Level::INFO));
        assert!(!shows("error,a=debug", "c", Level::WARN) && !shows("off", "c", Level::ERROR));
        assert!(shows("info,text_generation_router=debug", "text_gen_router::engine", Level::DEBUG));
        assert!(parse_filter("verbose").is_none() && parse_filter("a=loud").is_none());
    }
}
