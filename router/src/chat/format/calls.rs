//! How a model writes calls of tools.

use serde_json::Value;

use super::pattern::{Pattern, Piece, trim};
use crate::chat::{JsonObject, ToolCall, json};

/// What models also write where their templates show the first text.
const VARIANTS: [(&str, &str); 6] = [
    (r#", "id": "«id»""#, r#"«, "id": "«id»"¦»"#),
    (r#""tool_call_id": "«index»", "#, r#"«"tool_call_id": "«index»", ¦»"#),
    ("[CALL_ID]«id»", "«[CALL_ID]«id»¦»"),
    ("<|python_start|><|python_end|>", "«<|python_start|><|python_end|>¦<|python_start|>¦»"),
    ("<|tool_call_start|>[", "«<|tool_call_start|>¦»["),
    (LLAMA, r#"{«¦"type": "function", »"name": "«name»", "parameters""#),
];
const LLAMA: &str = r#"{"name": "«name»", "parameters""#;

/// The calls of one answer are `first`, arguments, any number of `next` and arguments, and `last`.
#[derive(Debug, Clone, PartialEq)]
pub struct Calls {
    pub first: Pattern,
    /// Never matches if the model makes one call at a time.
    pub next: Pattern,
    pub last: Pattern,
    /// Ends a turn with calls, in place of the usual end of a turn.
    pub end: Pattern,
    pub arguments: Syntax,
    /// Whether the model has learnt to write arguments in the order of the alphabet.
    pub sorts_keys: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Syntax {
    /// `{"city": "Oslo"}`
    Json,
    /// `{city:<|"|>Oslo<|"|>}`, with this in place of quotes, and no escapes.
    Delimited(String),
    /// `(city="Oslo")`
    Python,
    /// `<parameter=city>Oslo</parameter></function>`
    Tagged(Box<ArgumentTags>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct ArgumentTags {
    pub before_key: Pattern,
    /// Between a key and a string, and between a key and any other value. Most formats make no difference.
    pub before_string: Pattern,
    pub before_other: Pattern,
    /// The whitespace before and after a value that is not part of it.
    pub padding: [String; 2],
    pub after_value: Pattern,
    /// After the last argument.
    pub close: Pattern,
}

impl Calls {
    /// From examples, as `Pattern::new` takes them.
    pub fn new(first: &str, next: Option<&str>, last: &str, arguments: Syntax) -> Self {
        let pattern = |example: &str| {
            Pattern::new(&VARIANTS.iter().fold(example.to_owned(), |text, (shown, all)| text.replace(shown, all)))
        };
        let lead = if first.starts_with(LLAMA) { "«¦<|python_tag|>»" } else { "" };
        let (mut first, next) = (pattern(&format!("{lead}{first}")), next.map(pattern).unwrap_or_default());
        // The prompt has written what comes before the name. After words, the model writes that itself.
        if first.forms.iter().all(|form| trim(form).first() == Some(&Piece::Name)) && last.trim().is_empty() {
            first = first.or(&next);
        }
        Self { first, next, last: pattern(last), end: Pattern::default(), arguments, sorts_keys: false }
    }

    /// `last`, up to the end of the turn. Its final tag may be missing, since that can be an end-of-sequence token.
    pub fn closing(&self) -> Pattern {
        let last = self.last.trimmed();
        let short = last.forms.iter().filter_map(|form| form.split_last().filter(|(piece, _)| piece.is_tag()));
        let short = Pattern { forms: short.map(|(_, rest)| rest.to_vec()).collect() };
        last.then_spaced(&self.end).or(&last).or(&short).trimmed()
    }

    pub fn patterns(&self) -> Vec<Pattern> {
        let own = [&self.first, &self.next, &self.last, &self.end].map(Pattern::clone);
        let inner = match &self.arguments {
            Syntax::Json | Syntax::Python => Vec::new(),
            Syntax::Delimited(quote) => vec![Pattern::exact(quote)],
            Syntax::Tagged(tags) => [&tags.before_key, &tags.before_string, &tags.before_other, &tags.after_value]
                .into_iter()
                .chain([&tags.close])
                .cloned()
                .collect(),
        };
        own.into_iter().chain(inner).collect()
    }

    pub fn write(&self, calls: &[ToolCall]) -> String {
        let (mut text, mut last_id) = (String::new(), "");
        let apart = self.last.then(&Pattern::exact("\n")).then(&self.first);
        for (index, call) in calls.iter().enumerate() {
            let id = call.id.as_ref().and_then(Value::as_str).unwrap_or("0");
            let head = [&self.first, if self.next.is_never() { &apart } else { &self.next }][index.min(1)];
            // Where an id follows the arguments, the text between two calls holds the earlier one's.
            let trails = self.last.forms.iter().flatten().any(|piece| *piece == Piece::Id);
            text += &head.write(&call.name, if trails { last_id } else { id }, index);
            text += &match &call.arguments {
                Value::Object(fields) => self.arguments.write(fields),
                Value::String(cut_off) => cut_off.clone(),
                other => json::line(other),
            };
            last_id = id;
        }
        if calls.is_empty() { text } else { (text + &self.last.write("", last_id, 0)).trim_end().to_owned() }
    }
}

impl Syntax {
    /// What the arguments begin with.
    pub fn opening(&self) -> Pattern {
        match self {
            Self::Json | Self::Delimited(_) => Pattern::exact("{"),
            Self::Python => Pattern::exact("("),
            Self::Tagged(tags) => tags.before_key.clone().or(&tags.close).trimmed(),
        }
    }

    fn write(&self, fields: &JsonObject) -> String {
        let pairs = |between: &str| -> Vec<_> {
            fields
                .iter()
                .map(|(key, value)| format!("{}{between}{}", write_key(key), self.write_value(value)))
                .collect()
        };
        match self {
            Self::Json => json::line(&fields.clone().into()),
            Self::Delimited(_) => format!("{{{}}}", pairs(":").join(",")),
            Self::Python => format!("({})", pairs("=").join(", ")),
            Self::Tagged(tags) => {
                let (before_key, [left, right], after) =
                    (tags.before_key.text(), &tags.padding, tags.after_value.text());
                let pairs = fields.iter().map(|(key, value)| {
                    let between = if value.is_string() { &tags.before_string } else { &tags.before_other }.text();
                    format!("{before_key}{key}{between}{left}{}{right}{after}", self.write_value(value))
                });
                pairs.chain([tags.close.text()]).collect()
            }
        }
    }

    pub fn write_value(&self, value: &Value) -> String {
        match (self, value) {
            (Self::Tagged(_), Value::String(text)) => text.clone(),
            (Self::Delimited(quote), Value::String(text)) if !text.contains(quote) => format!("{quote}{text}{quote}"),
            (Self::Delimited(_), Value::Object(fields)) => self.write(fields),
            (Self::Delimited(_), Value::Array(items)) => {
                format!("[{}]", items.iter().map(|item| self.write_value(item)).collect::<Vec<_>>().join(","))
            }
            (Self::Python, Value::Bool(true)) => "True".to_owned(),
            (Self::Python, Value::Bool(false)) => "False".to_owned(),
            (Self::Python, Value::Null) => "None".to_owned(),
            _ => json::line(value),
        }
    }
}

/// In a syntax with bare keys, one that could be misread still gets quotes.
pub fn write_key(key: &str) -> String {
    let is_plain = key.chars().all(|letter| letter.is_alphanumeric() || "_-.$@ ".contains(letter));
    if is_plain && !key.is_empty() && key.trim() == key { key.to_owned() } else { Value::from(key).to_string() }
}
