//! Enforces `uniqueItems`, which no grammar can, by taking tokens out of the grammar's masks.
//!
//! A token is barred if it completes an item for the second time, or leads to where nothing else can follow: with
//! `"red"` already in a set of colours, `"r` is barred unless another colour begins so.

mod scanner;

use std::{collections::HashMap, sync::Arc};

use llguidance::{
    Matcher,
    toktrie::{SimpleVob, TokEnv},
};
use scanner::{Position, Scanner};
use serde_json::Value;

use super::{brief, lark};

/// How many tokens a search for a way on may look ahead. Past that it assumes that there is one.
const MAX_LOOKAHEAD: usize = 64;

/// Follows one sequence.
#[derive(Clone)]
pub struct ItemTracker {
    fixed: Arc<Fixed>,
    scanner: Scanner,
}

struct Fixed {
    schema: Value,
    vocabulary: TokEnv,
    /// The tokens that can end a string.
    quoted: Vec<u32>,
    /// One that JSON allows nowhere. Where the grammar does, the model is thinking or writing words.
    never_in_json: Option<u32>,
}

/// What one search has found out.
#[derive(Default)]
struct Findings {
    can_go_on: HashMap<Position, bool>,
    /// The token that last led away from the earlier items. Trying it is far cheaper than a mask.
    way_out: Option<u32>,
}

impl ItemTracker {
    /// `None` if the grammar, whose Lark text is `source`, has no use for it.
    pub fn new(source: &str, vocabulary: &TokEnv) -> Option<Self> {
        let (schema, vocabulary) = (lark::tracked_schema(source)?, vocabulary.clone());
        let trie = vocabulary.tok_trie();
        let quoted = (0..trie.vocab_size() as u32).filter(|&id| trie.token(id).contains(&b'"')).collect();
        let never_in_json = (1..=8).find_map(|control| trie.token_id(&[control]));
        let fixed = Fixed { schema, quoted, never_in_json, vocabulary };
        Some(Self { fixed: Arc::new(fixed), scanner: Scanner::default() })
    }

    /// Gives the token to the matcher too.
    pub fn consume(&mut self, token: u32, matcher: &mut Matcher) -> Result<(), String> {
        matcher.consume_token(token).map_err(brief)?;
        if matcher.validate_tokens(self.fixed.never_in_json.as_slice()).map_err(brief)? > 0 {
            self.scanner = Scanner::default();
        } else {
            self.scanner.push(self.fixed.vocabulary.tok_trie().token(token), &self.fixed.schema);
        }
        Ok(())
    }

    pub fn restrict(&self, allowed: &mut SimpleVob, matcher: &mut Matcher) -> Result<(), String> {
        if self.fixed.never_in_json.is_some_and(|id| allowed.is_allowed(id)) {
            return Ok(());
        }
        let mut findings = Findings::default();
        for token in self.fixed.doubtful(&self.scanner, allowed) {
            if !self.fixed.is_open(&self.scanner, token, matcher, &mut findings, MAX_LOOKAHEAD)? {
                allowed.disallow_token(token);
            }
        }
        if allowed.is_zero() {
            return Err("an array with `uniqueItems` needs another item, and there is no value left for it".to_owned());
        }
        Ok(())
    }
}

impl Fixed {
    /// Those of the `allowed` tokens that may have to be barred.
    fn doubtful(&self, scanner: &Scanner, allowed: &SimpleVob) -> Vec<u32> {
        if !scanner.is_in_string() {
            return allowed.to_list();
        }
        let trie = self.vocabulary.tok_trie();
        // A vocabulary may spell the same bytes twice, so these are looked for among all.
        let mut begins = [false; 256];
        scanner.rests().filter_map(<[u8]>::first).for_each(|&byte| begins[usize::from(byte)] = true);
        let mut tokens: Vec<_> = self.quoted.iter().copied().filter(|&id| allowed.is_allowed(id)).collect();
        if begins.contains(&true) {
            let rests: Vec<_> = scanner.rests().collect();
            allowed.iter_set_entries(|id| {
                let bytes = trie.token(id as u32);
                let may_follow = bytes.first().is_some_and(|&byte| begins[usize::from(byte)]) && !bytes.contains(&b'"');
                tokens.extend((may_follow && rests.iter().any(|rest| rest.starts_with(bytes))).then_some(id as u32));
            });
        }
        tokens
    }

    fn after(&self, scanner: &Scanner, token: u32) -> Option<Scanner> {
        let mut after = scanner.clone();
        after.push(self.vocabulary.tok_trie().token(token), &self.schema).then_some(after)
    }

    /// Whether the answer can be finished after a token that the grammar allows.
    fn is_open(
        &self,
        scanner: &Scanner,
        token: u32,
        matcher: &mut Matcher,
        findings: &mut Findings,
        lookahead: usize,
    ) -> Result<bool, String> {
        let Some(after) = self.after(scanner, token) else { return Ok(false) };
        if after.rests().next().is_none() || lookahead == 0 {
            return Ok(true);
        }
        if let Some(&known) = findings.can_go_on.get(&after.position()) {
            return Ok(known);
        }
        let leads_away = |next: &u32| self.after(&after, *next).is_some_and(|it| it.rests().next().is_none());
        if let Some(next) = findings.way_out.filter(leads_away)
            && matcher.validate_tokens(&[token, next]).map_err(brief)? == 2
        {
            return Ok(true);
        }
        let mut ahead = matcher.clone();
        ahead.consume_token(token).map_err(brief)?;
        let allowed = ahead.compute_mask_or_eos().map_err(brief)?;
        let way_out = allowed.iter().find(leads_away);
        findings.way_out = way_out.or(findings.way_out);
        let mut can_go_on = way_out.is_some();
        // More whitespace leads back to this position, and so nowhere new.
        let is_blank =
            |id: &u32| !after.is_in_string() && self.vocabulary.tok_trie().token(*id).trim_ascii().is_empty();
        for next in allowed.iter().filter(|id| !is_blank(id)) {
            if can_go_on {
                break;
            }
            can_go_on = self.is_open(&after, next, &mut ahead, findings, lookahead - 1)?;
        }
        findings.can_go_on.insert(after.position(), can_go_on);
        Ok(can_go_on)
    }
}
