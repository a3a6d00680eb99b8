//! The state that the routes share: the engine once it serves, and what the readiness and liveness probes say.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use super::{Engine, Error};

/// How long the probes fail after the last sign that the server is broken. That is long enough for an orchestrator to
/// restart it. It ends because a load balancer sends no requests meanwhile, and only a request can show that all is well.
const BROKEN_FOR: Duration = Duration::from_secs(120);

pub struct ServerState {
    state: Mutex<State>,
    /// How long the server counts as healthy with no shards.
    recovery_grace: Duration,
}

struct State {
    /// The engine, or else the stage that the server is in.
    engine: Result<Arc<Engine>, String>,
    /// Since when there have been no shards. Requests are still let in, and wait.
    outage: Option<Instant>,
    /// When it last seemed that every request crashes the shards. Requests are still let in.
    broken: Option<Instant>,
}

impl ServerState {
    pub fn new(stage: &str, recovery_grace: Duration) -> Self {
        Self { state: Mutex::new(State { engine: Err(stage.to_owned()), outage: None, broken: None }), recovery_grace }
    }

    pub fn set_ready(&self, engine: Arc<Engine>) {
        self.state().engine = Ok(engine);
    }

    pub fn set_unavailable(&self, stage: &str) {
        self.state().engine = Err(stage.to_owned());
    }

    pub fn set_outage(&self, is_out: bool) {
        let mut state = self.state();
        state.outage = is_out.then(|| state.outage.unwrap_or_else(Instant::now));
    }

    pub fn set_broken(&self, is_broken: bool) {
        self.state().broken = is_broken.then(Instant::now);
    }

    /// Why `/live` fails, if it does.
    pub fn liveness_failure(&self) -> Option<String> {
        let is_broken = self.state().broken.is_some_and(|since| since.elapsed() < BROKEN_FOR);
        is_broken.then(|| "broken: request after request crashes the shards".to_owned())
    }

    pub fn engine(&self) -> Result<Arc<Engine>, Error> {
        self.state().engine.clone().map_err(|stage| Error::Unavailable { stage })
    }

    /// Why `/health` fails, if it does.
    pub fn readiness_failure(&self) -> Option<String> {
        let liveness_failure = self.liveness_failure();
        let state = self.state();
        let is_overdue = state.outage.is_some_and(|since| since.elapsed() >= self.recovery_grace);
        state
            .engine
            .as_ref()
            .err()
            .cloned()
            .or(liveness_failure)
            .or_else(|| is_overdue.then(|| "restarting the shards".to_owned()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}
