//! Vectors of 16-bit words, and the byte shuffles that decode them.

use half::bf16;

use crate::simd::Simd;

/// The bytes that a shuffle instruction can choose from, and that it keeps together.
pub const SHUFFLE_BYTES: usize = 16;

/// The high byte that each code stands for.
pub type Table = [u8; SHUFFLE_BYTES];

pub trait Words: Simd {
    /// `PANEL` words.
    type Words: Copy;
    /// Whether there is a `decode`. Without it, weights are not compressed.
    const DECODES: bool = false;

    fn load_words(self, from: &[bf16]) -> Self::Words;

    /// Makes `2 * PANEL` words from as many `low` bytes and `codes`, as [`decode_word`] does.
    fn decode(self, _table: &Table, _low: &[u8], _codes: &[u8], _is_upper: bool) -> [Self::Words; 2] {
        unreachable!("no matrix is compressed for this instruction set")
    }
}

/// The high byte is the entry of `table` that one half of `code` names.
#[inline(always)]
pub fn decode_word(table: &Table, low: u8, code: u8, is_upper: bool) -> bf16 {
    bf16::from_le_bytes([low, table[usize::from(if is_upper { code >> 4 } else { code & 15 })]])
}

/// Which byte `decode` makes each word from. The instructions that interleave bytes take one half of every 16.
#[inline(always)]
pub const fn byte_of_word(word: usize, panel: usize) -> usize {
    let half = SHUFFLE_BYTES / 2;
    word % panel / half * SHUFFLE_BYTES + word / panel * half + word % half
}
