//! One life of a group: the processes that together hold one copy of the model.

use std::{
    os::fd::AsRawFd,
    path::Path,
    time::{Duration, Instant},
};

use tempfile::TempDir;
use text_gen_control::{Failure, Group, Otlp};

use crate::{
    children::{Children, Role, of_replica},
    fault,
    flags::Shards,
    os,
};

pub const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// How long a shard may stay paused. A profiler's pauses are far shorter.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Life {
    group: Group,
    /// The ranks that do not listen yet.
    loading: Vec<u32>,
    last_progress: Instant,
    /// When each rank was last seen not to be paused.
    last_running: Vec<Instant>,
    last_watched: Instant,
    /// Holds the sockets, and goes with the life.
    _folder: TempDir,
}

impl Life {
    pub fn start(
        children: &mut Children,
        shards: &Shards,
        model: &Path,
        run_directory: &Path,
        id: u32,
    ) -> Result<Self, Failure> {
        let memory = (shards.count > 1).then(os::shared_memory).transpose();
        let memory = memory.map_err(|error| fault::system("Cannot make the shards' shared memory", &error))?;
        let folder = tempfile::Builder::new().prefix("").tempdir_in(run_directory);
        let folder = folder.map_err(|error| fault::system("Cannot make a folder for the shards' sockets", &error))?;
        let mut addresses = Vec::new();
        for rank in 0..shards.count {
            let socket = folder.path().join(format!("shard-{rank}"));
            let mut command = children.subcommand("serve");
            command.arg(model).arg("--socket").arg(&socket).args(["--device", &shards.device]);
            command.args(["--rank", &rank.to_string(), "--world-size", &shards.count.to_string()]);
            if let Some(dtype) = &shards.dtype {
                command.args(["--dtype", dtype]);
            }
            command.args(shards.quantize.map(|format| format!("--quantize={format}")));
            command.args(shards.gpu.arguments()).envs(shards.share_of(id));
            command.args(shards.trust_remote_code.then_some("--trust-remote-code"));
            if let Some(Otlp { endpoint, service_name }) = &shards.otlp {
                command.args([format!("--otlp-endpoint={endpoint}"), format!("--otlp-service-name={service_name}")]);
            }
            if let Some(fd) = memory.as_ref().map(AsRawFd::as_raw_fd) {
                command.args(["--shared-memory-fd", &fd.to_string()]);
                os::inherit(&mut command, vec![fd]);
            }
            children.spawn(Role::Shard { group: id, rank }, command)?;
            addresses.push(format!("unix://{}", socket.display()));
        }
        let now = Instant::now();
        Ok(Self {
            group: Group { id, addresses },
            loading: (0..shards.count).collect(),
            last_progress: now,
            last_running: vec![now; shards.count as usize],
            last_watched: now,
            _folder: folder,
        })
    }

    /// Notes that a rank listens. After the last one, returns the group for the router.
    pub fn rank_listens(&mut self, rank: u32) -> Option<Group> {
        self.loading.remove(self.loading.iter().position(|other| *other == rank)?);
        self.last_progress = Instant::now();
        self.loading.is_empty().then(|| self.group.clone())
    }

    /// To be called now and then. Fails once a rank is paused, or none has made progress, for too long.
    ///
    /// Shards that serve report no progress, and so get no `patience`.
    pub fn watch(&mut self, children: &Children, patience: Option<Duration>) -> Result<(), Failure> {
        if self.last_watched.elapsed() < WATCH_INTERVAL {
            return Ok(());
        }
        self.last_watched = Instant::now();
        for rank in 0..self.last_running.len() as u32 {
            let last_running = &mut self.last_running[rank as usize];
            if !children.is_paused(Role::Shard { group: self.group.id, rank }) {
                *last_running = Instant::now();
            } else if last_running.elapsed() > LONGEST_PAUSE {
                let stage = if patience.is_some() { self.stage_of(rank) } else { "while serving" };
                return Err(Failure {
                    what: format!("Shard {rank}{} is stuck {stage}", of_replica(self.group.id)),
                    why: format!("a signal such as SIGSTOP has kept it paused for {} s", LONGEST_PAUSE.as_secs()),
                    remedy: "Find what paused it".into(),
                });
            }
        }
        let Some(patience) = patience else { return Ok(()) };
        if children.take_progress() {
            self.last_progress = Instant::now();
        }
        if self.last_progress.elapsed() <= patience {
            return Ok(());
        }
        Err(Failure {
            what: match self.loading.first() {
                Some(&rank) => format!("Shard {rank} is stuck {}", self.stage_of(rank)),
                None => "The shards are stuck warming up".into(),
            },
            why: format!("there has been no progress for {} s", patience.as_secs()),
            remedy: "Check the disk that holds the model. If it is only slow, raise --startup-timeout".into(),
        })
    }

    fn stage_of(&self, rank: u32) -> &'static str {
        if self.loading.contains(&rank) {
            "loading the weights"
        } else if self.loading.is_empty() {
            "warming up"
        } else {
            "waiting for the other shards"
        }
    }
}
