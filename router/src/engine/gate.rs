//! Whether requests are let in, and what `/health` says.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use super::{Engine, Error};

pub struct Gate {
    state: Mutex<State>,
    /// How long the server counts as healthy with no shards.
    recovery_grace: Duration,
}

struct State {
    /// The engine, or else the stage that the server is in.
    engine: Result<Arc<Engine>, String>,
    /// Since when there have been no shards. Requests are still let in, and wait.
    outage: Option<Instant>,
}

impl Gate {
    pub fn closed(stage: &str, recovery_grace: Duration) -> Self {
        Self { state: Mutex::new(State { engine: Err(stage.to_owned()), outage: None }), recovery_grace }
    }

    pub fn open(&self, engine: Arc<Engine>) {
        self.state().engine = Ok(engine);
    }

    pub fn close(&self, stage: &str) {
        self.state().engine = Err(stage.to_owned());
    }

    pub fn set_outage(&self, is_out: bool) {
        let mut state = self.state();
        state.outage = is_out.then(|| state.outage.unwrap_or_else(Instant::now));
    }

    pub fn engine(&self) -> Result<Arc<Engine>, Error> {
        self.state().engine.clone().map_err(|stage| Error::Unavailable { stage })
    }

    /// The stage, unless the server is healthy.
    pub fn ailment(&self) -> Option<String> {
        let state = self.state();
        let is_overdue = state.outage.is_some_and(|since| since.elapsed() >= self.recovery_grace);
        state.engine.as_ref().err().cloned().or_else(|| is_overdue.then(|| "restarting the shards".to_owned()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}
