//! Claims the HTTP port before anything slow begins.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use text_gen_control::Failure;
use tokio::net::TcpSocket;

use crate::log::Log;

/// Room for a burst of clients while the router is busy. The kernel lowers it to its own maximum.
const BACKLOG: u32 = 4096;

/// Returns the listening socket and the address that it really got.
pub fn claim(hostname: &str, port: u16, log: &Log) -> Result<(TcpListener, SocketAddr), Failure> {
    let address = SocketAddr::new(ip_address(hostname, log), port);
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

fn ip_address(hostname: &str, log: &Log) -> IpAddr {
    hostname.trim_matches(['[', ']']).parse().unwrap_or_else(|_| {
        // Containers set HOSTNAME to their own name, so a name cannot be an error.
        if hostname != "localhost" {
            log.warn(format!("--hostname (or HOSTNAME) is {hostname:?}, which is not an IP address; using 127.0.0.1"));
        }
        Ipv4Addr::LOCALHOST.into()
    })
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
