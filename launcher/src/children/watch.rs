//! Follows one child from its first line to its exit.

use std::{
    collections::{HashSet, VecDeque},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::ExitStatus,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::Child,
    sync::mpsc,
    time::timeout,
};
use tracing::Level;

use super::{ChildEvent, Exit, cgroup::OomKills};
use crate::{
    failure::Failures,
    log::{Log, Record},
    os,
    output::Output,
    role::Role,
};

/// How many lines of standard error are quoted when a child dies without saying why.
const LAST_LINES: usize = 10;
/// Longer lines are cut up, so that memory stays bounded.
const LONGEST_LINE: u64 = 1 << 20;
/// How long output is awaited after a child has gone, in case a stray process holds its pipes open.
const LAST_OUTPUT: Duration = Duration::from_millis(500);

/// Where a child's output goes.
pub struct Inbox {
    pub log: Arc<Log>,
    pub events: mpsc::UnboundedSender<(Role, ChildEvent)>,
    pub progressed: Arc<Mutex<HashSet<u32>>>,
}

impl Inbox {
    /// `sources` gathers the roles that may have a progress bar open.
    fn take(&self, role: Role, line: &str, sources: &mut HashSet<Role>) {
        match Output::parse(line) {
            Output::Log(record) => self.log.write(&role.to_string(), &record),
            Output::Progress { task, done, total } => {
                self.progressed.lock().expect("nothing panics under this lock").extend(role.group());
                self.log.progress(&role.to_string(), &task, done, total);
                sources.insert(role);
            }
            Output::Plan(plan) => self.send(role, ChildEvent::Plan(plan)),
            Output::Refused { faults } => self.send(role, ChildEvent::Refused(Failures(faults))),
            Output::Failure(failure) => self.send(role, ChildEvent::Failed(failure)),
            Output::CaptureFailed => self.send(role, ChildEvent::CaptureFailed),
            Output::Prepared(prepared) => self.send(role, ChildEvent::Prepared(prepared)),
            Output::Listening(endpoint) => self.send(role, ChildEvent::Listening(endpoint)),
            Output::Placed { host } => self.send(role, ChildEvent::Placed(host)),
            Output::Relayed { rank, line } => self.take(role.shard(rank), &line, sources),
            Output::Exited { rank, code, last_lines, oom_evidence } => {
                let status = ExitStatus::from_raw(if code < 0 { -code } else { code << 8 });
                self.send(role.shard(rank), ChildEvent::Exited(Exit { status, last_lines, oom_evidence }));
            }
        }
    }

    fn send(&self, role: Role, event: ChildEvent) {
        drop(self.events.send((role, event)));
    }
}

pub async fn watch(mut child: Child, pid: u32, role: Role, inbox: Inbox) {
    let oom_kills = OomKills::now(Path::new("/"));
    let (mut last_lines, mut sources) = (VecDeque::new(), HashSet::new());

    let stdout = for_each_line(child.stdout.take(), |line| inbox.take(role, line, &mut sources));
    let stderr = for_each_line(child.stderr.take(), |line| {
        inbox.log.write(&role.to_string(), &Record::new(Level::WARN, line));
        if last_lines.len() == LAST_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(line.to_owned());
    });
    let status = {
        let mut output = std::pin::pin!(async { tokio::join!(stdout, stderr) });
        let (status, all_read) = tokio::select! {
            status = child.wait() => (status, false),
            _ = &mut output => (child.wait().await, true),
        };
        os::kill_process_group(pid);
        if !all_read {
            let _ = timeout(LAST_OUTPUT, output).await;
        }
        status
    };
    sources.iter().for_each(|source| inbox.log.end_progress(&source.to_string()));
    let oom_evidence = oom_kills.and_then(|before| before.since());
    // Waiting fails only if something else has reaped the child, and then its status is lost.
    inbox.send(role, ChildEvent::Exited(Exit { status: status.unwrap_or_default(), last_lines, oom_evidence }));
}

async fn for_each_line(pipe: Option<impl AsyncRead + Unpin>, mut handle: impl FnMut(&str)) {
    let mut reader = BufReader::new(pipe.expect("`Children::python` pipes both streams"));
    let mut bytes = Vec::new();
    while let Ok(1..) = (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut bytes).await {
        let line = String::from_utf8_lossy(&bytes);
        if !line.trim().is_empty() {
            handle(line.trim_end());
        }
        bytes.clear();
    }
}
