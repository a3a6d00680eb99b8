//! Works out one sequence's next mask on another thread, as soon as its last token is known, and then those that
//! follow its drafts.

use std::{
    sync::LazyLock,
    task::{Context, Poll, ready},
    thread,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::oneshot;

use crate::grammar::Guide;

/// Slow masks have threads of their own, so that no mask that a step waits for queues behind one.
static QUICK: LazyLock<ThreadPool> = LazyLock::new(|| pool("masks", 1));
static SLOW: LazyLock<ThreadPool> = LazyLock::new(|| pool("slow masks", 2));

/// How long a sequence may keep steps waiting: this for each token, and `GRACE` once. An ordinary grammar has a few
/// masks of some milliseconds, where it first enters a part of its lexer.
const ALLOWANCE: Duration = Duration::from_millis(1);
const GRACE: Duration = Duration::from_millis(20);
/// A sequence that has left the heavy part of its grammar is quick again within 80 tokens.
const MAX_OVERRUN: Duration = Duration::from_millis(100);

/// It moves between replicas with its sequence, also while a mask is under way.
pub struct MaskPrefetcher {
    state: State,
    /// Those of the sequence's next row.
    drafts: Vec<u32>,
    overrun: Overrun,
    /// Apart, since the cure for slow masks after drafts is to have no drafts.
    draft_overrun: Overrun,
}

enum State {
    Working(oneshot::Receiver<(Box<Computed>, Duration)>),
    Ready(Box<Computed>),
    Ended(String),
}

struct Computed {
    guide: Guide,
    mask: Result<Vec<u8>, String>,
    drafts: Vec<u32>,
    /// As far as the grammar allows the drafts.
    after_drafts: Vec<Vec<u8>>,
}

impl MaskPrefetcher {
    pub fn new(guide: Guide) -> Self {
        let (drafts, overrun, draft_overrun) = Default::default();
        Self { state: next_mask(guide, &QUICK), drafts, overrun, draft_overrun }
    }

    /// Whether its masks take too long for a step to wait for.
    pub fn is_slow(&self) -> bool {
        self.overrun.is_excessive()
    }

    pub fn allows_drafts(&self) -> bool {
        !self.is_slow() && !self.draft_overrun.is_excessive()
    }

    pub fn set_drafts(&mut self, drafts: &[u32]) {
        drafts.clone_into(&mut self.drafts);
    }

    /// Whether `poll` has taken in all the masks of the next row, or found that there are none.
    pub fn is_ready(&self) -> bool {
        match &self.state {
            State::Working(_) => false,
            State::Ready(computed) => computed.drafts == self.drafts || computed.mask.is_err(),
            State::Ended(_) => true,
        }
    }

    /// Once it `is_ready`: the next mask and those after the drafts that the grammar allows, or why there is none.
    pub fn masks(&self) -> Result<Vec<Vec<u8>>, &str> {
        match &self.state {
            State::Working(_) => Err("its mask was not waited for"),
            State::Ready(computed) => Ok([computed.mask.as_ref().map_err(String::as_str)?]
                .into_iter()
                .chain(&computed.after_drafts)
                .cloned()
                .collect()),
            State::Ended(why) => Err(why),
        }
    }

    /// A mask that takes no longer than a `forward_pass` delays nobody.
    pub fn poll(&mut self, context: &mut Context, forward_pass: Duration) -> Poll<()> {
        while !self.is_ready() {
            let State::Working(outcome) = &mut self.state else {
                self.walk_drafts();
                continue;
            };
            self.state = match ready!(outcome.poll_unpin(context)) {
                Ok((computed, took)) => {
                    let overrun = if computed.drafts.is_empty() { &mut self.overrun } else { &mut self.draft_overrun };
                    overrun.charge(took.saturating_sub(forward_pass));
                    State::Ready(computed)
                }
                Err(_) => State::Ended("working out its next tokens has crashed".to_owned()),
            };
        }
        Poll::Ready(())
    }

    /// `tokens` were sampled under the last masks.
    pub fn push(&mut self, tokens: &[u32]) {
        self.drafts.clear();
        if let Some(mut computed) = self.take_computed() {
            for &token in tokens {
                computed.guide.push(token);
                self.draft_overrun.charge(Duration::ZERO);
            }
            self.state = next_mask(computed.guide, if self.is_slow() { &SLOW } else { &QUICK });
        }
    }

    fn walk_drafts(&mut self) {
        let (Some(mut computed), drafts) = (self.take_computed(), self.drafts.clone()) else { return };
        self.state = spawn(&QUICK, move || {
            let after_drafts = computed.guide.masks_after(computed.mask.as_deref().unwrap_or_default(), &drafts);
            Computed { drafts, after_drafts, ..*computed }
        });
    }

    fn take_computed(&mut self) -> Option<Box<Computed>> {
        let unasked = State::Ended("a token came before its mask".to_owned());
        if let State::Ready(computed) = std::mem::replace(&mut self.state, unasked) { Some(computed) } else { None }
    }
}

fn next_mask(mut guide: Guide, pool: &ThreadPool) -> State {
    spawn(pool, move || Computed { mask: guide.mask(), guide, drafts: Vec::new(), after_drafts: Vec::new() })
}

fn spawn(pool: &ThreadPool, work: impl FnOnce() -> Computed + Send + 'static) -> State {
    let (sender, outcome) = oneshot::channel();
    pool.spawn(move || {
        if !sender.is_closed() {
            let began = Instant::now();
            drop(sender.send((Box::new(work()), began.elapsed())));
        }
    });
    State::Working(outcome)
}

fn pool(name: &'static str, cores_per_thread: usize) -> ThreadPool {
    let threads = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(cores_per_thread));
    // Without a handler, rayon would end the process. The dropped sender fails the one request.
    let builder = ThreadPoolBuilder::new().num_threads(threads).panic_handler(drop);
    builder.thread_name(move |_| name.to_owned()).build().expect("threads can be started")
}

/// By how much a sequence's masks have overrun their allowance of late.
#[derive(Default)]
struct Overrun(Duration);

impl Overrun {
    fn charge(&mut self, delay: Duration) {
        self.0 = (self.0 + delay).saturating_sub(ALLOWANCE).min(MAX_OVERRUN);
    }

    fn is_excessive(&self) -> bool {
        self.0 > GRACE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow_after_each(delays_ms: &[u64]) -> Vec<bool> {
        let mut overrun = Overrun::default();
        let charge = |&delay| {
            overrun.charge(Duration::from_millis(delay));
            overrun.is_excessive()
        };
        delays_ms.iter().map(charge).collect()
    }

    #[test]
    fn a_rare_slow_mask_is_waited_for_but_not_a_run_of_them_or_a_very_slow_one() {
        assert!(!slow_after_each(&[&[15][..], &[0; 14]].concat().repeat(100)).contains(&true));
        assert_eq!(slow_after_each(&[8; 4]), [false, false, true, true]);
        assert_eq!(slow_after_each(&[30]), [true]);
    }

    #[test]
    fn quick_masks_make_up_for_any_number_of_slow_ones() {
        let slow = slow_after_each(&[&[70; 1000][..], &[0; 80]].concat());
        assert_eq!(slow.iter().position(|is_slow| !is_slow), Some(1079));
    }
}
