//! Accepts HTTP connections, and bounds how many there are and how long each may keep the server waiting.

use std::{future::pending, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    task::JoinSet,
};

use crate::api;

const MAX_HEAD_BYTES: usize = 64 << 10;
const LEAST_CONNECTIONS: u64 = 4096;
const CONNECTIONS_PER_REQUEST: u64 = 4;
/// Connections past the limit, which get one quick answer. Probes get their usual one.
const SPARE_CONNECTIONS: u64 = 32;
const SPARE_TIMEOUT: Duration = Duration::from_secs(2);
/// For the shards, the runtime and the log.
const RESERVED_FILES: u64 = 96;
/// After `accept` fails, which it goes on doing while files or memory are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How many connections are served at once. Raises the process's limit on open files to make room, if it can.
pub fn limit(max_concurrent_requests: u32) -> u64 {
    let wanted = LEAST_CONNECTIONS.max(CONNECTIONS_PER_REQUEST * u64::from(max_concurrent_requests));
    let others = SPARE_CONNECTIONS + RESERVED_FILES;
    let files = rlimit::increase_nofile_limit(wanted + others).unwrap_or(wanted + others);
    let limit = files.saturating_sub(others).clamp(1, wanted);
    if limit < max_concurrent_requests.into() {
        tracing::warn!("Only {limit} connections fit the limit of {files} open files. Raise it with ulimit -n");
    }
    limit
}

/// Serves until `stop` changes or is dropped, and then until the replies that have begun are sent.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    limit: u64,
    timeout: Duration,
    mut stop: watch::Receiver<()>,
) {
    let (places, crowded) = (Arc::new(Semaphore::new(limit as usize)), api::crowded(routes.clone(), limit));
    let mut connections = JoinSet::new();
    loop {
        let has_room = (connections.len() as u64) < limit + SPARE_CONNECTIONS;
        let socket = tokio::select! {
            biased;
            _ = stop.changed() => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if has_room => match accepted {
                Ok((socket, _)) => socket,
                Err(error) => {
                    tracing::warn!(%error, "A connection could not be accepted");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            },
        };
        match places.clone().try_acquire_owned() {
            Ok(place) => {
                let talk = talk(socket, routes.clone(), timeout, Some(stop.clone()));
                connections.spawn(async move {
                    talk.await;
                    drop(place);
                })
            }
            Err(_) => {
                let talk = tokio::time::timeout(2 * SPARE_TIMEOUT, talk(socket, crowded.clone(), SPARE_TIMEOUT, None));
                connections.spawn(async { drop(talk.await) })
            }
        };
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

/// With no `stop` to wait for, the connection ends after one reply.
async fn talk(mut socket: TcpStream, routes: Router, timeout: Duration, stop: Option<watch::Receiver<()>>) {
    // Without this, a token would wait for the last one to be acknowledged.
    drop(socket.set_nodelay(true));
    give_up_on_silence(&socket, timeout);
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(timeout)
        .max_header_size(MAX_HEAD_BYTES)
        .keep_alive(stop.is_some());
    let mut connection = builder.serve_connection(TokioIo::new(&mut socket), TowerToHyperService::new(routes));
    let stopped = async {
        match stop {
            Some(mut stop) => drop(stop.changed().await),
            None => pending().await,
        }
    };
    let outcome = tokio::select! {
        outcome = &mut connection => outcome,
        () = stopped => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
        }
    };
    // An idle connection is closed without a word, which a client could take for the reply to its next request.
    if outcome.is_err_and(|error| error.is_timeout()) && !connection.into_parts().read_buf.is_empty() {
        drop(tokio::time::timeout(SPARE_TIMEOUT, socket.write_all(api::late_head(timeout).as_bytes())).await);
    }
}

/// Ends the connection of a client that has vanished, or that takes none of its reply, so that its place is freed.
fn give_up_on_silence(socket: &TcpStream, timeout: Duration) {
    let socket = SockRef::from(socket);
    drop(socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(timeout)));
    #[cfg(target_os = "linux")]
    drop(socket.set_tcp_user_timeout(Some(timeout)));
}
