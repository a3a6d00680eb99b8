//! Compiles grammars for one vocabulary.

use std::{
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use super::{Guide, brief, size::MAX_ITEMS_IN_ROW};
use crate::text::Tokenizer;

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Compiling has threads of its own, so that a slow grammar delays neither streams nor other requests' prompts.
const THREADS: usize = 2;
/// The compiler recurses as deep as a schema is nested.
const STACK_BYTES: usize = 32 << 20;

#[derive(Debug, PartialEq)]
pub enum NotCompiled {
    /// The grammar's own fault.
    Unusable(String),
    /// Other grammars have kept every thread.
    Busy,
}

pub struct Compiler {
    tokenizer: Arc<Tokenizer>,
    end_ids: Vec<u32>,
    /// Special tokens that grammars may spell out.
    markers: Vec<(&'static str, u32)>,
    /// Built on first use, which keeps the start quick.
    factory: OnceLock<Result<ParserFactory, String>>,
    turns: Arc<Semaphore>,
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>, end_ids: &[u32], markers: &[&'static str]) -> Self {
        let end_ids: Vec<u32> = end_ids.iter().copied().filter(|&id| id < tokenizer.size()).collect();
        let special =
            |&name: &&'static str| Some((name, tokenizer.special_id(name).filter(|id| !end_ids.contains(id))?));
        let markers = markers.iter().filter_map(special).collect();
        Self { tokenizer, end_ids, markers, factory: OnceLock::new(), turns: Arc::new(Semaphore::new(THREADS)) }
    }

    /// Returns a guide for each of `sequences`. Of the markers, only those `shown` in the text may be generated.
    ///
    /// Waits for `patience` to get a thread, and as long for the outcome. llguidance can cancel a mask but not a
    /// compile, and checks its limits only between objects. So a grammar that was given up on keeps its thread until it
    /// is done.
    pub async fn compile(
        self: &Arc<Self>,
        source: String,
        shown: &[&str],
        sequences: usize,
        patience: Duration,
    ) -> Result<Vec<Guide>, NotCompiled> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(NotCompiled::Unusable(format!("it must be at most {MAX_SOURCE_BYTES} bytes long")));
        }
        let hidden = self.markers.iter().filter(|(name, _)| !shown.contains(name)).map(|&(_, id)| id).collect();
        let turn = timeout(patience, self.turns.clone().acquire_owned()).await.map_err(|_| NotCompiled::Busy)?;
        let (compiler, (sender, outcome)) = (self.clone(), oneshot::channel());
        let work = move || {
            // Each copy has a lexer of its own, which can be megabytes.
            drop(sender.send(compiler.start(source, hidden).map(|guide| vec![guide; sequences])));
            drop(turn);
        };
        thread::Builder::new()
            .name("grammar".to_owned())
            .stack_size(STACK_BYTES)
            .spawn(work)
            .map_err(|_| NotCompiled::Busy)?;
        let outcome = match timeout(patience, outcome).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err("the compiler gave up on it".to_owned()),
            Err(_) => Err(format!("it takes more than {patience:?} to compile. Make it smaller")),
        };
        outcome.map_err(NotCompiled::Unusable)
    }

    fn start(&self, source: String, hidden: Vec<u32>) -> Result<Guide, String> {
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref()?;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(source)).map_err(brief)?;
        let mut guide = Guide { matcher: Matcher::new(Ok(parser)), hidden, unread: Vec::new() };
        // A grammar that cannot begin is refused here, and the lexer's first states are built off the step's path.
        guide.mask()?;
        Ok(guide)
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let &first_end = self.end_ids.first().ok_or("the model has no end-of-sequence token to finish it with")?;
        let size = self.tokenizer.size();
        let spelling = |id| {
            let piece = self.tokenizer.piece(id);
            let is_text =
                !piece.special && !self.end_ids.contains(&id) || self.markers.iter().any(|marker| marker.1 == id);
            if is_text { piece.bytes.to_vec() } else { [&[TokTrie::SPECIAL_TOKEN_MARKER][..], &piece.bytes].concat() }
        };
        let words: Vec<_> = (0..size).map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, first_end), &words).with_eos_tokens(&self.end_ids);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(brief)?;
        // Otherwise errors, and so the log, would quote the output.
        factory.quiet().limits_mut().verbose_errors = false;
        factory.limits_mut().max_items_in_row = MAX_ITEMS_IN_ROW;
        Ok(factory)
    }
}
