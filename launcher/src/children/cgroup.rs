//! What the kernel records when it kills a process for lack of memory.

use std::{
    fs,
    path::{Path, PathBuf},
};

use indicatif::HumanBytes;

/// The count of such kills in this process's cgroup, or else on the machine, as it stood at one moment.
pub struct OomKills {
    file: PathBuf,
    count: u64,
}

impl OomKills {
    pub fn now(root: &Path) -> Option<Self> {
        let file = root.join("proc/vmstat");
        Self::in_cgroup(root).or_else(|| Some(Self { count: read_count(&file)?, file }))
    }

    fn in_cgroup(root: &Path) -> Option<Self> {
        let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
        groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let (mount, name) = match controllers {
                "" => (root.join("sys/fs/cgroup"), "memory.events"),
                "memory" => (root.join("sys/fs/cgroup/memory"), "memory.oom_control"),
                _ => return None,
            };
            // A container often has its own group mounted as the top, while /proc still gives the host's path.
            let files = [mount.join(group.trim_start_matches('/')).join(name), mount.join(name)];
            files.into_iter().find_map(|file| Some(Self { count: read_count(&file)?, file }))
        })
    }

    /// The evidence in words, if the count has risen since.
    pub fn since(&self) -> Option<String> {
        let count = read_count(&self.file).filter(|count| *count > self.count)?;
        let mut evidence = format!("oom_kill in {} rose from {} to {count}", self.file.display(), self.count);
        let limit = ["memory.max", "memory.limit_in_bytes"]
            .iter()
            .find_map(|name| fs::read_to_string(self.file.with_file_name(name)).ok()?.trim().parse::<u64>().ok());
        // Version 1 spells "no limit" as a number near 2^63.
        if let Some(limit) = limit.filter(|limit| *limit < 1 << 62) {
            evidence += &format!(", and the cgroup's limit is {}", HumanBytes(limit));
        }
        Some(evidence)
    }
}

fn read_count(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_any_cgroup_the_machines_count_is_read() {
        let root = tempfile::tempdir().unwrap();
        let file = root.path().join("proc/vmstat");
        fs::create_dir(root.path().join("proc")).unwrap();
        fs::write(&file, "pgfault 7\noom_kill 0\n").unwrap();
        let before = OomKills::now(root.path()).unwrap();
        fs::write(&file, "pgfault 9\noom_kill 1\n").unwrap();
        assert!(before.since().unwrap().ends_with("vmstat rose from 0 to 1"));
    }

    #[test]
    fn only_a_new_kill_is_evidence() {
        for (groups, folder, events, limit) in [
            ("0::/pod/a\n", "sys/fs/cgroup/pod/a", "memory.events", "memory.max"),
            ("4:memory:/docker/a\n0::/\n", "sys/fs/cgroup/memory", "memory.oom_control", "memory.limit_in_bytes"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let folder = root.path().join(folder);
            fs::create_dir_all(&folder).unwrap();
            fs::create_dir_all(root.path().join("proc/self")).unwrap();
            fs::write(root.path().join("proc/self/cgroup"), groups).unwrap();
            fs::write(folder.join(limit), "2147483648\n").unwrap();
            fs::write(folder.join(events), "oom_kill_disable 0\noom_kill 2\n").unwrap();

            let before = OomKills::now(root.path()).unwrap();
            assert_eq!(before.since(), None);
            fs::write(folder.join(events), "oom_kill_disable 0\noom_kill 3\n").unwrap();
            let evidence = before.since().unwrap();
            assert!(evidence.ends_with("rose from 2 to 3, and the cgroup's limit is 2.00 GiB"), "{evidence}");
        }
    }
}
