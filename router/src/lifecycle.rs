//! Starts, runs and drains the router, as the launcher directs over the control stream.

use std::{collections::HashSet, io, sync::Arc, time::Duration};

use text_gen_control::{self as control, Command, Failure, Model, Ready, Report, Settings, VERSION};
use tokio::{
    net::{TcpListener, UnixStream},
    sync::{Semaphore, mpsc, watch},
};

use crate::{
    api, connections,
    engine::{Adapters, Engine, InputProcessor, ServerState},
    grammar::sandbox::CompileSandbox,
    metrics::METRICS,
    shards::{ReplicaEvent, ReplicaInfo, ReplicaSet, Vocabulary},
    telemetry::Exporter,
};

/// How long finished replies get to reach their clients before the router exits.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves HTTP until the launcher has drained the router, or has gone.
pub async fn serve(listener: TcpListener, control: UnixStream) -> io::Result<()> {
    // The settings say who may call, so until they come clients wait in the listener's queue.
    let (reports, mut commands) = control::split(control);
    let Some(Command::Configure(settings)) = commands.receive().await? else {
        return Err(io::Error::other("the control stream did not begin with the settings"));
    };
    let exporter = settings.otlp.as_ref().map(Exporter::start).transpose()?;
    let timeouts = settings.timeouts;
    let state = Arc::new(ServerState::new("starting", timeouts.recovery));
    let routes = api::routes(state.clone(), &settings.http, timeouts.client, exporter.as_ref().map(Exporter::tracer));
    let (stop, stopped) = watch::channel(());
    let limit = connections::limit(settings.limits.max_concurrent_requests);
    let http = tokio::spawn(connections::serve(listener, routes, limit, timeouts.client, stopped));

    let run_directory = settings.run_directory.clone();
    let (replicas, events) = ReplicaSet::new(settings.limits.clone(), timeouts)?;
    let ending = Lifecycle::new(*settings, state, replicas, reports).run(commands, events).await;
    drop(stop);
    if let Ok(Ending::Drained) = ending {
        drop(tokio::time::timeout(FLUSH_TIMEOUT, http).await);
        if let Some(exporter) = exporter {
            exporter.finish().await;
        }
    } else {
        // The launcher may have been killed. If it was not, it has removed this itself.
        drop(std::fs::remove_dir_all(run_directory));
    }
    ending.map(drop)
}

enum Ending {
    Drained,
    LauncherGone,
}

struct Lifecycle {
    settings: Settings,
    state: Arc<ServerState>,
    replicas: ReplicaSet,
    reports: control::Sender<Report>,
    permits: Arc<Semaphore>,
    model: Option<(Model, Arc<InputProcessor>, Arc<Adapters>)>,
    /// The ids of the groups that have ever served, and of those that do now.
    known: HashSet<u32>,
    serving: HashSet<u32>,
    is_draining: bool,
}

impl Lifecycle {
    fn new(
        settings: Settings,
        state: Arc<ServerState>,
        replicas: ReplicaSet,
        reports: control::Sender<Report>,
    ) -> Self {
        let permits = Arc::new(Semaphore::new(settings.limits.max_concurrent_requests as usize));
        let (known, serving) = Default::default();
        Self { settings, state, replicas, reports, permits, model: None, known, serving, is_draining: false }
    }

    async fn run(
        mut self,
        mut commands: control::Receiver<Command>,
        mut events: mpsc::UnboundedReceiver<ReplicaEvent>,
    ) -> io::Result<Ending> {
        if let Err(failure) = check_release(&self.settings) {
            self.fail(failure).await;
        }
        loop {
            let all_permits = self.permits.clone().acquire_many_owned(self.settings.limits.max_concurrent_requests);
            tokio::select! {
                command = commands.receive() => match command {
                    Ok(Some(command)) => if let Err(failure) = self.handle_command(command).await {
                        self.fail(failure).await;
                    },
                    Ok(None) => return Ok(Ending::LauncherGone),
                    // It died with a report unread.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(Ending::LauncherGone),
                    Err(error) => return Err(error),
                },
                event = events.recv() => self.handle_event(event.ok_or_else(|| io::Error::other("its scheduler has stopped"))?).await,
                _ = all_permits, if self.is_draining => return Ok(Ending::Drained),
            }
        }
    }

