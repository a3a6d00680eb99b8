//! A Lark grammar as it is being written. Equal parts are written once.

use std::collections::HashMap;

use serde_json::Value;

use crate::{
    chat::format::{
        Pattern, Piece,
        pattern::{MAX_ID, MAX_SPACE},
    },
    grammar::lark::{self, literal},
};

/// Any text.
pub const TEXT: &str = "TEXT";
/// The whitespace that a model may write in a gap. It is bounded, or a model could pad until its tokens ran out.
pub const SPACE: &str = "S";
/// The whitespace that the parser passes over in a gap, for what free text must not be mistaken for.
pub const WIDE_SPACE: &str = "W";
/// Many times what the compiler takes. Each of many parts can refer to one large schema, and so write it again.
const MAX_WRITTEN_BYTES: usize = 16 << 20;

pub struct Rules {
    source: String,
    /// By kind and body.
    names: HashMap<(&'static str, String), String>,
    count: usize,
    /// With the parts that were there already.
    written: usize,
}

impl Rules {
    pub fn new() -> Self {
        let source = format!(
            "{TEXT}: {}\n{SPACE}: /[ \\n]{{0,4}}|\\n( {{0,12}}|\\t{{0,3}})/\n{WIDE_SPACE}: /[ \\t\\r\\n]{{0,{MAX_SPACE}}}/\n",
            lark::TEXT
        );
        Self { source, names: HashMap::new(), count: 0, written: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("{}start: {start}", self.source)
    }

    /// One lexeme, which the lexer makes as long as it can.
    pub fn terminal(&mut self, body: String) -> String {
        self.named("T", "", body)
    }

    /// One lexeme, which ends at its first match, and then wins over all that are not lazy.
    pub fn lazy(&mut self, body: String) -> String {
        self.named("l", "[lazy]", body)
    }

    pub fn rule(&mut self, body: String) -> String {
        self.named("r", "", body)
    }

    pub fn json(&mut self, schema: &Value) -> Result<String, String> {
        self.check_size()?;
        Ok(self.rule(lark::schema(schema)?))
    }

    pub fn check_size(&self) -> Result<(), String> {
        match self.written {
            ..=MAX_WRITTEN_BYTES => Ok(()),
            _ => Err("it is too large for the grammar engine. Make it smaller".to_owned()),
        }
    }

    /// A name for a rule that refers to itself, to be defined later.
    pub fn declare(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    /// As `declare`, with the same name each time. Says whether this is the first.
    pub fn declare_once(&mut self, name: &'static str) -> (String, bool) {
        (name.to_owned(), self.names.insert((name, String::new()), String::new()).is_none())
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.source.extend([name, ": ", if body.is_empty() { "\"\"" } else { body }, "\n"]);
    }

    fn named(&mut self, prefix: &'static str, options: &str, body: String) -> String {
        self.written += body.len();
        let key = (prefix, body);
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        self.count += 1;
        let name = format!("{prefix}{}", self.count);
        self.define(&format!("{name}{options}"), &key.1);
        self.names.insert(key, name.clone());
        name
    }

    /// A terminal for a pattern that holds no name.
    pub fn marker(&mut self, pattern: &Pattern, space: &str) -> String {
        self.head(pattern, "", space)
    }

    /// A terminal for a pattern with one of `names` in it.
    pub fn head(&mut self, pattern: &Pattern, names: &str, space: &str) -> String {
        let form = |form: &Vec<Piece>| {
            let parts = form.split(|piece| *piece == Piece::Name).map(|part| self.terminal(spell(part, space)));
            parts.collect::<Vec<_>>().join(&format!(" {names} "))
        };
        let forms: Vec<_> = pattern.forms.iter().map(form).collect();
        self.terminal(forms.join(" | "))
    }
}

fn spell(pieces: &[Piece], space: &str) -> String {
    let spell = |piece: &Piece| match piece {
        Piece::Text(text) => literal(text),
        Piece::Space(_) => space.to_owned(),
        Piece::Id => format!("/[a-zA-Z0-9_-]{{1,{MAX_ID}}}/"),
        Piece::Index => "/[0-9]{1,6}/".to_owned(),
        Piece::Name | Piece::Key | Piece::LookAhead => unreachable!("a format's own patterns have none here"),
    };
    pieces.iter().map(spell).collect::<Vec<_>>().join(" ")
}

/// Any text that does not hold `marker`, or the part of it before its first character comes again.
///
/// Beside a limit on the length, llguidance would search every length to find that a negation leaves nothing.
pub fn text_without(marker: &str) -> String {
    let mut letters = marker.chars().map(class_member);
    let Some(first) = letters.next() else { return TEXT.to_owned() };
    let rest: Vec<_> = letters.take_while(|letter| *letter != first).collect();
    // What may follow the first character: some of the others, and then anything that differs from the next.
    let follows = rest.iter().rev().fold(None, |deeper: Option<String>, letter| {
        let deeper = deeper.map(|deeper| format!("|{letter}{deeper}")).unwrap_or_default();
        Some(format!("([^{first}{letter}][^{first}]*{deeper})?"))
    });
    format!("/[^{first}]*{}/", follows.map(|follows| format!("({first}{follows})*")).unwrap_or_default())
}

/// How a regular expression spells a character, inside brackets or not.
pub fn class_member(letter: char) -> String {
    format!("\\x{{{:x}}}", u32::from(letter))
}

/// Any one of these. There has to be one.
pub fn either(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}
