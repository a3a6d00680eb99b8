//! Writes the log on a thread of its own. A reader that stalls then costs lines, and does not stop the server.

use std::{
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

const BACKLOG_LINES: usize = 8192;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

enum Item {
    Text(String),
    Flush(mpsc::Sender<()>),
}

pub struct Sink {
    items: SyncSender<Item>,
    dropped: AtomicU64,
}

impl Sink {
    pub fn new(mut write: impl FnMut(&str) + Send + 'static) -> Self {
        let (items, backlog) = mpsc::sync_channel(BACKLOG_LINES);
        let work = move || {
            backlog.iter().for_each(|item| match item {
                Item::Text(text) => write(&text),
                Item::Flush(done) => drop(done.send(())),
            })
        };
        // Without threads the start fails anyway, and the launcher's last words go past the sink.
        drop(thread::Builder::new().name("log".to_owned()).spawn(work));
        Self { items, dropped: AtomicU64::new(0) }
    }

    /// `notice` words how many lines were dropped before this one.
    pub fn send(&self, text: String, notice: impl FnOnce(u64) -> String) {
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        let text = if dropped > 0 { notice(dropped) + &text } else { text };
        if self.items.try_send(Item::Text(text)).is_err() {
            self.dropped.fetch_add(dropped + 1, Ordering::Relaxed);
        }
    }

    /// Waits a little for all that was sent to be written.
    pub fn flush(&self) {
        let (deadline, (done, flushed)) = (Instant::now() + FLUSH_TIMEOUT, mpsc::channel());
        while self.items.try_send(Item::Flush(done.clone())).is_err() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        let _ = flushed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_reader_costs_lines_and_is_told_how_many() {
        let (written, reader) = mpsc::sync_channel(0);
        let sink = Sink::new(move |text| drop(written.send(text.to_owned())));
        let sent = BACKLOG_LINES + 100;
        (0..sent).for_each(|_| sink.send(String::new(), |count| count.to_string()));
        let mut lines: Vec<_> = reader.iter().take(10).collect();
        sink.send(String::new(), |count| count.to_string());
        drop(sink);
        lines.extend(reader);
        let dropped: usize = lines.iter().filter_map(|line| line.parse::<usize>().ok()).sum();
        assert!(dropped > 0 && dropped + lines.len() == sent + 1);
    }
}
