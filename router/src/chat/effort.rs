//! Says what a request wants of the model's thinking in the variables that its template knows.

use serde_json::{Value, json};

use super::{Compiled, Effort, JsonObject, Reasoning};

const EFFORT: &str = "reasoning_effort";
const BUDGET: &str = "thinking_budget";
/// The second is DeepSeek's and Granite's.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
/// Each effort, and the tokens that it stands for under a template that takes only a budget.
const LEVELS: [(Effort, Option<u32>); 7] = [
    (Effort::None, Some(0)),
    (Effort::Minimal, Some(512)),
    (Effort::Low, Some(1024)),
    (Effort::Medium, Some(4096)),
    (Effort::High, Some(8192)),
    (Effort::Xhigh, Some(16384)),
    (Effort::Max, None),
];

/// The efforts that a template tells apart, the least first, and whether it has to be told each.
pub struct Efforts(Vec<(Effort, bool)>);

impl Efforts {
    pub fn probe(template: &Compiled) -> Self {
        if !template.reads(EFFORT) {
            return Self(Vec::new());
        }
        let render = |effort: Option<Value>| {
            let switches = SWITCHES.map(|name| (name.to_owned(), true.into()));
            let variables = switches.into_iter().chain(effort.map(|effort| (EFFORT.to_owned(), effort))).collect();
            template.render(vec![json!({"role": "user", "content": "Hello"})], variables, false).ok()
        };
        // A template that prints any word was written for OpenAI's first three.
        let prints_any = render(Some("unheard".into())).is_some_and(|prompt| prompt.to_lowercase().contains("unheard"));
        let is_named = |effort: &Effort| {
            prints_any && (Effort::Low..=Effort::High).contains(effort)
                || json!(effort).as_str().is_some_and(|name| template.quotes(name))
        };
        let named = LEVELS.iter().map(|(effort, _)| *effort).filter(is_named);
        let (named, prompts): (Vec<_>, Vec<_>) =
            named.filter_map(|effort| Some((effort, render(Some(json!(effort)))?))).unzip();
        let mut known: Vec<_> = named.iter().map(|&effort| (effort, true)).collect();
        if !named.contains(&Effort::Medium) && render(None).is_some_and(|default| !prompts.contains(&default)) {
            known.push((Effort::Medium, false));
            known.sort();
        }
        Self(known)
    }

    /// The client's own variables stay as they are.
    pub fn apply(&self, reasoning: Reasoning, template: &Compiled, variables: &mut JsonObject) {
        let Reasoning { enabled, effort, budget } = reasoning;
        let given = variables.get(SWITCHES[0]).and_then(Value::as_bool);
        let enabled = enabled.or(effort.map(|effort| effort != Effort::None)).or(budget.map(|budget| budget > 0));
        let mut set = |name: &str, value: Option<Value>| {
            if let Some(value) = value.filter(|_| template.reads(name)) {
                variables.entry(name).or_insert(value);
            }
        };
        let switch = SWITCHES.into_iter().find(|name| template.reads(name));
        switch.into_iter().for_each(|name| set(name, given.or(enabled).map(Value::from)));
        // A variable of the client's means what the template makes of it, and no more.
        let effort = if enabled == Some(false) && given.is_none() { Some(Effort::None) } else { effort };
        set(EFFORT, effort.and_then(|effort| self.nearest(effort)).map(|effort| json!(effort)));
        let of_effort = LEVELS.iter().find(|(level, _)| Some(*level) == effort).and_then(|(_, tokens)| *tokens);
        set(BUDGET, budget.filter(|_| enabled != Some(false)).or(of_effort).map(Value::from));
    }

    /// Of two that are as near, the greater. A request to think never becomes `none`.
    fn nearest(&self, wanted: Effort) -> Option<Effort> {
        let known = self.0.iter().rev().filter(|(effort, _)| *effort != Effort::None || wanted == Effort::None);
        let &(effort, is_told) = known.min_by_key(|(effort, _)| (*effort as u8).abs_diff(wanted as u8))?;
        is_told.then_some(effort)
    }
}
