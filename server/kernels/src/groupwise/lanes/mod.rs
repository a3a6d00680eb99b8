//! The operations on 32-bit lanes that products with a checkpoint's codes are written in.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use crate::simd::{Integers, Simd};

pub type Vector<L> = <<L as Integers>::Simd as Simd>::Vector;
/// Both halves of a panel.
pub type Halves<L> = [<L as Lanes>::Lanes; 2];

/// How instructions multiply bytes of weights with signed bytes of activations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ByteDots {
    /// The weights are unsigned, and a lane keeps two sums of 16 bits, which the caller must not overflow.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 has such instructions"))]
    InPairs,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 has such instructions"))]
    Unsigned,
    Signed,
}

pub struct FloatTable {
    values: [f32; 16],
    /// The lowest byte of each value, then the next of each, and so on.
    #[cfg(target_arch = "x86_64")]
    bytes: [[u8; 16]; 4],
}

impl FloatTable {
    pub fn new(values: [f32; 16]) -> Self {
        Self {
            values,
            #[cfg(target_arch = "x86_64")]
            bytes: std::array::from_fn(|byte| values.map(|value| value.to_le_bytes()[byte])),
        }
    }
}

/// There is a lane for each float32 lane of `Self::Simd`. It is one integer, two words or four bytes.
pub trait Lanes: Integers {
    type Lanes: Copy;
    const BYTE_DOTS: ByteDots;

    /// Reads four bytes for each lane.
    fn load_lanes(self, from: &[u8]) -> Self::Lanes;
    /// Reads one signed byte for each lane.
    fn load_signed(self, from: &[u8]) -> Self::Lanes;
    fn splat_lanes(self, value: i32) -> Self::Lanes;
    /// To the left, or if `bits` is negative to the right, with the sign.
    fn shift(self, lanes: Self::Lanes, bits: i32) -> Self::Lanes;
    fn and(self, lanes: Self::Lanes, mask: u32) -> Self::Lanes;
    fn xor(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn add(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn to_floats(self, lanes: Self::Lanes) -> Vector<Self>;
    /// With the same bits.
    fn as_floats(self, lanes: Self::Lanes) -> Vector<Self>;
    /// Each byte of `codes` is below 16.
    fn look_up_bytes(self, table: &[u8; 16], codes: Self::Lanes) -> Self::Lanes;
    /// The entries for each lane's first byte, for its second, and so on. Each byte is below 16.
    fn look_up_floats(self, table: &FloatTable, codes: Self::Lanes) -> [Vector<Self>; 4];
    /// Adds the products of each lane's signed words, or those of its bytes as `BYTE_DOTS` says.
    fn dots<const WORDS: bool>(self, sums: Option<Self::Lanes>, weights: Self::Lanes, x: Self::Lanes) -> Self::Lanes;

    #[inline(always)]
    fn splat_bits(self, value: f32) -> Self::Lanes {
        self.splat_lanes(value.to_bits() as i32)
    }

    /// Makes one integer of a lane's sums of bytes.
    #[inline(always)]
    fn widen(self, sums: Self::Lanes) -> Self::Lanes {
        sums
    }

    /// `dots` for both halves of a panel, with the activations that are in the bits of `x`.
    #[inline(always)]
    fn step<const WORDS: bool>(self, sums: Option<Halves<Self>>, weights: Halves<Self>, x: f32) -> Halves<Self> {
        let x = self.splat_bits(x);
        let (left, right) = sums.map(Into::into).unzip();
        [self.dots::<WORDS>(left, weights[0], x), self.dots::<WORDS>(right, weights[1], x)]
    }

    /// Each lane's even bytes and its odd ones, as unsigned words.
    #[inline(always)]
    fn to_words(self, [left, right]: Halves<Self>) -> [Halves<Self>; 2] {
        [[self.and(left, 0x00ff_00ff), self.and(right, 0x00ff_00ff)], [self.odd_bytes(left), self.odd_bytes(right)]]
    }

    #[inline(always)]
    fn odd_bytes(self, bytes: Self::Lanes) -> Self::Lanes {
        self.and(self.shift(bytes, -8), 0x00ff_00ff)
    }

    /// Keeps `width` bits of each byte, which it moves from bit `from` to bit `to`.
    #[inline(always)]
    fn field(self, bytes: Self::Lanes, from: usize, width: usize, to: usize) -> Self::Lanes {
        let mask = u32::from_ne_bytes([(((1 << width) - 1) << to) as u8; 4]);
        self.and(self.shift(bytes, to as i32 - from as i32), mask)
    }
}

/// Runs `work` in a function of its own, so that callers share one copy of it.
#[inline(never)]
pub fn apart<L: Lanes>(lanes: L, work: impl FnOnce()) {
    lanes.enter(work);
}

/// Adding -0 changes nothing, so the compiler leaves it out.
#[inline(always)]
pub fn multiply<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.mul_add(a, b, simd.splat(-0.0))
}
