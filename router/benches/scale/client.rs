//! A client for streamed chats that does as little as it can, since it shares the cores with the router.

use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

/// The answers often begin one of these, so that text is held back, and never complete one.
const STOPS: [&str; 4] = [" the end", " and then,", "e\n\n", " User:"];

/// One HTTP/1.1 connection, kept alive.
pub struct Client {
    socket: BufReader<TcpStream>,
    buffer: Vec<u8>,
    /// The tokens that the open answer still has to bring.
    owed: usize,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket: BufReader::new(socket), buffer: Vec::new(), owed: 0 }
    }

    /// Returns once the router has queued the request.
    pub async fn ask(&mut self, messages: &[Value], tokens: usize) {
        let body = json!({"messages": messages, "max_tokens": tokens, "stop": STOPS, "stream": true}).to_string();
        let head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json";
        let request = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        self.socket.write_all(request.as_bytes()).await.unwrap();
        assert_eq!(self.line().await, "HTTP/1.1 200 OK");
        while !self.line().await.is_empty() {}
        self.owed = tokens;
    }

    /// The JSON of the next token. Panics unless the answer has just as many as were asked for.
    pub async fn token(&mut self) -> Option<&[u8]> {
        // The router sends each event as a chunk of its own. A comment keeps a waiting stream alive.
        while self.chunk().await.starts_with(b":") {}
        if self.owed == 0 {
            assert_eq!(self.buffer, b"data: [DONE]\n\n");
            assert_eq!(self.chunk().await, b"");
            return None;
        }
        self.owed -= 1;
        assert!(self.buffer.starts_with(b"data: {\"id\""), "not a token: {}", String::from_utf8_lossy(&self.buffer));
        Some(&self.buffer["data: ".len()..])
    }

    /// Whether the next event came in the same read as the last.
    pub fn has_more(&self) -> bool {
        !self.socket.buffer().is_empty()
    }

    async fn chunk(&mut self) -> &[u8] {
        let length = usize::from_str_radix(self.line().await, 16).expect("a chunk begins with its length");
        self.buffer.resize(length + "\r\n".len(), 0);
        self.socket.read_exact(&mut self.buffer).await.unwrap();
        self.buffer.truncate(length);
        &self.buffer
    }

    async fn line(&mut self) -> &str {
        self.buffer.clear();
        assert!(self.socket.read_until(b'\n', &mut self.buffer).await.unwrap() > 0, "the router hung up");
        str::from_utf8(&self.buffer).unwrap().trim_end()
    }
}

pub fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}
