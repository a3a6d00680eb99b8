//! Starts child processes, logs what they print, and turns the rest into one stream of events.

mod cgroup;
mod watch;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde::Serialize;
use text_gen_control::{Failure, VERSION};
use tokio::{process::Command, sync::mpsc, time::timeout};
use tracing::Level;

use self::watch::{Inbox, watch};
use crate::{
    failure::{self, Failures},
    log::{Log, Record},
    os,
    output::{Endpoint, Plan, Prepared},
    role::Role,
};

/// How long a signal to a child may come before the same one to the launcher.
const SIGNAL_LAG: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub enum ChildEvent {
    Plan(Plan),
    /// All that the check has found wrong.
    Refused(Failures),
    Prepared(Box<Prepared>),
    Placed(Option<String>),
    Listening(Endpoint),
    CaptureFailed,
    Failed(Failure),
    /// Always a child's last event.
    Exited(Exit),
}

#[derive(Debug)]
pub struct Exit {
    pub status: ExitStatus,
    pub last_lines: VecDeque<String>,
    /// The sign that the kernel has killed for lack of memory while this child ran.
    pub oom_evidence: Option<String>,
}

pub struct Children {
    python: PathBuf,
    log: Arc<Log>,
    /// Process ids of the children whose `Exited` has not been taken yet.
    running: HashMap<Role, u32>,
    /// The children that had been told to stop at the last look, and when that was.
    signalled: (HashSet<u32>, Instant),
    /// The groups that have reported progress.
    progressed: Arc<Mutex<HashSet<u32>>>,
    sender: mpsc::UnboundedSender<(Role, ChildEvent)>,
    receiver: mpsc::UnboundedReceiver<(Role, ChildEvent)>,
}

impl Children {
    pub fn new(python: &Path, log: Arc<Log>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self {
            python: python.to_owned(),
            log,
            running: HashMap::new(),
            signalled: (HashSet::new(), Instant::now()),
            progressed: Arc::default(),
            sender,
            receiver,
        }
    }

    /// The interpreter, ready for arguments and then for `spawn`.
    pub fn python(&self) -> Command {
        let mut command = Command::new(&self.python);
        // -P keeps a file in the user's working folder from shadowing a module.
        command.arg("-P").env("LOG_LEVEL", self.log.filter()).env("PYTHONUNBUFFERED", "1");
        // Only the router needs the key, and it is told over the control stream.
        command.env_remove("API_KEY");
        // TGI's image sets this, and the Hub client now only complains of it.
        command.env_remove("HF_HUB_ENABLE_HF_TRANSFER");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own a child does not see the terminal's Ctrl-C, so it works on during the drain.
        command.process_group(0).kill_on_drop(true);
        os::block_stop_signals(&mut command);
        command
    }

    /// A command of `text_gen.children`, which the kernel ends if the launcher is killed.
    ///
    /// Its options go in on standard input, since anyone can read a command line.
    pub fn subcommand(&self, name: &str, options: impl Serialize) -> Result<Command, Failure> {
        let json = serde_json::to_vec(&options).map_err(|error| Failure {
            what: "A path cannot be used".into(),
            why: error.to_string(),
            remedy: "Rename the file or folder".into(),
        })?;
        let input = in_memory(&json).map_err(|error| failure::system("Cannot pass on the options", &error))?;
        let mut command = self.python();
        command.args(["-m", "text_gen", name]).stdin(input).env("TEXT_GEN_LAUNCHER_VERSION", VERSION);
        // Otherwise importing NumPy starts a thread for each core, and they compete with the kernels' own.
        command.env("OPENBLAS_NUM_THREADS", "1");
        os::die_with_parent(&mut command);
        Ok(command)
    }

    pub fn spawn(&mut self, role: Role, mut command: Command) -> Result<(), Failure> {
        let child = command
            .spawn()
            .map_err(|error| failure::system(&format!("Cannot run {}", self.python.display()), &error))?;
        let pid = child.id().expect("a child has an id until it is waited for");
        self.log.write("launcher", &Record::new(Level::DEBUG, format!("Started the {role} process, pid {pid}")));
        self.running.insert(role, pid);
        let inbox = Inbox { log: self.log.clone(), events: self.sender.clone(), progressed: self.progressed.clone() };
        tokio::spawn(watch(child, pid, role, inbox));
        Ok(())
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> (Role, ChildEvent) {
        let (role, event) = self.receiver.recv().await.expect("a sender is kept beside the receiver");
        if let ChildEvent::Exited(_) = event {
            self.running.remove(&role);
        }
        (role, event)
    }

    pub fn is_paused(&self, which: impl Fn(Role) -> bool) -> bool {
        self.running.iter().any(|(role, pid)| which(*role) && os::is_paused(*pid))
    }

    /// A child that was sent a signal to stop a while ago, with that signal. To be called now and then.
    pub fn signalled(&mut self) -> Option<(Role, i32)> {
        let (earlier, looked) = &self.signalled;
        if looked.elapsed() < SIGNAL_LAG {
            return None;
        }
        let pending = |(&role, &pid): (&Role, &u32)| Some((pid, (role, os::pending_stop_signal(pid)?)));
        let told: HashMap<_, _> = self.running.iter().filter_map(pending).collect();
        let all = earlier.iter().filter_map(|pid| told.get(pid).copied());
        // If the router is among them the server drains, and needs the shards for that.
        let first = all.min_by_key(|(role, _)| *role != Role::Router);
        self.signalled = (told.into_keys().collect(), Instant::now());
        first
    }

    /// Whether the group has reported progress since the last call.
    pub fn take_progress(&self, group: u32) -> bool {
        self.progressed.lock().expect("nothing panics under this lock").remove(&group)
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

/// Unlike a pipe, a file takes any amount before its reader runs.
fn in_memory(content: &[u8]) -> io::Result<File> {
    let file = File::from(os::shared_memory()?);
    file.write_all_at(content, 0)?;
    Ok(file)
}
