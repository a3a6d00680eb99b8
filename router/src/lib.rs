//! The HTTP front end and the scheduler.
//!
//! Imports run one way: `lifecycle` → `connections` → `api` → `engine` → `shards` → `speculation` → `scheduler`,
//! with `chat`, `fetch`, `grammar`, `text`, `limits`, `memory_limit` and `metrics` at the side. HTTP has one thread and the
//! shard groups another; prompts are read, grammars compiled and masks worked out on pools of their own.

mod api;
mod chat;
mod connections;
mod engine;
mod fetch;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod grammar;
mod json_size;
mod lifecycle;
mod limits;
mod logging;
mod memory_limit;
mod metrics;
mod request_id;
mod scheduler;
mod shards;
mod speculation;
mod telemetry;
mod text;

use std::{
    ffi::OsString,
    io,
    os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

pub use api::PromptRenderer;
use clap::Parser;
use grammar::sandbox;
pub use lifecycle::serve;
use socket2::SockRef;

/// The HTTP front end of text-gen. text-gen-launcher starts it; run that instead.
#[derive(Parser)]
#[command(name = "text-gen-router", version)]
struct Args {
    /// An inherited TCP socket that is bound and listening.
    #[arg(long, value_parser = clap::value_parser!(RawFd).range(0..))]
    listener_fd: RawFd,
    /// An inherited Unix stream socket that leads to the launcher.
    #[arg(long, value_parser = clap::value_parser!(RawFd).range(0..))]
    control_fd: RawFd,
}

/// Runs the router and returns its exit status. `args` starts with the program's name.
pub fn main(args: Vec<OsString>) -> i32 {
    if args.get(1).is_some_and(|first| first == sandbox::FLAG) {
        return sandbox::serve().is_err().into();
    }
    let args = match Args::try_parse_from(args) {
        Ok(args) => args,
        Err(error) => {
            drop(error.print());
            return error.exit_code();
        }
    };
    logging::init();
    match run(&args) {
        Ok(()) => 0,
        Err(error) => {
            tracing::error!("The router cannot go on: {error}");
            1
        }
    }
}

fn run(args: &Args) -> io::Result<()> {
    if args.listener_fd == args.control_fd {
        return Err(io::Error::other("--listener-fd and --control-fd are the same descriptor"));
    }
    let listener = std::net::TcpListener::from(inherit("--listener-fd", args.listener_fd)?);
    let control = std::os::unix::net::UnixStream::from(inherit("--control-fd", args.control_fd)?);
    listener.set_nonblocking(true)?;
    control.set_nonblocking(true)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async { serve(listener.try_into()?, control.try_into()?).await });
    // Nobody is waiting for a prompt that is still being tokenized.
    runtime.shutdown_background();
    outcome
}

/// Keeps the socket from children, and under its number, by which the image's health check finds the port.
fn inherit(flag: &str, fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: it is not -1, and is only duplicated, which fails cleanly if it is not open.
    let probe = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
    probe.map_err(|error| io::Error::other(format!("{flag} {fd}: {error}")))?;
    // SAFETY: it is open, and the parent passed it for the router alone to own.
    let socket = unsafe { OwnedFd::from_raw_fd(fd) };
    SockRef::from(&socket).set_cloexec(true)?;
    Ok(socket)
}
