//! Starts child processes, logs what they print, and turns the rest into one stream of events.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use text_gen_control::{Failure, VERSION};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::{Child, Command},
    sync::mpsc,
    time::timeout,
};
use tracing::Level;

use crate::{
    cgroup::OomKills,
    fault::{self, Failures},
    log::{Log, Record},
    os,
    output::{Output, Plan, Prepared},
};

/// How many lines of standard error are quoted when a child dies without saying why.
const LAST_LINES: usize = 10;
/// Longer lines are cut up, so that memory stays bounded.
const LONGEST_LINE: u64 = 1 << 20;
/// How long output is awaited after a child has gone, in case a stray process holds its pipes open.
const LAST_OUTPUT: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Router,
    /// Finds, checks and downloads the model, and exits.
    Prepare,
    Shard {
        group: u32,
        rank: u32,
    },
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Router => write!(formatter, "router"),
            Self::Prepare => write!(formatter, "model"),
            Self::Shard { group, rank } => write!(formatter, "shard {rank}{}", of_replica(*group)),
        }
    }
}

/// Follows the name of a shard, where there are several groups.
pub fn of_replica(group: u32) -> String {
    if group == 0 { String::new() } else { format!(" of replica {group}") }
}

#[derive(Debug)]
pub enum Event {
    Plan(Plan),
    /// All that the check has found wrong.
    Refused(Failures),
    Prepared(Prepared),
    Listening,
    Failed(Failure),
    /// Always a child's last event.
    Exited(Exit),
}

#[derive(Debug)]
pub struct Exit {
    pub status: ExitStatus,
    pub last_lines: VecDeque<String>,
    /// The sign that the kernel has killed for lack of memory during this child's life.
    pub oom_evidence: Option<String>,
}

pub struct Children {
    python: PathBuf,
    log: Arc<Log>,
    /// Process ids of the children whose `Exited` has not been taken yet.
    running: HashMap<Role, u32>,
    /// Set whenever a child reports progress.
    progressed: Arc<AtomicBool>,
    sender: mpsc::UnboundedSender<(Role, Event)>,
    receiver: mpsc::UnboundedReceiver<(Role, Event)>,
}

impl Children {
    pub fn new(python: &Path, log: Arc<Log>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { python: python.to_owned(), log, running: HashMap::new(), progressed: Arc::default(), sender, receiver }
    }

    /// The interpreter, ready for arguments and then for `spawn`.
    pub fn python(&self) -> Command {
        let mut command = Command::new(&self.python);
        // -P keeps a file in the user's working folder from shadowing a module.
        command.arg("-P").env("LOG_LEVEL", self.log.filter()).env("PYTHONUNBUFFERED", "1");
        // A crash in native code then leaves a Python stack among the last lines.
        command.env("PYTHONFAULTHANDLER", "1");
        // Only the router needs the key, and it is told over the control stream.
        command.env_remove("API_KEY");
        // TGI's image sets this, and the Hub client now only complains of it.
        command.env_remove("HF_HUB_ENABLE_HF_TRANSFER");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own a child does not see the terminal's Ctrl-C, so it works on during the drain.
        command.process_group(0).kill_on_drop(true);
        command
    }

    /// A command of `text_gen.children`, which the kernel ends if the launcher is killed.
    pub fn subcommand(&self, name: &str) -> Command {
        let mut command = self.python();
        command.args(["-m", "text_gen", name]).env("TEXT_GEN_LAUNCHER_VERSION", VERSION);
        // Otherwise importing NumPy starts a thread for each core, and they compete with the kernels' own.
        command.env("OPENBLAS_NUM_THREADS", "1");
        os::die_with_parent(&mut command);
        command
    }

