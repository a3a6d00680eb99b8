//! AVX-512 VNNI, whose instruction adds two steps to each of 16 sums. Every tile decodes the weights for itself.

use std::{
    arch::{asm, x86_64::*},
    ops::Range,
};

use super::{
    Int16Panels, PANEL, SPAN_BLOCKS, SPAN_LINES,
    panels::{FACTORS, Part},
};
use crate::{
    Isa,
    memory::{LINE, Line},
    simd::{Avx512, Simd, prefetch},
    tile::STREAMS,
};

/// A lone tile waits on memory, and fetches this many blocks ahead in each of its own streams.
const LONE_TILE_LOOKAHEAD: usize = 4;

/// Holding one proves that the processor has the instructions.
#[derive(Debug, Clone, Copy)]
pub struct Vnni(pub Avx512);

/// Some rows by some spans of one panel.
pub struct Tile<'a> {
    pub rows: usize,
    /// `[span][line][row]`, from the first of `spans` on.
    pub inputs: &'a [Line],
    /// `[row][column]`. The product is added to them.
    pub sums: &'a mut [f32],
    pub panel: usize,
    pub spans: Range<usize>,
    /// The tiles that share these weights take `turns` at fetching the `next` panel and span.
    pub next: (usize, usize),
    pub turn: usize,
    pub turns: usize,
}

impl Vnni {
    pub const TILE_ROWS: usize = 12;

    pub fn detect(isa: Isa) -> Option<Self> {
        let Isa::Avx512(simd) = isa else { return None };
        is_x86_feature_detected!("avx512vnni").then_some(Self(simd))
    }

    #[inline(always)]
    pub fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enter(work)
    }

    /// This has no target features, which keeps each loop in a function of its own, with all the registers to itself.
    #[inline(never)]
    pub fn multiply(self, panels: &Int16Panels, tile: Tile) {
        let is_one_of_many = size_of::<Part>().div_ceil(tile.turns) <= size_of::<Line>();
        macro_rules! for_heights {
            ($($rows:literal)*, one of many: $($tall:literal)*) => {
                match tile.rows {
                    $($tall if is_one_of_many => multiply_rows::<$tall, true>(self.0, panels, tile),)*
                    $($rows => multiply_rows::<$rows, false>(self.0, panels, tile),)*
                    rows => unreachable!("a tile of {rows} rows"),
                }
            };
        }
        // SAFETY: `self` proves the features.
        unsafe { for_heights!(1 2 3 4 5 6 7 8 9 10 11 12, one of many: 8 9 10 11 12) }
    }
}

/// One of many tiles has few weights to fetch, but finds its inputs in the second-level cache.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
fn multiply_rows<const ROWS: usize, const IS_ONE_OF_MANY: bool>(simd: Avx512, panels: &Int16Panels, tile: Tile) {
    let Tile { inputs, sums, panel, spans, next, turn, turns, .. } = tile;
    let (streams, stride) = (panels.streams.get::<u8>(), panels.stream_stride());
    let place = |(panel, span): (usize, usize)| (panel * panels.blocks + span * SPAN_BLOCKS) * size_of::<Part>();
    assert!(place((panel + 1, 0)) <= stride && spans.end <= panels.spans());
    let blocks = panels.blocks.min(spans.end * SPAN_BLOCKS) - spans.start * SPAN_BLOCKS;
    let (mut start, share) = (place((panel, spans.start)), size_of::<Part>().div_ceil(turns));
    let first_ahead = match turns {
        1 => start + LONE_TILE_LOOKAHEAD * size_of::<Part>(),
        _ => place(next) + turn * blocks * share,
    };
    let mut ahead = streams.as_ptr().wrapping_add(first_ahead);

    let exponents = &panels.exponents.get::<[__m128i; 2]>()[panel * panels.spans()..];
    let (inputs, _) = inputs.as_chunks::<ROWS>().0.as_chunks::<SPAN_LINES>();
    let sums = &mut sums[..ROWS * PANEL];
    for (span, lines) in spans.clone().zip(&inputs[..spans.len()]) {
        prefetch(exponents.as_ptr().wrapping_add(span + 8));
        let mut dots = [[_mm512_setzero_si512(); 2]; ROWS];
        for lines in &lines[..SPAN_BLOCKS.min(panels.blocks - span * SPAN_BLOCKS)] {
            for stream in 0..STREAMS {
                for line in 0..if IS_ONE_OF_MANY { 1 } else { size_of::<Part>() / size_of::<Line>() } {
                    prefetch(ahead.wrapping_add(stream * stride + line * size_of::<Line>()));
                }
                // SAFETY: the block is one of the panel's, whose end is inside each stream.
                let part =
                    unsafe { streams.as_ptr().add(start + stream * stride).cast::<[__m512i; 3]>().read_unaligned() };
                // A macro, since the shifts are constants.
                macro_rules! add_pair {
                    ($pair:literal, $low_code:literal, $high_code:literal) => {
                        if IS_ONE_OF_MANY && $pair * STREAMS < ROWS {
                            fetch_input(lines, $pair * STREAMS + stream);
                        }
                        let low = _mm512_and_si512(part[$pair], _mm512_set1_epi16(255));
                        let low = decode(low, _mm512_srli_epi16::<$low_code>(part[2]));
                        let high =
                            decode(_mm512_srli_epi16::<8>(part[$pair]), _mm512_srli_epi16::<$high_code>(part[2]));
                        for (dots, line) in dots.iter_mut().zip(lines) {
                            // Two inputs are as wide as a float32.
                            let pair = _mm512_set1_epi32(line.0[2 * stream + $pair].to_bits() as i32);
                            *dots = [add_dots(dots[0], low, pair), add_dots(dots[1], high, pair)];
                        }
                    };
                }
                add_pair!(0, 0, 4);
                add_pair!(1, 8, 12);
            }
            (start, ahead) = (start + size_of::<Part>(), ahead.wrapping_add(share));
        }

        let widen =
            |half: usize| _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(exponents[span][half])));
        let scales = [widen(0), widen(1)];
        for row in 0..ROWS {
            if IS_ONE_OF_MANY {
                fetch_input(&lines[SPAN_BLOCKS], row);
            }
            let input_scale = simd.load(&lines[SPAN_BLOCKS][row].0);
            for half in 0..2 {
                let sums = &mut sums[row * PANEL + half * LINE..];
                let (dots, scale) = (_mm512_cvtepi32_ps(dots[row][half]), _mm512_mul_ps(input_scale, scales[half]));
                simd.store(_mm512_fmadd_ps(dots, scale, simd.load(sums)), sums);
            }
        }
    }
}

/// Fetches a row's line of the block after the next.
#[target_feature(enable = "sse")]
#[inline]
fn fetch_input<const ROWS: usize>(lines: &[Line; ROWS], row: usize) {
    _mm_prefetch::<_MM_HINT_T0>(lines.as_ptr().wrapping_add(2 * ROWS + row).cast());
}

/// The look-up reads five bits of each word of `codes`, so its table holds every factor twice.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn decode(bytes: __m512i, codes: __m512i) -> __m512i {
    // SAFETY: the table is as long as the read.
    let factors = unsafe { _mm512_broadcast_i64x4(_mm256_loadu_si256(FACTORS.as_ptr().cast())) };
    _mm512_mullo_epi16(bytes, _mm512_permutexvar_epi16(codes, factors))
}

/// The compiler would make two instructions of the intrinsic, at half the rate.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn add_dots(mut sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
    // SAFETY: the instruction touches only the registers named.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) weights, in(zmm_reg) inputs,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}
