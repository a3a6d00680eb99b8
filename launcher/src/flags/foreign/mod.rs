//! The flags of vLLM and llama.cpp, which are rewritten before the command line is parsed.
//!
//! One that means the same as one of ours becomes that flag. One that only tunes its own server is dropped with a
//! warning. Any other is refused, with what to use instead.

mod llama_cpp;
mod row;
#[cfg(test)]
mod tests;
mod values;
mod vllm;

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use clap::Command;

use self::row::{Action, Row};

/// An operator who has set one of these believes that the server has a key.
const KEY_VARIABLES: [&str; 3] = ["VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"];
const BATCH_SIZE: &str = "--max-batch-size=";
const OPEN_REQUESTS: &str = "--max-concurrent-requests";

#[derive(Debug, Default)]
pub struct Translation {
    pub args: Vec<OsString>,
    pub warnings: Vec<String>,
    /// The sequences that the other server was told to run at once.
    batch_size: Option<u32>,
}

/// `command` has our own flags. The error has a line for each flag that is refused.
pub fn translate(args: Vec<OsString>, command: &Command) -> Result<Translation, String> {
    let mut words = args.into_iter().peekable();
    let (mut translation, mut refusals) = (Translation::default(), Vec::new());
    translation.args.extend(words.next());
    // As in `vllm serve MODEL`.
    words.next_if(|word| word == "serve");
    translation.args.extend(words.next_if(|word| !is_flag(word)).map(|model| joined("--model-id", &model)));
    while let Some(word) = words.next() {
        let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        // vLLM takes an underscore for a hyphen.
        let name = parts.next().unwrap_or_default().to_string_lossy().replace('_', "-");
        let mut values = Vec::from_iter(parts.next().map(OsString::from));
        if !is_flag(&word) {
            translation.args.push(word);
        } else if let Some(action) = action_for(&name, is_ours(&name, command)) {
            values.extend(std::iter::from_fn(|| words.next_if(|word| !is_flag(word))));
            refusals.extend(translation.apply(&name, action, &values).err().map(|why| format!("{name} {why}")));
        } else {
            translation.args.push(values.first().map_or_else(|| name.as_str().into(), |value| joined(&name, value)));
        }
    }
    translation.admit_a_whole_batch(command);
    if refusals.is_empty() { Ok(translation) } else { Err(refusals.join("\n       ")) }
}

impl Translation {
    /// An error goes on from the flag's name. It quotes no value, since that may be a secret.
    fn apply(&mut self, name: &str, action: Action, values: &[OsString]) -> Result<(), String> {
        match action {
            Action::Same(ours) => match values {
                [value] => self.args.push(joined(ours, value)),
                _ => return Err(format!("takes one value, as {ours} does")),
            },
            Action::Converted(ours, convert) => {
                let values: Vec<_> = values.iter().map(|value| value.to_string_lossy()).collect();
                let values: Vec<_> = values.iter().map(|value| &**value).collect();
                let flag = convert(&values)?.map(|value| format!("{ours}={value}"));
                let batch_size = flag.as_ref().and_then(|flag| flag.strip_prefix(BATCH_SIZE)?.parse().ok());
                self.batch_size = batch_size.or(self.batch_size);
                self.args.extend(flag.map(OsString::from));
            }
            Action::Sets(ours) if values.is_empty() => self.args.push(ours.into()),
            Action::Sets(_) => return Err("takes no value".into()),
            Action::Ignored(reason) => self.warnings.push(format!("Ignoring {name}: {reason}")),
            Action::Only(usual, _) if matches!(values, [value] if usual.split(' ').any(|one| value == one)) => {}
            Action::Only(usual, reason) => {
                return Err(format!("is supported only as {}: {reason}", usual.replace(' ', " or ")));
            }
            Action::Refused(reason) => return Err(format!("is not supported: {reason}")),
        }
        Ok(())
    }

    /// Their servers have no limit on open requests by default, so ours must not keep such a batch from filling.
    fn admit_a_whole_batch(&mut self, command: &Command) {
        let Some(limit) = command.get_arguments().find(|arg| arg.get_id() == "max_concurrent_requests") else { return };
        let is_set = limit.get_env().and_then(env::var_os).is_some()
            || self.args.iter().any(|word| word.as_bytes().starts_with(OPEN_REQUESTS.as_bytes()));
        let default = limit.get_default_values().first().and_then(|value| value.to_str()?.parse().ok());
        if let Some(size) = self.batch_size.filter(|size| !is_set && Some(*size) > default) {
            self.args.push(format!("{OPEN_REQUESTS}={size}").into());
        }
    }
}

/// Their variables are not read. Without our own key, a server that others can reach does not start beside theirs.
pub fn check_variables(has_key: bool, is_loopback: bool, warnings: &mut Vec<String>) -> Result<(), String> {
    for (name, _) in env::vars_os().filter(|(_, value)| !value.is_empty()) {
        match name.to_str().unwrap_or_default() {
            name if KEY_VARIABLES.contains(&name) && has_key => {}
            name if KEY_VARIABLES.contains(&name) => {
                let message =
                    format!("{name} is not read, which leaves the server without a key. Set API_KEY, or unset {name}");
                if !is_loopback {
                    return Err(message);
                }
                warnings.push(message);
            }
            name if name.starts_with("LLAMA_ARG_") => warnings.push(format!("Ignoring {name}: pass it as a flag")),
            _ => {}
        }
    }
    Ok(())
}

fn rows() -> impl Iterator<Item = (&'static str, Action)> {
    let rows = vllm::ROWS.iter().chain(llama_cpp::ROWS);
    rows.flat_map(|(names, action): &'static Row| names.split_whitespace().map(|name| (name, *action)))
}

/// A row that spells the name out wins over our own flag, and that wins over a row's `*`.
fn action_for(name: &str, is_ours: bool) -> Option<Action> {
    // vLLM sets one key of a JSON value as in `--compilation-config.mode`.
    let name = name.split('.').next().unwrap_or(name);
    let exact = |name: &str| rows().find(|(known, _)| *known == name);
    let begins = |name: &str| rows().find(|(known, _)| known.strip_suffix('*').is_some_and(|it| name.starts_with(it)));
    if is_ours {
        return exact(name).map(|(_, action)| action);
    }
    // Most switches have an opposite. It is safe to treat that alike only where neither does anything.
    let opposite = || {
        let switch = format!("--{}", name.strip_prefix("--no-")?);
        exact(&switch).or_else(|| begins(&switch)).map(|(_, action)| match action {
            Action::Ignored(_) => action,
            _ => Action::Refused("what it turns off is off already. Leave it out"),
        })
    };
    exact(name).or_else(|| begins(name)).map(|(_, action)| action).or_else(opposite)
}

fn is_ours(name: &str, command: &Command) -> bool {
    let names = |arg: &clap::Arg| {
        arg.get_long()
            .into_iter()
            .chain(arg.get_all_aliases().unwrap_or_default())
            .any(|long| name.strip_prefix("--") == Some(long))
    };
    command.get_arguments().any(names)
}

/// A negative number is a value.
fn is_flag(word: &OsStr) -> bool {
    matches!(word.as_bytes(), [b'-', next, ..] if *next == b'-' || next.is_ascii_alphabetic())
}

fn joined(flag: &str, value: &OsStr) -> OsString {
    OsString::from_iter([flag.as_ref(), "=".as_ref(), value])
}
