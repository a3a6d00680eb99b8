//! gRPC to the ranks of one group.

mod tcp;

use std::{
    error::Error,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::try_join_all;
use text_gen_control::{Failure, Group, TLS_NAME, Tls, VERSION};
use text_gen_proto::{
    Masks, RunRequest, StartRequest, StartResponse, Step, StepResult, run_request::Message, shard_client::ShardClient,
};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Code, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use self::tcp::Witness;

/// Large enough that no result waits for a window update.
const WINDOW_BYTES: u32 = 1 << 28;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A host that is cut off closes no connection, so pings find it. A shard answers them on a thread that needs no GIL.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// How long after a call has broken off the loss of its replica is sure to be noticed, if there was one.
pub const LOSS_DELAY: Duration = Duration::from_secs(10);

pub type Client = ShardClient<Channel>;

struct Rank {
    client: Client,
    /// For a rank on another host.
    witness: Option<Witness>,
}

pub struct Ranks {
    /// For the calls beside the steps.
    pub clients: Vec<Client>,
    /// The pipeline's depth bounds what these hold.
    steps: Vec<mpsc::UnboundedSender<RunRequest>>,
    results: mpsc::UnboundedReceiver<Result<StepResult, Failure>>,
    /// Ended with the ranks, also when a peer never answers again.
    _relays: JoinSet<()>,
}

impl Ranks {
    /// Starts every rank and opens its stream of steps. The response holds for the whole group.
    pub async fn start(group: &Group, request: StartRequest) -> Result<(Self, StartResponse), Failure> {
        let starts = (0..group.addresses.len()).map(|rank| start_rank(group, rank, request.clone()));
        let (ranks, responses): (Vec<_>, Vec<_>) = try_join_all(starts).await?.into_iter().unzip();
        let response = responses
            .into_iter()
            .reduce(|first, other| StartResponse { pool_blocks: crate::limits::smaller_pools(&first, &other), ..first })
            .ok_or_else(|| shard_failure("A shard group is empty".to_owned(), "It has no addresses.".to_owned()))?;

        let clients = ranks.iter().map(|rank| rank.client.clone()).collect();
        let (inbox, results) = mpsc::unbounded_channel();
        let (mut steps, mut relays) = (Vec::new(), JoinSet::new());
        for (rank, Rank { client, witness }) in ranks.into_iter().enumerate() {
            let (sender, receiver) = mpsc::unbounded_channel();
            steps.push(sender);
            let inbox = inbox.clone();
            relays.spawn(async move {
                let what = format!("The router lost shard {rank}");
                let failure = match relay(client, receiver, &inbox).await {
                    Ok(()) => shard_failure(what, "It closed its stream of steps.".to_owned()),
                    Err(status) => explain(what, &status, witness.as_ref()),
                };
                drop(inbox.send(Err(failure)));
            });
        }
        Ok((Self { clients, steps, results, _relays: relays }, response))
    }

    /// A rank that cannot take the step shows up in `poll_receive`.
    pub fn send(&self, step: Step) {
        let request = RunRequest { message: Some(Message::Step(step)) };
        for (rank, request) in self.steps.iter().zip(std::iter::repeat_n(request, self.steps.len())) {
            drop(rank.send(request));
        }
    }

    pub fn send_masks(&self, masks: Masks) {
        drop(self.steps[0].send(RunRequest { message: Some(Message::Masks(masks)) }));
    }

    /// The next result, or the failure of any rank.
    pub fn poll_receive(&mut self, context: &mut Context) -> Poll<Result<StepResult, Failure>> {
        self.results.poll_recv(context).map(|result| result.expect("a relay reports its own end"))
    }
}

async fn start_rank(group: &Group, rank: usize, request: StartRequest) -> Result<(Rank, StartResponse), Failure> {
    let address = &group.addresses[rank];
    let tls = group.tls.as_ref().map(|tls| tls_config(tls, rank));
    let (channel, witness) = connect(address, tls).await.map_err(|error| {
        let (what, why) =
            (format!("The router cannot reach shard {rank}"), format!("{address}: {}", root_cause(&*error)));
        if is_remote(address) { network_failure(what, why) } else { shard_failure(what, why) }
    })?;
    let mut client = ShardClient::new(channel).max_decoding_message_size(usize::MAX);
    let response = match client.start(request).await {
        Ok(response) => response.into_inner(),
        Err(status) if status.code() == Code::FailedPrecondition => {
            return Err(Failure {
                what: format!("Shard {rank} refused to start"),
                why: status.message().to_owned(),
                remedy: "Change what it names, and start again.".to_owned(),
            });
        }
        Err(status) => return Err(explain(format!("Shard {rank} failed to start"), &status, witness.as_ref())),
    };
    if response.version != VERSION {
        return Err(Failure {
            what: format!("Shard {rank} is of another release"),
            why: format!("It is {}, and the router is {VERSION}.", response.version),
            remedy: "Install the same release of text-gen for both.".to_owned(),
        });
    }
    Ok((Rank { client, witness }, response))
}

fn tls_config(Tls { router, shard_certificates }: &Tls, rank: usize) -> ClientTlsConfig {
    ClientTlsConfig::new()
        .identity(Identity::from_pem(&router.certificate, router.key.reveal()))
        .ca_certificate(Certificate::from_pem(&shard_certificates[rank]))
        .domain_name(TLS_NAME)
}

async fn connect(
    address: &str,
    tls: Option<ClientTlsConfig>,
) -> Result<(Channel, Option<Witness>), Box<dyn Error + Send + Sync>> {
    let endpoint = Endpoint::from_shared(address.to_owned())?
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES);
    if !is_remote(address) {
        return Ok((endpoint.connect().await?, None));
    }
    let endpoint = match tls {
        // tonic goes by the scheme, and would send in the clear.
        Some(_) if !address.starts_with("https://") => return Err("it has no TLS".into()),
        Some(tls) => endpoint.tls_config(tls)?,
        None => endpoint,
    };
    let connecting = timeout(CONNECT_TIMEOUT, tcp::connect(endpoint.uri())).await;
    let (connector, witness) = connecting.map_err(|_| format!("no answer for {} s", CONNECT_TIMEOUT.as_secs()))??;
    let endpoint = endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
    Ok((endpoint.connect_with_connector(connector).await?, Some(witness)))
}

