//! Where shards run. Only starting them differs: from then on, every life reports the same events.

use std::{cell::RefCell, os::fd::AsRawFd, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;
use text_gen_control::{Failure, Identity};

use crate::{
    children::Children,
    failure,
    flags::Config,
    life::{Life, Past},
    os,
    output::Location,
    role::Role,
    run_directory::Contents,
    snapshot::Snapshot,
};

pub enum Site<'a> {
    Here { snapshot: RefCell<Snapshot>, run_directory: Contents<'a> },
    Cluster { terms: Value, router: Identity },
}

impl<'a> Site<'a> {
    pub fn new(location: Location, run_directory: &'a Path) -> Self {
        match location {
            Location::Folder(folder) => {
                Self::Here { snapshot: Snapshot::take(&folder).into(), run_directory: Contents::of(run_directory) }
            }
            Location::Cluster(terms) => Self::Cluster { terms, router: Identity::generate() },
        }
    }

    /// `None` while files are being compared with the first ones. It is then to be called again.
    pub fn start(
        &self,
        children: &mut Children,
        config: &Config,
        id: u32,
        past: &Past,
    ) -> Result<Option<Life>, Failure> {
        match self {
            Self::Here { snapshot, run_directory } => {
                run_directory.restore()?;
                let mut snapshot = snapshot.borrow_mut();
                if snapshot.check()?.is_pending() {
                    return Ok(None);
                }
                let sockets = start_here(children, config, &snapshot.folder, run_directory.path, id)?;
                Ok(Some(Life::new(id, config.shards.count, None, Some(sockets))))
            }
            Self::Cluster { terms, router } => {
                let life = json!({
                    "terms": terms,
                    "router_certificate": router.certificate,
                    "is_restart": past.has_served,
                    "failed_hosts": past.failed_hosts,
                });
                let command = children.subcommand("cluster", config.options(json!({"life": life})))?;
                children.spawn(Role::Placement { group: id }, command)?;
                Ok(Some(Life::new(id, config.shards.count, Some(router.clone()), None)))
            }
        }
    }
}

/// Returns the folder of the sockets.
fn start_here(
    children: &mut Children,
    config: &Config,
    model: &Path,
    run_directory: &Path,
    id: u32,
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
        });
        let mut command = children.subcommand("serve", config.options(own))?;
        // On the command line, the rank tells shards apart in a list of processes.
        command.args(["--rank", &rank.to_string()]).envs(shards.share_of(id));
        os::inherit(&mut command, Vec::from_iter(fd));
        children.spawn(Role::Shard { group: id, rank }, command)?;
    }
    Ok(folder)
}
