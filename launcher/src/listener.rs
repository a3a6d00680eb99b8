//! Claims the HTTP port before anything slow begins.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use text_gen_control::Failure;
use tokio::net::TcpSocket;

/// Room for a burst of clients while the router is busy. The kernel lowers it to its own maximum.
const BACKLOG: u32 = 4096;

/// Returns the listening socket and the address that it really got.
pub fn claim(address: SocketAddr) -> Result<(TcpListener, SocketAddr), Failure> {
    let port = address.port();
    listen(address).map_err(|error| {
        let (why, remedy) = match error.kind() {
            io::ErrorKind::AddrInUse => {
                (format!("port {port} is already in use"), "Stop what is using it, or choose another with --port")
            }
            io::ErrorKind::PermissionDenied => {
                (format!("this user may not open port {port}"), "Choose one above 1023 with --port")
            }
            io::ErrorKind::AddrNotAvailable => (
                format!("{} is not an address of this machine", address.ip()),
                "Set --hostname to one that is, or to 0.0.0.0 for all of them",
            ),
            _ => (error.to_string(), "Check --hostname and --port"),
        };
        Failure { what: format!("Cannot listen on {address}"), why, remedy: remedy.into() }
    })
}

/// Where a client on this machine reaches a server that listens on `address`.
pub fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}")
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Otherwise the last run's closed connections keep the port for a minute.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let listener = socket.listen(BACKLOG)?.into_std()?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}
