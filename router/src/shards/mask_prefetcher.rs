//! Works out one sequence's next mask on another thread, as soon as its last token is known.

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
    overrun: Overrun,
}

enum State {
    Working(oneshot::Receiver<(Box<Computed>, Duration)>),
    Ready(Box<Computed>),
    Ended(String),
}

struct Computed {
    guide: Guide,
    mask: Result<Vec<u8>, String>,
}

impl MaskPrefetcher {
    pub fn new(guide: Guide) -> Self {
        Self { state: start(guide, &QUICK), overrun: Overrun::default() }
    }

    /// Whether its masks take too long for a step to wait for.
    pub fn is_slow(&self) -> bool {
        self.overrun.is_excessive()
    }

    /// The next mask, or why there is none, once `poll` has found it done.
    pub fn mask(&self) -> Option<Result<&[u8], &str>> {
        match &self.state {
            State::Working(_) => None,
            State::Ready(computed) => Some(computed.mask.as_deref().map_err(String::as_str)),
            State::Ended(why) => Some(Err(why)),
        }
    }

    /// A mask that takes no longer than a `forward_pass` delays nobody.
    pub fn poll(&mut self, context: &mut Context, forward_pass: Duration) -> Poll<()> {
        if let State::Working(outcome) = &mut self.state {
            self.state = match ready!(outcome.poll_unpin(context)) {
                Ok((computed, took)) => {
                    self.overrun.charge(took.saturating_sub(forward_pass));
                    State::Ready(computed)
                }
                Err(_) => State::Ended("working out its next tokens has crashed".to_owned()),
            };
        }
        Poll::Ready(())
    }

    /// `token` was sampled under the last mask.
    pub fn push(&mut self, token: u32) {
        let unasked = State::Ended("a token came before its mask".to_owned());
        if let State::Ready(mut computed) = std::mem::replace(&mut self.state, unasked) {
            computed.guide.push(token);
            self.state = start(computed.guide, if self.is_slow() { &SLOW } else { &QUICK });
        }
    }
}

fn start(mut guide: Guide, pool: &ThreadPool) -> State {
    let (sender, outcome) = oneshot::channel();
    pool.spawn(move || {
        if !sender.is_closed() {
            let began = Instant::now();
            let mask = guide.mask();
            drop(sender.send((Box::new(Computed { guide, mask }), began.elapsed())));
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
