//! Where the model runs, and on how many processes.

use std::{env, ops::RangeInclusive, path::PathBuf};

use clap::{Args, builder::BoolishValueParser};
use serde::Serialize;
use text_gen_control::parsers::{positive, share};

use super::ray::Ray;
use crate::os;

#[derive(Debug, Args, Serialize)]
pub struct Shards {
    /// Where the model runs
    #[arg(long, env, default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    device: String,
    /// The type of the weights in memory. On a CPU, float32 also keeps the arithmetic and the KV cache in float32
    /// [default: chosen for the checkpoint and the device]
    #[arg(long, env, value_parser = ["float32", "float16", "bfloat16"])]
    dtype: Option<String>,
    /// How many processes the model is split over [default: one for each visible GPU, else 1]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    num_shard: Option<u32>,
    /// How many copies of the model serve behind the one port. They divide the GPUs, the cores and the memory
    #[arg(long = "num-replicas", env = "NUM_REPLICAS", value_name = "N", default_value_t = 1, value_parser = positive())]
    pub replicas: u32,
    /// true demands two or more shards; false makes the default 1
    #[arg(long, env, value_name = "BOOL", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    sharded: Option<bool>,
    /// Keep the shards' sockets in a new private folder PATH-XXXXXX [default: in the temporary folder]
    #[arg(long, env, value_name = "PATH")]
    pub shard_uds_path: Option<PathBuf>,

    /// In each replica. `resolve` works out this and the rest.
    #[arg(skip)]
    #[serde(rename = "shards")]
    pub count: u32,
    /// As CUDA names them. Empty unless replicas share them out.
    #[arg(skip)]
    gpus: Vec<String>,
    #[arg(skip)]
    pub ray: Option<Ray>,
}

#[derive(Debug, Args, Serialize)]
pub struct GpuFlags {
    /// The attention kernel. Its variable is TEXT_GEN_ATTENTION, since TGI's ATTENTION means something else
    #[arg(long, env = "TEXT_GEN_ATTENTION", value_name = "KERNEL", default_value = "auto")]
    #[arg(value_parser = ["auto", "triton", "flash3", "flash", "varlen", "sdpa"])]
    attention: String,
    /// The share of each GPU's memory to use
    #[arg(long, env, value_name = "SHARE", default_value_t = 1.0, value_parser = share)]
    #[serde(rename = "memory_fraction")]
    cuda_memory_fraction: f32,
    /// The batch sizes to capture as CUDA graphs; 0 captures none [default: sizes that cover every batch]
    #[arg(long, env, value_name = "N,...", value_delimiter = ',')]
    #[serde(rename = "graph_sizes")]
    cuda_graphs: Option<Vec<u32>>,
}

impl Shards {
    /// A lone group is 0, and has no name in the log. Replicas count from 1.
    pub fn group_ids(&self) -> RangeInclusive<u32> {
        if self.replicas == 1 { 0..=0 } else { 1..=self.replicas }
    }

    /// The variables that hold a group's processes to its share of the machine.
    pub fn share_of(&self, group: u32) -> Vec<(&'static str, String)> {
        let gpus = self.gpus.chunks(self.count as usize).nth(group.saturating_sub(1) as usize);
        let gpus = gpus.map(|gpus| ("CUDA_VISIBLE_DEVICES", gpus.join(",")));
        let replicas = [("TEXT_GEN_REPLICAS", self.replicas), ("TEXT_GEN_REPLICA", group.saturating_sub(1))];
        gpus.into_iter().chain(replicas.map(|(name, number)| (name, number.to_string()))).collect()
    }

    pub(super) fn resolve(&mut self, ray: Option<Ray>) -> Result<(), String> {
        // This machine's GPUs say nothing about a cluster's, which Ray deals out.
        let count = self.count(|| {
            let list = env::var("CUDA_VISIBLE_DEVICES").or_else(|_| env::var("NVIDIA_VISIBLE_DEVICES"));
            if ray.is_some() { 0 } else { count_visible_gpus(list.ok().as_deref(), os::count_gpus()) }
        })?;
        if ray.is_none() {
            self.gpus = self.gpus_to_share(count, env::var("CUDA_VISIBLE_DEVICES").ok(), os::count_gpus())?;
        }
        (self.count, self.ray) = (count, ray);
        Ok(())
    }

