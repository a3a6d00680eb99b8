//! The launcher's life: start everything in order, watch it, and stop it.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::fd::AsRawFd,
    path::Path,
    sync::Arc,
    time::Duration,
};

use text_gen_control::{Command, Failure, Ready, Receiver, Report, Sender, Settings, VERSION};
use tokio::{
    net::UnixStream,
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, timeout, timeout_at},
};

use crate::{
    check,
    children::{Children, Event, Role},
    fault::{self, Failures, Fault, Faults},
    flags::Config,
    group::Loading,
    listener,
    log::Log,
    os,
    output::Prepared,
    run_directory,
};

/// How long the router gets to tell its clients that the shards have gone.
const FAREWELL: Duration = Duration::from_secs(1);
/// How long killed children get to vanish. Freeing a large model's memory takes a while.
const REAPING: Duration = Duration::from_secs(30);
/// How often shards that are starting are looked at, to see whether they are stuck.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// Serves until told to stop or until something fails. Either way no child is left when it returns.
pub async fn run(python: &Path, config: &Config, log: &Arc<Log>) -> Result<(), Failures> {
    let started = Instant::now();
    let cannot_start = |error: io::Error| fault::system("The launcher could not start", &error);
    let stop_signals = [
        signal(SignalKind::interrupt()).map_err(cannot_start)?,
        signal(SignalKind::terminate()).map_err(cannot_start)?,
    ];
    let (listener, address) = listener::claim(config.address)?;
    let run_directory = run_directory::create(config.shards.uds_path.as_deref())?;
    let (control, routers_end) = UnixStream::pair().map_err(cannot_start)?;
    let (commands, reports) = text_gen_control::split(control);
    log.info(format!("text-gen {VERSION} is starting on {address}"));

    let mut supervisor = Supervisor {
        config,
        log,
        started,
        address,
        run_directory: run_directory.path(),
        children: Children::new(python, log.clone()),
        commands,
        reports: Some(reports),
        stop_signals,
        stage: Stage::Preparing,
    };
    let outcome = match supervisor.start(listener, routers_end).await {
        Ok(()) => supervisor.supervise().await,
        Err(failure) => Err(failure.into()),
    };
    supervisor.stop().await;
    outcome.inspect(|()| log.info("Stopped"))
}

struct Supervisor<'a> {
    config: &'a Config,
    log: &'a Log,
    started: Instant,
    address: SocketAddr,
    run_directory: &'a Path,
    children: Children,
    commands: Sender<Command>,
    /// `None` once the router has closed its end.
    reports: Option<Receiver<Report>>,
    stop_signals: [Signal; 2],
    stage: Stage,
}

enum Stage {
    Preparing,
    Loading(Loading),
    Serving,
}

enum Happening {
    StopSignal,
    Prepared(Prepared),
    Refused(Failures),
    Listening(u32),
    Ready(Ready),
    Fault(Fault),
}

