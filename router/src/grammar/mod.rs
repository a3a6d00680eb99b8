//! Structured output (guided decoding): grammars, and the token bitmasks that they give.

mod budget;
mod compiler;
pub mod lark;
mod parser;
mod references;
pub mod sandbox;
mod schema;
mod size;
#[cfg(test)]
mod tests;
mod unique;

pub use budget::ThinkingBudget;
pub use compiler::Compiler;
use llguidance::Matcher;
pub use schema::{StringFormat, lenient, string_format};
use serde_json::Value;
use unique::ItemTracker;

/// What a client can ask its output to match.
#[derive(Debug)]
pub enum Grammar {
    Regex(String),
    Schema(Value),
}

impl Grammar {
    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        match self {
            Self::Regex(pattern) => pattern.len(),
            Self::Schema(schema) => crate::json_size::of_value(schema),
        }
    }

    /// As the body of a rule.
    pub fn to_lark(&self) -> Result<String, String> {
        match self {
            Self::Regex(pattern) => lark::regex(pattern),
            Self::Schema(schema) => lark::answer_schema(schema),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum NotCompiled {
    /// The grammar's own fault.
    Unusable(String),
    /// Other grammars have kept every compiler thread busy.
    Busy,
    /// Something else has killed the process that tried it.
    Interrupted,
}

impl NotCompiled {
    fn too_much(limit: String) -> Self {
        Self::Unusable(format!("it takes more than {limit} to compile. Make it smaller"))
    }
}

/// Follows one sequence through its grammar.
pub struct Guide {
    matcher: Matcher,
    /// Special tokens that grammars read as text, but that this sequence's text would leave out.
    hidden: Vec<u32>,
    /// Sampled, and not yet shown to the matcher.
    unread: Vec<u32>,
    trackers: Trackers,
    /// The state from before the first drafts, with a lexer of its own, and the tokens since then.
    checkpoint: Option<(Matcher, Trackers, Vec<u32>)>,
}

/// What narrows the grammar's masks.
#[derive(Clone)]
struct Trackers {
    items: Option<ItemTracker>,
    budget: Option<ThinkingBudget>,
}

impl Guide {
    fn new(matcher: Matcher, hidden: Vec<u32>, trackers: Trackers) -> Self {
        Self { matcher, hidden, trackers, unread: Vec::new(), checkpoint: None }
    }

    /// Before the first token.
    pub fn limit_thinking(&mut self, budget: Option<ThinkingBudget>) {
        self.trackers.budget = budget;
    }

    /// Does no work, so that all of it can be done off the caller's thread, in `mask`.
    pub fn push(&mut self, token: u32) {
        self.unread.push(token);
        self.checkpoint.iter_mut().for_each(|(.., tokens)| tokens.push(token));
    }

    /// The tokens that may come next, as a bitset. Once the grammar is complete, those are the end-of-sequence ids.
    pub fn mask(&mut self) -> Result<Vec<u8>, String> {
        let mask = self.compute_mask();
        // A lexer that has passed its limits fails for good, and a rejected draft may have taken it there. So the
        // steps since the checkpoint are repeated as they would have gone without drafts.
        let Some((matcher, trackers, tokens)) = self.checkpoint.take_if(|_| mask.is_err()) else { return mask };
        (self.matcher, self.trackers, self.unread) = (matcher, trackers, Vec::new());
        for token in tokens {
            self.compute_mask()?;
            self.push(token);
        }
        self.compute_mask()
    }

    fn compute_mask(&mut self) -> Result<Vec<u8>, String> {
        let Trackers { items, budget } = &mut self.trackers;
        for token in self.unread.drain(..) {
            budget.iter_mut().for_each(|budget| budget.count(token, &self.matcher));
            match items {
                Some(items) => items.consume(token, &mut self.matcher)?,
                None => self.matcher.consume_token(token).map_err(brief)?,
            }
        }
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(brief)?;
        self.hidden.iter().for_each(|&token| allowed.disallow_token(token));
        budget.iter().for_each(|budget| budget.restrict(&mut allowed, &self.matcher));
        if let Some(items) = items {
            items.restrict(&mut allowed, &mut self.matcher)?;
        }
        Ok(allowed.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
    }

    /// The mask after each draft token, given the `first`, which holds before them.
    ///
    /// It stops at a draft that its mask bars, and at a dead end. The drafts are walked on a copy, so rolling them back
    /// is dropping that. The matcher's own roll-back would not undo an error. The copy shares the lexer and its cache.
    pub fn masks_after(&mut self, first: &[u8], drafts: &[u32]) -> Vec<Vec<u8>> {
        self.checkpoint.get_or_insert_with(|| (self.matcher.deep_clone(), self.trackers.clone(), self.unread.clone()));
        let mut copy = Self {
            unread: self.unread.clone(),
            ..Self::new(self.matcher.clone(), self.hidden.clone(), self.trackers.clone())
        };
        let mut masks: Vec<Vec<u8>> = Vec::new();
        for &draft in drafts {
            let before = masks.last().map_or(first, Vec::as_slice);
            let is_allowed = before.get(draft as usize / 8).is_some_and(|byte| byte >> (draft % 8) & 1 == 1);
            copy.push(draft);
            let Some(Ok(mask)) = is_allowed.then(|| copy.mask()) else { break };
            masks.push(mask);
        }
        masks
    }
}

impl Clone for Guide {
    /// A plain clone of a matcher would share its lexer, and a lock, with the original.
    fn clone(&self) -> Self {
        Self {
            unread: self.unread.clone(),
            ..Self::new(self.matcher.deep_clone(), self.hidden.clone(), self.trackers.clone())
        }
    }
}

/// llguidance points into the Lark text, which the client never wrote, and may add a backtrace.
fn brief(error: impl ToString) -> String {
    const MAX_CHARACTERS: usize = 400;
    let error = error.to_string();
    if ["too many expressions constructed", "symbols.len() < u16::MAX"].iter().any(|sign| error.contains(sign)) {
        return "it is too large for the grammar engine. Make it smaller".to_owned();
    }
    if error.contains("NoExtension") {
        return "it allows no next token, as when a `$ref` leads only back to itself, or a character that it needs is not \
                in the model's vocabulary"
            .to_owned();
    }
    let is_excerpt =
        |line: &str| line.trim_start().trim_start_matches(|c: char| c.is_ascii_digit()).trim_start().starts_with('|');
    let lines = error.lines().take_while(|line| !line.starts_with("<") && !line.contains("stack backtrace"));
    let text = lines.filter(|line| !is_excerpt(line)).flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    let text = text.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(&*text, |(_, cause)| cause);
    text.chars().take(MAX_CHARACTERS).collect()
}
