//! LoRA adapters: which are served from the start, and where more may come from.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use clap::Args;
use serde::Serialize;
use text_gen_control::parsers::{adapter_name, positive};

#[derive(Debug, Args, Serialize)]
pub struct AdapterFlags {
    /// LoRA adapters that requests can choose by name. Each is NAME=SOURCE, or a source that is its own name. A source is
    /// a folder, or a Hub id with an optional @REVISION. May be repeated
    #[arg(long, env, alias = "lora-modules", value_name = "ADAPTER,...", num_args = 1.., value_delimiter = ',')]
    #[serde(skip)]
    lora_adapters: Vec<String>,
    #[arg(skip)]
    #[serde(rename = "lora_adapters")]
    listed: Vec<Listed>,
    /// Lets clients load the adapters in this folder while the server runs, and unload any [default: none]
    #[arg(long, env, value_name = "FOLDER")]
    pub lora_directory: Option<PathBuf>,
    /// Adapters that are in memory at once. The least recently used makes room for another [default: those listed, up
    /// to 16]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_loras: Option<u32>,
    /// The highest rank that an adapter may have [default: no limit on a CPU; on a GPU, from those listed]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_lora_rank: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Listed {
    name: String,
    source: String,
}

impl AdapterFlags {
    /// `model_names` are what clients call the base model.
    pub(super) fn resolve(&mut self, model_names: &[&str]) -> Result<(), String> {
        let mut names = HashSet::new();
        for entry in self.lora_adapters.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty()) {
            let refuse = |problem: &str| format!("--lora-adapters (or LORA_ADAPTERS) has {entry:?}, {problem}");
            let listed = Listed::parse(entry).map_err(|problem| refuse(&problem))?;
            if model_names.contains(&&*listed.name) || !names.insert(listed.name.clone()) {
                return Err(refuse("whose name is taken by the model or another adapter. Write it as NAME=SOURCE"));
            }
            self.listed.push(listed);
        }
        if let Some(folder) = &mut self.lora_directory {
            let real = folder.canonicalize().and_then(|real| real.read_dir().map(|_| real));
            *folder = real.map_err(|error| {
                format!("--lora-directory (or LORA_DIRECTORY) is {folder:?}, which cannot be opened: {error}")
            })?;
        }
        Ok(())
    }
}

impl Listed {
    /// Reads TGI's `id[=path][@revision]`.
    fn parse(entry: &str) -> Result<Self, String> {
        let own_name = entry.rsplit_once('@').filter(|_| !Path::new(entry).exists());
        let (name, source) = entry.split_once('=').unwrap_or((own_name.map_or(entry, |(name, _)| name), entry));
        let (name, source) = (name.trim(), source.trim());
        if source.is_empty() || source.starts_with('@') || source.ends_with('@') {
            return Err("which is not like NAME=FOLDER, NAME=OWNER/REPO or OWNER/REPO@REVISION".to_owned());
        }
        let name = adapter_name(name).map_err(|rule| format!("whose name {rule}"))?;
        Ok(Self { name, source: source.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use crate::flags::flags;

    fn listed(line: &str) -> Result<String, String> {
        let config = flags(line).resolve(Vec::new())?;
        Ok(Vec::from_iter(config.adapters.listed.iter().map(|it| format!("{}:{}", it.name, it.source))).join(" "))
    }

    #[test]
    fn the_spellings_of_tgi_and_vllm_are_read() {
        let all = listed("--lora-adapters o/a,o/b@v2,c=/x/c,d=o/d@v3, --lora-modules e=/x/lr=1 f=g").unwrap();
        assert_eq!(all, "o/a:o/a o/b:o/b@v2 c:/x/c d:o/d@v3 e:/x/lr=1 f:g");
    }

    #[test]
    fn a_name_is_given_once_and_has_a_source() {
        for wrong in ["a=x,a=y", "o/a@1,o/a@2", "m=x", "a=", "=x", "a@", "@v", "s=x --served-model-name s"] {
            assert!(listed(&format!("--lora-adapters {wrong}")).unwrap_err().starts_with("--lora-adapters"), "{wrong}");
        }
        assert!(listed("--lora-directory /dev/null").unwrap_err().starts_with("--lora-directory"));
    }
}
