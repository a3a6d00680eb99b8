//! Starts and supervises the router and the shards.

use std::{ffi::OsString, path::Path};

/// Runs the launcher and returns its exit status. Children run on the interpreter `python`.
pub fn main(_python: &Path, _args: Vec<OsString>) -> i32 {
    eprintln!("the launcher is not built yet");
    1
}
