//! The check that comes before every start. Python does the work; this runs it, and with `--check` prints its verdict.

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use serde_json::json;
use text_gen_control::Failure;
use tokio::process::Command;

use crate::{
    children::{ChildEvent, Children},
    failure::Failures,
    fault::Fault,
    flags::Config,
    log::{Log, printable},
    output::Plan,
    role::Role,
};

/// Files that the router needs in another form are written to `run_directory`. Without one, no weights are fetched.
pub fn command(children: &Children, config: &Config, run_directory: Option<&Path>) -> Result<Command, Failure> {
    let shards = &config.shards;
    let options = config.options(json!({"run_directory": run_directory}));
    if shards.ray.is_some() {
        return children.subcommand("cluster", options);
    }
    let mut command = children.subcommand("prepare", options)?;
    // Replicas are alike, so one of them is checked against its share of the machine.
    command.envs(shards.share_of(*shards.group_ids().start()));
    Ok(command)
}

/// Takes no port, so it can run beside a server.
pub async fn run_alone(python: &Path, config: &Config, log: &Arc<Log>) -> Result<(), Failures> {
    let verdict = verdict(Children::new(python, log.clone()), config).await;
    log.flush();
    let report = match (&verdict, config.report.json_output) {
        (Ok(plan), true) => json!({"ok": true, "plan": plan.facts, "faults": []}).to_string(),
        (Err(Failures(faults)), true) => json!({"ok": false, "plan": null, "faults": faults}).to_string(),
        (Ok(plan), false) => printable(&plan.text),
        (Err(_), false) => return verdict.map(drop),
    };
    // The exit status still tells a reader that has closed the pipe.
    let _ = writeln!(io::stdout(), "{report}");
    verdict.map(drop)
}

async fn verdict(mut children: Children, config: &Config) -> Result<Plan, Failures> {
    children.spawn(Role::Prepare, command(&children, config, None)?)?;
    let mut verdict = None;
    loop {
        match children.next().await {
            (_, ChildEvent::Plan(plan)) => verdict = Some(Ok(plan)),
            (_, ChildEvent::Refused(failures)) => verdict = Some(Err(failures)),
            (_, ChildEvent::Failed(failure)) => verdict = Some(Err(failure.into())),
            (role, ChildEvent::Exited(exit)) => {
                return verdict.unwrap_or_else(|| Err(Fault::Exited(role, exit).explain().into()));
            }
            (
                _,
                ChildEvent::Prepared(_) | ChildEvent::Placed(_) | ChildEvent::Listening(_) | ChildEvent::CaptureFailed,
            ) => {}
        }
    }
}
