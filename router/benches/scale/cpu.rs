//! CPU time by thread, user and system together, as Linux's scheduler counts it.

use std::{fs, ops::Sub, process, time::Duration};

#[derive(Clone, Copy, Default)]
pub struct CpuTime {
    pub http: Duration,
    pub dispatcher: Duration,
    /// The router's other threads, which read prompts. One ends only after ten idle seconds, so none goes uncounted.
    pub readers: Duration,
    /// The clients and the shards.
    pub benchmark: Duration,
}

impl CpuTime {
    pub fn read(router: u32) -> Self {
        let mut time = Self { benchmark: threads(process::id()).map(|(.., time)| time).sum(), ..Self::default() };
        for (id, name, used) in threads(router) {
            match name.trim() {
                _ if id == router => time.http += used,
                "dispatcher" => time.dispatcher += used,
                _ => time.readers += used,
            }
        }
        time
    }

    pub fn router(&self) -> Duration {
        self.http + self.dispatcher + self.readers
    }
}

impl Sub for CpuTime {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            http: self.http - earlier.http,
            dispatcher: self.dispatcher - earlier.dispatcher,
            readers: self.readers - earlier.readers,
            benchmark: self.benchmark - earlier.benchmark,
        }
    }
}

fn threads(process: u32) -> impl Iterator<Item = (u32, String, Duration)> {
    fs::read_dir(format!("/proc/{process}/task")).expect("this benchmark needs Linux's /proc").map(|entry| {
        let entry = entry.unwrap();
        let read = |name| fs::read_to_string(entry.path().join(name)).unwrap();
        let nanoseconds = read("schedstat").split(' ').next().unwrap().parse().unwrap();
        (entry.file_name().to_string_lossy().parse().unwrap(), read("comm"), Duration::from_nanos(nanoseconds))
    })
}
