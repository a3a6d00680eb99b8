//! The model's files as the first start found them. A restart on others would change answers in mid-stream.
//!
//! A file's stamp shows at once that nobody has touched it. If somebody has, a hash of its content decides. Hashing
//! weights takes as long as loading them, so it is done on another thread.

use std::{
    fs::{self, File},
    hash::{BuildHasher, Hasher, RandomState},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    task::Poll,
    thread::{self, JoinHandle},
};

use text_gen_control::Failure;

use crate::os;

/// How the names of the files that shards read end.
const ENDINGS: [&str; 8] = [
    ".safetensors",
    ".gguf",
    ".bin",
    ".index.json",
    "/config.json",
    "/generation_config.json",
    "/adapter_config.json",
    ".py",
];
/// Files that would change the model merely by being there.
const DECISIVE: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "generation_config.json", "adapter_config.json"];
const PIECE_BYTES: u64 = 1 << 20;

pub struct Snapshot {
    /// With links followed, so that a link that is moved to a newer model changes nothing.
    pub folder: PathBuf,
    files: Vec<WatchedFile>,
    key: RandomState,
    comparing: Option<JoinHandle<Result<Vec<WatchedFile>, Failure>>>,
}

#[derive(Clone)]
struct WatchedFile {
    path: PathBuf,
    /// Unset if it was not there.
    stamp: Option<Stamp>,
    /// Of the first content. It is `None` if the file was touched before it had been read.
    hash: Arc<OnceLock<Option<u64>>>,
}

impl WatchedFile {
    fn first_hash(&self, key: &RandomState) -> Option<u64> {
        *self.hash.get_or_init(|| hash(&self.path, self.stamp, key))
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    bytes: u64,
    inode: u64,
    modified: (i64, i64),
    /// No program can set this one back.
    changed: (i64, i64),
}

impl Snapshot {
    pub fn take(folder: &Path) -> Self {
        // The shards get the path in JSON, which holds only UTF-8.
        let folder = folder.canonicalize().ok().filter(|real| real.to_str().is_some()).unwrap_or(folder.to_owned());
        let paths = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let read = paths.filter(|path| ENDINGS.iter().any(|ending| path.to_string_lossy().ends_with(ending)));
        let absent = DECISIVE.iter().map(|name| folder.join(name)).filter(|path| path.symlink_metadata().is_err());
        let mut files: Vec<_> =
            read.chain(absent).map(|path| WatchedFile { stamp: stamp(&path), path, hash: Arc::default() }).collect();
        // The small ones are the likeliest to be touched.
        files.sort_by_key(|file| file.stamp.map(|stamp| stamp.bytes));
        let snapshot = Self { folder, files, key: RandomState::new(), comparing: None };
        // Without a thread there are no hashes, and a file that is touched counts as changed.
        snapshot.in_background(|files, key| {
            os::lower_thread_priority();
            for file in files {
                file.first_hash(key);
            }
        });
        snapshot
    }

    /// Fails if the files are not the first ones.
    pub fn check(&mut self) -> Result<Poll<()>, Failure> {
        if let Some(comparing) = self.comparing.take_if(|comparing| comparing.is_finished()) {
            self.files = comparing.join().expect("hashing does not panic")?;
        }
        let Some(touched) = self.files.iter().find(|file| stamp(&file.path) != file.stamp) else {
            return Ok(Poll::Ready(()));
        };
        if self.comparing.is_none() {
            let thread = self.in_background(|files, key| files.into_iter().map(|file| compare(file, key)).collect());
            self.comparing = Some(thread.ok_or_else(|| differs(touched))?);
        }
        Ok(Poll::Pending)
    }

    fn in_background<T: Send + 'static>(&self, work: fn(Vec<WatchedFile>, &RandomState) -> T) -> Option<JoinHandle<T>> {
        let (files, key) = (self.files.clone(), self.key.clone());
        thread::Builder::new().name("hashing".to_owned()).spawn(move || work(files, &key)).ok()
    }
}

/// Gives a file whose content is the same its new stamp.
fn compare(file: WatchedFile, key: &RandomState) -> Result<WatchedFile, Failure> {
    let now = stamp(&file.path);
    let is_same =
        now == file.stamp || file.first_hash(key).is_some_and(|first| hash(&file.path, now, key) == Some(first));
    if is_same { Ok(WatchedFile { stamp: now, ..file }) } else { Err(differs(&file)) }
}

fn differs(file: &WatchedFile) -> Failure {
    let change = match file.stamp {
        None => "been added",
        Some(_) if file.path.exists() => "changed",
        Some(_) => "gone",
    };
    Failure {
        what: "The shards cannot be started again".into(),
        why: format!(
            "{} has {change} since the first start, and open requests need the same model",
            file.path.display()
        ),
        remedy: "Start the server again to serve the files that are there now".into(),
    }
}

/// Of the file with that stamp. There is none if the file has another by the time that it has been read.
fn hash(path: &Path, expected: Option<Stamp>, key: &RandomState) -> Option<u64> {
    let (file, mut hasher, mut piece) = (File::open(path).ok()?, key.build_hasher(), Vec::new());
    while (&file).take(PIECE_BYTES).read_to_end(&mut piece).ok()? > 0 {
        hasher.write(&piece);
        piece.clear();
    }
    (stamp(path) == expected).then(|| hasher.finish())
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::metadata(path).ok()?;
    Some(Stamp {
        bytes: file.len(),
        inode: file.ino(),
        modified: (file.mtime(), file.mtime_nsec()),
        changed: (file.ctime(), file.ctime_nsec()),
    })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    /// What a restart says after `change` has been given the path of the weights.
    fn after(change: impl Fn(&Path)) -> Result<(), String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        fs::write(&path, weights(0)).unwrap();
        set_time(&path, 1);
        let mut snapshot = Snapshot::take(folder.path());
        snapshot.files.last().unwrap().hash.wait();
        // File times are coarse, so the change may have to be made again before it shows.
        let first = stamp(&path);
        while stamp(&path) == first {
            change(&path);
        }
        while snapshot.check().map_err(|failure| failure.why)?.is_pending() {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn weights(last: u8) -> Vec<u8> {
        [vec![7; PIECE_BYTES as usize], vec![last]].concat()
    }

    fn set_time(path: &Path, seconds: u64) {
        File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
    }

    #[test]
    fn a_file_that_is_touched_or_copied_again_is_the_same() {
        assert_eq!(after(|path| set_time(path, 2)), Ok(()));
        let copy_again = |path: &Path| {
            fs::copy(path, path.with_extension("part")).unwrap();
            fs::rename(path.with_extension("part"), path).unwrap();
        };
        assert_eq!(after(copy_again), Ok(()));
    }

    #[test]
    fn other_content_is_noticed_even_with_the_same_size_and_time() {
        let overwrite = |path: &Path| {
            fs::write(path, weights(1)).unwrap();
            set_time(path, 1);
        };
        let add = |path: &Path| {
            fs::write(path.with_file_name("generation_config.json"), "{}").unwrap();
            set_time(path, 2);
        };
        assert!(after(overwrite).unwrap_err().contains("model.safetensors has changed"));
        assert!(after(add).unwrap_err().contains("generation_config.json has been added"));
        assert!(after(|path| fs::remove_file(path).unwrap()).unwrap_err().contains("model.safetensors has gone"));
    }
}
