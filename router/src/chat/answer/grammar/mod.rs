//! The grammar of an answer, in any format. It follows the parser's stages.
//!
//! llguidance's lexer is greedy and never goes back. So whatever competes with free text has to be one terminal,
//! and the free text has to exclude it.

mod arguments;
mod rules;
mod values;

use rules::{Rules, SPACE, TEXT, WIDE_SPACE, either};

use super::{Choice, OutputFormat, Tools};
use crate::{
    chat::format::{Pattern, Piece, pattern::trim},
    grammar::{Grammar, ThinkingBudget, lark::literal},
};

/// The parser passes over any amount of whitespace before a marker.
const ANY_SPACE: &str = r"/\s*/";

impl OutputFormat {
    /// The Lark texts that hold an answer to its format, its tools and the client's own grammar.
    ///
    /// The first that compiles is to be used: a second one leaves out the schemas of the tools that are not strict.
    /// There is none if nothing has to be enforced.
    pub fn constrain(&mut self, given: Option<&Grammar>) -> Vec<Result<String, String>> {
        self.has_grammar = given.is_some();
        let tools = self.tools.as_deref();
        // Where words are free, a thought that the model has all the same is still told apart from them.
        if self.is_thinking_off && (self.has_grammar || tools.is_some_and(|tools| tools.choice == Choice::Required)) {
            self.thinking = None;
        }
        // A model that chooses for itself, in a format that it was trained on, is held only to the syntax, as by OpenAI.
        let holds_all = tools.is_some_and(|tools| {
            tools.callable.iter().any(|tool| !tool.strict)
                && (tools.choice == Choice::Required || self.format.is_plain())
        });
        let is_needed = tools.is_some() || given.is_some() || self.budget.is_some();
        let attempts = [holds_all.then_some(true), is_needed.then_some(false)].into_iter().flatten();
        attempts
            .map(|holds_all| Builder { output: self, rules: Rules::new(), groups: Vec::new() }.build(given, holds_all))
            .collect()
    }
}

struct Builder<'a> {
    output: &'a OutputFormat,
    rules: Rules,
    /// A terminal for the names of the tools whose arguments have the same rule, and that rule.
    groups: Vec<(String, String)>,
}

/// The rules for calls, from the places where they can begin.
#[derive(Default)]
struct Calls {
    /// What follows the first arguments.
    rest: String,
    /// What ends free text and commits the model to a call, and the rule for all that follows it.
    triggers: Vec<(String, String)>,
}

