//! A router in a process of its own, with the benchmark in the launcher's place and the shards on one of its threads.

use std::{
    env, fs,
    net::SocketAddr,
    os::fd::AsRawFd,
    path::PathBuf,
    process::{self, Child, Stdio},
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use serde_json::{from_value, json};
use socket2::SockRef;
use text_gen_control::{Command, Http, Receiver, Report, Sender, Settings, Timeouts, VERSION, split};
use text_gen_proto::shard_server::ShardServer;
use tokio::{
    net::{TcpSocket, UnixListener, UnixStream},
    runtime::{Builder, Runtime},
    task::JoinSet,
};
use tokio_stream::wrappers::UnixListenerStream;

use crate::{
    model,
    shard::{Device, SimulatedShard, Tally},
};

/// The first argument that makes this program the router.
pub const AS_ROUTER: &str = "--as-router";

static SHARDS: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("shards").enable_all().build().unwrap());

pub struct Rig {
    pub address: SocketAddr,
    pub tally: Arc<Mutex<Tally>>,
    pub router: Child,
    directory: PathBuf,
    /// The router exits when these close.
    control: (Sender<Command>, Receiver<Report>),
    shards: JoinSet<Result<(), tonic::transport::Error>>,
}

impl Rig {
    /// `batch` is the most rows in one replica's step.
    pub async fn start(replicas: usize, device: Device, batch: usize) -> Self {
        let directory = env::temp_dir().join(format!("text-gen-bench-{:x}", rand::random::<u64>()));
        fs::create_dir(&directory).unwrap();
        let (address, router, control) = spawn_router();
        let (tally, shards) = Default::default();
        let mut rig = Self { address, tally, router, directory, control: split(control), shards };

        rig.command(Command::Configure(Box::new(rig.settings(batch)))).await;
        rig.command(Command::Model(model::write(&rig.directory))).await;
        for id in 0..replicas {
            let address = rig.add_shard(id, device);
            rig.command(Command::Group(from_value(json!({"id": id, "addresses": [address]})).unwrap())).await;
            let report = rig.control.1.receive().await.unwrap();
            assert!(matches!(report, Some(Report::Ready(_))), "the router did not start: {report:?}");
        }
        rig.take_tally();
        rig
    }

    /// What the shards have seen since the last call.
    pub fn take_tally(&self) -> Tally {
        std::mem::take(&mut self.tally.lock().unwrap())
    }

    async fn command(&mut self, command: Command) {
        self.control.0.send(&command).await.unwrap();
    }

    fn settings(&self, batch: usize) -> Settings {
        let limits = json!({
            "max_concurrent_requests": 16_384, "max_batch_size": batch, "max_client_batch_size": 1,
            "validation_workers": 2, "prefix_caching": true, "grammar_support": true,
            "watermark_gamma": 0.5, "watermark_delta": 2.0, "speculate": 8,
        });
        Settings {
            version: VERSION.to_owned(),
            run_directory: self.directory.clone(),
            limits: from_value(limits).unwrap(),
            http: Http::default(),
            otlp: None,
            router_command: None,
            timeouts: Timeouts {
                step: None,
                call: Duration::from_secs(300),
                recovery: Duration::from_secs(300),
                client: Duration::from_secs(75),
            },
        }
    }

    fn add_shard(&mut self, id: usize, device: Device) -> String {
        let (path, _on_their_thread) = (self.directory.join(format!("shard-{id}")), SHARDS.enter());
        let incoming = UnixListenerStream::new(UnixListener::bind(&path).unwrap());
        let service = ShardServer::new(SimulatedShard { device, tally: self.tally.clone() });
        self.shards.spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        format!("unix://{}", path.display())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        drop(self.router.kill());
        drop(self.router.wait());
        drop(fs::remove_dir_all(&self.directory));
    }
}

/// It writes its usual log, which nobody reads.
fn spawn_router() -> (SocketAddr, Child, UnixStream) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (listener, (ours, theirs)) = (socket.listen(4096).unwrap(), UnixStream::pair().unwrap());
    SockRef::from(&listener).set_cloexec(false).unwrap();
    SockRef::from(&theirs).set_cloexec(false).unwrap();
    let router = process::Command::new(env::current_exe().unwrap())
        .args([AS_ROUTER, "--listener-fd", &listener.as_raw_fd().to_string()])
        .args(["--control-fd", &theirs.as_raw_fd().to_string()])
        .env_remove("LOG_LEVEL")
        .stdout(Stdio::null())
        .spawn();
    (listener.local_addr().unwrap(), router.unwrap(), ours)
}
