//! The launcher's main loop: start everything in order, watch it, and stop it.

use std::{
    io, iter,
    net::{SocketAddr, TcpListener},
    ops::ControlFlow,
    os::fd::AsRawFd,
    path::Path,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use text_gen_control::{Command, Failure, Loss, Ready, Receiver, Report, Sender, Settings, VERSION, Verdict};
use tokio::{
    net::UnixStream,
    time::{Instant, timeout, timeout_at},
};

use crate::{
    check,
    children::{ChildEvent, Children},
    executor::Executor,
    failure::{self, Failures},
    fault::{Fault, Faults},
    flags::Config,
    group::{Group, REAP_TIMEOUT},
    incarnation::WATCH_INTERVAL,
    listener,
    log::Log,
    os,
    output::{Endpoint, Prepared},
    owner::Owner,
    role::Role,
    run_directory,
    signals::StopSignals,
    summary,
};

/// How long the router gets to tell its clients that the shards have gone.
const ROUTER_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a group that is between two incarnations is looked at.
const QUICK_INTERVAL: Duration = Duration::from_millis(20);

/// Serves until told to stop or until something fails. Either way no child is left when it returns.
pub async fn run(python: &Path, config: &Config, log: &Arc<Log>, owner: Option<&Owner>) -> Result<(), Failures> {
    let started = Instant::now();
    let cannot_start = |error: io::Error| failure::system("The launcher could not start", &error);
    let stop_signals = StopSignals::new().map_err(cannot_start)?;
    let (listener, address) = listener::claim(config.address)?;
    let run_directory = run_directory::create(config.shards.shard_uds_path.as_deref())?;
    let (control, routers_end) = UnixStream::pair().map_err(cannot_start)?;
    let (commands, reports) = text_gen_control::split(control);
    log.info(format!("text-gen {VERSION} is starting on {address}"));

    let mut supervisor = Supervisor {
        config,
        log,
        owner,
        started,
        address,
        run_directory: run_directory.path(),
        children: Children::new(python, log.clone()),
        commands,
        reports: Some(reports),
        stop_signals,
        model: String::new(),
        groups: Vec::new(),
        drain_deadline: None,
    };
    let outcome = match supervisor.start(listener, routers_end).await {
        Ok(()) => tokio::select! {
            outcome = supervisor.supervise() => outcome,
            Some(()) = async { owner?.disconnected().await; Some(()) } => Ok(()),
        },
        Err(failure) => Err(failure.into()),
    };
    let cause = outcome.as_ref().err().and_then(|Failures(failures)| failures.first());
    supervisor.stop(cause.map_or("it was told to", |failure| &failure.what)).await;
    outcome.inspect(|()| log.info("Stopped"))
}

struct Supervisor<'a> {
    config: &'a Config,
    log: &'a Log,
    owner: Option<&'a Owner>,
    started: Instant,
    address: SocketAddr,
    run_directory: &'a Path,
    children: Children,
    commands: Sender<Command>,
    /// `None` once the router has closed its end.
    reports: Option<Receiver<Report>>,
    stop_signals: StopSignals,
    /// These two are empty until the model is prepared.
    model: String,
    groups: Vec<Group<'a>>,
    /// When a drain is cut short.
    drain_deadline: Option<Instant>,
}

enum Event {
    StopSignal,
    Prepared(Box<Prepared>),
    Refused(Failures),
    Placed { group: u32, host: Option<String> },
    Listening { group: u32, rank: u32, endpoint: Endpoint },
    CaptureFailed { group: u32 },
    Lost(Loss),
    Verdict { group: u32, verdict: Verdict },
    Ready(Ready),
    Fault(Fault),
}

