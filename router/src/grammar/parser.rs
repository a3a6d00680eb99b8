//! llguidance's compiler, with the same limits in the sandbox as in the router.

use llguidance::{ParserFactory, TokenParser, api::TopLevelGrammar, toktrie::TokEnv};

use super::{brief, size::MAX_ITEMS_IN_ROW};

/// For a thread that compiles: that recurses as deep as a schema is nested.
pub const STACK_BYTES: usize = 32 << 20;

pub fn factory(vocabulary: &TokEnv) -> Result<ParserFactory, String> {
    let mut factory = ParserFactory::new_simple(vocabulary).map_err(brief)?;
    // Otherwise errors, and so the log, would quote the output.
    factory.quiet().limits_mut().verbose_errors = false;
    factory.limits_mut().max_items_in_row = MAX_ITEMS_IN_ROW;
    Ok(factory)
}

pub fn compile(factory: &ParserFactory, source: String) -> Result<TokenParser, String> {
    factory.create_parser(TopLevelGrammar::from_lark(source)).map_err(brief)
}
