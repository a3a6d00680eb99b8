//! How much memory requests may hold, from what the process's rlimits, its cgroups and the machine leave.

use std::{fs, path::Path, sync::OnceLock};

use rlimit::Resource;

const MIB: usize = 1 << 20;
/// With less, ordinary requests would be refused.
const MIN_USABLE: usize = 128 * MIB;

/// As things stood when the model had loaded.
static BASELINE: OnceLock<Baseline> = OnceLock::new();

struct Baseline {
    /// The router's part of the memory that it shares with the shards.
    shared: usize,
    data: usize,
    address_space: usize,
}

/// What memory is held for. Each use has a limit of its own, so that none can starve another.
#[derive(Clone, Copy)]
pub enum Use {
    /// Bodies, from their first byte until they are parsed.
    Bodies,
    /// The one large body that is being parsed and translated.
    Parsing,
    /// Requests that wait to be tokenized.
    Prompts,
    /// The one large request that is being rendered and tokenized.
    Tokenizing,
    /// The tokens of open sequences' prompts.
    Sequences,
    /// Replies that have started may grow to twice this.
    Replies,
    /// Tokens that streams have yet to read.
    Streams,
    /// The responses that later requests may refer to.
    Store,
    /// The embeddings of images, both those of open sequences and recent ones.
    Images,
}

impl Use {
    /// Its part of the usable memory. Without images, a sixth is left over for threads, buffers and the allocator.
    pub fn share(self) -> usize {
        let thirty_seconds = match self {
            Self::Parsing => 8,
            Self::Tokenizing | Self::Replies | Self::Images => 4,
            Self::Bodies | Self::Prompts => 2,
            Self::Sequences | Self::Streams | Self::Store => 1,
        };
        usable() / 32 * thirty_seconds
    }

    /// What several requests may hold together, however much memory there is.
    pub fn ceiling(self) -> usize {
        match self {
            Self::Bodies | Self::Prompts | Self::Replies | Self::Store => 256 * MIB,
            Self::Streams => 128 * MIB,
            Self::Parsing | Self::Tokenizing | Self::Sequences | Self::Images => usize::MAX,
        }
    }

    pub fn limit(self) -> usize {
        self.share().min(self.ceiling())
    }
}

/// Call it once the tokenizer and the weights are loaded. Until then, only the ceilings hold.
pub fn measure() {
    let status = |name| kibibytes(Path::new("/proc/self/status"), name).unwrap_or(0);
    // A KV cache takes its memory as it fills, so half of what is free now is left to the shards.
    let shared = free_memory(Path::new("/")) / 2;
    BASELINE.get_or_init(|| Baseline { shared, data: status("VmData:"), address_space: status("VmSize:") });
}

/// The rlimits are read each time, since `prlimit` can change them.
fn usable() -> usize {
    let Some(Baseline { shared, data, address_space }) = BASELINE.get() else { return usize::MAX };
    let left = |resource: Resource, used| {
        resource.get_soft().map_or(usize::MAX, |limit| (limit as usize).saturating_sub(used))
    };
    // Each thread's heap reserves far more addresses than it uses.
    left(Resource::DATA, *data).min(left(Resource::AS, *address_space) / 2).min(*shared).max(MIN_USABLE)
}

/// The least that the machine or any enclosing cgroup, of either version, has left. Only Linux tells.
fn free_memory(root: &Path) -> usize {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let folders = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, controller @ ("" | "memory"), path] => Some((root.join("sys/fs/cgroup").join(controller), path)),
        _ => None,
    });
    // In a container, only the top of the path may exist.
    let folders = folders.flat_map(|(top, path)| {
        Path::new(path.trim_start_matches('/')).ancestors().map(move |ancestor| top.join(ancestor))
    });
    let free = folders.filter_map(|folder| {
        let number = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<usize>().ok();
        let limit = ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter().filter_map(number).min()?;
        // Cached files do not count, since the kernel drops them on demand.
        let used = ["anon", "total_rss"].iter().find_map(|name| field(&folder.join("memory.stat"), name));
        Some(limit.saturating_sub(used.unwrap_or(0)))
    });
    free.chain(kibibytes(&root.join("proc/meminfo"), "MemAvailable:")).min().unwrap_or(usize::MAX)
}

/// In bytes, a size that a file in /proc gives in KiB.
pub fn kibibytes(file: &Path, name: &str) -> Option<usize> {
    Some(field(file, name)? << 10)
}

fn field(file: &Path, name: &str) -> Option<usize> {
    fs::read_to_string(file).ok()?.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> usize {
        let root = std::env::temp_dir().join(format!("text-gen-test-{:x}", rand::random::<u64>()));
        for (name, text) in files.iter().chain(&[("proc/meminfo", "MemTotal: 9 kB\nMemAvailable: 8 kB")]) {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), text).unwrap();
        }
        let free = free_memory(&root);
        fs::remove_dir_all(root).unwrap();
        free
    }

    #[test]
    fn the_tightest_cgroup_counts_and_its_cached_files_do_not() {
        assert_eq!(free_with(&[]), 8192);
        let nested = [
            ("proc/self/cgroup", "0::/pod/server\n"),
            ("sys/fs/cgroup/pod/server/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/server/memory.high", "6000\n"),
            ("sys/fs/cgroup/pod/memory.max", "7000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2000\nfile 4000\n"),
        ];
        assert_eq!([free_with(&nested[..3]), free_with(&nested)], [6000, 5000]);
        let container = [
            ("proc/self/cgroup", "5:cpu:/docker/1\n4:memory:/docker/1\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_cache 2500\ntotal_rss 1000\n"),
        ];
        assert_eq!(free_with(&container), 3000);
    }
}
