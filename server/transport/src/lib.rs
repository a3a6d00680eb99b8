//! The shard's end of gRPC. A thread of its own works the socket, and hands calls to code that may block.
//!
//! grpcio's server would do this in Python between two steps, while the kernels wait.

mod access;
mod calls;

use std::{io, path::Path, thread, time::Duration};

pub use calls::{Call, Run, Start};
use futures_util::{Stream, StreamExt, stream};
use text_gen_proto::shard_server::ShardServer;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
    runtime::{self, Runtime},
    sync::mpsc,
};
use tonic::{
    service::interceptor::InterceptedService,
    transport::{
        Server,
        server::{Connected, TcpIncoming},
    },
};

use crate::{access::Guard, calls::Reception};

/// Large enough that no step or masks wait for a window update.
const WINDOW_BYTES: u32 = 16 << 20;
/// After `accept` fails, which it goes on doing while files or memory are short. tonic would try again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Listener {
    /// As the router takes it.
    pub address: String,
    calls: mpsc::UnboundedReceiver<Call>,
}

impl Listener {
    /// Takes any call, so `path` has to be in a folder that only the user can enter.
    pub fn on_socket(path: &Path) -> io::Result<Self> {
        let runtime = new_runtime()?;
        let socket = runtime.block_on(async { UnixListener::bind(path) })?;
        let connections = stream::poll_fn(move |context| socket.poll_accept(context).map_ok(|pair| pair.0).map(Some));
        Self::serve(runtime, connections, Guard::open(), format!("unix://{}", path.display()))
    }

    /// On a port that the system picks. Takes only the calls that carry `secret`.
    pub fn on_tcp(host: &str, secret: &str) -> io::Result<Self> {
        let (runtime, guard) = (new_runtime()?, Guard::demanding(secret)?);
        let socket = runtime.block_on(TcpListener::bind((host, 0)))?;
        let address = format!("http://{}", socket.local_addr()?);
        Self::serve(runtime, TcpIncoming::from(socket).with_nodelay(Some(true)), guard, address)
    }

    /// Waits for the next call. `None` if the socket's thread has ended.
    pub fn accept(&mut self) -> Option<Call> {
        self.calls.blocking_recv()
    }

    fn serve<C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
        runtime: Runtime,
        connections: impl Stream<Item = io::Result<C>> + Send + 'static,
        guard: Guard,
        address: String,
    ) -> io::Result<Self> {
        let (sender, calls) = mpsc::unbounded_channel();
        let service = ShardServer::new(Reception(sender.clone())).max_decoding_message_size(usize::MAX);
        let connections = connections.then(async |accepted| {
            if accepted.is_err() {
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
            accepted
        });
        let serve = async move {
            let server = Server::builder()
                .initial_stream_window_size(WINDOW_BYTES)
                .initial_connection_window_size(WINDOW_BYTES)
                .serve_with_incoming(InterceptedService::new(service, guard), connections);
            tokio::select! {
                _ = server => {}
                () = sender.closed() => {}
            }
        };
        thread::Builder::new().name("grpc".to_owned()).spawn(move || runtime.block_on(serve))?;
        Ok(Self { address, calls })
    }
}

fn new_runtime() -> io::Result<Runtime> {
    runtime::Builder::new_current_thread().enable_io().enable_time().build()
}
