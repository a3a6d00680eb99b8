//! Rewrites a template's source where minijinja's syntax or operators are not Jinja's.

/// After one of these words, a new operand begins.
const KEYWORDS: [&str; 7] = ["if", "else", "and", "or", "not", "in", "recursive"];

/// Only a namespace can change here. Templates that were written for llama.cpp also change messages and tools.
const AS_NAMESPACES: &str = "{% set messages = messages | map('namespace') | list %}\
    {% set tools = tools and tools | map('namespace') | list +%}";

pub fn adapt(source: &str) -> String {
    // Jinja reads every line ending as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let changes_messages = source.contains("set message.") && !source.contains("set message = namespace");
    let mut adapted = if changes_messages { AS_NAMESPACES } else { "" }.to_owned();
    let (mut rest, mut is_raw) = (&*source, false);
    while let Some(at) =
        rest.match_indices('{').map(|(at, _)| at).find(|at| rest[at + 1..].starts_with(['{', '%', '#']))
    {
        let (before, tag) = rest.split_at(at + 2);
        adapted += before;
        let is_statement = before.ends_with('%');
        let word =
            is_statement.then(|| tag.split_once("%}")).flatten().map(|(code, _)| code.trim_matches(['-', '+']).trim());
        let length = if is_raw {
            0
        } else if before.ends_with('#') {
            tag.find("#}").unwrap_or(0)
        } else {
            tokens(tag, if is_statement { "%}" } else { "}}" }).last().map_or(0, |(at, token)| at + token.len())
        };
        let code = &tag[..length];
        adapted += &match word {
            _ if is_raw || before.ends_with('#') => code.to_owned(),
            // transformers' tag only marks text, in a scope of its own.
            Some("generation" | "endgeneration") => code.replacen("generation", "with", 1),
            _ => {
                let code = with_conversions(code);
                without_mutation(&code).filter(|_| is_statement).unwrap_or(code)
            }
        };
        is_raw = word == Some("raw") || is_raw && word != Some("endraw");
        rest = &tag[length..];
    }
    adapted + rest
}

/// The words, strings and signs before `closer`, each with its offset.
fn tokens<'a>(code: &'a str, closer: &'a str) -> impl Iterator<Item = (usize, &'a str)> {
    let (mut end, mut depth) = (0, 0_usize);
    let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    std::iter::from_fn(move || {
        let rest = code[end..].trim_start();
        let first = rest.chars().next().filter(|_| depth > 0 || !rest.starts_with(closer))?;
        let length = match first {
            '"' | '\'' => {
                let mut is_escaped = true;
                let closes = |letter| {
                    let closes = !is_escaped && letter == first;
                    is_escaped = !is_escaped && letter == '\\';
                    closes
                };
                rest.find(closes)? + 1
            }
            _ if is_in_word(first) => rest.find(|letter| !is_in_word(letter)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        depth = (depth + usize::from("([{".contains(first))).saturating_sub(")]}".contains(first).into());
        let at = code.len() - rest.len();
        end = at + length;
        Some((at, &rest[..length]))
    })
}

#[derive(Default)]
struct Operand {
    end: usize,
    /// A filter at its end would apply to only a part of it.
    is_compound: bool,
    is_string: bool,
    is_safe: bool,
    is_concatenated: bool,
}

/// Adds the filters for what Python's operators do on their own: `~` writes a number or a list as `str` does, and `+`
/// escapes whatever is added to a text that is marked `safe`.
fn with_conversions(code: &str) -> String {
    // For each bracket that is open, the operands that `~` and `+` have joined so far.
    let mut chains = vec![vec![Operand::default()]];
    let (mut filters, mut previous) = (Vec::new(), "");
    let mut finish = |chain: Vec<Operand>| {
        let escapes =
            chain.len() > 1 && chain.iter().any(|it| it.is_safe) && !chain.iter().any(|it| it.is_concatenated);
        for operand in chain.iter().filter(|operand| operand.end > 0 && !operand.is_compound) {
            filters.extend((escapes && !operand.is_safe).then_some((operand.end, "|escape")));
            filters.extend((operand.is_concatenated && !operand.is_string).then_some((operand.end, "|string")));
        }
    };
    for (at, token) in tokens(code, "\0").filter(|first| *first != (0, "-")) {
        if matches!(token, ")" | "]" | "}") && chains.len() > 1 {
            chains.pop().into_iter().for_each(&mut finish);
        }
        let chain = chains.last_mut().expect("the outermost is never closed");
        let operand = chain.last_mut().expect("a chain has an operand");
        match token {
            "~" | "+" => {
                operand.is_concatenated |= token == "~";
                chain.push(Operand { is_concatenated: token == "~", ..Operand::default() });
            }
            _ if ",:=<>!".contains(token)
                || token == "-" && operand.end > 0
                || KEYWORDS.contains(&token) && previous != "." =>
            {
                let is_test = matches!((previous, token), ("is", "not" | "in"));
                if !is_test {
                    finish(std::mem::replace(chain, vec![Operand::default()]));
                }
            }
            _ => {
                operand.is_compound |= matches!(token, "*" | "/" | "%" | "-" | "is");
                operand.is_string = operand.end == 0 && token.starts_with(['"', '\'']);
                operand.is_safe = (previous, token) == ("|", "safe");
                operand.end = at + token.len();
            }
        }
        if matches!(token, "(" | "[" | "{") {
            chains.push(vec![Operand::default()]);
        }
        previous = token;
    }
    chains.into_iter().for_each(finish);
    filters.sort_unstable();
    let (mut converted, mut done) = (String::new(), 0);
    for (end, filter) in filters {
        converted.extend([&code[done..end], filter]);
        done = end;
    }
    converted + &code[done..]
}

/// Lists cannot change here. So `set x = ns.list.append(y)` and `.pop(0)`, as in Kimi's templates, replace the list.
fn without_mutation(code: &str) -> Option<String> {
    let (before, statement) =
        code.split_once("set ").filter(|(before, _)| before.trim_matches(['-', '+']).trim().is_empty())?;
    let (name, call) = statement.split_once('=')?;
    let (call, after) = call.rsplit_once(')').filter(|(_, after)| after.trim_matches(['-', '+']).trim().is_empty())?;
    let (method, argument) = call.split_once('(')?;
    let (list, method) = method.trim().rsplit_once('.')?;
    let is_attribute = list.split('.').count() == 2 && list.chars().all(|it| it.is_alphanumeric() || "._".contains(it));
    let (value, changed) = match (method, argument.trim()) {
        _ if !is_attribute => return None,
        ("append", item) => ("none".to_owned(), format!("{list} + [{item}]")),
        ("pop", "0") => (format!("{list}[0]"), format!("{list}[1:]")),
        ("pop", "") => (format!("{list}[-1]"), format!("{list}[:-1]")),
        _ => return None,
    };
    Some(format!("{before}set {name}= {value} %}}{{% set {list} = {changed}{after}"))
}
