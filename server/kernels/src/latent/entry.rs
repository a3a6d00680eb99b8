//! What one position has in the cache: its latent, and then its rope key.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::{cache::Storage, simd::larger};

const SCALE_BYTES: usize = size_of::<f32>();
/// Adding this rounds to a whole number, and leaves that number in the low bits.
const ROUND: f32 = 1.5 * (1 << 23) as f32;

/// A part in integers starts with its scale, and is padded to an even number of them.
#[derive(Clone, Copy)]
pub struct Entry {
    pub latent_dim: usize,
    pub rope_dim: usize,
    /// Of the latent and of the rope key. Either both are integers, or neither.
    pub storages: [Storage; 2],
}

impl Entry {
    #[inline(always)]
    pub fn width(self) -> usize {
        self.latent_dim + self.rope_dim
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.parts()[1].2.end
    }

    /// For each part its storage, its numbers and its bytes.
    #[inline(always)]
    fn parts(self) -> [(Storage, Range<usize>, Range<usize>); 2] {
        let bytes = |storage: Storage, count: usize| match storage {
            Storage::Float32 => count * storage.item_bytes(),
            _ => SCALE_BYTES + count.next_multiple_of(2) * storage.item_bytes(),
        };
        let [latent, rope] = self.storages;
        let middle = bytes(latent, self.latent_dim);
        [
            (latent, 0..self.latent_dim, 0..middle),
            (rope, self.latent_dim..self.width(), middle..middle + bytes(rope, self.rope_dim)),
        ]
    }

    /// A part that is not finite is read back as NaN.
    #[inline(always)]
    pub fn write(self, numbers: &[f32], entry: &mut [u8]) {
        for (storage, own, bytes) in self.parts() {
            let (numbers, bytes) = (&numbers[own], &mut entry[bytes]);
            if storage == Storage::Float32 {
                bytes.copy_from_slice(cast_slice(numbers));
                continue;
            }
            let largest = numbers.iter().fold(1e-30, |largest, number| larger(largest, number.abs()));
            let scale = if numbers.iter().all(|n| n.is_finite()) { largest / storage.largest() } else { f32::NAN };
            let (stored_scale, levels) = bytes.split_at_mut(SCALE_BYTES);
            stored_scale.copy_from_slice(&scale.to_ne_bytes());
            let rounded = numbers.iter().map(|number| (number / scale + ROUND).to_bits());
            if storage == Storage::Int8 {
                levels.iter_mut().zip(rounded).for_each(|(level, bits)| *level = bits as u8);
            } else {
                cast_slice_mut::<_, u16>(levels).iter_mut().zip(rounded).for_each(|(level, bits)| *level = bits as u16);
            }
        }
    }

    /// The numbers of some entries, one after another.
    #[inline(always)]
    pub fn widen<'a>(self, entries: &'a [u8], spare: &'a mut [f32]) -> &'a [f32] {
        if self.storages == [Storage::Float32; 2] {
            return cast_slice(entries);
        }
        for (entry, numbers) in entries.chunks_exact(self.bytes()).zip(spare.chunks_exact_mut(self.width())) {
            for (storage, own, bytes) in self.parts() {
                let (scale, levels) = entry[bytes].split_first_chunk().expect("integers have a scale");
                let scale = f32::from_ne_bytes(*scale);
                if storage == Storage::Int8 {
                    for (number, &level) in numbers[own].iter_mut().zip(levels) {
                        *number = f32::from(level as i8) * scale;
                    }
                } else {
                    for (number, &level) in numbers[own].iter_mut().zip(cast_slice::<_, i16>(levels)) {
                        *number = f32::from(level) * scale;
                    }
                }
            }
        }
        spare
    }
}
