//! The private folder that holds one launch's sockets, and the model's files that had to be rewritten.

use std::{
    env,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Seek},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink},
    path::{self, Path, PathBuf},
};

use tempfile::TempDir;
use text_gen_control::Failure;

use crate::os;

/// A socket's path may have 107 bytes. This leaves 27 for its own name.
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

/// What the folder held when the model was ready. A cleaner of temporary files may remove any of it.
pub struct Contents<'a> {
    pub path: &'a Path,
    /// Each folder comes before what is in it.
    entries: Vec<(PathBuf, Entry)>,
}

enum Entry {
    Folder,
    Link(PathBuf),
    /// An open file keeps its content when its name is removed.
    File(File),
}

impl<'a> Contents<'a> {
    /// What cannot be read is left out. The shards could not read it either.
    pub fn of(path: &'a Path) -> Self {
        let (mut entries, mut folders) = (Vec::new(), vec![path.to_owned()]);
        while let Some(folder) = folders.pop() {
            for found in fs::read_dir(folder).into_iter().flatten().flatten() {
                let path = found.path();
                let entry = found.file_type().and_then(|kind| match kind {
                    _ if kind.is_dir() => Ok(Entry::Folder),
                    _ if kind.is_symlink() => path.read_link().map(Entry::Link),
                    _ => File::open(&path).map(Entry::File),
                });
                folders.extend(matches!(entry, Ok(Entry::Folder)).then(|| path.clone()));
                entries.extend(entry.map(|entry| (path, entry)));
            }
        }
        Self { path, entries }
    }

    /// Puts back what is missing.
    pub fn restore(&self) -> Result<(), Failure> {
        self.put_back().map_err(|error| Failure {
            what: "The shards cannot be started again".into(),
            why: format!("{} was cleaned, and cannot be restored: {error}", self.path.display()),
            remedy: "Start the server again, with --shard-uds-path in a folder that nothing cleans".into(),
        })
    }

    fn put_back(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.path)?;
        // Its name is no secret, so once it is gone another user can take it.
        let folder = self.path.symlink_metadata()?;
        if !folder.is_dir() || folder.uid() != os::user() {
            return Err(io::Error::other("something else has taken its place"));
        }
        for (path, entry) in self.entries.iter().filter(|(path, _)| path.symlink_metadata().is_err()) {
            match entry {
                Entry::Folder => fs::create_dir(path)?,
                Entry::Link(target) => symlink(target, path)?,
                Entry::File(file) => {
                    let mut content: &File = file;
                    content.rewind()?;
                    io::copy(&mut content, &mut File::create_new(path)?)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cleaned_folder_is_restored_unless_a_link_has_taken_its_place() {
        let temporary = tempfile::tempdir().unwrap();
        let run = temporary.path().join("parent/run");
        fs::create_dir_all(run.join("model")).unwrap();
        fs::write(run.join("file"), "content").unwrap();
        symlink(run.join("file"), run.join("model/link")).unwrap();
        let contents = Contents::of(&run);
        for _ in 0..2 {
            fs::remove_dir_all(temporary.path().join("parent")).unwrap();
            contents.restore().unwrap();
            assert_eq!(fs::read_to_string(run.join("model/link")).unwrap(), "content");
            assert_eq!(run.metadata().unwrap().mode() & 0o777, 0o700);
        }
        fs::remove_dir_all(&run).unwrap();
        symlink(temporary.path(), &run).unwrap();
        assert!(contents.restore().unwrap_err().why.ends_with("something else has taken its place"));
    }
}