    pub fn spawn(&mut self, role: Role, mut command: Command) -> Result<(), Failure> {
        let child =
            command.spawn().map_err(|error| fault::system(&format!("Cannot run {}", self.python.display()), &error))?;
        let pid = child.id().expect("a child has an id until it is waited for");
        self.log.write("launcher", &Record::new(Level::DEBUG, format!("Started the {role} process, pid {pid}")));
        self.running.insert(role, pid);
        tokio::spawn(watch(child, pid, role, self.log.clone(), self.sender.clone(), self.progressed.clone()));
        Ok(())
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> (Role, Event) {
        let (role, event) = self.receiver.recv().await.expect("a sender is kept beside the receiver");
        if let Event::Exited(_) = event {
            self.running.remove(&role);
        }
        (role, event)
    }

    pub fn is_paused(&self, role: Role) -> bool {
        self.running.get(&role).is_some_and(|pid| os::is_paused(*pid))
    }

    /// Whether any child has reported progress since the last call.
    pub fn take_progress(&self) -> bool {
        self.progressed.swap(false, Ordering::Relaxed)
    }

    pub fn any(&self, which: impl Fn(Role) -> bool) -> bool {
        self.running.keys().copied().any(which)
    }

    pub fn kill(&self, which: impl Fn(Role) -> bool) {
        self.running.iter().filter(|(role, _)| which(**role)).for_each(|(_, pid)| os::kill_process_group(*pid));
    }

    /// Waits at most `limit` for all children to exit, and drops their events.
    pub async fn wait(&mut self, limit: Duration) {
        let all_gone = async {
            while !self.running.is_empty() {
                self.next().await;
            }
        };
        let _ = timeout(limit, all_gone).await;
    }
}

async fn watch(
    mut child: Child,
    pid: u32,
    role: Role,
    log: Arc<Log>,
    events: mpsc::UnboundedSender<(Role, Event)>,
    progressed: Arc<AtomicBool>,
) {
    let oom_kills = OomKills::now(Path::new("/"));
    let source = role.to_string();
    let send = |event| drop(events.send((role, event)));
    let mut last_lines = VecDeque::new();

    let stdout = for_each_line(child.stdout.take(), |line| match Output::parse(line) {
        Output::Log(record) => log.write(&source, &record),
        Output::Progress { task, done, total } => {
            progressed.store(true, Ordering::Relaxed);
            log.progress(&source, &task, done, total);
        }
        Output::Plan(plan) => send(Event::Plan(plan)),
        Output::Refused { faults } => send(Event::Refused(Failures(faults))),
        Output::Failure(failure) => send(Event::Failed(failure)),
        Output::Prepared(prepared) => send(Event::Prepared(prepared)),
        Output::Listening => send(Event::Listening),
    });
    let stderr = for_each_line(child.stderr.take(), |line| {
        log.write(&source, &Record::new(Level::WARN, line));
        if last_lines.len() == LAST_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(line.to_owned());
    });
    let status = {
        let mut output = std::pin::pin!(async { tokio::join!(stdout, stderr) });
        let (status, all_read) = tokio::select! {
            status = child.wait() => (status, false),
            _ = &mut output => (child.wait().await, true),
        };
        os::kill_process_group(pid);
        if !all_read {
            let _ = timeout(LAST_OUTPUT, output).await;
        }
        status
    };
    log.end_progress(&source);
    let oom_evidence = oom_kills.and_then(|before| before.since());
    // Waiting fails only if something else has reaped the child, and then its status is lost.
    send(Event::Exited(Exit { status: status.unwrap_or_default(), last_lines, oom_evidence }));
}

async fn for_each_line(pipe: Option<impl AsyncRead + Unpin>, mut handle: impl FnMut(&str)) {
    let mut reader = BufReader::new(pipe.expect("`Children::python` pipes both streams"));
    let mut bytes = Vec::new();
    while let Ok(1..) = (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut bytes).await {
        let line = String::from_utf8_lossy(&bytes);
        if !line.trim().is_empty() {
            handle(line.trim_end());
        }
        bytes.clear();
    }
}
