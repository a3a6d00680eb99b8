//! Whether, how hard and for how long a model is to think, in the words of any API or server.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{ApiError, body::fields};
use crate::{
    chat::{Effort, Reasoning},
    engine::Error,
};

#[derive(Deserialize, JsonSchema)]
pub struct ReasoningFields {
    /// Turns thinking on or off, if the model's template can.
    enable_thinking: Option<bool>,
    /// Becomes the nearest level that the template knows. `none` turns thinking off.
    reasoning_effort: Option<Effort>,
    /// After so many tokens of thinking, the thought is closed. 0 turns thinking off, and -1 sets no limit.
    #[schemars(range(min = -1))]
    thinking_token_budget: Option<i64>,
    /// llama.cpp's name for `thinking_token_budget`, as are the next two.
    thinking_budget_tokens: Option<i64>,
    reasoning_budget_tokens: Option<i64>,
    reasoning_budget: Option<i64>,
    /// Qwen's name for it.
    thinking_budget: Option<i64>,
    /// As in Responses, or in OpenRouter.
    reasoning: Option<Setting>,
    /// As in Messages.
    thinking: Option<Setting>,
    /// As in Ollama.
    think: Option<Setting>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a boolean, an effort, or an object with a known `effort` or `type`")]
#[schemars(rename = "ReasoningSetting")]
enum Setting {
    Switch(bool),
    Effort(Effort),
    Details {
        #[serde(rename = "type")]
        kind: Option<Kind>,
        enabled: Option<bool>,
        effort: Option<Effort>,
        budget_tokens: Option<i64>,
        /// The same as `budget_tokens`.
        max_tokens: Option<i64>,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Kind {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

/// `enabled` is what the variables for the template say. Fields that disagree are refused.
pub fn read(body: &Value, enabled: Option<bool>) -> Result<Reasoning, ApiError> {
    let given: ReasoningFields = fields(body)?;
    let mut reasoning = Reasoning { enabled, effort: given.reasoning_effort, budget: None };
    set(&mut reasoning.enabled, "enable_thinking", given.enable_thinking)?;
    let mut budgets = vec![
        ("thinking_token_budget", given.thinking_token_budget),
        ("thinking_budget_tokens", given.thinking_budget_tokens),
        ("reasoning_budget_tokens", given.reasoning_budget_tokens),
        ("reasoning_budget", given.reasoning_budget),
        ("thinking_budget", given.thinking_budget),
    ];
    for (field, setting) in [("reasoning", given.reasoning), ("thinking", given.thinking), ("think", given.think)] {
        match setting {
            None => {}
            Some(Setting::Switch(is_on)) => set(&mut reasoning.enabled, field, Some(is_on))?,
            Some(Setting::Effort(effort)) => set(&mut reasoning.effort, field, Some(effort))?,
            Some(Setting::Details { kind, enabled, effort, budget_tokens, max_tokens }) => {
                set(&mut reasoning.enabled, field, kind.map(|kind| !matches!(kind, Kind::Disabled)))?;
                set(&mut reasoning.enabled, field, enabled)?;
                set(&mut reasoning.effort, field, effort)?;
                budgets.extend([(field, budget_tokens), (field, max_tokens)]);
            }
        }
    }
    for (field, tokens) in budgets {
        if let Some(tokens) = tokens.filter(|&tokens| tokens < -1) {
            return Err(Error::invalid(field, format!("must set a budget of at least -1. Given: {tokens}")).into());
        }
        let tokens = tokens.filter(|&tokens| tokens >= 0).map(|tokens| tokens.try_into().unwrap_or(u32::MAX));
        set(&mut reasoning.budget, field, tokens)?;
    }
    if reasoning.budget == Some(0) {
        reasoning.enabled.get_or_insert(false);
    }
    let not_supported = [
        ("reasoning.exclude", body["reasoning"]["exclude"] == true),
        ("reasoning.mode", body["reasoning"]["mode"].as_str().is_some_and(|mode| mode != "standard")),
    ];
    Error::refuse_any(not_supported)?;
    Ok(reasoning)
}

pub fn set<T: PartialEq + Copy>(setting: &mut Option<T>, field: &'static str, given: Option<T>) -> Result<(), Error> {
    match given {
        Some(given) if *setting.get_or_insert(given) != given => Err(Error::repeated(field)),
        _ => Ok(()),
    }
}
