//! Starts the shards that together hold one copy of the model.

use std::{os::fd::AsRawFd, path::Path};

use text_gen_control::{Failure, Group};

use crate::{
    children::{Children, Role},
    fault,
    flags::Shards,
    os,
};

/// One life of a group, from its start until every rank listens.
pub struct Loading {
    group: Group,
    waiting_for: u32,
}

impl Loading {
    pub fn start(
        children: &mut Children,
        shards: &Shards,
        model: &Path,
        run_directory: &Path,
        (id, generation): (u32, u32),
    ) -> Result<Self, Failure> {
        let memory = (shards.count > 1).then(os::shared_memory).transpose();
        let memory = memory.map_err(|error| fault::system("Cannot make the shards' shared memory", &error))?;
        let mut addresses = Vec::new();
        for rank in 0..shards.count {
            let socket = run_directory.join(format!("shard-{id}-{generation}-{rank}"));
            let mut command = children.subcommand("serve");
            command.arg(model).arg("--socket").arg(&socket).args(["--device", &shards.device]);
            command.args(["--rank", &rank.to_string(), "--world-size", &shards.count.to_string()]);
            if let Some(dtype) = &shards.dtype {
                command.args(["--dtype", dtype]);
            }
            command.args(shards.trust_remote_code.then_some("--trust-remote-code"));
            if let Some(fd) = memory.as_ref().map(AsRawFd::as_raw_fd) {
                command.args(["--shared-memory-fd", &fd.to_string()]);
                os::inherit(&mut command, vec![fd]);
            }
            // Otherwise importing NumPy starts a thread for each core, and they compete with the kernels' own.
            command.env("OPENBLAS_NUM_THREADS", "1");
            children.spawn(Role::Shard { rank }, command)?;
            addresses.push(format!("unix://{}", socket.display()));
        }
        Ok(Self { group: Group { id, generation, addresses }, waiting_for: shards.count })
    }

    /// Notes that a rank listens. After the last one, returns the group for the router.
    pub fn rank_listens(&mut self) -> Option<Group> {
        self.waiting_for = self.waiting_for.checked_sub(1)?;
        (self.waiting_for == 0).then(|| self.group.clone())
    }
}
