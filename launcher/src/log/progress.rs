//! Shows long tasks: as bars on a terminal, and otherwise as a line now and then.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(3);
const BAR: &str = "{prefix:.dim} {msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

pub struct Progress {
    bars: MultiProgress,
    /// By source: each process works on one task at a time.
    tasks: Mutex<HashMap<String, Task>>,
}

struct Task {
    bar: ProgressBar,
    started: Instant,
    last_line: Option<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        Self { bars: MultiProgress::new(), tasks: Mutex::default() }
    }

    /// Takes the bars off the screen while `write` runs.
    pub fn suspend<T>(&self, write: impl FnOnce() -> T) -> T {
        // The lock is held meanwhile, and a pipe can block for ever.
        if self.bars.is_hidden() { write() } else { self.bars.suspend(write) }
    }

    /// Returns a line to log, when there are no bars and one is due. A quick task gets none.
    pub fn update(&self, source: &str, name: &str, done: u64, total: u64) -> Option<String> {
        let mut tasks = self.tasks();
        let mut task = tasks.remove(source).filter(|task| task.bar.message() == name).unwrap_or_else(|| {
            let style = ProgressStyle::with_template(BAR).expect("the template is valid");
            let bar = ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear);
            let bar = self.bars.add(bar.with_prefix(source.to_owned()).with_message(name.to_owned()));
            Task { bar, started: Instant::now(), last_line: None }
        });
        task.bar.set_length(total);
        task.bar.set_position(done);

        let finished = done >= total;
        let due =
            task.last_line.unwrap_or(task.started).elapsed() >= LINE_INTERVAL || (finished && task.last_line.is_some());
        if due {
            task.last_line = Some(Instant::now());
        }
        if !finished {
            tasks.insert(source.to_owned(), task);
        }
        (due && self.bars.is_hidden()).then(|| format!("{name}: {} of {}", HumanBytes(done), HumanBytes(total)))
    }

    pub fn end(&self, source: &str) {
        self.tasks().remove(source);
    }

    fn tasks(&self) -> MutexGuard<'_, HashMap<String, Task>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
