//! The inner loops of quantized products.
//!
//! All rows go through one group of a panel before any goes on to the next. So the weights are read from memory at an
//! even pace, and the registers have only integer sums to hold. Each tile of rows looks its weights up anew, which on a
//! Zen 4 is quicker than storing them for the next.

use std::ops::Range;

use bytemuck::cast_slice;

use super::{BLOCK, Bits, Blocks, SEGMENT, Segment};
use crate::{
    memory::Line,
    simd::{Integers, STEP, Simd, prefetch},
};

/// How far ahead of its use each stream is fetched, in bytes.
const LOOKAHEAD: usize = 2048;

/// Some of a panel's groups.
#[derive(Clone)]
pub struct Panel<'a> {
    pub bytes: &'a [u8],
    pub blocks: &'a Blocks,
    pub index: usize,
    pub groups: Range<usize>,
}

#[inline(always)]
pub fn multiply_panel<I: Integers>(integers: I, x: &[Segment], stride: usize, panel: &Panel, totals: &mut [f32]) {
    let rows = totals.len() / I::Simd::PANEL;
    for number in panel.groups.clone() {
        let group = Group::new(integers, panel, number);
        let x = &x[group.segment * stride..][..rows];
        match panel.blocks.coding.bits {
            Bits::Four => group.add_rows::<false>(x, totals),
            Bits::Eight => group.add_rows::<true>(x, totals),
        }
    }
}

/// One group of a panel.
pub(super) struct Group<'a, I: Integers> {
    integers: I,
    table: I::Bytes,
    /// From the group's first piece on. It was seen to hold all the others.
    codes: &'a [u8],
    stream_stride: usize,
    bits: Bits,
    pub scales: [<I::Simd as Simd>::Vector; 2],
    pub segment: usize,
    /// The group's number in that segment, and those of its blocks.
    pub number: usize,
    pub blocks: Range<usize>,
}

impl<'a, I: Integers> Group<'a, I> {
    #[inline(always)]
    pub fn new(integers: I, panel: &Panel<'a>, number: usize) -> Self {
        let Panel { bytes, blocks, index, .. } = *panel;
        assert!(blocks.width == I::Simd::PANEL && number < blocks.groups());
        // The scales come after all the codes, so this checks those too.
        let (k, scales) = (number * blocks.group, &bytes[blocks.scales(index, number)..][..2 * blocks.width]);
        assert!(index < blocks.panels);
        prefetch(scales.as_ptr().wrapping_add(LOOKAHEAD / 2));
        Self {
            integers,
            table: integers.table(blocks.coding.table),
            codes: &bytes[blocks.codes(index, k)..],
            stream_stride: blocks.stream_stride,
            bits: blocks.coding.bits,
            scales: integers.simd().load_bf16_pairs(cast_slice(scales)),
            segment: k / SEGMENT,
            number: (k % SEGMENT) >> blocks.group.trailing_zeros(),
            blocks: k % SEGMENT / BLOCK..(k % SEGMENT + blocks.group) / BLOCK,
        }
    }

    /// With `WIDE` the weights take whole bytes.
    #[inline(always)]
    pub fn add_rows<const WIDE: bool>(&self, mut x: &[Segment], mut totals: &mut [f32]) {
        assert!(WIDE == (self.bits == Bits::Eight));
        // Tiles take turns at fetching a half of the streams, which spreads the reads over their time.
        let mut half = (x.len() >= 2 * I::TILE_ROWS).then_some(0);
        while !x.is_empty() {
            let rows = match x.len() {
                8.. if const { I::TILE_ROWS == 8 } => self.add_tile::<WIDE, 8>(half, x, totals),
                4.. => self.add_tile::<WIDE, 4>(half, x, totals),
                2.. => self.add_tile::<WIDE, 2>(half, x, totals),
                _ => self.add_tile::<WIDE, 1>(half, x, totals),
            };
            (x, totals, half) = (&x[rows..], &mut totals[rows * I::Simd::PANEL..], half.map(|half| 1 - half));
        }
    }

