//! Compiles grammars for one vocabulary.

use std::{
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use llguidance::{
    Matcher, ParserFactory,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use super::{Guide, ItemTracker, NotCompiled, Trackers, parser, sandbox::CompileSandbox};
use crate::text::Tokenizer;

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Compiling has threads of its own, so that a slow grammar delays neither streams nor other requests' prompts.
const THREADS: usize = 2;

pub struct Compiler {
    tokenizer: Arc<Tokenizer>,
    end_ids: Vec<u32>,
    /// Special tokens that grammars may spell out.
    markers: Vec<(String, u32)>,
    /// Built on first use, which keeps the start quick.
    factory: OnceLock<Result<ParserFactory, String>>,
    permits: Arc<Semaphore>,
    sandbox: Option<CompileSandbox>,
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>, end_ids: &[u32], markers: &[&str], sandbox: Option<CompileSandbox>) -> Self {
        let end_ids: Vec<u32> = end_ids.iter().copied().filter(|&id| id < tokenizer.size()).collect();
        let special =
            |&name: &&str| Some((name.to_owned(), tokenizer.special_id(name).filter(|id| !end_ids.contains(id))?));
        let markers = markers.iter().filter_map(special).collect();
        Self {
            tokenizer,
            end_ids,
            markers,
            factory: OnceLock::new(),
            permits: Arc::new(Semaphore::new(THREADS)),
            sandbox,
        }
    }

    /// Returns a guide for each of `sequences`. Of the markers, only those `shown` in the text may be generated.
    ///
    /// Waits for `max_wait` to get a permit, and as long for the outcome once the sandbox has passed it. A grammar
    /// that times out keeps its permit until it is done.
    pub async fn compile(
        self: &Arc<Self>,
        source: String,
        shown: &[&str],
        sequences: usize,
        max_wait: Duration,
    ) -> Result<Vec<Guide>, NotCompiled> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(NotCompiled::Unusable(format!("it must be at most {MAX_SOURCE_BYTES} bytes long")));
        }
        let hidden =
            self.markers.iter().filter(|(name, _)| !shown.contains(&name.as_str())).map(|&(_, id)| id).collect();
        let permit = timeout(max_wait, self.permits.clone().acquire_owned()).await.map_err(|_| NotCompiled::Busy)?;
        if let Some(sandbox) = &self.sandbox {
            // So the sandbox and the same work again usually end before the next in line gives up.
            sandbox.check(&source, max_wait / 3).await?;
        }
        let (compiler, (sender, outcome)) = (self.clone(), oneshot::channel());
        let work = move || {
            // Each copy has a lexer of its own, which can be megabytes.
            drop(sender.send(compiler.start(source, hidden).map(|guide| vec![guide; sequences])));
            drop(permit);
        };
        thread::Builder::new()
            .name("grammar".to_owned())
            .stack_size(parser::STACK_BYTES)
            .spawn(work)
            .map_err(|_| NotCompiled::Busy)?;
        let outcome = match timeout(max_wait, outcome).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err("the compiler gave up on it".to_owned()),
            Err(_) => return Err(NotCompiled::too_much(format!("{max_wait:?}"))),
        };
        outcome.map_err(NotCompiled::Unusable)
    }

    fn start(&self, source: String, hidden: Vec<u32>) -> Result<Guide, String> {
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref()?;
        let items = ItemTracker::new(&source, factory.tok_env());
        let matcher = Matcher::new(Ok(parser::compile(factory, source)?));
        let mut guide = Guide::new(matcher, hidden, Trackers { items, budget: None });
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
        parser::factory(&environment)
    }
}