    fn gpus_to_share(&self, count: u32, listed: Option<String>, present: u32) -> Result<Vec<String>, String> {
        let replicas = self.replicas;
        let gpus: Vec<_> = match listed.filter(|list| list.trim() != "all") {
            _ if replicas == 1 || self.device == "cpu" => Vec::new(),
            Some(list) => {
                let count = count_visible_gpus(Some(&list), present);
                list.split(',').take(count as usize).map(|gpu| gpu.trim().to_owned()).collect()
            }
            None => (0..present).map(|index| index.to_string()).collect(),
        };
        if !gpus.is_empty() && (gpus.len() as u64) < u64::from(count) * u64::from(replicas) {
            return Err(format!(
                "--num-replicas {replicas} with --num-shard {count} needs a GPU for each shard, and {} can be seen",
                gpus.len()
            ));
        }
        Ok(gpus)
    }

    fn count(&self, visible_gpus: impl FnOnce() -> u32) -> Result<u32, String> {
        let count = match self.num_shard {
            Some(count) => count,
            None if self.sharded == Some(false) || self.device == "cpu" => 1,
            None => (visible_gpus() / self.replicas).max(1),
        };
        if self.sharded == Some(true) && count < 2 {
            return Err(
                "--sharded true needs two or more shards, but there is one. Set --num-shard to 2 or more".into()
            );
        }
        Ok(count)
    }
}

impl GpuFlags {
    pub(super) fn resolve(&mut self) {
        if let Some(sizes) = &mut self.cuda_graphs {
            sizes.retain(|size| *size > 0);
            sizes.sort_unstable();
            sizes.dedup();
        }
    }
}

/// GKE sets no list, and gives a pod only its own devices.
fn count_visible_gpus(list: Option<&str>, present: u32) -> u32 {
    match list.map_or("all", str::trim) {
        "all" | "void" => present,
        // CUDA reads the list up to the first entry that is not a device, which is how -1 hides them all.
        list => list.split(',').map(str::trim).take_while(|entry| !matches!(*entry, "" | "-1" | "none")).count() as u32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::flags;

    #[test]
    fn the_shard_count_follows_the_flags_and_then_the_gpus() {
        for (line, gpus, count) in [
            ("", 0, Some(1)),
            ("", 4, Some(4)),
            ("--device cpu", 4, Some(1)),
            ("--num-shard 2", 4, Some(2)),
            ("--num-replicas 2", 4, Some(2)),
            ("--sharded false", 4, Some(1)),
            ("--sharded false --num-shard 3", 4, Some(3)),
            ("--sharded true", 4, Some(4)),
            ("--sharded true", 1, None),
            ("--sharded true --num-shard 1", 4, None),
        ] {
            assert_eq!(flags(line).shards.count(|| gpus).ok(), count, "{line} with {gpus} GPUs");
        }
    }

    #[test]
    fn replicas_get_gpus_of_their_own() {
        let share = |line, listed: Option<&str>| {
            let gpus = flags(line).shards.gpus_to_share(2, listed.map(String::from), 4)?;
            let shards = Shards { gpus, count: 2, ..flags(line).shards };
            Ok::<_, String>(shards.group_ids().map(|id| shards.share_of(id).remove(0).1).collect::<Vec<_>>())
        };
        assert_eq!(share("--num-replicas 2", None).unwrap(), ["0,1", "2,3"]);
        assert_eq!(share("--num-replicas 2", Some("7, GPU-a,2,5,6")).unwrap(), ["7,GPU-a", "2,5"]);
        assert!(share("--num-replicas 3", None).unwrap_err().ends_with("4 can be seen"));
    }

    #[test]
    fn a_list_of_gpus_is_read_as_cuda_reads_it() {
        for (list, count) in [("", 0), ("-1", 0), ("none", 0), ("3", 1), ("0, 1,", 2), ("GPU-a,GPU-b,-1,2", 2)] {
            assert_eq!(count_visible_gpus(Some(list), 4), count, "{list}");
        }
        assert_eq!([None, Some("all"), Some("void")].map(|list| count_visible_gpus(list, 4)), [4; 3]);
    }
}
