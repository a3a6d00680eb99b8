//! Variables that are not simply a flag's name in capitals.

use std::env;

use clap::Arg;

/// What SageMaker and Vertex AI call some flags. These win over a flag's own variable, which an image may have set.
const HOSTED: [(&str, &str); 6] = [
    ("model_id", "HF_MODEL_ID"),
    ("revision", "HF_MODEL_REVISION"),
    ("num_shard", "SM_NUM_GPUS"),
    ("quantize", "HF_MODEL_QUANTIZE"),
    ("trust_remote_code", "HF_MODEL_TRUST_REMOTE_CODE"),
    ("port", "AIP_HTTP_PORT"),
];

/// Compose files and charts leave a variable empty to mean that it is not set.
fn value(name: &str) -> Option<String> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

/// Points a flag at the variable that counts for it, if any.
pub fn choose(arg: Arg) -> Arg {
    let hosted = HOSTED.iter().find(|(id, _)| arg.get_id() == id).map(|(_, name)| *name);
    // An instance without GPUs still needs a shard.
    let hosted = hosted.filter(|name| value(name).is_some_and(|value| *name != "SM_NUM_GPUS" || value != "0"));
    let is_empty = arg.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
    match hosted {
        Some(name) => arg.env(name),
        // An empty key is a secret that failed to arrive, and must not open the server.
        None if is_empty && arg.get_id() != "api_key" => arg.env(None),
        None => arg,
    }
    .hide_env(true)
}

/// A path at which Vertex AI will call.
pub fn route(name: &str) -> Result<Option<String>, String> {
    match value(name) {
        Some(path) if !path.starts_with('/') => Err(format!("{name} is {path:?}, but a route must start with /")),
        path => Ok(path),
    }
}

pub fn warnings() -> impl Iterator<Item = String> {
    let chunking = value("PREFILL_CHUNKING")
        .map(|_| "Ignoring PREFILL_CHUNKING: a prompt longer than --max-batch-prefill-tokens takes several steps");
    chunking.into_iter().map(String::from)
}
