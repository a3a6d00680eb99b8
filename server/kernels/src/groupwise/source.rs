//! Rows as a file has them, and their codes turned into lanes.

use std::{array::from_fn, ops::Range};

use super::CHUNK;
use crate::{memory::Line, simd::prefetch};

/// The rows that are read side by side.
pub(super) const COLUMNS: usize = 16;
/// Four bytes of each of those rows.
pub(super) type Words = [u32; COLUMNS];

/// Three dimensions, of which the last is contiguous: rows, their items, and an item's bytes.
#[derive(Clone, Copy)]
pub struct ByteArray<'a> {
    pub bytes: &'a [u8],
    /// Where the first row starts, which with negative strides is not where `bytes` does.
    pub start: usize,
    pub shape: [usize; 3],
    pub strides: [isize; 2],
}

impl<'a> ByteArray<'a> {
    #[inline(always)]
    fn offset(&self, row: usize, item: usize) -> usize {
        self.start.wrapping_add_signed(row as isize * self.strides[0] + item as isize * self.strides[1])
    }

    /// A row's first `count` items, which have `SIZE` bytes.
    #[inline(always)]
    pub(super) fn items<const SIZE: usize>(
        self,
        row: usize,
        count: usize,
    ) -> impl ExactSizeIterator<Item = [u8; SIZE]> {
        let count = count.min(self.shape[1]);
        if count > 0 {
            assert!([0, count - 1].iter().all(|&item| self.bytes[self.offset(row, item)..].len() >= SIZE));
        }
        (0..count).map(move |item| {
            // SAFETY: each item lies between the first and the last, which were checked.
            unsafe { self.bytes.as_ptr().add(self.offset(row, item)).cast::<[u8; SIZE]>().read() }
        })
    }
}

/// `text_gen.layers.groupwise.BitPlane`.
#[derive(Clone, Copy)]
pub struct BitPlane<'a> {
    pub data: ByteArray<'a>,
    pub width: usize,
    pub run: usize,
    pub flip: u8,
}

/// `text_gen.layers.groupwise.GroupwiseRows`.
pub struct GroupwiseRows<'a> {
    pub planes: Vec<BitPlane<'a>>,
    pub scales: ByteArray<'a>,
    pub zero_points: Option<ByteArray<'a>>,
    pub offsets: Option<ByteArray<'a>>,
    pub multipliers: Option<ByteArray<'a>>,
    pub offset_multipliers: Option<ByteArray<'a>>,
    pub row_scales: Option<ByteArray<'a>>,
}

/// Finds the codes of one plane. Its rows are first transposed, so that each shift and mask serves all of them.
pub(super) struct PlaneReader<'a> {
    plane: BitPlane<'a>,
    /// The items that hold codes, and their bytes that do.
    items: usize,
    size: usize,
    /// For each four inputs: the bits of a transposed row at which their codes start, and whether they are the same
    /// bits of the four bytes of one word.
    quads: Vec<([u32; 4], bool)>,
}

impl<'a> PlaneReader<'a> {
    /// `order` has the input for each place, if they are not in order.
    pub fn new(plane: BitPlane<'a>, inputs: usize, order: Option<&[u32]>) -> Self {
        let BitPlane { data: ByteArray { shape: [_, items, size], .. }, width, run, .. } = plane;
        assert!(matches!(width, 1 | 2 | 4 | 8) && size.is_multiple_of(run) && items * size * 8 >= inputs * width);
        let size = size.min((inputs * width).div_ceil(8).next_multiple_of(run));
        let (items, mut bits) = ((inputs * width).div_ceil(8 * size.max(1)), Vec::with_capacity(inputs + CHUNK));
        for item in 0..items {
            for first in (item * size.next_multiple_of(4)..).step_by(run).take(size / run) {
                for bit in (0..8).step_by(width) {
                    bits.extend((first..first + run).map(|byte| (8 * byte + bit) as u32));
                }
            }
        }
        bits.truncate(inputs);
        if let Some(order) = order {
            bits = order.iter().map(|&k| bits[k as usize]).collect();
        }
        // The padding meets activations of zero, so any code will do.
        bits.resize(inputs.next_multiple_of(CHUNK), 0);
        let quad = |&bits: &[u32; 4]| (bits, bits[0] % 32 < 8 && bits == [0, 8, 16, 24].map(|bit| bits[0] + bit));
        Self { plane, items, size, quads: bits.as_chunks().0.iter().map(quad).collect() }
    }

