//! The integer vector operations that quantized products are written in.

use super::Simd;

/// The inputs that one call of [`Integers::add_dots`] takes.
pub const STEP: usize = 8;

/// Dot products of bytes. Each float32 lane of `Self::Simd` has four bytes, and one 32-bit sum.
///
/// Holding a value of the type proves that the processor has the instructions.
pub trait Integers: Copy {
    type Simd: Simd;
    type Bytes: Copy;
    type Sums: Copy;
    /// The rows of sums that fit in registers: 4 or 8.
    const TILE_ROWS: usize;
    /// Whether `add_dots` takes 128 from each `WIDE` weight.
    const CENTERS_WIDE: bool;

    fn simd(self) -> Self::Simd;
    /// As [`Simd::enter`].
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn load(self, from: &[u8]) -> Self::Bytes;
    fn table(self, entries: [u8; 16]) -> Self::Bytes;
    /// The entries for the low halves of the bytes, and those for the high halves.
    fn look_up(self, table: Self::Bytes, codes: Self::Bytes) -> [Self::Bytes; 2];
    fn splat(self, sum: i32) -> Self::Sums;
    /// Adds the exact products of unsigned weights, which are below 64 unless `WIDE`, with activations above -128.
    ///
    /// `weights[i]` meets the four activations from `4 * i` on, and has both halves of a panel.
    fn add_dots<const WIDE: bool>(
        self,
        sums: [Self::Sums; 2],
        weights: &[[Self::Bytes; 2]; 2],
        x: &[i8; STEP],
    ) -> [Self::Sums; 2];
    /// Adds `sums * (scales * factor)` to the first `LANES` totals, with nothing fused.
    fn add_scaled(self, sums: Self::Sums, scales: <Self::Simd as Simd>::Vector, factor: f32, totals: &mut [f32]);
    /// The Walsh-Hadamard transform of the lanes, with neighbours paired first.
    fn rotate_lanes(self, values: <Self::Simd as Simd>::Vector) -> <Self::Simd as Simd>::Vector;
}