    async fn handle_command(&mut self, command: Command) -> Result<(), Failure> {
        match command {
            Command::Configure(_) => return Err(settings_came_twice()),
            Command::Stage(stage) => {
                if !self.is_draining && self.known.is_empty() {
                    self.state.set_unavailable(&stage);
                }
            }
            Command::Model(model) => {
                let processor = load_processor(&model).await?;
                match processor.template.fault() {
                    Some(fault) => tracing::warn!("Chat requests will be refused: {fault}"),
                    None => tracing::info!("{}", processor.template.format(true)),
                }
                let adapters = Adapters::new(&model, &self.settings.http, self.replicas.calls.clone());
                self.model = Some((model, Arc::new(processor), Arc::new(adapters)));
            }
            Command::Group(group) => {
                // Another release and a bad tokenizer have been reported already.
                if let (Ok(()), Some((_, processor, adapters))) = (check_release(&self.settings), &self.model) {
                    let sample = processor.tokenizer.encode("Is the model ready?", true).unwrap_or_default();
                    let (size, end_ids) = (processor.tokenizer.size(), processor.end_ids.clone());
                    self.replicas.join(group, Vocabulary { size, end_ids, sample }, adapters.to_preload());
                }
            }
            Command::Diagnosis { group, cause } => self.replicas.diagnose(group, cause),
            Command::Drain => self.drain(),
            Command::Abort(why) => {
                self.drain();
                self.replicas.abandon(why);
            }
        }
        Ok(())
    }

    fn drain(&mut self) {
        self.is_draining = true;
        self.state.set_unavailable("draining");
    }

    async fn handle_event(&mut self, event: ReplicaEvent) {
        let report = match event {
            ReplicaEvent::Joined(group, info) => Report::Ready(self.on_ready(group, info)),
            ReplicaEvent::Lost(loss) => {
                self.serving.remove(&loss.group);
                Report::Lost(loss)
            }
            ReplicaEvent::Verdict(group, verdict) => Report::Verdict { group, verdict },
            ReplicaEvent::Broken => {
                tracing::error!(
                    "The server is broken: request after request crashes the shards, and none succeeds. /health and \
                     /live fail until one does. Look for the cause in the shards' errors"
                );
                return self.state.set_broken(true);
            }
            ReplicaEvent::Recovered => {
                tracing::info!("A request has succeeded, so /health and /live pass again");
                return self.state.set_broken(false);
            }
        };
        self.state.set_outage(self.serving.is_empty());
        self.report(report).await;
    }

    fn on_ready(&mut self, group: u32, info: Arc<ReplicaInfo>) -> Ready {
        if self.known.is_empty() && !self.is_draining {
            let (model, processor, adapters) = self.model.clone().expect("no group is started without a model");
            let sandbox = self.settings.router_command.clone().map(CompileSandbox::new);
            let engine = Engine::new(
                model,
                adapters,
                processor,
                info.clone(),
                self.replicas.clone(),
                self.permits.clone(),
                sandbox,
            );
            self.state.set_ready(Arc::new(engine));
        }
        if !self.known.insert(group) {
            METRICS.restarts.inc();
        }
        self.serving.insert(group);
        let ReplicaInfo { shard, limits, .. } = &*info;
        Ready {
            group,
            device: shard.device.clone(),
            dtype: shard.dtype.clone(),
            max_input_tokens: limits.max_input_tokens,
            max_total_tokens: limits.max_total_tokens,
            cache_tokens: limits.cache_tokens,
        }
    }

    async fn fail(&mut self, failure: Failure) {
        if !self.is_draining {
            self.state.set_unavailable(&format!("failed: {}", failure.what));
        }
        self.report(Report::Failed(failure)).await;
    }

    async fn report(&mut self, report: Report) {
        // If the launcher has gone, the next read says so.
        drop(self.reports.send(&report).await);
    }
}

fn check_release(settings: &Settings) -> Result<(), Failure> {
    if settings.version != VERSION {
        return Err(Failure {
            what: "The router is of another release than the launcher".to_owned(),
            why: format!("It is {VERSION}, and the launcher is {}.", settings.version),
            remedy: "Install text-gen again.".to_owned(),
        });
    }
    Ok(())
}

async fn load_processor(model: &Model) -> Result<InputProcessor, Failure> {
    let (path, config) = (model.tokenizer.clone(), model.tokenizer_config.clone());
    let loaded = tokio::task::spawn_blocking(move || InputProcessor::load(&path, config.as_deref())).await;
    loaded.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| Failure {
        what: "The tokenizer cannot be loaded".to_owned(),
        why: format!("{}: {error}", model.tokenizer.display()),
        remedy: "Download the file again, or save the tokenizer again with transformers.".to_owned(),
    })
}

fn settings_came_twice() -> Failure {
    Failure {
        what: "The router does not understand the launcher".to_owned(),
        why: "The settings came twice.".to_owned(),
        remedy: "This is a bug in text-gen. Please report it with the log.".to_owned(),
    }
}
