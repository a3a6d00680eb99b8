//! Keeps one group of shards serving. When they fail, it finds the cause, ends the rest, and starts them again.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use text_gen_control::{self as control, Cause, Command, Failure, Loss, Verdict};

use crate::{
    children::Children,
    executor::Executor,
    fault::{Fault, Faults},
    flags::Config,
    incarnation::{History, Incarnation},
    log::Log,
    output::Endpoint,
    restart_budget::RestartBudget,
    role::{Role, of_replica},
};

/// How long the router gets to say that it has let go of shards that are gone, and whether a request is to blame.
const LOSS_REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long killed children get to vanish. Freeing a large model's memory takes a while.
pub const REAP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Group<'a> {
    pub id: u32,
    config: &'a Config,
    log: &'a Log,
    executor: Rc<Executor<'a>>,
    /// Where Ray has placed the present incarnation.
    host: Option<String>,
    budget: RestartBudget,
    history: History,
    /// The next incarnation differs from the one that is failing, so it is worth a try whatever the budget says.
    retries_without_graphs: bool,
    /// Set from when the router is given the shards until it has let go of them.
    is_registered: bool,
    /// The router has reported a loss, and has not been told why.
    owes_diagnosis: bool,
    /// Of the last incarnation that failed.
    origin: Cause,
    /// Unset while the router has yet to give it.
    verdict: Option<Verdict>,
    /// How long the last incarnation served, and when that ended.
    served: Duration,
    down_since: Option<Instant>,
    state: State,
}

enum State {
    Backoff {
        until: Instant,
    },
    Running {
        incarnation: Incarnation,
        serving_since: Option<Instant>,
    },
    /// The first sign of trouble is often a consequence, so this waits a moment for the cause.
    Failing {
        faults: Faults,
        since: Instant,
    },
    Terminating {
        cause: Failure,
        since: Instant,
    },
}

impl<'a> Group<'a> {
    /// `advance` starts it.
    pub fn new(id: u32, config: &'a Config, log: &'a Log, executor: Rc<Executor<'a>>) -> Self {
        Self {
            id,
            config,
            log,
            executor,
            host: None,
            budget: RestartBudget::new(config.recovery.max_restarts),
            history: History::default(),
            retries_without_graphs: false,
            is_registered: false,
            owes_diagnosis: false,
            origin: Cause::Unknown,
            verdict: None,
            served: Duration::ZERO,
            down_since: None,
            state: State::Backoff { until: Instant::now() },
        }
    }

    /// Whether `advance` has nothing urgent to do.
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    /// After the last rank, returns the group for the router.
    pub fn on_listening(&mut self, rank: u32, endpoint: Endpoint) -> Option<control::Group> {
        let State::Running { incarnation, .. } = &mut self.state else { return None };
        incarnation.on_listening(rank, endpoint).inspect(|_| self.is_registered = true)
    }

    pub fn host(&self) -> Option<&str> {
        self.host.as_deref()
    }

