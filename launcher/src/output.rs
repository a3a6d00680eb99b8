//! Reads what children print: Python's events (`text_gen.events`), the router's JSON logs, and plain text.

use std::{collections::VecDeque, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use text_gen_control::{Failure, Model};
use tracing::Level;

use crate::log::Record;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Output {
    #[serde(skip)]
    Log(Record),
    Progress {
        task: String,
        done: u64,
        total: u64,
    },
    Failure(Failure),
    /// The shard is about to fail, and the next should capture no CUDA graphs.
    CaptureFailed,
    Refused {
        faults: Vec<Failure>,
    },
    Plan(Plan),
    Prepared(Box<Prepared>),
    Listening(Endpoint),
    /// The host that Ray has given a group. `None` while the group waits for another. Each counts as progress.
    Placed {
        host: Option<String>,
    },
    /// A line that a shard on another host has printed.
    Relayed {
        rank: u32,
        line: String,
    },
    /// The end of such a shard. A negative `code` is a signal.
    Exited {
        rank: u32,
        code: i32,
        last_lines: VecDeque<String>,
        oom_evidence: Option<String>,
    },
}

/// Where a shard listens.
#[derive(Debug, PartialEq, Deserialize)]
pub struct Endpoint {
    pub address: String,
    /// On TCP, the one that the router is to trust.
    #[serde(default)]
    pub certificate: String,
}

/// How a model that has passed the check will be served, for people and for programs.
#[derive(Debug, PartialEq, Deserialize)]
pub struct Plan {
    pub text: String,
    pub facts: Value,
}

/// A model that shards can load, and whose tokenizer is on this machine.
#[derive(Debug, PartialEq, Deserialize)]
pub struct Prepared {
    #[serde(flatten)]
    pub location: Location,
    #[serde(flatten)]
    pub settled: Settled,
    #[serde(flatten)]
    pub model: Model,
}

/// The options of the shards that the check has worked out.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Settled {
    /// Where `--draft-model` is, for shards on this machine. It changes no answer, so its files are not watched.
    draft_folder: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_loras: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_lora_rank: Option<u32>,
}

impl Settled {
    /// These options, and those in the object `more`.
    pub fn and(&self, more: Value) -> Value {
        let mut all = json!(self);
        more.as_object().into_iter().flatten().for_each(|(name, value)| all[name] = value.clone());
        all
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    Folder(PathBuf),
    /// The manifest that every incarnation is to keep to. Only `text_gen.cluster` reads it.
    Cluster(Value),
}

impl Output {
    /// Never fails: libraries print what they like, and all of it belongs in the log.
    pub fn parse(line: &str) -> Self {
        serde_json::from_str(line)
            .unwrap_or_else(|_| Self::Log(parse_log(line).unwrap_or_else(|| Record::new(Level::INFO, line))))
    }
}

fn parse_log(line: &str) -> Option<Record> {
    let mut fields: Map<String, Value> = serde_json::from_str(line).ok()?;
    let span = fields.shift_remove("span").and_then(|span| span.as_object().cloned());
    let line_number = fields.shift_remove("line_number").and_then(|number| number.as_u64());
    let mut take = |name| fields.shift_remove(name).and_then(|value| value.as_str().map(str::to_owned));
    let (level, message, target) = (take("level")?, take("message").unwrap_or_default(), take("target"));
    let filename = take("filename");
    take("event");
    take("timestamp");
    Some(Record { level: crate::log::parse_level(&level)?, message, target, fields, span, filename, line_number })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_log_line_become_records() {
        let python = r#"{"event": "log", "level": "warning", "message": "slow"}"#;
        assert_eq!(Output::parse(python), Output::Log(Record::new(Level::WARN, "slow")));

        let router = r#"{"timestamp":"t","level":"DEBUG","message":"done","tokens":3,"target":"router"}"#;
        let fields = Map::from_iter([("tokens".into(), 3.into())]);
        let record = Record { target: Some("router".into()), fields, ..Record::new(Level::DEBUG, "done") };
        assert_eq!(Output::parse(router), Output::Log(record));
    }

    #[test]
    fn anything_else_is_kept_as_text() {
        for line in ["hello", "42", "{", r#"{"event":"new"}"#, r#"{"event":"failure"}"#, r#"{"level":3}"#] {
            assert_eq!(Output::parse(line), Output::Log(Record::new(Level::INFO, line)));
        }
    }
}
