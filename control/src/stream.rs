//! Framing: one JSON value a line.

use std::{io, marker::PhantomData};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
};

/// Splits one end of the control socket into its two directions.
pub fn split<Out, In>(socket: UnixStream) -> (Sender<Out>, Receiver<In>) {
    let (read, write) = socket.into_split();
    (Sender(write, PhantomData), Receiver(BufReader::new(read).lines(), PhantomData))
}

pub struct Sender<T>(OwnedWriteHalf, PhantomData<T>);

impl<T: Serialize> Sender<T> {
    pub async fn send(&mut self, message: &T) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.write_all(&line).await
    }
}

pub struct Receiver<T>(Lines<BufReader<OwnedReadHalf>>, PhantomData<T>);

impl<T: DeserializeOwned> Receiver<T> {
    /// The next message, or `None` once the other side has gone. Safe to cancel.
    pub async fn receive(&mut self) -> io::Result<Option<T>> {
        match self.0.next_line().await? {
            Some(line) => Ok(Some(serde_json::from_str(&line)?)),
            None => Ok(None),
        }
    }
}
