//! Plain loops. The longer ones are not inlined, since their many copies would take long to compile.

use std::array::from_fn;

use bytemuck::cast;

use super::{ByteDots, FloatTable, Lanes};
use crate::simd::{Integers, Portable};

impl Lanes for Portable {
    type Lanes = [i32; 8];
    const BYTE_DOTS: ByteDots = ByteDots::Signed;

    #[inline(always)]
    fn load_lanes(self, from: &[u8]) -> [i32; 8] {
        cast(self.load(from))
    }

    #[inline(never)]
    fn load_signed(self, from: &[u8]) -> [i32; 8] {
        from_fn(|lane| i32::from(from[lane] as i8))
    }

    #[inline(always)]
    fn splat_lanes(self, value: i32) -> [i32; 8] {
        [value; 8]
    }

    #[inline(never)]
    fn shift(self, lanes: [i32; 8], bits: i32) -> [i32; 8] {
        lanes.map(|lane| if bits < 0 { lane >> -bits } else { lane << bits })
    }

    #[inline(never)]
    fn and(self, lanes: [i32; 8], mask: u32) -> [i32; 8] {
        lanes.map(|lane| lane & mask as i32)
    }

    #[inline(never)]
    fn xor(self, a: [i32; 8], b: [i32; 8]) -> [i32; 8] {
        from_fn(|lane| a[lane] ^ b[lane])
    }

    #[inline(never)]
    fn add(self, a: [i32; 8], b: [i32; 8]) -> [i32; 8] {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(never)]
    fn to_floats(self, lanes: [i32; 8]) -> [f32; 8] {
        lanes.map(|lane| lane as f32)
    }

    #[inline(always)]
    fn as_floats(self, lanes: [i32; 8]) -> [f32; 8] {
        cast(lanes)
    }

    #[inline(never)]
    fn look_up_bytes(self, table: &[u8; 16], codes: [i32; 8]) -> [i32; 8] {
        cast(cast::<_, [u8; 32]>(codes).map(|code| table[usize::from(code & 15)]))
    }

    #[inline(never)]
    fn look_up_floats(self, table: &FloatTable, codes: [i32; 8]) -> [[f32; 8]; 4] {
        from_fn(|index| codes.map(|lane| table.values[(lane >> (8 * index) & 15) as usize]))
    }

    #[inline(never)]
    fn dots<const WORDS: bool>(self, sums: Option<[i32; 8]>, weights: [i32; 8], x: [i32; 8]) -> [i32; 8] {
        let (sums, bits) = (sums.unwrap_or_default(), if WORDS { 16 } else { 8 });
        let part = |lane: i32, index: i32| lane << (index * bits) >> (32 - bits);
        let dot = |weights, x| (0..32 / bits).map(|index| part(weights, index) * part(x, index)).sum::<i32>();
        from_fn(|lane| sums[lane] + dot(weights[lane], x[lane]))
    }
}