    pub fn width(&self) -> usize {
        self.plane.width
    }

    /// The length of the transposed rows.
    pub fn words(&self) -> usize {
        self.items * self.size.div_ceil(4)
    }

    /// With fewer `rows` than columns, the last is repeated.
    #[inline(always)]
    pub fn transpose(&self, rows: &Range<usize>, to: &mut [Words]) {
        let (data, size) = (&self.plane.data, self.size);
        let starts: [usize; COLUMNS] = from_fn(|column| data.offset((rows.start + column).min(rows.end - 1), 0));
        for (item, to) in to.chunks_exact_mut(size.div_ceil(4).max(1)).enumerate() {
            let start = |column: usize| starts[column].wrapping_add_signed(item as isize * data.strides[1]);
            assert!([0, COLUMNS - 1].iter().all(|&column| data.bytes[start(column)..].len() >= size));
            let address = |column: usize, word: usize| data.bytes.as_ptr().wrapping_add(start(column) + 4 * word);
            let (whole, rest) = to.split_at_mut(size / 4);
            let (fours, ones) = whole.as_chunks_mut::<4>();
            for (index, to) in fours.iter_mut().enumerate() {
                if index.is_multiple_of(size_of::<Line>() / 16) {
                    // The processor does not follow so many short streams by itself.
                    let ahead = |column| address(column, 4 * index).wrapping_offset(COLUMNS as isize * data.strides[0]);
                    (0..COLUMNS).for_each(|column| prefetch(ahead(column)));
                }
                for first in (0..COLUMNS).step_by(4) {
                    // SAFETY: the item was checked in the first row and the last, and the others lie between them.
                    let read = |row| unsafe { address(first + row, 4 * index).cast::<[u32; 4]>().read_unaligned() };
                    let ([a, b], [c, d]) = (zip(read(0), read(2)), zip(read(1), read(3)));
                    for (to, words) in to.iter_mut().zip([zip(a, c), zip(b, d)].as_flattened()) {
                        to[first..first + 4].copy_from_slice(words);
                    }
                }
            }
            for (word, to) in (size / 16 * 4..).zip(ones) {
                // SAFETY: as above.
                *to = from_fn(|column| unsafe { address(column, word).cast::<u32>().read_unaligned() });
            }
            if let [last] = rest {
                let tail = |column| &data.bytes[start(column)..][size / 4 * 4..size];
                *last = from_fn(|column| tail(column).iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)));
            }
        }
    }

    /// ORs this plane's bits into a chunk's `codes`, from bit `shift` of each byte up.
    #[inline(always)]
    pub fn add_chunk(&self, words: &[Words], chunk: usize, shift: usize, codes: &mut [Words; CHUNK / 4]) {
        let mask = u8::MAX >> (8 - self.plane.width);
        let (masks, flips) = (u32::from_ne_bytes([mask; 4]), u32::from_ne_bytes([self.plane.flip; 4]));
        for (codes, &(bits, is_whole)) in codes.iter_mut().zip(&self.quads.as_chunks::<{ CHUNK / 4 }>().0[chunk]) {
            if is_whole {
                add_bits(words, bits[0], [flips, masks], shift, codes);
            } else {
                for (byte, bit) in bits.into_iter().enumerate() {
                    add_bits(words, bit, [flips, mask.into()], shift + 8 * byte, codes);
                }
            }
        }
    }
}

#[inline(always)]
fn add_bits(words: &[Words], bit: u32, [flips, mask]: [u32; 2], shift: usize, codes: &mut Words) {
    for (code, word) in codes.iter_mut().zip(words[bit as usize / 32]) {
        *code |= (((word >> (bit % 32)) ^ flips) & mask) << shift;
    }
}

/// Takes from `a` and `b` by turns. The compiler does not find these instructions by itself.
#[inline(always)]
fn zip(a: [u32; 4], b: [u32; 4]) -> [[u32; 4]; 2] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_mm_unpackhi_epi32, _mm_unpacklo_epi32};
        let (a, b) = (bytemuck::cast(a), bytemuck::cast(b));
        bytemuck::cast([_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)])
    }
    #[cfg(not(target_arch = "x86_64"))]
    [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
}
