//! The vector operations on 16-bit words that bfloat16 products are written in.

use half::bf16;

use super::{Portable, Simd};

/// The bytes that a shuffle instruction can choose from, and that it keeps together.
pub const SHUFFLE_BYTES: usize = 16;

pub trait Words: Simd {
    /// `PANEL` words.
    type Words: Copy;
    /// Whether `decode` is so fast that weights are best kept compressed.
    const DECODES: bool = false;

    fn load_words(self, from: &[bf16]) -> Self::Words;
    fn store_words(self, words: Self::Words, to: &mut [bf16]);
    /// The even words and the odd ones.
    fn widen(self, words: Self::Words) -> [Self::Vector; 2];

    /// Has `sum` computed here. The compiler would put that off until after the next branch, and spill its operands.
    #[inline(always)]
    fn pin(self, sum: Self::Vector) -> Self::Vector {
        sum
    }

    /// Makes `2 * PANEL` words from as many `low` bytes and `codes`, as [`decode_word`] does.
    #[inline(always)]
    fn decode(self, table: &[u8; SHUFFLE_BYTES], low: &[u8], codes: &[u8], is_upper: bool) -> [Self::Words; 2] {
        let mut words = [bf16::ZERO; 64];
        for (index, word) in words[..2 * Self::PANEL].iter_mut().enumerate() {
            let byte = byte_of_word(index, Self::PANEL);
            *word = decode_word(table, low[byte], codes[byte], is_upper);
        }
        [self.load_words(&words), self.load_words(&words[Self::PANEL..])]
    }
}

/// The high byte is the entry of `table` that one half of `code` names.
#[inline(always)]
pub fn decode_word(table: &[u8; SHUFFLE_BYTES], low: u8, code: u8, is_upper: bool) -> bf16 {
    bf16::from_le_bytes([low, table[usize::from(if is_upper { code >> 4 } else { code & 15 })]])
}

/// Which byte `decode` makes each word from. The instructions that interleave bytes take one half of every 16.
#[inline(always)]
pub const fn byte_of_word(word: usize, panel: usize) -> usize {
    let half = SHUFFLE_BYTES / 2;
    word % panel / half * SHUFFLE_BYTES + word / panel * half + word % half
}

/// Leaves the choice of registers to the compiler.
macro_rules! words_as_arrays {
    ($simd:ty) => {
        impl Words for $simd {
            type Words = [bf16; Self::PANEL];

            #[inline(always)]
            fn load_words(self, from: &[bf16]) -> Self::Words {
                *from.first_chunk().expect("a whole vector")
            }

            #[inline(always)]
            fn store_words(self, words: Self::Words, to: &mut [bf16]) {
                to[..Self::PANEL].copy_from_slice(&words);
            }

            #[inline(always)]
            fn widen(self, words: Self::Words) -> [Self::Vector; 2] {
                self.load_bf16_pairs(&words)
            }
        }
    };
}
words_as_arrays!(Portable);
#[cfg(target_arch = "aarch64")]
words_as_arrays!(super::Neon);
