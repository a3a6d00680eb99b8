//! The names that a request can choose among: the model's own, and those of its LoRA adapters.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use text_gen_control::{self as control, Http, Model, parsers::adapter_name};
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use super::Error;
use crate::{
    metrics::METRICS,
    shards::{Adapter, CallError, Calls, files_are_late},
};

/// What TGI's clients and `huggingface_hub` send for `model` when their user has named none.
const PLACEHOLDERS: [&str; 4] = ["tgi", "dummy", "-", ""];
const MAX_ADAPTERS: usize = 10_000;
/// Of a name that an error repeats.
const SHOWN_LETTERS: usize = 100;

/// On a file system that hangs, each holds a thread for good, and prompts are tokenized on the same threads.
static FOLDER_READS: Semaphore = Semaphore::const_new(8);

pub struct Adapters {
    /// What clients call the model. There is at least one, and replies carry the first.
    pub model_names: Vec<String>,
    model_id: String,
    default: Option<Arc<Adapter>>,
    named: Mutex<BTreeMap<String, Arc<Adapter>>>,
    /// Whether `model` has to be a known name. It stays so after the last adapter is unloaded, or the requests for that
    /// one would get the base model's answers.
    checks_names: bool,
    directory: Option<PathBuf>,
    next_id: AtomicU64,
    calls: Calls,
}

/// What answers a request.
pub struct Choice {
    pub adapter: Option<Arc<Adapter>>,
    /// For the reply.
    pub name: Arc<str>,
}

impl Adapters {
    pub fn new(model: &Model, http: &Http, calls: Calls) -> Self {
        let next_id = AtomicU64::new(0);
        let known =
            |files: &control::Adapter| Arc::new(Adapter { id: next_id.fetch_add(1, Relaxed), files: files.clone() });
        let default = model.default_adapter.as_ref().map(known);
        let named: BTreeMap<_, _> = model.adapters.iter().map(|files| (files.name.clone(), known(files))).collect();
        METRICS.adapters.set(named.len() as i64);
        let served = &http.served_model_names;
        Self {
            model_names: if served.is_empty() { vec![model.id.clone()] } else { served.clone() },
            model_id: model.id.clone(),
            checks_names: !named.is_empty() || http.lora_directory.is_some(),
            directory: http.lora_directory.clone(),
            default,
            named: Mutex::new(named),
            next_id,
            calls,
        }
    }

    /// In the order in which they were listed or loaded.
    pub fn named(&self) -> Vec<Arc<Adapter>> {
        let mut all = Vec::from_iter(self.lock().values().cloned());
        all.sort_by_key(|adapter| adapter.id);
        all
    }

    /// For a new replica, which loads the first of them.
    pub fn to_preload(&self) -> Vec<Arc<Adapter>> {
        self.default.iter().cloned().chain(self.named()).collect()
    }

    pub(super) fn choose(&self, model: Option<&str>, adapter_id: Option<&str>) -> Result<Choice, Error> {
        let find = |name: &str| self.lock().get(name).cloned();
        let by_model = model.and_then(find);
        if let Some(name) = model.filter(|name| self.checks_names && by_model.is_none() && !self.means_model(name)) {
            return Err(Error::UnknownModel(shown(name)));
        }
        let by_id = adapter_id.and_then(find);
        if let Some(name) = adapter_id {
            let is_default = self.default.as_ref().is_some_and(|it| it.files.name == name || self.is_model(name));
            if by_id.is_none() && !is_default {
                let hint = if self.checks_names { "GET /v1/models lists them" } else { "--lora-adapters adds some" };
                let problem = format!("is {:?}, and the server has no such adapter. {hint}", shown(name));
                return Err(Error::invalid("adapter_id", problem));
            }
            if by_model.is_some() && model != adapter_id {
                return Err(Error::invalid("adapter_id", "names another adapter than `model`. Leave one out"));
            }
        }
        Ok(match by_id.or(by_model) {
            Some(adapter) => Choice { name: adapter.files.name.as_str().into(), adapter: Some(adapter) },
            None => Choice { name: self.model_names[0].as_str().into(), adapter: self.default.clone() },
        })
    }

    /// Whether clients may load and unload adapters.
    pub fn are_changeable(&self) -> bool {
        self.directory.is_some()
    }

