//! The router's life, as the launcher directs it over the control stream.

use std::{io, sync::Arc, time::Duration};

use axum::serve::ListenerExt;
use text_gen_control::{self as control, Command, Failure, Model, Ready, Report, Settings, VERSION};
use tokio::{
    net::{TcpListener, UnixStream},
    sync::{Semaphore, mpsc, oneshot},
    task::JoinSet,
};

use crate::{
    api,
    engine::{Engine, Gate, Reader},
    limits,
    shards::{Group, Obituary},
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
    let gate = Arc::new(Gate::closed("starting"));
    let routes = api::routes(gate.clone(), &settings.http, exporter.as_ref().map(Exporter::tracer));
    // Without this, a token would wait for the last one to be acknowledged.
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    let (stop, stopped) = oneshot::channel::<()>();
    let http = axum::serve(listener, routes).with_graceful_shutdown(async { drop(stopped.await) });
    let http = tokio::spawn(http.into_future());

    let run_directory = settings.run_directory.clone();
    let ending = Lifecycle::new(*settings, gate, reports).run(commands).await;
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

/// From a group's task: it is ready, or it has failed.
type News = Result<Arc<Engine>, Failure>;

struct Lifecycle {
    settings: Settings,
    gate: Arc<Gate>,
    reports: control::Sender<Report>,
    places: Arc<Semaphore>,
    model: Option<(Model, Arc<Reader>)>,
    groups: JoinSet<()>,
    is_draining: bool,
}

impl Lifecycle {
    fn new(settings: Settings, gate: Arc<Gate>, reports: control::Sender<Report>) -> Self {
        let places = Arc::new(Semaphore::new(settings.limits.max_concurrent_requests as usize));
        Self { settings, gate, reports, places, model: None, groups: JoinSet::new(), is_draining: false }
    }

    async fn run(mut self, mut commands: control::Receiver<Command>) -> io::Result<Ending> {
        if let Err(failure) = check_settings(&self.settings) {
            self.fail(failure).await;
        }
        let (news_sender, mut news) = mpsc::unbounded_channel();
        loop {
            let all_places = self.places.clone().acquire_many_owned(self.settings.limits.max_concurrent_requests);
            tokio::select! {
                command = commands.receive() => match command {
                    Ok(Some(command)) => if let Err(failure) = self.obey(command, &news_sender).await {
                        self.fail(failure).await;
                    },
                    Ok(None) => return Ok(Ending::LauncherGone),
                    // It died with a report unread.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(Ending::LauncherGone),
                    Err(error) => return Err(error),
                },
                Some(news) = news.recv() => match news {
                    Ok(engine) => self.open(engine).await,
                    Err(failure) => self.fail(failure).await,
                },
                _ = all_places, if self.is_draining => return Ok(Ending::Drained),
            }
        }
    }

    async fn obey(&mut self, command: Command, news_sender: &mpsc::UnboundedSender<News>) -> Result<(), Failure> {
        match command {
            Command::Configure(_) => return Err(out_of_order("The settings came twice.")),
            Command::Stage(stage) => {
                if !self.is_draining && self.gate.engine().is_err() {
                    self.gate.close(&stage);
                }
            }
            Command::Model(model) => {
                let reader = load_reader(&model).await?;
                if let Some(fault) = reader.template.fault() {
                    tracing::warn!("Chat requests will be refused: {fault}");
                }
                self.model = Some((model, Arc::new(reader)));
            }
            Command::Group(group) => {
                // Bad settings and a bad tokenizer have been reported already.
                let (Ok(()), Some((model, reader))) = (check_settings(&self.settings), self.model.clone()) else {
                    return Ok(());
                };
                let start = start_engine(group, self.settings.limits.clone(), model, reader, self.places.clone());
                let news_sender = news_sender.clone();
                self.groups.spawn(async move {
                    let failure = match start.await {
                        Ok((engine, death)) => {
                            drop(news_sender.send(Ok(engine)));
                            death.await.unwrap_or_else(|_| scheduler_panicked())
                        }
                        Err(failure) => failure,
                    };
                    drop(news_sender.send(Err(failure)));
                });
            }
            Command::Drain => {
                self.is_draining = true;
                self.gate.close("draining");
            }
        }
        Ok(())
    }

    async fn open(&mut self, engine: Arc<Engine>) {
        if self.is_draining {
            return;
        }
        let Group { facts, limits, .. } = &engine.group;
        let ready = Ready {
            device: facts.device.clone(),
            dtype: facts.dtype.clone(),
            max_input_tokens: limits.max_input_tokens,
            max_total_tokens: limits.max_total_tokens,
            cache_tokens: limits.cache_tokens,
        };
        self.gate.open(engine);
        self.report(Report::Ready(ready)).await;
    }

    async fn fail(&mut self, failure: Failure) {
        if !self.is_draining {
            self.gate.close(&format!("failed: {}", failure.what));
        }
        self.report(Report::Failed(failure)).await;
    }

    async fn report(&mut self, report: Report) {
        // If the launcher has gone, the next read says so.
        drop(self.reports.send(&report).await);
    }
}

/// Starts a group and warms it up. A first start and any later one are the same.
async fn start_engine(
    group: control::Group,
    flags: control::Limits,
    model: Model,
    reader: Arc<Reader>,
    places: Arc<Semaphore>,
) -> Result<(Arc<Engine>, Obituary), Failure> {
    let (group, death) = Group::start(group, flags, reader.tokenizer.size()).await?;
    let engine = Engine::new(model, reader, group, places);
    engine.warm_up().await.map_err(|why| Failure {
        what: "The model failed its warm-up".to_owned(),
        why,
        remedy: "Look for the cause in the shard's log lines; LOG_LEVEL=debug shows more.".to_owned(),
    })?;
    Ok((Arc::new(engine), death))
}

fn check_settings(settings: &Settings) -> Result<(), Failure> {
    if settings.version != VERSION {
        return Err(Failure {
            what: "The router is of another release than the launcher".to_owned(),
            why: format!("It is {VERSION}, and the launcher is {}.", settings.version),
            remedy: "Install text-gen again.".to_owned(),
        });
    }
    limits::check_flags(&settings.limits)
}

async fn load_reader(model: &Model) -> Result<Reader, Failure> {
    let (path, config) = (model.tokenizer.clone(), model.tokenizer_config.clone());
    let loaded = tokio::task::spawn_blocking(move || Reader::load(&path, config.as_deref())).await;
    loaded.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| Failure {
        what: "The tokenizer cannot be loaded".to_owned(),
        why: format!("{}: {error}", model.tokenizer.display()),
        remedy: "Download the file again, or save the tokenizer again with transformers.".to_owned(),
    })
}

fn out_of_order(why: &str) -> Failure {
    bug("The router does not understand the launcher", why)
}

fn scheduler_panicked() -> Failure {
    bug("The scheduler has stopped", "Its thread ended without a reason.")
}

fn bug(what: &str, why: &str) -> Failure {
    let remedy = "This is a bug in text-gen. Please report it with the log.".to_owned();
    Failure { what: what.to_owned(), why: why.to_owned(), remedy }
}
