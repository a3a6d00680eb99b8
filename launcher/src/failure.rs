//! Failures as the launcher passes them up.

use std::io;

use text_gen_control::Failure;

/// What the launcher ends with. Only the check finds more than one.
#[derive(Debug)]
pub struct Failures(pub Vec<Failure>);

impl From<Failure> for Failures {
    fn from(failure: Failure) -> Self {
        Self(vec![failure])
    }
}

/// The system refused something ordinary, such as a process or a pipe.
pub fn system(what: &str, error: &io::Error) -> Failure {
    let remedy = "Check the limits on processes, open files and memory (ulimit -a)".into();
    Failure { what: what.into(), why: error.to_string(), remedy }
}
