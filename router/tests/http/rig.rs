//! A router with fake shards, and the test in the launcher's place.

use std::{fs, io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use serde_json::{Map, Value, json};
use text_gen_control::*;
use text_gen_proto::{StartResponse, shard_server::ShardServer};
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    sync::Barrier,
    task::JoinHandle,
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Status;

use crate::{
    client::{Call, in_time},
    shard::{EOS, FakeShard, IMAGE, facts},
};

pub const TIMEOUTS: Timeouts = Timeouts {
    step: None,
    call: Duration::from_secs(300),
    recovery: Duration::from_secs(300),
    client: Duration::from_secs(75),
};

pub fn flags() -> Limits {
    Limits {
        max_concurrent_requests: 128,
        max_input_tokens: None,
        max_total_tokens: None,
        max_batch_prefill_tokens: None,
        max_batch_total_tokens: None,
        max_batch_size: None,
        max_stop_sequences: None,
        max_top_n_tokens: None,
        max_best_of: None,
        max_client_batch_size: 64,
        payload_limit: None,
        validation_workers: 2,
        prefix_caching: true,
        // Tests count steps.
        speculate: 0,
        grammar_support: true,
        watermark_gamma: 0.5,
        watermark_delta: 2.0,
        images: Images::default(),
    }
}

pub struct Rig {
    pub address: SocketAddr,
    pub directory: PathBuf,
    pub shards: Vec<FakeShard>,
    pub router: JoinHandle<io::Result<()>>,
    pub commands: Option<Sender<Command>>,
    reports: Receiver<Report>,
    generation: u32,
}

impl Rig {
    /// A router that has its settings and nothing else.
    pub async fn new(limits: Limits) -> Self {
        Self::with_timeouts(limits, TIMEOUTS).await
    }

    pub async fn with_timeouts(limits: Limits, timeouts: Timeouts) -> Self {
        let directory = std::env::temp_dir().join(format!("text-gen-test-{:x}", rand::random::<u64>()));
        fs::create_dir(&directory).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let router = tokio::spawn(text_gen_router::serve(listener, theirs));
        let (mut commands, reports) = split(ours);
        let settings = Settings {
            timeouts,
            version: VERSION.to_owned(),
            run_directory: directory.clone(),
            limits,
            http: Http::default(),
            otlp: None,
            router_command: None,
        };
        commands.send(&Command::Configure(Box::new(settings))).await.unwrap();
        Self { address, directory, shards: Vec::new(), router, commands: Some(commands), reports, generation: 0 }
    }

    /// A router that is serving on two ranks.
    pub async fn ready(limits: Limits) -> Self {
        let mut rig = Self::new(limits).await;
        rig.send_model().await;
        rig.revive().await;
        rig
    }

    /// Gives the router two new ranks, and waits until they serve.
    pub async fn revive(&mut self) {
        self.send_group(vec![Ok(facts()); 2]).await;
        assert!(matches!(self.report().await, Report::Ready(_)));
    }

    /// Waits for the loss of a group, and puts it down to a kill from outside.
    pub async fn loss(&mut self) -> Loss {
        let (loss, verdict) = self.loss_by(Cause::External).await;
        assert_eq!(verdict, Verdict::Unexplained);
        loss
    }

    pub async fn loss_by(&mut self, cause: Cause) -> (Loss, Verdict) {
        let report = self.report().await;
        let Report::Lost(loss) = report else { panic!("{report:?} is not a loss") };
        self.command(Command::Diagnosis { group: loss.group, cause }).await;
        match self.report().await {
            Report::Verdict { group, verdict } if group == loss.group => (loss, verdict),
            report => panic!("{report:?} is not the verdict"),
        }
    }

    pub async fn command(&mut self, command: Command) {
        self.commands.as_mut().unwrap().send(&command).await.unwrap();
    }

    pub async fn report(&mut self) -> Report {
        in_time(self.reports.receive()).await.unwrap().expect("the router closed the control stream")
    }

    pub async fn failure(&mut self) -> Failure {
        match self.report().await {
            Report::Failed(failure) | Report::Lost(Loss { failure, .. }) => failure,
            report => panic!("{report:?} is not a failure"),
        }
    }

    pub async fn send_model(&mut self) {
        self.command(Command::Model(self.write_model(Vec::new()))).await;
    }

    /// `words` are further tokens, which the fake shards never sample.
    pub fn write_model(&self, words: Vec<String>) -> Model {
        // No token spells the byte 7F, so that a grammar can come to a dead end.
        let name = |byte| if byte == 0x7f { "unused".to_owned() } else { format!("<0x{byte:02X}>") };
        let names = (0..EOS).map(name).chain(["<eos>".to_owned()]).chain(words);
        let vocab: Map<_, _> = names.zip(0..).map(|(name, id)| (name, json!(id))).collect();
        let added = ["<eos>", IMAGE].into_iter().filter_map(|name| {
            Some(json!({
                "id": vocab.get(name)?, "content": name, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }))
        });
        let file = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
            "decoder": {"type": "ByteFallback"},
            "added_tokens": Vec::from_iter(added),
        });
        let tokenizer = self.directory.join("tokenizer.json");
        fs::write(&tokenizer, file.to_string()).unwrap();
        Model { id: "parrot".to_owned(), tokenizer, ..Model::default() }
    }

    /// One rank for each answer to `Start`.
    pub async fn send_group(&mut self, responses: Vec<Result<StartResponse, Status>>) {
        self.send_replica(0, responses).await;
    }

    pub async fn send_replica(&mut self, id: u32, responses: Vec<Result<StartResponse, Status>>) {
        let all_ranks = Arc::new(Barrier::new(responses.len()));
        let mut addresses = Vec::new();
        self.generation += 1;
        self.shards.clear();
        for (rank, response) in responses.into_iter().enumerate() {
            let path = self.directory.join(format!("shard-{}-{rank}", self.generation));
            let incoming = UnixListenerStream::new(UnixListener::bind(&path).unwrap());
            let shard = FakeShard::new(rank, response, all_ranks.clone());
            tokio::spawn(
                tonic::transport::Server::builder().serve_with_incoming(ShardServer::new(shard.clone()), incoming),
            );
            self.shards.push(shard);
            addresses.push(format!("unix://{}", path.display()));
        }
        self.command(Command::Group(Group { id, addresses, tls: None })).await;
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        Call::send(self.address, &format!("GET {path}"), "text/plain", "").await.reply().await
    }

    pub async fn call(&self, path: &str, body: Value) -> Call {
        Call::send(self.address, &format!("POST {path}"), "application/json", &body.to_string()).await
    }

    pub async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        self.call(path, body).await.reply().await
    }

    /// A stream that the router has accepted.
    pub async fn open(&self, path: &str, body: Value) -> Call {
        let mut call = self.call(path, body).await;
        assert_eq!(call.status().await, 200);
        call
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        drop(fs::remove_dir_all(&self.directory));
    }
}

/// A TGI request.
pub fn ask(inputs: &str, max_new_tokens: u32) -> Value {
    json!({"inputs": inputs, "parameters": {"max_new_tokens": max_new_tokens}})
}