    /// Checks the adapter in a folder and makes it known. Each replica loads it for its first request.
    ///
    /// Requests that are open finish with the adapter that they began with.
    pub(super) async fn load(&self, name: &str, path: &str, may_replace: bool) -> Result<(), Error> {
        let name = adapter_name(name).map_err(|rule| Error::invalid("lora_name", rule))?;
        self.check_is_free(&self.lock(), &name, may_replace)?;
        let limit = self.calls.timeout;
        let Ok(checked) = timeout(limit, self.check(path)).await else {
            return Err(Error::Generation(format!("the adapter cannot be checked: {}", files_are_late(limit))));
        };
        let (source, fingerprint) = checked?;
        let mut named = self.lock();
        self.check_is_free(&named, &name, may_replace)?;
        tracing::info!(name, source, "Added an adapter");
        let files = control::Adapter { name: name.clone(), source, fingerprint };
        named.insert(name, Arc::new(Adapter { id: self.next_id.fetch_add(1, Relaxed), files }));
        METRICS.adapters.set(named.len() as i64);
        Ok(())
    }

    /// The real path of an adapter's folder, and its fingerprint.
    async fn check(&self, path: &str) -> Result<(String, String), Error> {
        let (directory, given, turn) = (self.directory.clone(), path.to_owned(), FOLDER_READS.acquire().await);
        let find = move || {
            let _turn = turn;
            folder_inside(&directory?, &given).ok()
        };
        // One answer for all, so that a client learns nothing about the rest of the disk.
        let outside = "must be a folder inside --lora-directory, with no link in it that leads out of there";
        let source = spawn_blocking(find).await.ok().flatten().ok_or_else(|| Error::invalid("lora_path", outside))?;
        let fingerprint = self.calls.check_adapter(&source).await.map_err(|error| match error {
            CallError::Refused(why) => {
                Error::invalid("lora_path", format!("cannot be used: {}", why.replace(&source, path)))
            }
            CallError::Failed(why) => Error::Generation(why),
        })?;
        Ok((source, fingerprint))
    }

    /// Open requests finish with it. Its slots are taken over once they are needed.
    pub fn unload(&self, name: &str) -> Result<(), Error> {
        let mut named = self.lock();
        named.remove(name).ok_or_else(|| Error::UnknownModel(shown(name)))?;
        tracing::info!(name, "Removed an adapter");
        METRICS.adapters.set(named.len() as i64);
        Ok(())
    }

    fn check_is_free(
        &self,
        named: &BTreeMap<String, Arc<Adapter>>,
        name: &str,
        may_replace: bool,
    ) -> Result<(), Error> {
        let problem = match named.contains_key(name) {
            true if may_replace => return Ok(()),
            true => "is taken by an adapter. Unload that, or set `load_inplace`".to_owned(),
            false if self.means_model(name) => "is a name of the base model. Choose another".to_owned(),
            false if named.len() >= MAX_ADAPTERS => format!("would make more than {MAX_ADAPTERS} adapters. Unload one"),
            false => return Ok(()),
        };
        Err(Error::invalid("lora_name", problem))
    }

    /// Older releases of `huggingface_hub` send the server's URL.
    fn means_model(&self, name: &str) -> bool {
        self.is_model(name)
            || PLACEHOLDERS.contains(&name)
            || name.starts_with("http://")
            || name.starts_with("https://")
    }

    fn is_model(&self, name: &str) -> bool {
        let is_it = |own: &String| own.trim_end_matches('/') == name.trim_end_matches('/');
        self.model_names.iter().chain([&self.model_id]).any(is_it)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Adapter>>> {
        self.named.lock().expect("nothing panics under this lock")
    }
}

fn shown(name: &str) -> String {
    name.chars().take(SHOWN_LETTERS).collect()
}

/// The real path of a folder that lies in `directory`, as do all its files. `directory` is a real path itself.
fn folder_inside(directory: &Path, path: &str) -> io::Result<String> {
    let inside = |path: PathBuf| {
        let real = path.canonicalize()?;
        if real.starts_with(directory) { Ok(real) } else { Err(io::Error::from(io::ErrorKind::PermissionDenied)) }
    };
    let folder = inside(directory.join(path))?;
    for entry in fs::read_dir(&folder)? {
        inside(entry?.path())?;
    }
    folder.into_os_string().into_string().map_err(|_| io::ErrorKind::InvalidFilename.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_path_or_link_leads_out_of_the_operators_folder() {
        let root = std::env::temp_dir().canonicalize().unwrap().join(format!("text-gen-{:x}", rand::random::<u64>()));
        let open = root.join("open");
        for folder in ["open/a", "open/leaky", "open-too/b"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        for (link, target) in [("alias", "a"), ("out", "../open-too/b"), ("leaky/weights", "../../open-too/b")] {
            symlink(target, open.join(link)).unwrap();
        }
        let whole = |path: &str| root.join(path).display().to_string();
        for path in ["a", "alias/", "leaky/../a", &whole("open/a")] {
            assert_eq!(folder_inside(&open, path).unwrap(), whole("open/a"));
        }
        for path in ["..", "../open-too/b", "out", "leaky", "absent", "a\0", &whole("open-too/b")] {
            assert!(folder_inside(&open, path).is_err(), "{path}");
        }
        fs::remove_dir_all(root).unwrap();
    }
}
