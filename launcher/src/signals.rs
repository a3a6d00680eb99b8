//! The signals that stop the server.

use std::{
    io,
    time::{Duration, Instant},
};

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::os;

/// Signals this close together are one: a wrapper such as `timeout` passes on a signal that its child has also got.
const DEBOUNCE: Duration = Duration::from_millis(500);

pub struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
    /// Unset under `nohup`.
    hangup: Option<Signal>,
    first: Option<Instant>,
}

impl StopSignals {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!os::ignores(libc::SIGHUP)).then(|| signal(SignalKind::hangup())).transpose()?,
            first: None,
        })
    }

    /// Waits until the user asks to stop, or asks again. A terminal that closes is not impatient, so SIGHUP counts
    /// only as the first. Safe to cancel.
    pub async fn next(&mut self) {
        loop {
            tokio::select! {
                _ = self.interrupt.recv() => {}
                _ = self.terminate.recv() => {}
                Some(()) = async { self.hangup.as_mut()?.recv().await }, if self.first.is_none() => {}
            }
            if self.first.is_none_or(|first| first.elapsed() >= DEBOUNCE) {
                self.first.get_or_insert_with(Instant::now);
                return;
            }
        }
    }
}
