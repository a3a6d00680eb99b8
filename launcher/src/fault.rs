//! One process's death brings down the others. This picks the cause from among the consequences, and words it.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use text_gen_control::{Cause, Failure};

use crate::{
    children::Exit,
    os,
    role::{Role, of_replica},
};

/// The signals that a process brings on itself.
const CRASHES: [i32; 7] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP, libc::SIGSYS];
const SIGNAL_THE_LAUNCHER: &str = "To stop the server, signal the launcher";

#[derive(Debug)]
pub enum Fault {
    /// The child said what is wrong.
    Reported(Role, Failure),
    Exited(Role, Exit),
    /// Another process sent this signal to the child, and none to the launcher.
    Signalled(Role, i32),
    /// The launcher found it by itself.
    Detected(Failure),
}

/// How likely a fault is to be the cause, likeliest first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Detected,
    /// No child dies by a signal because another one has gone.
    Killed,
    /// Nor does one crash without a word.
    Crashed,
    /// This may be about a lost peer.
    ShardReport,
    /// This may be about a broken stream.
    RouterReport,
    Ended,
}

/// The faults seen so far, in the order of their arrival.
#[derive(Default)]
pub struct Faults(Vec<Fault>);

impl Faults {
    pub fn add(&mut self, fault: Fault) {
        self.0.push(fault);
    }

    /// How long after the first fault a better explanation is worth waiting for.
    pub fn settle_time(&self) -> Duration {
        match self.cause().map(Fault::priority) {
            Some(Priority::Detected | Priority::Killed) => Duration::ZERO,
            Some(Priority::Crashed | Priority::ShardReport) => Duration::from_millis(200),
            _ => Duration::from_secs(1),
        }
    }

    pub fn explain(&self) -> Option<Failure> {
        self.cause().map(Fault::explain)
    }

    /// Whether a request can be behind them.
    pub fn origin(&self) -> Cause {
        match self.cause() {
            Some(Fault::Exited(Role::Shard { .. }, exit)) => match exit.status.signal() {
                Some(libc::SIGKILL) if exit.oom_evidence.is_some() => Cause::Crash,
                Some(signal) if !CRASHES.contains(&signal) => Cause::External,
                _ => Cause::Crash,
            },
            Some(Fault::Reported(Role::Shard { .. }, _)) => Cause::Crash,
            Some(Fault::Reported(Role::Router, _)) | None => Cause::Unknown,
            Some(_) => Cause::External,
        }
    }

    fn cause(&self) -> Option<&Fault> {
        // A child that says why it fails also exits, which is no news.
        let explained = |fault: &Fault| {
            let Fault::Exited(exited, _) = fault else { return false };
            self.0.iter().any(|other| matches!(other, Fault::Reported(role, _) if role == exited))
        };
        self.0.iter().filter(|fault| !explained(fault)).min_by_key(|fault| fault.priority())
    }
}

impl Fault {
    pub fn role(&self) -> Option<Role> {
        match self {
            Self::Reported(role, _) | Self::Exited(role, _) | Self::Signalled(role, _) => Some(*role),
            Self::Detected(_) => None,
        }
    }

    fn priority(&self) -> Priority {
        match self {
            Self::Detected(_) | Self::Signalled(..) => Priority::Detected,
            Self::Reported(Role::Router, _) => Priority::RouterReport,
            Self::Reported(..) => Priority::ShardReport,
            Self::Exited(_, exit) if exit.status.signal().is_some() => Priority::Killed,
            Self::Exited(_, exit) if exit.status.success() => Priority::Ended,
            Self::Exited(Role::Router, _) => Priority::RouterReport,
            Self::Exited(..) => Priority::Crashed,
        }
    }

    pub fn explain(&self) -> Failure {
        let who = |role| match role {
            Role::Router => "The router".into(),
            Role::Prepare => "The process that fetches the model".into(),
            Role::Shard { group, rank } => format!("Shard {rank}{}", of_replica(group)),
            Role::Placement { group } => format!("The process that holds the placement{}", of_replica(group)),
        };
        match self {
            Self::Reported(Role::Prepare | Role::Placement { .. }, failure) | Self::Detected(failure) => {
                failure.clone()
            }
            Self::Reported(Role::Router, failure) if failure.what.starts_with("The router ") => failure.clone(),
            Self::Reported(role, failure) => {
                Failure { what: format!("{} failed: {}", who(*role), failure.what), ..failure.clone() }
            }
            Self::Exited(role, exit) => explain_exit(&who(*role), exit),
            Self::Signalled(role, signal) => Failure {
                what: format!("{} was killed by signal {signal} ({})", who(*role), os::describe_signal(*signal)),
                why: "another process told it to stop".into(),
                remedy: SIGNAL_THE_LAUNCHER.into(),
            },
        }
    }
}

