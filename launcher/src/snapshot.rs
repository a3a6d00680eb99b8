//! The model's files as the first start found them. A restart on others would change answers in mid-stream.

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use text_gen_control::Failure;

/// How the names of the files that shards read end.
const ENDINGS: [&str; 6] = [".safetensors", ".bin", ".index.json", "/config.json", "/generation_config.json", ".py"];

pub struct Snapshot {
    /// With links followed, so that a link that is moved to a newer model changes nothing.
    pub folder: PathBuf,
    files: Vec<(PathBuf, Option<Stamp>)>,
}

type Stamp = (u64, Option<SystemTime>);

impl Snapshot {
    pub fn take(folder: &Path) -> Self {
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
        let paths = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let read = paths.filter(|path| ENDINGS.iter().any(|ending| path.to_string_lossy().ends_with(ending)));
        Self { files: read.map(|path| (path.clone(), stamp(&path))).collect(), folder }
    }

    pub fn check(&self) -> Result<(), Failure> {
        let Some((path, _)) = self.files.iter().find(|(path, before)| stamp(path) != *before) else { return Ok(()) };
        let change = if path.exists() { "changed" } else { "gone" };
        Err(Failure {
            what: "The shards cannot be started again".into(),
            why: format!(
                "{} has {change} since the first start, and open requests need the same model",
                path.display()
            ),
            remedy: "Start the server again to serve the files that are there now".into(),
        })
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    fs::metadata(path).ok().map(|metadata| (metadata.len(), metadata.modified().ok()))
}
