//! The private folder that holds one launch's sockets.

use std::{
    env,
    fs::Permissions,
    io,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
};

use tempfile::TempDir;
use text_gen_control::Failure;

/// A socket's path may have 107 bytes on Linux and 103 on macOS. This leaves 23 for its own name.
const LONGEST_PATH: usize = 80;

/// Makes a folder that only this user can enter. It is removed when dropped.
pub fn create(prefix: Option<&Path>) -> Result<TempDir, Failure> {
    let result = match prefix {
        Some(prefix) => create_at(prefix).map_err(|error| format!("{}: {error}", prefix.display())),
        // TMPDIR may be too deep for sockets, and a container's root may be read-only.
        None => create_at(&env::temp_dir().join("text-gen"))
            .or_else(|error| {
                let elsewhere = ["/tmp/text-gen", "/dev/shm/text-gen"];
                elsewhere.iter().find_map(|prefix| create_at(Path::new(prefix)).ok()).ok_or(error)
            })
            .map_err(|error| error.to_string()),
    };
    result.map_err(|why| Failure {
        what: "Cannot make a folder for the shards' sockets".into(),
        why,
        remedy: "Set --shard-uds-path to a short path in a writable folder, such as /tmp/text-gen".into(),
    })
}

fn create_at(prefix: &Path) -> io::Result<TempDir> {
    let mut name = path::absolute(prefix)?.into_os_string();
    name.push("-");
    let name = PathBuf::from(name);
    let folder = tempfile::Builder::new()
        .prefix(name.file_name().unwrap_or_default())
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(name.parent().unwrap_or(Path::new("/")))?;
    match folder.path().to_str() {
        Some(path) if path.len() <= LONGEST_PATH => Ok(folder),
        Some(_) => Err(io::Error::other(format!("the path is too long for a socket (over {LONGEST_PATH} bytes)"))),
        None => Err(io::Error::other("the path is not valid UTF-8")),
    }
}
