//! Where shards run. Only starting them differs: from then on, every incarnation reports the same events.

use std::{cell::RefCell, os::fd::AsRawFd, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;
use text_gen_control::{Failure, Identity};

use crate::{
    children::Children,
    failure,
    flags::Config,
    incarnation::{History, Incarnation},
    os,
    output::{Location, Settled},
    role::Role,
    run_directory::Contents,
    snapshot::Snapshot,
};

pub enum Executor<'a> {
    Local { snapshot: RefCell<Snapshot>, settled: Settled, run_directory: Contents<'a> },
    Ray { manifest: Value, settled: Settled, router: Identity },
}

impl<'a> Executor<'a> {
    pub fn new(location: Location, settled: Settled, run_directory: &'a Path) -> Self {
        match location {
            Location::Folder(folder) => Self::Local {
                snapshot: Snapshot::take(&folder).into(),
                settled,
                run_directory: Contents::of(run_directory),
            },
            Location::Cluster(manifest) => Self::Ray { manifest, settled, router: Identity::generate() },
        }
    }

    /// `None` while files are being compared with the first ones. It is then to be called again.
    pub fn start(
        &self,
        children: &mut Children,
        config: &Config,
        id: u32,
        history: &History,
    ) -> Result<Option<Incarnation>, Failure> {
        match self {
            Self::Local { snapshot, settled, run_directory } => {
                run_directory.restore()?;
                let mut snapshot = snapshot.borrow_mut();
                if snapshot.check()?.is_pending() {
                    return Ok(None);
                }
                let sockets =
                    start_local(children, config, &snapshot.folder, settled, run_directory.path, id, history)?;
                Ok(Some(Incarnation::new(id, config.shards.count, None, Some(sockets))))
            }
            Self::Ray { manifest, settled, router } => {
                let incarnation = json!({
                    "manifest": manifest,
                    "router_certificate": router.certificate,
                    "is_restart": history.has_served,
                    "failed_hosts": history.failed_hosts,
                });
                let own = json!({"incarnation": incarnation, "capture_failed": history.capture_failed});
                let command = children.subcommand("cluster", config.options(settled.and(own)))?;
                children.spawn(Role::Placement { group: id }, command)?;
                Ok(Some(Incarnation::new(id, config.shards.count, Some(router.clone()), None)))
            }
        }
    }
}

/// Returns the folder of the sockets.
fn start_local(
    children: &mut Children,
    config: &Config,
    model: &Path,
    settled: &Settled,
    run_directory: &Path,
    id: u32,
    history: &History,
) -> Result<TempDir, Failure> {
    let shards = &config.shards;
    let memory = (shards.count > 1).then(os::shared_memory).transpose();
    let memory = memory.map_err(|error| failure::system("Cannot make the shards' shared memory", &error))?;
    let folder = tempfile::Builder::new().prefix("").tempdir_in(run_directory);
    let folder = folder.map_err(|error| failure::system("Cannot make a folder for the shards' sockets", &error))?;
    let fd = memory.as_ref().map(AsRawFd::as_raw_fd);
    for rank in 0..shards.count {
        let own = json!({
            "folder": model,
            "socket": folder.path().join(format!("shard-{rank}")),
            "rendezvous_file": folder.path().join("rendezvous"),
            "shared_memory_fd": fd,
            "capture_failed": history.capture_failed,
        });
        let mut command = children.subcommand("serve", config.options(settled.and(own)))?;
        // On the command line, the rank tells shards apart in a list of processes.
        command.args(["--rank", &rank.to_string()]).envs(shards.share_of(id));
        os::inherit(&mut command, Vec::from_iter(fd));
        children.spawn(Role::Shard { group: id, rank }, command)?;
    }
    Ok(folder)
}
