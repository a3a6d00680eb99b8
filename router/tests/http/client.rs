//! A client that reads only when told to. It speaks HTTP/1.0, whose bodies have no framing.

use std::{net::SocketAddr, time::Duration};

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

pub async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), work).await.expect("the deadline passed")
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    in_time(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// A request that has been sent. Dropping it disconnects.
pub struct Call(BufReader<TcpStream>);

impl Call {
    pub async fn send(address: SocketAddr, method_and_path: &str, content_type: &str, body: &str) -> Self {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let length = body.len();
        let head = format!("{method_and_path} HTTP/1.0\r\ncontent-type: {content_type}\r\ncontent-length: {length}");
        in_time(socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes())).await.unwrap();
        Self(BufReader::new(socket))
    }

    /// Reads the head.
    pub async fn status(&mut self) -> u16 {
        let status = self.line().await.expect("no reply")[9..12].parse().unwrap();
        while self.line().await.is_some_and(|line| !line.is_empty()) {}
        status
    }

    /// The status and the JSON body, which is null if there is none.
    pub async fn reply(mut self) -> (u16, Value) {
        let status = self.status().await;
        let mut body = String::new();
        in_time(self.0.read_to_string(&mut body)).await.unwrap();
        (status, if body.is_empty() { Value::Null } else { serde_json::from_str(&body).unwrap() })
    }

    /// The next event, after the head has been read. `[DONE]` comes as a string.
    pub async fn event(&mut self) -> Option<Value> {
        loop {
            let line = self.line().await?;
            assert!(!line.contains(['\u{85}', '\u{2028}', '\u{2029}']), "some clients would split {line:?}");
            match line.strip_prefix("data: ") {
                Some("[DONE]") => return Some("[DONE]".into()),
                Some(data) => return Some(serde_json::from_str(data).unwrap()),
                None => assert!(line.is_empty() || line.starts_with(':'), "{line:?} is not part of an event"),
            }
        }
    }

    pub async fn remaining_events(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.event().await {
            events.push(event);
        }
        events
    }

    /// Disconnects, and waits until the router has noticed and closed its side.
    pub async fn leave(mut self) {
        self.0.shutdown().await.unwrap();
        drop(in_time(self.0.read_to_end(&mut Vec::new())).await);
    }

    async fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        let length = in_time(self.0.read_line(&mut line)).await.unwrap();
        (length > 0).then(|| line.trim_end_matches(['\r', '\n']).to_owned())
    }
}
