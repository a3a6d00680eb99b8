//! The children that stand for work on a Ray cluster. Each holds a placement, and passes on what happens there.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Seek},
    path::Path,
};

use serde_json::{Value, json};
use text_gen_control::{Failure, Secret};
use tokio::process::Command;

use crate::{children::Children, failure, flags::Config, life::Past, os};

/// Runs the check on a host of the cluster, and brings the tokenizer to `run_directory`.
pub fn check(children: &Children, config: &Config, run_directory: Option<&Path>) -> Result<Command, Failure> {
    command(children, config, json!({"check": {"run_directory": run_directory}}))
}

/// Runs one life of a group. `terms` is what the check has settled for all of them.
pub fn life(
    children: &Children,
    config: &Config,
    terms: &Value,
    secret: &Secret,
    past: &Past,
) -> Result<Command, Failure> {
    let life = json!({
        "terms": terms,
        "secret": secret,
        "arguments": config.shard_arguments(),
        "is_restart": past.has_served,
        "failed_hosts": past.failed_hosts,
    });
    command(children, config, json!({"life": life}))
}

/// 256 random bits, in hexadecimal.
pub fn new_secret() -> Secret {
    rand::random::<[u8; 32]>().map(|byte| format!("{byte:02x}")).concat().into()
}

/// The job goes in on standard input, since anyone can read a command line.
fn command(children: &Children, config: &Config, mut job: Value) -> Result<Command, Failure> {
    let texts = |words: Vec<OsString>| words.iter().map(|word| word.to_string_lossy().into_owned()).collect::<Value>();
    job["request"] = json!({
        "ray": config.shards.ray,
        "replicas": config.shards.replicas,
        "shards": config.shards.count,
        "device": config.shards.device,
        "arguments": texts(config.check_arguments()),
    });
    let input = in_memory(&job).map_err(|error| failure::system("Cannot hand the job to Ray", &error))?;
    let mut command = children.subcommand("cluster");
    command.stdin(input);
    Ok(command)
}

fn in_memory(job: &Value) -> io::Result<File> {
    let mut file = File::from(os::shared_memory()?);
    serde_json::to_writer(&mut file, job)?;
    file.rewind()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_secret_is_new() {
        let secrets = [new_secret(), new_secret()];
        assert_ne!(secrets[0], secrets[1]);
        assert_eq!(secrets[0].reveal().len(), 64);
    }
}