impl<'a> Supervisor<'a> {
    async fn start(&mut self, listener: TcpListener, control: UnixStream) -> Result<(), Failure> {
        // The router alone is not killed with the launcher. It sees the control stream close, tidies up, and exits.
        let mut router = self.children.python();
        router.args(["-c", "from text_gen.entry import router; router()"]);
        let words = iter::once(router.as_std().get_program()).chain(router.as_std().get_args());
        let settings = Settings {
            version: VERSION.into(),
            run_directory: self.run_directory.into(),
            router_command: Some(words.map(Into::into).collect()),
            limits: self.config.limits.clone(),
            http: self.config.http.clone(),
            otlp: self.config.otlp.clone(),
            timeouts: self.config.recovery.timeouts,
        };
        self.send(Command::Configure(Box::new(settings))).await;
        self.send(Command::Stage("fetching the model".into())).await;

        let fds = [listener.as_raw_fd(), control.as_raw_fd()];
        router.args(["--listener-fd", &fds[0].to_string(), "--control-fd", &fds[1].to_string()]);
        os::inherit(&mut router, fds.into());
        self.children.spawn(Role::Router, router)?;

        let prepare = check::command(&self.children, self.config, Some(self.run_directory))?;
        self.children.spawn(Role::Prepare, prepare)
    }

