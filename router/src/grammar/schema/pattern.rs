//! A schema's patterns, which are written for JavaScript or Python, as patterns that llguidance takes.

use regex_syntax::hir::{Hir, HirKind, Look};

use super::{
    automaton::{self, AHEAD, NOT_AHEAD},
    document::Work,
};

/// Patterns without look-aheads. A string matches all of them if, and only if, it matches this one.
pub fn plain(pattern: &str, work: &Work) -> Result<Vec<String>, String> {
    let (text, whole) = parse(pattern, work)?;
    if is_plain(&whole, true, true) {
        return Ok(vec![text]);
    }
    // Look-aheads at the start are conditions of their own. One automaton for all could be as large as their product.
    let start = Hir::look(Look::Start);
    let mut conditions = Vec::new();
    if let HirKind::Concat(items) = whole.kind()
        && items[0] == start
    {
        let mut rest = &items[1..];
        while let Some(((is_negative, body), item)) = rest.first().and_then(|item| Some((look_ahead(item)?, item))) {
            conditions.push(Hir::concat(vec![start.clone(), if is_negative { item } else { body }.clone()]));
            rest = &rest[1..];
        }
        conditions.push(Hir::concat([&[start], rest].concat()));
    } else {
        conditions.push(whole);
    }
    let write = |condition: Hir| match is_plain(&condition, true, true) {
        true => Ok(condition.to_string()),
        false => automaton::pattern(&[condition], false, work),
    };
    conditions.into_iter().map(write).collect::<Result<_, _>>().map_err(|why| fault(pattern, &why))
}

/// One pattern for the strings that match all of these.
pub fn all(patterns: &[String], work: &Work) -> Result<String, String> {
    let mut parsed = patterns.iter().map(|pattern| parse(pattern, work)).collect::<Result<Vec<_>, _>>()?;
    if parsed.len() == 1 && is_plain(&parsed[0].1, true, true) {
        return Ok(parsed.remove(0).0);
    }
    let conditions: Vec<_> = parsed.into_iter().map(|(_, condition)| condition).collect();
    automaton::pattern(&conditions, false, work).map_err(|why| fault(&patterns[0], &why))
}

/// A pattern for the strings that do not match this one.
pub fn complement(pattern: &str, work: &Work) -> Result<String, String> {
    automaton::pattern(&[parse(pattern, work)?.1], true, work)
}

fn fault(pattern: &str, why: &str) -> String {
    format!("the pattern {:?} cannot be enforced: {why}", String::from_iter(pattern.chars().take(100)))
}

fn parse(pattern: &str, work: &Work) -> Result<(String, Hir), String> {
    work.spend(4 * pattern.len())?;
    let text = in_rusts_dialect(pattern);
    match regex_syntax::parse(&llguidance::regex_to_lark(&text, "dw")) {
        Ok(parsed) => Ok((text, parsed)),
        Err(regex_syntax::Error::Parse(error)) => match error.kind() {
            regex_syntax::ast::ErrorKind::UnsupportedLookAround => Err(fault(pattern, "it has a look-behind")),
            kind => Err(fault(pattern, &kind.to_string())),
        },
        Err(regex_syntax::Error::Translate(error)) => Err(fault(pattern, &error.kind().to_string())),
        Err(_) => Err(fault(pattern, "it is not a regular expression")),
    }
}

/// Escapes what is literal only in JavaScript, and names each look-ahead as a group, which Rust's parser takes.
fn in_rusts_dialect(pattern: &str) -> String {
    let (mut text, mut rest) = (String::new(), pattern);
    let (mut is_in_class, mut follows_class_escape) = (false, false);
    let is_class_escape = |rest: &str| ["\\d", "\\D", "\\w", "\\W", "\\s", "\\S"].iter().any(|it| rest.starts_with(it));
    while let Some(letter) = rest.chars().next() {
        let after = &rest[letter.len_utf8()..];
        let mut taken = letter.len_utf8();
        match letter {
            '\\' => {
                let escaped = after.chars().next();
                taken += escaped.map_or(0, char::len_utf8);
                // The braces of `\p{L}` are no count.
                if matches!(escaped, Some('p' | 'P' | 'u' | 'x')) && rest[taken..].starts_with('{') {
                    taken = rest.find('}').map_or(taken, |at| at + 1);
                }
                match escaped {
                    Some('0') => text += r"\x00",
                    Some('Z') => text += r"\z",
                    Some(other) if other == '<' || other == '>' || !other.is_ascii() => text.push(other),
                    _ => text += &rest[..taken],
                }
            }
            '[' if !is_in_class && after.starts_with("^]") => (text, taken) = (text + "(?s:.)", 3),
            '[' | '&' | '~' if is_in_class => text.extend(['\\', letter]),
            '-' if is_in_class && (follows_class_escape || is_class_escape(after) || text.ends_with('-')) => {
                text += r"\-"
            }
            '(' if !is_in_class && (after.starts_with("?=") || after.starts_with("?!")) => {
                let name = if after.starts_with("?=") { AHEAD } else { NOT_AHEAD };
                text += &format!("(?P<{name}{}>", text.len());
                taken = 3;
            }
            '{' if !is_in_class && !after.starts_with(|it: char| it.is_ascii_digit() || it == ',') => text += r"\{",
            _ => {
                is_in_class = letter == '[' || is_in_class && letter != ']';
                text.push(letter);
            }
        }
        follows_class_escape = is_class_escape(rest);
        rest = &rest[taken..];
    }
    text
}

fn look_ahead(item: &Hir) -> Option<(bool, &Hir)> {
    let HirKind::Capture(group) = item.kind() else { return None };
    Some((automaton::is_negative(group)?, &group.sub))
}

/// llguidance takes anchors only at the ends.
fn is_plain(item: &Hir, is_first: bool, is_last: bool) -> bool {
    match item.kind() {
        HirKind::Look(look) => *look == Look::Start && is_first || *look == Look::End && is_last,
        HirKind::Capture(group) => look_ahead(item).is_none() && is_plain(&group.sub, is_first, is_last),
        HirKind::Repetition(repeated) => is_plain(&repeated.sub, false, false),
        HirKind::Alternation(items) => items.iter().all(|item| is_plain(item, is_first, is_last)),
        HirKind::Concat(items) => items
            .iter()
            .enumerate()
            .all(|(at, item)| is_plain(item, is_first && at == 0, is_last && at + 1 == items.len())),
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => true,
    }
}
