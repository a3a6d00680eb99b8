//! Writes replies. A large one is written on a thread of its own, in pieces, and only as fast as its client reads.

use std::{
    io::{self, BufWriter, Write},
    sync::Arc,
    thread,
};

use axum::{
    Json,
    body::{Body, Bytes},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::engine::Reservation;

const PIECE_BYTES: usize = 32 << 10;
/// A thread's stack, and the pieces that are on their way.
const WRITER_BYTES: usize = 512 << 10;

pub type Pieces = ReceiverStream<io::Result<Bytes>>;

pub fn json<T: Serialize>(reservation: Arc<Reservation>, build: impl FnOnce() -> T + Send + 'static) -> Response {
    if !reservation.is_large() {
        return Json(build()).into_response();
    }
    let pieces = in_pieces(reservation, |output| Ok(serde_json::to_writer(output, &build())?));
    ([(CONTENT_TYPE, "application/json")], Body::from_stream(pieces)).into_response()
}

/// The thread ends when the pieces are dropped.
pub fn in_pieces(
    reservation: Arc<Reservation>,
    write: impl FnOnce(&mut BufWriter<ChannelWriter>) -> io::Result<()> + Send + 'static,
) -> Pieces {
    let (sender, pieces) = mpsc::channel(2);
    let mut output = BufWriter::with_capacity(PIECE_BYTES, ChannelWriter(sender.clone()));
    let writer = thread::Builder::new().name("reply".to_owned()).spawn(move || {
        let _share = reservation.beside(WRITER_BYTES);
        // It fails only if the client has left.
        drop(write(&mut output).and_then(|()| output.flush()));
    });
    if let Err(error) = writer {
        tracing::error!(%error, "No thread to write a reply");
        drop(sender.try_send(Err(error)));
    }
    ReceiverStream::new(pieces)
}

pub struct ChannelWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.blocking_send(Ok(Bytes::copy_from_slice(piece))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
