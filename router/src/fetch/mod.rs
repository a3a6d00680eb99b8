//! Fetches an image from a client's URL, without letting the client reach into the server's own network.
//!
//! Each host is resolved once and connected to at an address that was checked, so a name cannot change its answer in
//! between. A redirect is checked like the first URL. No proxy is used, since it would resolve the name itself.

mod address;
mod location;
mod network;
#[cfg(test)]
mod tests;

use std::{
    error::Error,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{
    body::Body,
    http::{
        Request, StatusCode,
        header::{ACCEPT, CONTENT_LENGTH, HOST, LOCATION, USER_AGENT},
    },
};
use futures_util::{StreamExt, future::select_ok};
use hyper_util::rt::TokioIo;
use location::Location;
use network::Network;
pub use network::System;
use text_gen_control::{HostPattern, Images, VERSION};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, pki_types::ServerName},
};

const MAX_REDIRECTS: usize = 5;
/// How long an address has before the host's next one is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 16;
const WAYS_OUT: &str = "Send it as a `data:` URL, or list the host in --allowed-image-hosts";

pub struct Fetcher<N = System> {
    network: N,
    listed: Vec<HostPattern>,
    timeout: Duration,
    max_bytes: usize,
}

#[derive(Debug, PartialEq)]
pub enum FetchError<E> {
    /// Continues a sentence about the image. It never holds an address, or anything of a reply but its status.
    Unusable(String),
    NoRoom(E),
}

enum Reply {
    File(Vec<u8>),
    Redirect(String),
}

impl<N: Network> Fetcher<N> {
    pub fn new(flags: &Images, network: N) -> Self {
        Self {
            network,
            listed: flags.allowed_image_hosts.clone(),
            timeout: Duration::from_secs(flags.image_fetch_timeout.into()),
            max_bytes: flags.max_image_bytes as usize,
        }
    }

    /// `make_room` is told of each piece of the file before it is kept.
    pub async fn fetch<E>(
        &self,
        url: &str,
        make_room: &(impl Fn(usize) -> Result<(), E> + Sync),
    ) -> Result<Vec<u8>, FetchError<E>> {
        let mut location = Location::parse(url).map_err(unusable)?;
        if self.timeout.is_zero() {
            return Err(unusable("is a link, and this server fetches none. Send it as a `data:` URL"));
        }
        let following = async {
            for _ in 0..=MAX_REDIRECTS {
                let next = match self.get(&location, make_room).await? {
                    Reply::File(file) => return Ok(file),
                    Reply::Redirect(reference) => location.join(&reference),
                };
                location = next.map_err(|problem| unusable(format!("is redirected to what {problem}")))?;
            }
            Err(unusable(format!("is redirected more than {MAX_REDIRECTS} times")))
        };
        let late = |_| unusable(format!("did not arrive within {:?}. --image-fetch-timeout sets that", self.timeout));
        timeout(self.timeout, following).await.map_err(late)?
    }

    async fn get<E>(
        &self,
        location: &Location,
        make_room: &(impl Fn(usize) -> Result<(), E> + Sync),
    ) -> Result<Reply, FetchError<E>> {
        let addresses = self.addresses(location).await.map_err(unusable)?;
        let stream = self.connect(&addresses).await.map_err(failed)?;
        if !location.is_tls {
            return self.exchange(stream, location, make_room).await;
        }
        #[allow(deprecated, reason = "rustls would have aws-lc in place of ring, which is a long build of C")]
        let config = ClientConfig::builder().with_root_certificates(self.network.roots().await).with_no_client_auth();
        let name = ServerName::try_from(location.name().to_owned()).map_err(failed)?;
        let stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(failed)?;
        self.exchange(stream, location, make_room).await
    }

    /// Those that may be connected to. There is at least one.
    async fn addresses(&self, location: &Location) -> Result<Vec<SocketAddr>, String> {
        let Location { host, port, is_tls, .. } = location;
        let is_listed = self.listed.iter().any(|pattern| pattern.matches(host, *port));
        if !is_tls && !is_listed {
            return Err(format!("is at {host:?} by plain http, and only https is fetched. {WAYS_OUT}"));
        }
        let addresses = match location.name().parse::<IpAddr>() {
            Ok(address) => vec![SocketAddr::new(address, *port)],
            Err(_) => self.network.resolve(location.name(), *port).await.unwrap_or_default(),
        };
        match (addresses.is_empty(), is_listed) {
            (false, true) => Ok(addresses),
            (false, false) if addresses.iter().all(|address| address::is_public(address.ip())) => Ok(addresses),
            (true, true) => Err(format!("is at {host:?}, which has no address")),
            // One answer for both, so that a client cannot find out which private names exist.
            _ => Err(format!("is at {host:?}, which is unknown or not a public host. {WAYS_OUT}")),
        }
    }

    async fn connect(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        let mut attempts = Vec::new();
        for (turn, &address) in (0..).zip(addresses.iter().take(MAX_ADDRESSES)) {
            attempts.push(Box::pin(async move {
                sleep(HEAD_START * turn).await;
                self.network.connect(address).await
            }));
        }
        Ok(select_ok(attempts).await?.0)
    }

    async fn exchange<E>(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        location: &Location,
        make_room: &(impl Fn(usize) -> Result<(), E> + Sync),
    ) -> Result<Reply, FetchError<E>> {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
        // Dropping it closes the connection, however this ends.
        let mut driver = JoinSet::new();
        driver.spawn(connection);
        let request = Request::get(&location.target)
            .header(HOST, &location.authority)
            .header(USER_AGENT, format!("text-gen/{VERSION}"))
            .header(ACCEPT, "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1");
        let request = request.body(String::new()).map_err(failed)?;
        let (head, body) = sender.send_request(request).await.map_err(failed)?.into_parts();
        if let Some(reference) = head.headers.get(LOCATION).filter(|_| head.status.is_redirection()) {
            return Ok(Reply::Redirect(String::from_utf8_lossy(reference.as_bytes()).into_owned()));
        }
        if head.status != StatusCode::OK {
            return Err(unusable(format!("cannot be fetched: its server answers {}", head.status)));
        }
        let declared = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        check_size(declared.unwrap_or(0), self.max_bytes).map_err(unusable)?;
        let (mut file, mut pieces) = (Vec::new(), Body::new(body).into_data_stream());
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(failed)?;
            check_size(file.len() + piece.len(), self.max_bytes).map_err(unusable)?;
            make_room(piece.len()).map_err(FetchError::NoRoom)?;
            file.extend_from_slice(&piece);
        }
        file.shrink_to_fit();
        Ok(Reply::File(file))
    }
}

/// The error continues a sentence about the image.
pub fn check_size(bytes: usize, most: usize) -> Result<(), String> {
    if bytes > most {
        return Err(format!("has more than {most} bytes. Send a smaller file, or raise --max-image-bytes"));
    }
    Ok(())
}

fn unusable<E>(problem: impl Into<String>) -> FetchError<E> {
    FetchError::Unusable(problem.into())
}

fn failed<E>(error: impl Error) -> FetchError<E> {
    unusable(format!("cannot be fetched: {error}"))
}