fn explain_exit(who: &str, exit: &Exit) -> Failure {
    const REPORT: &str =
        "Run again with LOG_LEVEL=debug; if that does not show the cause, please report it with the log";
    let what = match exit.status.signal() {
        Some(signal) => format!("{who} was killed by signal {signal} ({})", os::describe_signal(signal)),
        None => format!("{who} exited with status {}", exit.status.code().unwrap_or_default()),
    };
    let (why, remedy) = match exit.status.signal() {
        Some(libc::SIGKILL) => (
            "either the system ran out of memory, or another process killed it",
            "If memory is short, free some, lower --max-batch-total-tokens or choose a smaller model",
        ),
        Some(libc::SIGTERM | libc::SIGINT | libc::SIGHUP) => ("another process told it to stop", SIGNAL_THE_LAUNCHER),
        Some(_) => ("it crashed", REPORT),
        None => ("it stopped without reporting a reason", REPORT),
    };
    let mut why = match &exit.oom_evidence {
        Some(evidence) if exit.status.signal() == Some(libc::SIGKILL) => format!("memory ran out: {evidence}"),
        _ => why.to_owned(),
    };
    if !exit.last_lines.is_empty() {
        why.push_str(". Its last output:");
        why.extend(exit.last_lines.iter().map(|line| format!("\n  {line}")));
    }
    Failure { what, why, remedy: remedy.into() }
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use super::*;

    const SHARDS: [Role; 2] = [Role::Shard { group: 0, rank: 0 }, Role::Shard { group: 0, rank: 1 }];

    fn reported(role: Role, what: &str) -> Fault {
        Fault::Reported(role, Failure { what: what.into(), why: String::new(), remedy: String::new() })
    }

    fn exited(role: Role, code: i32) -> Fault {
        Fault::Exited(
            role,
            Exit { status: ExitStatus::from_raw(code << 8), last_lines: ["oh no".into()].into(), oom_evidence: None },
        )
    }

    fn killed(role: Role) -> Fault {
        Fault::Exited(
            role,
            Exit { status: ExitStatus::from_raw(libc::SIGKILL), last_lines: [].into(), oom_evidence: None },
        )
    }

    fn explain(arrivals: impl IntoIterator<Item = Fault>) -> Failure {
        let mut faults = Faults::default();
        arrivals.into_iter().for_each(|fault| faults.add(fault));
        faults.explain().unwrap()
    }

    #[test]
    fn a_death_is_not_hidden_by_earlier_reports_of_its_consequences() {
        let consequences =
            || [reported(Role::Router, "stream broke"), reported(SHARDS[0], "lost"), exited(SHARDS[0], 1)];
        let failure = explain(consequences().into_iter().chain([killed(SHARDS[1])]));
        assert!(failure.what.starts_with("Shard 1 was killed by signal 9"), "{failure:?}");

        let failure = explain(consequences().into_iter().chain([exited(SHARDS[1], 3)]));
        assert_eq!(failure.what, "Shard 1 exited with status 3");
        assert!(failure.why.ends_with("\n  oh no"), "{failure:?}");
    }

    #[test]
    fn a_kill_is_put_down_to_memory_only_with_evidence() {
        assert!(explain([killed(SHARDS[0])]).why.starts_with("either"));
        let oom_evidence = Some("oom_kill rose".into());
        let exit = Exit { status: ExitStatus::from_raw(libc::SIGKILL), last_lines: [].into(), oom_evidence };
        assert_eq!(explain([Fault::Exited(SHARDS[0], exit)]).why, "memory ran out: oom_kill rose");
    }

    #[test]
    fn only_what_a_shard_does_to_itself_can_be_a_requests_fault() {
        let signalled = |signal, evidence: Option<&str>| {
            let oom_evidence = evidence.map(Into::into);
            Fault::Exited(SHARDS[1], Exit { status: ExitStatus::from_raw(signal), last_lines: [].into(), oom_evidence })
        };
        let origin = |fault: Option<Fault>| {
            Faults([reported(Role::Router, "stream broke")].into_iter().chain(fault).collect()).origin()
        };
        assert_eq!(origin(None), Cause::Unknown);
        for (fault, expected) in [
            (signalled(libc::SIGKILL, None), Cause::External),
            (signalled(libc::SIGKILL, Some("oom_kill rose")), Cause::Crash),
            (signalled(libc::SIGQUIT, Some("oom_kill rose")), Cause::External),
            (signalled(libc::SIGSEGV, None), Cause::Crash),
            (exited(SHARDS[0], 3), Cause::Crash),
            (reported(SHARDS[0], "a bug"), Cause::Crash),
            (Fault::Signalled(SHARDS[0], libc::SIGTERM), Cause::External),
            (reported(Role::Placement { group: 0 }, "the host is lost"), Cause::External),
        ] {
            let name = format!("{fault:?}");
            assert_eq!(origin(Some(fault)), expected, "{name}");
        }
    }

    #[test]
    fn the_first_shard_to_report_is_quoted() {
        let arrivals = [reported(Role::Router, "stream broke"), reported(SHARDS[1], "A"), reported(SHARDS[0], "B")];
        assert_eq!(explain(arrivals).what, "Shard 1 failed: A");
    }

    #[test]
    fn the_routers_report_explains_its_exit_and_the_shards_that_follow() {
        let arrivals = [exited(Role::Router, 1), exited(SHARDS[0], 0), reported(Role::Router, "Bad tokenizer")];
        assert_eq!(explain(arrivals).what, "The router failed: Bad tokenizer");
        assert_eq!(explain([reported(Role::Router, "The router lost shard 0")]).what, "The router lost shard 0");
    }
}
