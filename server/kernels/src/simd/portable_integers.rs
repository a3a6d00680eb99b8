//! Dot products of bytes in plain loops.

use std::array::from_fn;

use super::{Integers, Portable, STEP};

impl Integers for Portable {
    type Simd = Self;
    type Bytes = [u8; 32];
    type Sums = [i32; 8];
    const TILE_ROWS: usize = 4;
    const CENTERS_WIDE: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn load(self, from: &[u8]) -> [u8; 32] {
        from.as_chunks().0[0]
    }

    #[inline(always)]
    fn table(self, entries: [u8; 16]) -> [u8; 32] {
        bytemuck::cast([entries; 2])
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 32], codes: [u8; 32]) -> [[u8; 32]; 2] {
        [0, 4].map(|shift| codes.map(|code| table[usize::from(code >> shift & 15)]))
    }

    #[inline(always)]
    fn splat(self, sum: i32) -> [i32; 8] {
        [sum; 8]
    }

    /// Inlined, the copies of its 128 products would take longer to compile than all the other kernels.
    #[inline(never)]
    fn add_dots<const WIDE: bool>(
        self,
        sums: [[i32; 8]; 2],
        weights: &[[[u8; 32]; 2]; 2],
        x: &[i8; STEP],
    ) -> [[i32; 8]; 2] {
        let mut products = [[0; 32]; 2];
        for (weights, x) in weights.iter().zip(x.as_chunks::<4>().0) {
            let x: [i8; 64] = bytemuck::cast([*x; 16]);
            for ((sum, &weight), x) in products.as_flattened_mut().iter_mut().zip(weights.as_flattened()).zip(x) {
                *sum += i32::from(i16::from(weight) * i16::from(x));
            }
        }
        from_fn(|half| from_fn(|lane| sums[half][lane] + products[half][4 * lane..][..4].iter().sum::<i32>()))
    }

    #[inline(always)]
    fn add_scaled(self, sums: [i32; 8], scales: [f32; 8], factor: f32, totals: &mut [f32]) {
        for (lane, total) in totals[..8].iter_mut().enumerate() {
            *total += sums[lane] as f32 * (scales[lane] * factor);
        }
    }

    #[inline(always)]
    fn rotate_lanes(self, mut v: [f32; 8]) -> [f32; 8] {
        for bit in [1, 2, 4] {
            v = from_fn(|lane| if lane & bit == 0 { v[lane] + v[lane ^ bit] } else { v[lane ^ bit] - v[lane] });
        }
        v
    }
}
