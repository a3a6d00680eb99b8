//! What a job brings besides its tokens: an adapter, and the embeddings of its images.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use text_gen_control as control;

/// Both stay with the job until it ends, so that any replica can compute it again.
#[derive(Clone, Default)]
pub struct Inputs {
    pub adapter: Option<Arc<Adapter>>,
    /// In the order of their positions.
    pub images: Vec<Arc<PlacedImage>>,
}

#[derive(Debug)]
pub struct Adapter {
    /// Never used again, not even for the same name, since the prefix cache goes by it.
    pub id: u64,
    pub files: control::Adapter,
}

/// An image in a prompt.
pub struct PlacedImage {
    /// Those that hold the image token, in rising order. There is at least one.
    pub positions: Vec<usize>,
    pub grid_width: u32,
    /// A row for each position.
    pub embeddings: Bytes,
}

impl Inputs {
    /// The rows of embeddings for these positions, in order.
    pub fn embeddings(&self, positions: Range<usize>) -> impl Iterator<Item = &[u8]> {
        self.images.iter().map(move |image| {
            let row_bytes = image.embeddings.len() / image.positions.len();
            let offset = |bound| image.positions.partition_point(|&position| position < bound) * row_bytes;
            &image.embeddings[offset(positions.start)..offset(positions.end)]
        })
    }
}

/// From the first of an image's positions to its last.
pub fn span_of(positions: &[usize]) -> Range<usize> {
    positions[0]..positions[positions.len() - 1] + 1
}
