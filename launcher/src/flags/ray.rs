//! Replicas on the hosts of a Ray cluster.

use clap::Args;
use serde::Serialize;
use text_gen_control::parsers::positive;

/// As `text_gen.cluster.job` reads it.
#[derive(Debug, Serialize)]
pub struct Ray {
    address: String,
    cpus: Option<u32>,
    wait: Option<u32>,
}

#[derive(Debug, Args)]
pub struct RayFlags {
    /// Run the replicas on the Ray cluster with this head, HOST:PORT or auto. This machine must be one of its nodes.
    /// Its variable is TEXT_GEN_RAY_ADDRESS, since Ray sets RAY_ADDRESS for all that it runs
    #[arg(long, env = "TEXT_GEN_RAY_ADDRESS", value_name = "ADDRESS", value_parser = address)]
    ray_address: Option<String>,
    /// The CPUs that each replica reserves [default: one for each shard on GPUs, else as many as every replica can have]
    #[arg(long, env, value_name = "N", value_parser = positive(), requires = "ray_address")]
    ray_cpus: Option<u32>,
    /// How long the start waits for the cluster to grow or make room [default: one that is too small is refused]
    #[arg(long, env, value_name = "SECONDS", value_parser = positive(), requires = "ray_address")]
    ray_wait: Option<u32>,
}

impl RayFlags {
    pub fn resolve(self) -> Option<Ray> {
        Some(Ray { address: self.ray_address?, cpus: self.ray_cpus, wait: self.ray_wait })
    }
}

/// Ray's `local` would start a cluster, and its client would hide from the launcher whether the router can get there.
fn address(text: &str) -> Result<String, &'static str> {
    if text.contains("://") {
        return Err(
            "Ray's client and job server cannot be used. Start the launcher on a node of the cluster, and give \
                    the HOST:PORT that `ray start --address` takes",
        );
    }
    let has_port = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0);
    if text == "auto" || text.rsplit_once(':').is_some_and(has_port) {
        Ok(text.to_owned())
    } else {
        Err("it must be auto or the head's HOST:PORT, such as 10.0.0.1:6379")
    }
}
