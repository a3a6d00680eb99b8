//! The HTTP front end and the scheduler.

use std::ffi::OsString;

/// Runs the router and returns its exit status.
pub fn main(_args: Vec<OsString>) -> i32 {
    eprintln!("the router is not built yet");
    1
}