impl Supervisor<'_> {
    async fn start(&mut self, listener: TcpListener, control: UnixStream) -> Result<(), Failure> {
        let settings = Settings {
            version: VERSION.into(),
            run_directory: self.run_directory.into(),
            limits: self.config.limits.clone(),
            http: self.config.http.clone(),
            otlp: self.config.otlp.clone(),
        };
        self.send(Command::Configure(Box::new(settings))).await;
        self.send(Command::Stage("fetching the model".into())).await;

        // The router alone is not killed with the launcher. It sees the control stream close, tidies up, and exits.
        let mut router = self.children.python();
        router.args(["-c", "from text_gen.entry import router; router()"]);
        let fds = [listener.as_raw_fd(), control.as_raw_fd()];
        router.args(["--listener-fd", &fds[0].to_string(), "--control-fd", &fds[1].to_string()]);
        os::inherit(&mut router, fds.into());
        self.children.spawn(Role::Router, router)?;

        let prepare = check::command(&self.children, self.config, Some(self.run_directory));
        self.children.spawn(Role::Prepare, prepare)
    }

    async fn supervise(&mut self) -> Result<(), Failures> {
        loop {
            let Ok(happening) = timeout(WATCH_INTERVAL, self.next()).await else {
                if let Stage::Loading(loading) = &mut self.stage {
                    loading.watch(&self.children, self.config.startup_timeout)?;
                }
                continue;
            };
            match happening {
                Happening::Refused(failures) => return Err(failures),
                Happening::Prepared(prepared) => self.load(prepared).await?,
                Happening::Listening(rank) => {
                    if let Stage::Loading(loading) = &mut self.stage
                        && let Some(group) = loading.rank_listens(rank)
                    {
                        self.send(Command::Stage("warming up".into())).await;
                        self.send(Command::Group(group)).await;
                    }
                }
                Happening::Ready(ready) => {
                    self.stage = Stage::Serving;
                    self.announce(&ready);
                }
                Happening::StopSignal => return Ok(self.drain().await?),
                Happening::Fault(fault) => {
                    let mut faults = Faults::default();
                    faults.add(fault);
                    return Ok(self.diagnose(faults).await?);
                }
            }
        }
    }

    async fn load(&mut self, prepared: Prepared) -> Result<(), Failure> {
        let shards = &self.config.shards;
        self.log.info(format!("Loading {} on {}", prepared.model.id, count_shards(shards.count)));
        self.send(Command::Model(prepared.model)).await;
        self.send(Command::Stage("loading the weights".into())).await;
        let loading = Loading::start(&mut self.children, shards, &prepared.folder, self.run_directory, (0, 0))?;
        self.stage = Stage::Loading(loading);
        Ok(())
    }

    fn announce(&self, ready: &Ready) {
        let Ready { device, dtype, max_input_tokens, max_total_tokens, cache_tokens } = ready;
        // Scripts written for TGI wait for this word.
        self.log.info("Connected");
        self.log.info(format!(
            "Running on {device} in {dtype}, with a cache of {cache_tokens} tokens; a request may have \
             {max_total_tokens}, {max_input_tokens} of them in its prompt"
        ));
        if self.address.ip().is_loopback() {
            self.log.info("Only this machine can connect; --hostname 0.0.0.0 admits others");
        }
        let seconds = self.started.elapsed().as_secs_f64();
        self.log.info(format!("Ready at {} after {seconds:.1} s", listener::url(self.address)));
    }

    /// Lets open requests finish, for as long as the grace period and the user's patience last.
    async fn drain(&mut self) -> Result<(), Failure> {
        if !matches!(self.stage, Stage::Serving) {
            return Ok(());
        }
        let seconds = self.config.grace_period.as_secs();
        self.log.info(format!("Stopping: open requests have {seconds} s to finish. Signal again to stop at once"));
        self.send(Command::Drain).await;
        let deadline = Instant::now() + self.config.grace_period;
        let mut faults = Faults::default();
        loop {
            match timeout_at(deadline, self.next()).await {
                Ok(Happening::Fault(Fault::Exited(Role::Router, exit))) if exit.status.success() => return Ok(()),
                Ok(Happening::Fault(fault)) => {
                    let router_is_gone = matches!(fault, Fault::Exited(Role::Router, _));
                    faults.add(fault);
                    if router_is_gone {
                        return self.diagnose(faults).await;
                    }
                }
                Ok(Happening::StopSignal) => return Ok(()),
                Ok(_) => {}
                Err(_) => {
                    self.log.warn(format!("Ending the requests that are still open after {seconds} s"));
                    return Ok(());
                }
            }
        }
    }

    /// The first sign of trouble is often a consequence, so this waits a moment for the cause.
    async fn diagnose(&mut self, mut faults: Faults) -> Result<(), Failure> {
        let first = Instant::now();
        while let Ok(happening) = timeout_at(first + faults.patience(), self.next()).await {
            if let Happening::Fault(fault) = happening {
                faults.add(fault);
            }
        }
        faults.explain().map_or(Ok(()), Err)
    }

    async fn stop(&mut self) {
        self.send(Command::Drain).await;
        // Shards hold nothing worth saving, and a download resumes. The router then ends open streams with an error.
        self.children.kill(|role| role != Role::Router);
        self.children.wait(FAREWELL).await;
        self.children.kill(|_| true);
        self.children.wait(REAPING).await;
    }

    /// A router that cannot be told has died or hangs. Its exit or a deadline deals with that, with a better message.
    async fn send(&mut self, command: Command) {
        let _ = timeout(FAREWELL, self.commands.send(&command)).await;
    }

    /// Safe to cancel.
    async fn next(&mut self) -> Happening {
        loop {
            let [interrupt, terminate] = &mut self.stop_signals;
            let reports = &mut self.reports;
            let open = reports.is_some();
            return tokio::select! {
                biased;
                _ = interrupt.recv() => Happening::StopSignal,
                _ = terminate.recv() => Happening::StopSignal,
                report = async { reports.as_mut()?.receive().await.ok()? }, if open => match report {
                    Some(Report::Ready(ready)) => Happening::Ready(ready),
                    Some(Report::Failed(failure)) => Happening::Fault(Fault::Reported(Role::Router, failure)),
                    None => {
                        self.reports = None;
                        continue;
                    }
                },
                (role, event) = self.children.next() => match event {
                    Event::Prepared(prepared) => Happening::Prepared(prepared),
                    Event::Plan(plan) => {
                        self.log.info(plan.text);
                        continue;
                    }
                    Event::Refused(failures) => Happening::Refused(failures),
                    Event::Listening => match role {
                        Role::Shard { rank } => Happening::Listening(rank),
                        _ => continue,
                    },
                    Event::Failed(failure) => Happening::Fault(Fault::Reported(role, failure)),
                    Event::Exited(_) if role == Role::Prepare && !matches!(self.stage, Stage::Preparing) => continue,
                    Event::Exited(exit) => Happening::Fault(Fault::Exited(role, exit)),
                },
            };
        }
    }
}

fn count_shards(count: u32) -> String {
    format!("{count} shard{}", if count == 1 { "" } else { "s" })
}
