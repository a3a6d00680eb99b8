//! Products on the processor's bfloat16 dot products, whose inputs are rounded to suit them. Sums are float32.
//!
//! A matrix is packed for one kind of instruction, and uses it for any number of rows.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(all(test, target_arch = "x86_64"))]
pub mod amx_model;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod bfmmla;
mod compress;
mod panels;
#[cfg(test)]
mod tests;
mod words;

use half::bf16;
pub use panels::{Ahead, Bf16Panels, Weights};

use self::words::Words;
use crate::{Isa, memory::Line};

/// The steps of a sum that are kept together. As many bfloat16 inputs fill a [`Line`].
pub const BLOCK: usize = 32;
/// The steps in a *part*, which is what a block has in one stream.
const PART: usize = 4;

/// The instructions that multiply a tile of inputs by a panel of weights.
pub trait Dots: Copy {
    type Simd: Words;
    const TILE_ROWS: usize;

    fn simd(self) -> Self::Simd;
    /// Where a part keeps the weight of this step and column. An odd step's comes right after the even one's.
    fn place(step: usize, column: usize) -> usize;
    fn narrow(self, inputs: &[f32; BLOCK]) -> [bf16; BLOCK];
    fn multiply(self, tile: Tile, weights: Weights, ahead: Ahead);

    /// As `Simd::enter`.
    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        crate::simd::Simd::enter(self.simd(), work)
    }
}

pub struct Tile<'a> {
    pub rows: usize,
    /// A line for each row, block after block.
    pub inputs: &'a [Line],
    /// `[row][column]`.
    pub sums: &'a mut [f32],
    /// Whether the sums start from zero, and not from what `sums` holds.
    pub is_first: bool,
}

/// Instructions for bfloat16 dot products that this processor has.
#[derive(Debug, Clone, Copy)]
pub enum Bf16Dots {
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Amx<amx::Hardware>),
    #[cfg(all(test, target_arch = "x86_64"))]
    AmxModel(amx::Amx<amx_model::Model>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512Bf16),
    #[cfg(target_arch = "aarch64")]
    Bfmmla(bfmmla::Bfmmla),
}

impl Bf16Dots {
    /// Those that work beside `isa`, the fastest first.
    pub fn available(isa: Isa) -> Vec<Self> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => {
                let Some(vectors) = avx512::Avx512Bf16::detect(simd) else { return Vec::new() };
                let candidates = [
                    amx::Hardware::detect().map(|tiles| Self::Amx(amx::Amx { vectors, tiles })),
                    Some(Self::Avx512(vectors)),
                    #[cfg(test)]
                    Some(Self::AmxModel(amx::Amx { vectors, tiles: amx_model::Model })),
                ];
                candidates.into_iter().flatten().collect()
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => bfmmla::Bfmmla::detect(simd).map(Self::Bfmmla).into_iter().collect(),
            _ => Vec::new(),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(_) => "amx_bf16",
            #[cfg(all(test, target_arch = "x86_64"))]
            Self::AmxModel(_) => "amx_model",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512_bf16",
            #[cfg(target_arch = "aarch64")]
            Self::Bfmmla(_) => "bfmmla",
        }
    }
}

/// As `dispatch`, with a value that implements [`Dots`].
macro_rules! dispatch_dots {
    ($kind:expr, |$dots:ident| $body:expr) => {
        match $kind {
            #[cfg(target_arch = "x86_64")]
            $crate::Bf16Dots::Amx($dots) => $crate::bfloat16::enter!($dots, $body),
            #[cfg(all(test, target_arch = "x86_64"))]
            $crate::Bf16Dots::AmxModel($dots) => $crate::bfloat16::enter!($dots, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Bf16Dots::Avx512($dots) => $crate::bfloat16::enter!($dots, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Bf16Dots::Bfmmla($dots) => $crate::bfloat16::enter!($dots, $body),
        }
    };
}

/// Runs `body` in a function of its own, compiled for `dots`.
macro_rules! enter {
    ($dots:expr, $body:expr) => {
        $crate::bfloat16::Dots::enter(
            $dots,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use {dispatch_dots, enter};