    pub fn on_placed(&mut self, host: Option<String>) {
        if let State::Running { incarnation, .. } = &mut self.state {
            incarnation.note_progress();
            self.host = host;
        }
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.state, State::Running { serving_since: Some(_), .. })
    }

    pub fn has_served(&self) -> bool {
        self.history.has_served
    }

    /// Says whether this is the first time.
    pub fn on_ready(&mut self) -> bool {
        if let State::Running { serving_since, .. } = &mut self.state {
            *serving_since = Some(Instant::now());
            self.history.failed_hosts.clear();
            if let Some(since) = self.down_since.take() {
                self.log.info(format!(
                    "The shards{} serve again after {:.1} s",
                    of_replica(self.id),
                    since.elapsed().as_secs_f64()
                ));
            }
        }
        !std::mem::replace(&mut self.history.has_served, true)
    }

    pub fn on_capture_failed(&mut self) {
        self.retries_without_graphs |= !std::mem::replace(&mut self.history.capture_failed, true);
    }

    pub fn on_lost(&mut self, Loss { failure, .. }: Loss) {
        self.owes_diagnosis = true;
        if std::mem::take(&mut self.is_registered) {
            self.verdict = None;
            self.on_fault(Fault::Reported(Role::Router, failure));
        }
    }

    /// What the router is waiting to hear about a loss, once that is known.
    pub fn take_diagnosis(&mut self) -> Option<Command> {
        let is_due = !matches!(self.state, State::Failing { .. }) && std::mem::take(&mut self.owes_diagnosis);
        is_due.then_some(Command::Diagnosis { group: self.id, cause: self.origin })
    }

    pub fn on_verdict(&mut self, verdict: Verdict) {
        self.verdict.get_or_insert(verdict);
    }

    pub fn on_fault(&mut self, fault: Fault) {
        if let State::Running { serving_since, .. } = self.state {
            self.served = serving_since.map_or(Duration::ZERO, |since| since.elapsed());
            self.down_since.get_or_insert_with(Instant::now);
            self.state = State::Failing { faults: Faults::default(), since: Instant::now() };
        }
        if let State::Failing { faults, .. } = &mut self.state {
            faults.add(fault);
        }
    }

    /// Does what is due. To be called after every event, and now and then. An error is the end of the launcher.
    pub fn advance(&mut self, children: &mut Children, any_serves: bool) -> Result<(), Failure> {
        let id = self.id;
        let is_ours = |role: Role| role.group() == Some(id);
        if let State::Running { incarnation, serving_since } = &mut self.state {
            let lacks_host = self.config.shards.ray.is_some() && self.host.is_none();
            // At the first start --ray-wait decides. Later, a host that stays away is no reason to stop the others.
            if lacks_host && (any_serves || !self.history.has_served) {
                incarnation.note_progress();
            }
            let timeout = serving_since.is_none().then_some(self.config.recovery.startup_timeout);
            if let Err(failure) = incarnation.watch(children, timeout) {
                self.on_fault(Fault::Detected(if lacks_host {
                    no_host(self.config.recovery.startup_timeout)
                } else {
                    failure
                }));
            }
        }
        if let State::Failing { faults, since } = &self.state
            && since.elapsed() >= faults.settle_time()
        {
            let mut cause = faults.explain().expect("a group fails with a fault");
            // To the router, a paused shard looks like a step that hangs.
            self.origin = if children.is_paused(is_ours) { Cause::External } else { faults.origin() };
            if let Some(host) = self.host.take() {
                cause.what = format!("On {host}: {}", cause.what);
                self.history.failed_hosts.extend(self.served.is_zero().then_some(host));
            }
            if !self.history.has_served && !self.retries_without_graphs {
                return Err(cause);
            }
            children.kill(is_ours);
            self.state = State::Terminating { cause, since: Instant::now() };
        }
        if let State::Terminating { cause, since } = &self.state {
            let is_awaited = (self.is_registered || self.verdict.is_none()) && since.elapsed() < LOSS_REPORT_TIMEOUT;
            match children.any(is_ours) {
                true if since.elapsed() > REAP_TIMEOUT => return Err(unkillable(cause)),
                false if !is_awaited => {
                    self.state = State::Backoff { until: Instant::now() + self.schedule_restart(cause.clone())? }
                }
                _ => {}
            }
        }
        if matches!(self.state, State::Backoff { until } if until <= Instant::now())
            && let Some(incarnation) = self.executor.start(children, self.config, id, &self.history)?
        {
            (self.is_registered, self.verdict) = (false, Some(Verdict::Unexplained));
            self.state = State::Running { incarnation, serving_since: None };
        }
        Ok(())
    }

    /// Returns the pause before the next incarnation.
    fn schedule_restart(&mut self, cause: Failure) -> Result<Duration, Failure> {
        if std::mem::take(&mut self.retries_without_graphs) {
            let again =
                format!("Starting the shards{} again without CUDA graphs, which is slower", of_replica(self.id));
            self.log.warn(format!("{again}. {}: {}", cause.what, cause.why));
            return Ok(Duration::ZERO);
        }
        let verdict = self.verdict.unwrap_or(Verdict::Unexplained);
        let Some(pause) = self.budget.charge(self.served, verdict) else {
            let spent =
                format!("The shards are not started again: --max-restarts is {}", self.config.recovery.max_restarts);
            self.log.warn(format!("{spent}, and none is left"));
            return Err(cause);
        };
        let finding = match verdict {
            Verdict::Unexplained => "",
            Verdict::Suspected => " A request may be the cause, so those under suspicion are tried by halves.",
            Verdict::Blamed => " A request caused this twice while it ran alone, and has been failed.",
        };
        let when = if pause.is_zero() { String::new() } else { format!(" in {:.1} s", pause.as_secs_f64()) };
        let Failure { what, why, remedy } = cause;
        self.log.error(format!("{what}\nwhy: {why}\nfix: {remedy}"));
        self.log.warn(format!(
            "Starting the shards{} again{when}; open requests will go on.{finding}",
            of_replica(self.id)
        ));
        Ok(pause)
    }
}

fn no_host(waited: Duration) -> Failure {
    Failure {
        what: "The Ray cluster has no host for the shards".into(),
        why: format!("none has had room for {} s, and no replica is serving", waited.as_secs()),
        remedy: "Bring a host back or add one. To wait longer, raise --startup-timeout".into(),
    }
}

fn unkillable(cause: &Failure) -> Failure {
    Failure {
        what: format!("{}, and the shards cannot be started again", cause.what),
        why: format!(
            "one is still there {} s after SIGKILL, so it is stuck in the kernel or a driver",
            REAP_TIMEOUT.as_secs()
        ),
        remedy: "Check the GPU and the disk (dmesg), and start again".into(),
    }
}