    /// Adds the products of the first `ROWS` rows, and returns `ROWS`.
    #[inline(always)]
    fn add_tile<const WIDE: bool, const ROWS: usize>(
        &self,
        half: Option<usize>,
        x: &[Segment],
        totals: &mut [f32],
    ) -> usize {
        let (integers, lanes, x) = (self.integers, I::Simd::LANES, &x[..ROWS]);
        let number = self.number % (SEGMENT / BLOCK);
        let mut sums = [[integers.splat(0); 2]; ROWS];
        if !(WIDE && I::CENTERS_WIDE) {
            for row in 0..ROWS {
                sums[row] = [integers.splat(x[row].starts[number]); 2];
            }
        }
        for (block, place) in self.blocks.clone().enumerate() {
            self.fetch::<WIDE>(block, half);
            // The compiler does not unroll a loop with this much in it.
            self.add_step::<WIDE, ROWS>(&mut sums, x, block, place, 0);
            self.add_step::<WIDE, ROWS>(&mut sums, x, block, place, 1);
            self.add_step::<WIDE, ROWS>(&mut sums, x, block, place, 2);
            self.add_step::<WIDE, ROWS>(&mut sums, x, block, place, 3);
        }
        let totals = &mut totals[..ROWS * 2 * lanes];
        for row in 0..ROWS {
            for half in 0..2 {
                let totals = &mut totals[(2 * row + half) * lanes..];
                integers.add_scaled(sums[row][half], self.scales[half], x[row].scales[number], totals);
            }
        }
        ROWS
    }

    #[inline(always)]
    fn add_step<const WIDE: bool, const ROWS: usize>(
        &self,
        sums: &mut [[I::Sums; 2]; ROWS],
        x: &[Segment],
        block: usize,
        place: usize,
        step: usize,
    ) {
        // SAFETY: `add_rows` has checked `WIDE`, and `add_tile` counts the group's blocks and their steps.
        let weights = unsafe { self.weights::<WIDE>(block, step) };
        for row in 0..ROWS {
            let x = &x[row].levels.as_chunks::<STEP>().0[place % (SEGMENT / BLOCK) * (BLOCK / STEP) + step];
            sums[row] = self.integers.add_dots::<WIDE>(sums[row], &weights, x);
        }
    }

    /// Those of one step, as `Integers::add_dots` takes them.
    ///
    /// # Safety
    /// `WIDE` must be true to the matrix, and the group must have that block and step.
    #[inline(always)]
    pub unsafe fn weights<const WIDE: bool>(&self, block: usize, step: usize) -> [[I::Bytes; 2]; 2] {
        let (integers, half) = (self.integers, 4 * I::Simd::LANES);
        let piece = |piece: usize| {
            let start = self.place(block, piece);
            // SAFETY: the caller vouches that this is one of the group's pieces.
            unsafe { self.codes.get_unchecked(start..start + 2 * half) }
        };
        if WIDE {
            let (first, second) = (piece(2 * step), piece(2 * step + 1));
            [
                [integers.load(first), integers.load(&first[half..])],
                [integers.load(second), integers.load(&second[half..])],
            ]
        } else {
            let left = integers.look_up(self.table, integers.load(piece(step)));
            let right = integers.look_up(self.table, integers.load(&piece(step)[half..]));
            [[left[0], right[0]], [left[1], right[1]]]
        }
    }

    /// Asks for what follows a block in one half of the streams, or in all.
    #[inline(always)]
    pub fn fetch<const WIDE: bool>(&self, block: usize, half: Option<usize>) {
        let streams = if WIDE { 4 } else { 2 };
        let fetch = |half: usize| {
            for stream in 0..streams {
                let ahead = self.codes.as_ptr().wrapping_add(self.place(block, half * streams + stream) + LOOKAHEAD);
                prefetch(ahead);
                if 4 * I::Simd::PANEL > size_of::<Line>() {
                    prefetch(ahead.wrapping_add(size_of::<Line>()));
                }
            }
        };
        fetch(half.unwrap_or(0));
        if half.is_none() {
            fetch(1);
        }
    }

    #[inline(always)]
    fn place(&self, block: usize, piece: usize) -> usize {
        block * 4 * I::Simd::PANEL + piece * self.stream_stride
    }
}
