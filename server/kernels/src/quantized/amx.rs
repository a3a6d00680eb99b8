//! Quantized products on AMX, for 16 or 32 rows at a time. The other rows go to VNNI, whose sums are the same.
//!
//! The registers of the sums are 0 and 1 for the upper rows, and 2 and 3 for the lower ones. The activations are in 4 and
//! 5, and the weights in 6 and 7. A group's weights are looked up into memory once, and its sums are scaled by AVX-512.

use std::arch::x86_64::{__m512i, _mm512_add_epi32, _mm512_load_si512, _mm512_store_si512};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::{BLOCK, Bits, Panel, SEGMENT, Segment, product::Group};
use crate::{
    bfloat16::amx::{Config, Tiles},
    memory::Line,
    simd::{Avx512Integers, Integers, STEP},
};

type Vnni = Avx512Integers<true>;
/// A register's worth of lines for the left columns and for the right ones, row by row.
type Lines<const ROWS: usize> = [[Line; 2]; ROWS];

const REGISTER_ROWS: usize = 16;
const ROW_BYTES: usize = size_of::<Line>();
const WIDTH: usize = 32;

/// As `multiply_panel`, for as many of the first rows as fill whole registers. Returns their number.
pub fn multiply_panel<T: Tiles>(
    vnni: Vnni,
    tiles: T,
    x: &[Segment],
    stride: usize,
    panel: &Panel,
    totals: &mut [f32],
) -> usize {
    let rows = totals.len() / WIDTH / REGISTER_ROWS * REGISTER_ROWS;
    if rows == 0 {
        return 0;
    }
    // The inputs that one instruction takes.
    let depth = panel.blocks.group.min(ROW_BYTES);
    let mut config = Config { palette: 1, ..Config::default() };
    for register in 0..8 {
        config.rows[register] = if register < 6 { REGISTER_ROWS } else { depth / 4 } as u8;
        config.row_bytes[register] = if matches!(register, 4 | 5) { depth } else { ROW_BYTES } as u16;
    }
    let (mut weights, mut sums) = (Lines::<{ SEGMENT / 4 }>::zeroed(), Lines::<{ 2 * REGISTER_ROWS }>::zeroed());
    vnni.enter(
        #[inline(always)]
        || {
            // SAFETY: it gives all eight registers shapes that the palette allows.
            unsafe { tiles.configure(&config) };
            for number in panel.groups.clone() {
                let group = Group::new(vnni, panel, number);
                // SAFETY: the constant is chosen by the matrix.
                unsafe {
                    match panel.blocks.coding.bits {
                        Bits::Four => look_up::<false>(&group, &mut weights),
                        Bits::Eight => look_up::<true>(&group, &mut weights),
                    }
                }
                let x = x[group.segment * stride..][..rows].chunks(2 * REGISTER_ROWS);
                for (x, totals) in x.zip(totals.chunks_mut(2 * REGISTER_ROWS * WIDTH)) {
                    let (first, weights) = (group.blocks.start * BLOCK, &weights[..panel.blocks.group / 4]);
                    // SAFETY: the registers were configured above, and `rows` is a multiple of theirs.
                    unsafe { sum_group(tiles, x, first, depth, weights, &mut sums) };
                    for ((x, sums), totals) in x.iter().zip(&sums).zip(totals.chunks_exact_mut(WIDTH)) {
                        let (start, factor) = (vnni.splat(x.starts[group.number]), x.scales[group.number]);
                        for (half, sums) in sums.iter().enumerate() {
                            // SAFETY: `vnni` proves the features, and a line is as long and as aligned as the read.
                            let sums = unsafe { _mm512_add_epi32(_mm512_load_si512(sums.0.as_ptr().cast()), start) };
                            vnni.add_scaled(sums, group.scales[half], factor, &mut totals[half * WIDTH / 2..]);
                        }
                    }
                }
            }
            // SAFETY: nothing uses the registers after this. Otherwise every switch of threads would save them.
            unsafe { tiles.release() };
        },
    );
    rows
}

/// # Safety
/// `WIDE` must be true to the matrix.
#[inline(always)]
unsafe fn look_up<const WIDE: bool>(group: &Group<Vnni>, to: &mut [[Line; 2]]) {
    for (block, to) in to.chunks_exact_mut(BLOCK / 4).take(group.blocks.len()).enumerate() {
        group.fetch::<WIDE>(block, None);
        for (step, to) in to.chunks_exact_mut(STEP / 4).enumerate() {
            // SAFETY: the group has this block and step.
            let weights: [[__m512i; 2]; 2] = unsafe { group.weights::<WIDE>(block, step) };
            for (line, &bytes) in to.as_flattened_mut().iter_mut().zip(weights.as_flattened()) {
                // SAFETY: the group proves the features, and a line is as long and as aligned as the write.
                unsafe { _mm512_store_si512(line.0.as_mut_ptr().cast(), bytes) };
            }
        }
    }
}

/// Multiplies the activations from `first` on.
///
/// # Safety
/// The registers are configured for `depth`, which divides the weights' inputs, and `x` has 16 rows or 32.
#[inline(always)]
unsafe fn sum_group<T: Tiles>(
    tiles: T,
    x: &[Segment],
    first: usize,
    depth: usize,
    weights: &[[Line; 2]],
    sums: &mut Lines<{ 2 * REGISTER_ROWS }>,
) {
    let (has_lower, stride) = (x.len() > REGISTER_ROWS, 2 * ROW_BYTES);
    let (x, sums): (&[u8], &mut [u8]) = (cast_slice(x), cast_slice_mut(sums));
    // SAFETY: a segment starts with its levels, which hold the whole group, and the caller vouches for the rest.
    unsafe {
        tiles.zero::<0>();
        tiles.zero::<1>();
        tiles.zero::<2>();
        tiles.zero::<3>();
        for (index, weights) in weights.chunks_exact(depth / 4).enumerate() {
            let (x, weights): (_, &[u8]) = (&x[first + index * depth..], cast_slice(weights));
            tiles.load::<4>(x, size_of::<Segment>());
            tiles.load::<6>(weights, stride);
            tiles.add_byte_product::<0, 4, 6>();
            tiles.load::<7>(&weights[ROW_BYTES..], stride);
            tiles.add_byte_product::<1, 4, 7>();
            if has_lower {
                tiles.load::<5>(&x[REGISTER_ROWS * size_of::<Segment>()..], size_of::<Segment>());
                tiles.add_byte_product::<2, 5, 6>();
                tiles.add_byte_product::<3, 5, 7>();
            }
        }
        tiles.store::<0>(sums, stride);
        tiles.store::<1>(&mut sums[ROW_BYTES..], stride);
        if has_lower {
            tiles.store::<2>(&mut sums[REGISTER_ROWS * stride..], stride);
            tiles.store::<3>(&mut sums[REGISTER_ROWS * stride + ROW_BYTES..], stride);
        }
    }
}
