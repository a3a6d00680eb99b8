//! Compiles each grammar in a sandbox process first.
//!
//! llguidance cannot be interrupted while it compiles, and a small schema can keep it for many minutes and take all
//! memory. A process can be killed. What it has compiled is of no use here, but shows that the work has an end.

use std::{
    collections::HashSet,
    ffi::OsString,
    hash::{BuildHasher, RandomState},
    io::{self, Read, Write},
    os::unix::process::ExitStatusExt,
    panic::{self, AssertUnwindSafe},
    pin::pin,
    process::Stdio,
    sync::{Mutex, MutexGuard, mpsc},
    thread,
    time::{Duration, Instant},
};

use llguidance::toktrie::ApproximateTokEnv;
use rlimit::Resource;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::timeout,
};

use super::{NotCompiled, parser};
use crate::memory_limit;

/// Makes a router run `serve` and nothing else.
pub const FLAG: &str = "--try-grammars";
/// Five objects of 1,000 properties, or an enum of 40,000 strings, take about 50.
const MAX_MEBIBYTES: u64 = 256;
/// A process that has worked for longer is not kept, as it holds on to the memory that it took.
const QUICK: Duration = Duration::from_millis(100);
const MAX_REMEMBERED: usize = 4096;
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// A process's answer. No text holds this byte.
const DONE: u8 = 0xFF;

pub struct CompileSandbox {
    /// Starts a router.
    command: Vec<OsString>,
    /// At most as many as have ever run at once.
    idle: Mutex<Vec<Worker>>,
    /// Hashes of the sources that have passed. An agent sends the same tools with every turn.
    passed: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

impl CompileSandbox {
    pub fn new(command: Vec<OsString>) -> Self {
        Self { command, idle: Mutex::default(), passed: Mutex::default(), hasher: RandomState::new() }
    }

    /// Fails if `source` is too much work. A grammar that is quickly found to be wrong passes.
    ///
    /// Dropping the future kills the process.
    pub async fn check(&self, source: &str, limit: Duration) -> Result<(), NotCompiled> {
        let hash = self.hasher.hash_one(source);
        if lock(&self.passed).contains(&hash) {
            return Ok(());
        }
        let mut worker = match self.worker().await {
            Ok(worker) => worker,
            Err(error) => {
                // That is no fault of the request, and nearly all grammars are harmless.
                tracing::warn!(%error, "A grammar is compiled untried, because no process could be started to try it");
                return Ok(());
            }
        };
        let began = Instant::now();
        match within(limit, worker.compile(source)).await {
            None => return Err(NotCompiled::too_much(format!("{limit:?}"))),
            Some(Err(_)) => return Err(worker.cause_of_death().await),
            Some(Ok(())) if began.elapsed() < QUICK => lock(&self.idle).push(worker),
            Some(Ok(())) => {}
        }
        let mut passed = lock(&self.passed);
        if passed.len() == MAX_REMEMBERED {
            passed.clear();
        }
        passed.insert(hash);
        Ok(())
    }

    /// One that has just answered, so that its death can be blamed on the next grammar.
    async fn worker(&self) -> io::Result<Worker> {
        let idle = lock(&self.idle).pop();
        if let Some(mut worker) = idle
            && worker.greet().await.is_ok()
        {
            return Ok(worker);
        }
        let (program, arguments) = self.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        // Its last words would be a backtrace, or quote the grammar.
        command.args(arguments).arg(FLAG).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut worker = Worker(command.kill_on_drop(true).spawn()?);
        worker.greet().await?;
        Ok(worker)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under these locks")
}

/// A timeout in parts, so that a time in which the whole server was frozen counts as one part.
async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    const PARTS: u32 = 10;
    let mut work = pin!(work);
    for _ in 0..PARTS {
        if let Ok(outcome) = timeout(limit / PARTS, &mut work).await {
            return Some(outcome);
        }
    }
    None
}

/// Is sent a length and a source, and answers with a byte.
struct Worker(Child);

impl Worker {
    async fn greet(&mut self) -> io::Result<()> {
        within(START_TIMEOUT, self.compile("")).await.ok_or(io::ErrorKind::TimedOut)?
    }

    async fn compile(&mut self, source: &str) -> io::Result<()> {
        let (input, output) = self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).expect("both are pipes");
        input.write_all(&[&source.len().to_ne_bytes(), source.as_bytes()].concat()).await?;
        // Python's start-up hooks may have printed something.
        while output.read_u8().await? != DONE {}
        Ok(())
    }

    async fn cause_of_death(mut self) -> NotCompiled {
        drop(self.0.start_kill());
        match self.0.wait().await {
            // A full heap, and a full stack.
            Ok(status) if matches!(status.signal(), Some(libc::SIGABRT | libc::SIGSEGV)) => {
                NotCompiled::too_much(format!("{MAX_MEBIBYTES} MiB"))
            }
            status => {
                let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
                tracing::warn!(status, "A process has ended while it tried a grammar");
                NotCompiled::Interrupted
            }
        }
    }
}

/// The main function of a sandbox process. It ends with the router, also in the middle of one.
pub fn serve() -> io::Result<()> {
    // The work that has no bound does not depend on the vocabulary.
    let factory = parser::factory(&ApproximateTokEnv::single_byte_env()).map_err(io::Error::other)?;
    let (sender, sources) = mpsc::channel();
    thread::Builder::new().stack_size(parser::STACK_BYTES).spawn(move || {
        for source in sources {
            drop(panic::catch_unwind(AssertUnwindSafe(|| parser::compile(&factory, source))));
            if io::stdout().write_all(&[DONE]).and_then(|()| io::stdout().flush()).is_err() {
                return;
            }
        }
    })?;
    limit_memory();
    while let Ok(source) = read_source() {
        drop(sender.send(source));
    }
    Ok(())
}

/// Counts from what the process has by now, of which Python's start-up hooks may have taken any amount. Only Linux
/// tells that; elsewhere the deadline is all that bounds the memory.
fn limit_memory() {
    if let Some(used) = memory_limit::kibibytes("/proc/self/status".as_ref(), "VmData:") {
        let bytes = used as u64 + (MAX_MEBIBYTES << 20);
        drop(Resource::DATA.set(bytes, bytes));
    }
    drop(Resource::CORE.set(0, 0));
}

fn read_source() -> io::Result<String> {
    let mut length = [0; size_of::<usize>()];
    io::stdin().read_exact(&mut length)?;
    io::read_to_string(io::stdin().take(usize::from_ne_bytes(length) as u64))
}
