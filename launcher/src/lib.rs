//! Starts and supervises the router and the shards.
//!
//! `flags` turns the command line into a `Config`. `supervisor` holds the start-up sequence and reacts to what
//! `children` report. `group` keeps the shards serving from one `incarnation` to the next, and `executor` starts them,
//! on this machine or on Ray. When something goes wrong, `fault` picks the one cause to show.

mod check;
mod children;
mod executor;
mod failure;
mod fault;
mod flags;
mod group;
mod incarnation;
mod listener;
mod log;
mod os;
mod output;
mod owner;
mod restart_budget;
mod role;
mod run_directory;
mod signals;
mod snapshot;
mod summary;
mod supervisor;

use std::{ffi::OsString, path::Path, sync::Arc};

use crate::{failure::Failures, flags::Config, log::Log, owner::Owner};

/// Runs the launcher and returns its exit status. Children run on the interpreter `python`.
pub fn main(python: &Path, args: Vec<OsString>) -> i32 {
    let config = match Config::parse(args) {
        Ok(config) => config,
        Err(error) => {
            let _ = error.print();
            return error.exit_code();
        }
    };
    let log = Arc::new(Log::new(&config));
    config.warnings.iter().for_each(|warning| log.warn(warning));
    let owner = match config.owner_fd.map(Owner::new).transpose() {
        Ok(owner) => owner,
        Err(error) => {
            log.failure(&failure::system("--owner-fd cannot be used", &error));
            log.flush();
            return 1;
        }
    };
    // One thread, which lasts as long as the launcher: a child is killed when the thread that started it ends.
    let outcome = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) if config.report.check => runtime.block_on(check::run_alone(python, &config, &log)),
        Ok(runtime) => runtime.block_on(supervisor::run(python, &config, &log, owner.as_ref())),
        Err(error) => Err(failure::system("The launcher could not start", &error).into()),
    };
    log.flush();
    match outcome {
        Ok(()) => 0,
        Err(Failures(failures)) => {
            owner.iter().for_each(|owner| owner.report_failures(&failures));
            failures.iter().for_each(|failure| log.failure(failure));
            log.flush();
            1
        }
    }
}