    /// Goes on through a drain, since the requests that are finishing may need new shards too.
    async fn supervise(&mut self) -> Result<(), Failures> {
        loop {
            let interval = if self.groups.iter().all(Group::is_running) { WATCH_INTERVAL } else { QUICK_INTERVAL };
            let event = timeout(interval, self.next()).await.ok();
            if let Some(event) = event.or_else(|| self.child_stop_signal())
                && let ControlFlow::Break(outcome) = self.handle(event).await
            {
                return outcome;
            }
            if self.drain_deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                let seconds = self.config.recovery.graceful_termination_timeout.as_secs();
                self.log.warn(format!("Ending the requests that are still open after {seconds} s"));
                return Ok(());
            }
            let any_serves = self.groups.iter().any(Group::is_serving);
            self.groups.iter_mut().try_for_each(|group| group.advance(&mut self.children, any_serves))?;
            while let Some(diagnosis) = self.groups.iter_mut().find_map(Group::take_diagnosis) {
                self.send(diagnosis).await;
            }
        }
    }

    /// Children do not act on a signal to stop. If the launcher has not had it too, it acts for them.
    fn child_stop_signal(&mut self) -> Option<Event> {
        Some(match self.children.signalled().filter(|_| self.drain_deadline.is_none())? {
            (Role::Router, signal) => {
                self.log.info(format!("The router was sent signal {signal} ({})", os::describe_signal(signal)));
                Event::StopSignal
            }
            (role, signal) => Event::Fault(Fault::Signalled(role, signal)),
        })
    }

    async fn handle(&mut self, event: Event) -> ControlFlow<Result<(), Failures>> {
        match event {
            Event::Refused(failures) => return ControlFlow::Break(Err(failures)),
            Event::Prepared(prepared) => self.load(*prepared).await,
            Event::Placed { group, host } => self.group(group).on_placed(host),
            Event::Listening { group, rank, endpoint } => {
                if let Some(group) = self.group(group).on_listening(rank, endpoint) {
                    self.send(Command::Stage("warming up".into())).await;
                    self.send(Command::Group(group)).await;
                }
            }
            Event::Ready(ready) => {
                let was_first = self.group(ready.group).on_ready();
                if was_first && self.groups.iter().all(Group::has_served) {
                    self.announce(&ready);
                }
            }
            Event::CaptureFailed { group } => self.group(group).on_capture_failed(),
            Event::Lost(loss) => self.group(loss.group).on_lost(loss),
            Event::Verdict { group, verdict } => self.group(group).on_verdict(verdict),
            Event::StopSignal if self.groups.iter().any(Group::has_served) && self.drain_deadline.is_none() => {
                self.drain().await
            }
            Event::StopSignal => return ControlFlow::Break(Ok(())),
            Event::Fault(Fault::Exited(Role::Router, exit))
                if exit.status.success() && self.drain_deadline.is_some() =>
            {
                return ControlFlow::Break(Ok(()));
            }
            Event::Fault(fault) => match fault.role().and_then(Role::group) {
                Some(group) => self.group(group).on_fault(fault),
                None => return ControlFlow::Break(Err(self.diagnose(fault).await.into())),
            },
        }
        ControlFlow::Continue(())
    }

    async fn load(&mut self, Prepared { location, settled, model }: Prepared) {
        self.model.clone_from(&model.id);
        self.log.info(format!("Loading {} on {}", model.id, summary::count_shards(&self.config.shards)));
        self.send(Command::Model(model)).await;
        self.send(Command::Stage("loading the weights".into())).await;
        let executor = Rc::new(Executor::new(location, settled, self.run_directory));
        let group = |id| Group::new(id, self.config, self.log, executor.clone());
        self.groups = self.config.shards.group_ids().map(group).collect();
    }

    fn group(&mut self, id: u32) -> &mut Group<'a> {
        self.groups.iter_mut().find(|group| group.id == id).expect("only the launcher makes up ids")
    }

    fn announce(&self, ready: &Ready) {
        // Scripts written for TGI wait for this word.
        self.log.info("Connected");
        let hosts: Vec<_> = self.groups.iter().filter_map(Group::host).collect();
        self.log.info(summary::text(self.config, &self.model, ready, self.address, &hosts));
        let seconds = self.started.elapsed().as_secs_f64();
        self.log.info(format!("Ready at {} after {seconds:.1} s", listener::url(self.address)));
        self.owner.inspect(|owner| owner.report_ready(&listener::url(self.address)));
    }

    /// Lets open requests finish, for as long as the grace period and the user's patience last.
    async fn drain(&mut self) {
        let seconds = self.config.recovery.graceful_termination_timeout.as_secs();
        self.log.info(format!("Stopping: open requests have {seconds} s to finish. Signal again to stop at once"));
        self.send(Command::Drain).await;
        self.drain_deadline = Some(Instant::now() + self.config.recovery.graceful_termination_timeout);
    }

    /// The first sign of trouble is often a consequence, so this waits a moment for the cause.
    async fn diagnose(&mut self, first: Fault) -> Failure {
        let (since, mut faults) = (Instant::now(), Faults::default());
        faults.add(first);
        while let Ok(event) = timeout_at(since + faults.settle_time(), self.next()).await {
            if let Event::Fault(fault) = event {
                faults.add(fault);
            }
        }
        faults.explain().expect("there is a fault")
    }

    async fn stop(&mut self, why: &str) {
        self.send(Command::Abort(format!("the server is stopping: {why}"))).await;
        // Shards hold nothing worth saving, and a download resumes.
        self.children.kill(|role| role != Role::Router);
        self.children.wait(ROUTER_TIMEOUT).await;
        self.children.kill(|_| true);
        self.children.wait(REAP_TIMEOUT).await;
    }

    /// A router that cannot be told has died or hangs. Its exit or a deadline deals with that, with a better message.
    async fn send(&mut self, command: Command) {
        let _ = timeout(ROUTER_TIMEOUT, self.commands.send(&command)).await;
    }

    /// Safe to cancel.
    async fn next(&mut self) -> Event {
        loop {
            let reports = &mut self.reports;
            let open = reports.is_some();
            return tokio::select! {
                biased;
                () = self.stop_signals.next() => Event::StopSignal,
                report = async { reports.as_mut()?.receive().await.ok()? }, if open => match report {
                    Some(Report::Ready(ready)) => Event::Ready(ready),
                    Some(Report::Lost(loss)) => Event::Lost(loss),
                    Some(Report::Verdict { group, verdict }) => Event::Verdict { group, verdict },
                    Some(Report::Failed(failure)) => Event::Fault(Fault::Reported(Role::Router, failure)),
                    None => {
                        self.reports = None;
                        continue;
                    }
                },
                (role, event) = self.children.next() => match event {
                    ChildEvent::Prepared(prepared) => Event::Prepared(prepared),
                    ChildEvent::Plan(plan) => {
                        self.log.info(plan.text);
                        continue;
                    }
                    ChildEvent::Refused(failures) => Event::Refused(failures),
                    ChildEvent::Placed(host) => match role {
                        Role::Placement { group } => Event::Placed { group, host },
                        _ => continue,
                    },
                    ChildEvent::Listening(endpoint) => match role {
                        Role::Shard { group, rank } => Event::Listening { group, rank, endpoint },
                        _ => continue,
                    },
                    ChildEvent::CaptureFailed => match role {
                        Role::Shard { group, .. } => Event::CaptureFailed { group },
                        _ => continue,
                    },
                    ChildEvent::Failed(failure) => Event::Fault(Fault::Reported(role, failure)),
                    ChildEvent::Exited(_) if role == Role::Prepare && !self.groups.is_empty() => continue,
                    ChildEvent::Exited(exit) => Event::Fault(Fault::Exited(role, exit)),
                },
            };
        }
    }
}
