//! One incarnation of a group: the processes that together hold one copy of the model.

use std::time::{Duration, Instant};

use tempfile::TempDir;
use text_gen_control::{Failure, Group, Identity, Tls};

use crate::{
    children::Children,
    output::Endpoint,
    role::{Role, of_replica},
};

pub const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// How long a shard may stay paused. A profiler's pauses are far shorter.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// What a group's earlier incarnations mean for the next.
#[derive(Default)]
pub struct History {
    /// Until then a failure is the user's to mend, and another try would only delay the message.
    pub has_served: bool,
    /// Those on which the shards have failed to start since they last served. Ray would pick them again.
    pub failed_hosts: Vec<String>,
    /// A shard could not capture a CUDA graph, so no later one tries.
    pub capture_failed: bool,
}

pub struct Incarnation {
    group: Group,
    /// The ranks that do not listen yet.
    loading: Vec<u32>,
    without_progress: Duration,
    /// By rank.
    paused_for: Vec<Duration>,
    last_watched: Instant,
    /// Holds the sockets of shards on this machine, and goes with the incarnation.
    _folder: Option<TempDir>,
}

impl Incarnation {
    pub fn new(id: u32, ranks: u32, router: Option<Identity>, folder: Option<TempDir>) -> Self {
        let unknown = vec![String::new(); ranks as usize];
        let tls = router.map(|router| Box::new(Tls { router, shard_certificates: unknown.clone() }));
        Self {
            group: Group { id, addresses: unknown, tls },
            loading: (0..ranks).collect(),
            without_progress: Duration::ZERO,
            paused_for: vec![Duration::ZERO; ranks as usize],
            last_watched: Instant::now(),
            _folder: folder,
        }
    }

    /// Notes that a rank listens. After the last one, returns the group for the router.
    pub fn on_listening(&mut self, rank: u32, endpoint: Endpoint) -> Option<Group> {
        self.loading.remove(self.loading.iter().position(|other| *other == rank)?);
        self.group.addresses[rank as usize] = endpoint.address;
        if let Some(tls) = &mut self.group.tls {
            tls.shard_certificates[rank as usize] = endpoint.certificate;
        }
        self.note_progress();
        self.loading.is_empty().then(|| self.group.clone())
    }

    pub fn note_progress(&mut self) {
        self.without_progress = Duration::ZERO;
    }

    /// To be called now and then. Fails once a rank is paused, or none has made progress, for too long.
    ///
    /// Shards that serve report no progress, and so get no `timeout`.
    pub fn watch(&mut self, children: &Children, timeout: Option<Duration>) -> Result<(), Failure> {
        // A longer gap means that the launcher was frozen too, as by `docker pause`, which is no fault of the shards.
        let passed = self.last_watched.elapsed().min(2 * WATCH_INTERVAL);
        if passed < WATCH_INTERVAL {
            return Ok(());
        }
        self.last_watched = Instant::now();
        for rank in 0..self.paused_for.len() as u32 {
            let paused_for = &mut self.paused_for[rank as usize];
            let is_paused = children.is_paused(|role| role == Role::Shard { group: self.group.id, rank });
            *paused_for = if is_paused { *paused_for + passed } else { Duration::ZERO };
            if *paused_for > LONGEST_PAUSE {
                let stage = if timeout.is_some() { self.stage_of(rank) } else { "while serving" };
                return Err(Failure {
                    what: format!("Shard {rank}{} is stuck {stage}", of_replica(self.group.id)),
                    why: format!("a signal such as SIGSTOP has kept it paused for {} s", LONGEST_PAUSE.as_secs()),
                    remedy: "Find what paused it".into(),
                });
            }
        }
        let Some(timeout) = timeout else { return Ok(()) };
        self.without_progress += passed;
        if children.take_progress(self.group.id) {
            self.note_progress();
        }
        if self.without_progress <= timeout {
            return Ok(());
        }
        let replica = of_replica(self.group.id);
        Err(Failure {
            what: match self.loading.first() {
                Some(&rank) => format!("Shard {rank}{replica} is stuck {}", self.stage_of(rank)),
                None => format!("The shards{replica} are stuck warming up"),
            },
            why: format!("there has been no progress for {} s", timeout.as_secs()),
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