fn is_remote(address: &str) -> bool {
    !address.starts_with("unix:")
}

/// Runs as a task, because a rank that has nothing to say may never even send its response headers.
async fn relay(
    mut client: Client,
    steps: mpsc::UnboundedReceiver<RunRequest>,
    inbox: &mpsc::UnboundedSender<Result<StepResult, Failure>>,
) -> Result<(), Status> {
    let mut results = client.run(UnboundedReceiverStream::new(steps)).await?.into_inner();
    while let Some(result) = results.message().await? {
        drop(inbox.send(Ok(result)));
    }
    Ok(())
}

pub fn shard_failure(what: String, why: String) -> Failure {
    Failure { what, why, remedy: "Look for the cause in the shard's log lines; LOG_LEVEL=debug shows more.".to_owned() }
}

fn network_failure(what: String, why: String) -> Failure {
    let remedy = "Check that its host is up, and that this one can reach it on any TCP port.".to_owned();
    Failure { what, why, remedy }
}

fn explain(what: String, status: &Status, witness: Option<&Witness>) -> Failure {
    // A status with no source is the shard's own.
    match witness.filter(|_| status.source().is_some()) {
        Some(witness) if witness.peer_has_closed() => network_failure(what, "It closed the connection.".to_owned()),
        // tonic has other codes for a reset stream and for a breach of HTTP/2, which show that the peer is there.
        Some(_) if matches!(status.code(), Code::Unknown | Code::Unavailable) => {
            network_failure(what, format!("It has answered no ping for {} s.", PING_TIMEOUT.as_secs()))
        }
        _ => shard_failure(what, describe(status)),
    }
}

/// Whether a call has ended because the shard or the way to it has gone, and not with the shard's answer.
pub fn is_broken(status: &Status) -> bool {
    status.source().is_some() || matches!(status.code(), Code::Unavailable | Code::Cancelled)
}

pub fn describe(status: &Status) -> String {
    match status.source() {
        Some(source) => format!("The connection broke: {}.", root_cause(source)),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
