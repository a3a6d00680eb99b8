//! The connection to a rank on another host.

use std::{
    future::{Ready, ready},
    io::{self, ErrorKind},
    task::{Context, Poll},
};

use hyper::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tonic::codegen::Service;

pub async fn connect(address: &Uri) -> io::Result<(Connector, Witness)> {
    let stream = TcpStream::connect(address.authority().ok_or(ErrorKind::InvalidInput)?.as_str()).await?.into_std()?;
    stream.set_nodelay(true)?;
    let witness = Witness(stream.try_clone()?);
    Ok((Connector(Some(TcpStream::from_std(stream)?)), witness))
}

/// Gives tonic its one connection. The `Witness` would know nothing of a second one.
pub struct Connector(Option<TcpStream>);

impl Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        ready(self.0.take().map(TokioIo::new).ok_or_else(|| ErrorKind::NotConnected.into()))
    }
}

/// hyper ends an open stream with the same error whether the peer has closed the connection or answered no ping.
pub struct Witness(std::net::TcpStream);

impl Witness {
    pub fn peer_has_closed(&self) -> bool {
        self.0.peek(&mut [0]).map_or_else(|error| error.kind() != ErrorKind::WouldBlock, |count| count == 0)
    }
}
