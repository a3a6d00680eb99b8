//! The program that started the launcher and waits on it, as `text_gen.serve` and `text_gen.pipeline` do.
//!
//! It is sent one line of JSON: `{"url"}` once the server is ready, or `{"failures"}`. When it closes its end the launcher
//! stops, unless it has first sent a byte, which detaches the launcher.

use std::{
    io::{self, Write},
    os::{fd::RawFd, unix::net::UnixStream},
};

use serde_json::{Value, json};
use text_gen_control::Failure;
use tokio::io::AsyncReadExt;

use crate::os;

pub struct Owner(UnixStream);

impl Owner {
    pub fn new(fd: RawFd) -> io::Result<Self> {
        let socket = UnixStream::from(os::adopt(fd)?);
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    pub fn report_ready(&self, url: &str) {
        self.send(json!({"url": url}));
    }

    pub fn report_failures(&self, failures: &[Failure]) {
        self.send(json!({"failures": failures}));
    }

    /// Never ends once the launcher has been detached.
    pub async fn disconnected(&self) {
        let socket = self.0.try_clone().and_then(tokio::net::UnixStream::from_std);
        if async { socket?.read_u8().await }.await.is_ok() {
            std::future::pending().await
        }
    }

    fn send(&self, message: Value) {
        // An owner that has gone needs no news.
        let _ = (&self.0).write_all(format!("{message}\n").as_bytes());
    }
}
