//! Accepts HTTP connections, and bounds how many there are and how long each may keep the server waiting.

mod idle;
mod watched;

use std::{
    convert::Infallible,
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    http::{Request, Uri},
};
use futures_util::FutureExt;
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use self::{
    idle::{Entry, Table},
    watched::{ReplyBody, RequestBody, Socket},
};
use crate::api;

const MAX_HEAD_BYTES: usize = 64 << 10;
const LEAST_CONNECTIONS: u64 = 4096;
const CONNECTIONS_PER_REQUEST: u64 = 4;
/// Open besides the busy ones, so that a full server can still answer probes and refuse work.
const SPARE_CONNECTIONS: u64 = 32;
/// Between two tries to find a connection that has been idle for long enough to be closed.
const EVICTION_PAUSE: Duration = Duration::from_millis(10);
/// For the shards, the runtime and the log.
const RESERVED_FILES: u64 = 96;
/// After `accept` fails, which it goes on doing while files or memory are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How many connections may be busy at once. Raises the process's limit on open files to make room, if it can.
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
    let (table, mut connections) = (Arc::new(Table::default()), JoinSet::new());
    loop {
        let socket = tokio::select! {
            biased;
            _ = stop.changed() => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => socket,
                Err(error) => {
                    tracing::warn!(%error, "A connection could not be accepted");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            },
        };
        while connections.len() as u64 >= limit + SPARE_CONNECTIONS {
            table.evict_one();
            drop(tokio::time::timeout(EVICTION_PAUSE, connections.join_next()).await);
        }
        connections.spawn(serve_connection(
            socket,
            Arc::new(table.add()),
            routes.clone(),
            limit,
            timeout,
            stop.clone(),
        ));
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

async fn serve_connection(
    mut stream: TcpStream,
    entry: Arc<Entry>,
    routes: Router,
    limit: u64,
    timeout: Duration,
    mut stop: watch::Receiver<()>,
) {
    // Without this, a token would wait for the last one to be acknowledged.
    drop(stream.set_nodelay(true));
    give_up_on_silence(&stream, timeout);
    let (routes, unanswered) = (TowerToHyperService::new(routes), Mutex::new(None));
    let swap_unanswered = |uri| mem::replace(&mut *unanswered.lock().expect("nothing panics under this lock"), uri);
    let service = service_fn(|mut request: Request<Incoming>| {
        swap_unanswered(Some(request.uri().clone()));
        let has_room = entry.begin_request(limit);
        let request = if has_room {
            request.map(|body| Body::new(RequestBody { body, entry: entry.clone() }))
        } else {
            request.extensions_mut().insert(api::OverConnectionLimit(limit));
            request.map(Body::new)
        };
        routes.call(request).map(|response| {
            swap_unanswered(None);
            Ok::<_, Infallible>(response?.map(|body| ReplyBody { body, entry: entry.clone() }))
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(timeout).max_header_size(MAX_HEAD_BYTES);
    // No budget counts this buffer, which would grow to 400 KiB.
    builder.max_buf_size(2 * MAX_HEAD_BYTES);
    let mut connection = builder.serve_connection(TokioIo::new(Socket { stream: &mut stream, entry: &entry }), service);
    let outcome = tokio::select! {
        // A request that has arrived is read first, which saves its connection.
        biased;
        outcome = &mut connection => Some(outcome),
        _ = stop.changed() => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            Some((&mut connection).await)
        }
        () = entry.evicted() => None,
    };
    let uri = swap_unanswered(None);
    let has_begun = !connection.into_parts().read_buf.is_empty() || uri.is_some();
    let raw_reply = match outcome {
        Some(Err(error)) if error.is_parse() => return api::log_unreadable_head(&error),
        Some(Err(error)) if error.is_timeout() && has_begun => api::late_head(timeout),
        None if has_begun => api::evicted(limit, uri.as_ref().map_or("", Uri::path)),
        // Between requests a connection is closed without a word, which a client could take for its next reply.
        _ => return,
    };
    drop(stream.try_write(raw_reply.as_bytes()));
}

/// Ends the connection of a client that has vanished, or that takes none of its reply, so that its permit is freed.
fn give_up_on_silence(socket: &TcpStream, timeout: Duration) {
    let socket = SockRef::from(socket);
    drop(socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(timeout)));
    #[cfg(target_os = "linux")]
    drop(socket.set_tcp_user_timeout(Some(timeout)));
}