impl Builder<'_> {
    fn build(mut self, given: Option<&Grammar>, holds_all: bool) -> Result<String, String> {
        let (output, tools) = (self.output, self.output.tools.as_deref());
        let is_free = given.is_none() && tools.is_none_or(|tools| tools.choice == Choice::Auto);
        let calls = tools.map(|tools| self.calls(tools, holds_all, is_free)).transpose()?.unwrap_or_default();
        let (thoughts, answer) = (self.rules.declare(), self.rules.declare());
        let mut options = Vec::new();
        let mut first = output.format.calls.first.trimmed();
        if is_free {
            let later = output.format.calls_after_words();
            first = first.filtered(|form| !later.forms.iter().any(|other| other == form));
            options.extend(self.words(&first, &calls, &format!("{thoughts} {answer}")));
        } else if let Some(given) = given.filter(|_| tools.is_none_or(|tools| tools.choice == Choice::Auto)) {
            let (open, words) = (output.answer_opening(), self.rules.rule(given.to_lark()?));
            if !open.is_never() {
                let open = self.rules.marker(&open, SPACE);
                options.push(format!("{} {words}", self.rules.terminal(format!("{SPACE} {open} \"\\n\"?"))));
            }
            options.push(words);
            let is_bare = |form: &[Piece]| form.first().is_some_and(|piece| piece.is("{") || piece.is("["));
            options.extend(self.heads_like_json(&first.filtered(is_bare)).map(|head| format!("{head} {}", calls.rest)));
            first = first.filtered(|form| !is_bare(form));
        }
        options.extend(self.heads(&first).map(|heads| format!("{heads} {}", calls.rest)));
        self.rules.define(&answer, &options.join(" | "));
        let start = self.thoughts(&thoughts, &answer, &calls);
        Ok(self.rules.finish(&start))
    }

    /// Defines `more` as the thoughts that may come after the first message, and returns the rule for the whole answer.
    fn thoughts(&mut self, more: &str, answer: &str, calls: &Calls) -> String {
        let output = self.output;
        let Some(tags) = &output.thinking else {
            self.rules.define(more, "");
            return answer.to_owned();
        };
        let (open, close) =
            (self.rules.marker(&output.thought_opening(), SPACE), self.rules.marker(&tags.close, WIDE_SPACE));
        let (opened, closed) = (ThinkingBudget::OPENED, ThinkingBudget::CLOSED);
        let opening = self.rules.lazy(format!("{SPACE} {open}"));
        let body = self.rules.lazy(format!("{TEXT} {close}"));
        // After the tag comes a fixed gap or none: a terminal of any length could swallow the answer's start.
        let gap = r#"("\n" | "\n\n")?"#;
        // A model that has to call, but would rather not, could otherwise begin thought after thought.
        let must_call = output.tools.as_ref().is_some_and(|tools| tools.choice == Choice::Required);
        let repeats = output.format.has_channels && output.budget.is_none() && !must_call;
        self.rules.define(more, &if repeats { format!("({opening} {body})*") } else { String::new() });
        self.rules.define(&format!("{opened}[capture]"), if output.is_thinking { "" } else { &opening });
        let mut endings = vec![(body, format!("{more} {gap} {answer}"))];
        for (trigger, rest) in calls.triggers.iter().filter(|_| output.format.calls_end_thought) {
            endings.push((self.rules.lazy(format!("{TEXT} {trigger}")), rest.clone()));
        }
        let ending = |(index, (body, rest)): (usize, (String, String))| {
            self.rules.define(&format!("{closed}{index}[capture=\"{closed}\"]"), &body);
            format!("{closed}{index} {rest}")
        };
        let thought = format!("{opened} {}", either(endings.into_iter().enumerate().map(ending)));
        if output.is_thinking { thought } else { format!("{thought} | {answer}") }
    }

    /// Free text, which does not begin like a thought or like one of the calls in `first`.
    fn words(&mut self, first: &Pattern, calls: &Calls, next_message: &str) -> Vec<String> {
        let format = &self.output.format;
        let (mut starts, opening) = (self.output.thought_opening(), self.output.answer_opening());
        let headers = by_trigger(first).iter().fold(Pattern::default(), |all, (trigger, _)| all.or(trigger));
        let mut leads = Vec::new();
        let has_headers = format.has_channels && !opening.is_never() && !headers.forms.iter().any(Vec::is_empty);
        if has_headers && !self.groups.is_empty() {
            // Only their own header may precede words, or a call of a tool that was not given would pass for them.
            starts = starts.or(&headers).or(&opening);
            leads.push(format!("{ANY_SPACE} {}", self.rules.marker(&opening, WIDE_SPACE)));
        } else if !self.groups.is_empty() {
            // A name alone is also how words can begin.
            let is_open_ended = |form: &[Piece]| form.last() == Some(&Piece::Name);
            let open_ended = first.filtered(is_open_ended).then_spaced(&format.calls.arguments.opening());
            starts = starts.or(&open_ended).or(&first.filtered(|form| !is_open_ended(form)));
        }
        let mut unlike = String::new();
        if !starts.is_never() {
            let names = either(self.groups.iter().map(|(names, _)| names.clone()));
            let names = if self.groups.is_empty() { names } else { self.rules.terminal(names) };
            unlike = format!("& ~({ANY_SPACE} {} {TEXT})", self.rules.head(&starts, &names, WIDE_SPACE));
        }
        let mut endings = calls.triggers.clone();
        if !format.answer.close.is_never() {
            endings.push((self.rules.marker(&format.answer.close, WIDE_SPACE), next_message.to_owned()));
        }
        let mut options = Vec::new();
        for (lead, unlike) in leads.into_iter().map(|lead| (lead, String::new())).chain([(String::new(), unlike)]) {
            options.push(self.rules.terminal(format!("{lead} {TEXT} {unlike}")));
            for (ending, rest) in &endings {
                options.push(format!("{} {rest}", self.rules.lazy(format!("({lead} {TEXT} {ending}) {unlike}"))));
            }
        }
        options
    }

    fn calls(&mut self, tools: &Tools, holds_all: bool, has_words: bool) -> Result<Calls, String> {
        let format = &self.output.format;
        let mut groups: Vec<(Vec<String>, String)> = Vec::new();
        for tool in &tools.callable {
            let rule = arguments::rule(&mut self.rules, &format.calls, tool, holds_all);
            let rule = rule.map_err(|problem| format!("`{}`: {problem}", tool.name))?;
            match groups.iter_mut().find(|(_, known)| *known == rule) {
                Some((names, _)) => names.push(literal(&tool.name)),
                None => groups.push((vec![literal(&tool.name)], rule)),
            }
        }
        self.groups = groups.into_iter().map(|(names, rule)| (self.rules.terminal(either(names)), rule)).collect();

        let mut calls = Calls { rest: self.rules.declare(), triggers: Vec::new() };
        for (trigger, heads) in by_trigger(&format.calls_after_words()) {
            let heads = self.heads(&heads).unwrap_or_default();
            calls.triggers.push((self.rules.marker(&trigger, WIDE_SPACE), format!("{heads} {}", calls.rest)));
        }
        let closing = self.rules.marker(&format.calls.closing(), SPACE);
        let mut endings = vec![self.rules.terminal(format!("{SPACE} {closing} {SPACE}"))];
        let is_parallel = tools.parallel && !format.calls.next.is_never();
        if has_words && is_parallel && format.has_words_after_calls() {
            let last = format!("{SPACE} {} {TEXT}", self.rules.marker(&format.calls.last.trimmed(), SPACE));
            endings.push(self.rules.terminal(last.clone()));
            for (trigger, rest) in &calls.triggers {
                endings.push(format!("{} {rest}", self.rules.lazy(format!("{last} {trigger}"))));
            }
            if !format.calls.end.is_never() {
                let end = self.rules.marker(&format.calls.end, SPACE);
                endings.push(self.rules.lazy(format!("{last} {end}")));
            }
        }
        let more = self.heads(&format.calls.next).filter(|_| is_parallel).map(|heads| format!("{heads}*"));
        self.rules.define(&calls.rest, &format!("{} {}", more.unwrap_or_default(), either(endings)));
        Ok(calls)
    }

    /// A call of any tool, from one of these heads to the end of its arguments.
    fn heads(&mut self, pattern: &Pattern) -> Option<String> {
        if pattern.is_never() || self.groups.is_empty() {
            return None;
        }
        let gap = Pattern::of([Piece::Space(String::new())]);
        let pattern = gap.then(pattern).then(&gap);
        let call = |(names, rule): &(String, String)| format!("{} {rule}", self.rules.head(&pattern, names, SPACE));
        let calls = either(self.groups.iter().map(call));
        Some(self.rules.rule(calls))
    }

    /// As `heads`, in the same lexemes as JSON has, since an answer in JSON can begin alike. The last key decides.
    fn heads_like_json(&mut self, pattern: &Pattern) -> Option<String> {
        let mut calls = Vec::new();
        for (form, (names, rule)) in pattern.forms.iter().flat_map(|form| self.groups.iter().map(move |it| (form, it)))
        {
            let lexemes: Vec<_> = form.split(|piece| matches!(piece, Piece::Space(_))).collect();
            let deciding = lexemes.iter().rposition(|lexeme| lexeme.first().is_some_and(|piece| piece.is("\"")));
            let spell = |(index, lexeme): (usize, &&[Piece])| {
                let name = self.rules.head(&Pattern::of(lexeme.to_vec()), names, SPACE);
                if Some(index) == deciding { self.rules.lazy(name) } else { name }
            };
            let lexemes: Vec<_> = lexemes.iter().enumerate().map(spell).chain([rule.clone()]).collect();
            calls.push(lexemes.join(&format!(" {SPACE} ")));
        }
        (!calls.is_empty()).then(|| self.rules.rule(either(calls)))
    }
}

/// Splits each form into its trigger and the rest. A trigger is the opening tags, or else all that precedes the name.
fn by_trigger(pattern: &Pattern) -> Vec<(Pattern, Pattern)> {
    let trigger_of = |form: &[Piece]| {
        let fixed = form.iter().take_while(|piece| matches!(piece, Piece::Text(_) | Piece::Space(_))).count();
        let tags = form[..fixed].iter().rposition(Piece::is_tag).map(|last| last + 1);
        trim(&form[..tags.unwrap_or(fixed)]).to_vec()
    };
    let triggers: Vec<_> = pattern.forms.iter().map(|form| trigger_of(form)).collect();
    let mut split: Vec<(Pattern, Pattern)> = Vec::new();
    for form in &pattern.forms {
        // The lexer stops at the shortest.
        let Some(trigger) = triggers.iter().filter(|it| form.starts_with(it)).min_by_key(|it| it.len()) else {
            continue;
        };
        let (rest, trigger) = (form[trigger.len()..].to_vec(), Pattern::of(trigger.clone()));
        match split.iter_mut().find(|(known, _)| *known == trigger) {
            Some((_, rests)) => rests.forms.push(rest),
            None => split.push((trigger, Pattern::of(rest))),
        }
    }
    split
}
