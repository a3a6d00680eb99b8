//! Products with bfloat16 weights, which are kept compressed and decoded in registers.
//!
//! Where the processor has bfloat16 dot products, the inputs may be rounded to suit them. Otherwise the weights are
//! widened, and the arithmetic is float32. A matrix is packed for one of these, and uses it for any number of rows.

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
mod widened;

use bytemuck::Pod;
pub use panels::{Ahead, Bf16Panels, Weights};
pub use widened::Widened;

use crate::{Isa, memory::Line, simd::Words};

/// The steps of a sum that are kept together. As many bfloat16 inputs fill a [`Line`].
pub const BLOCK: usize = 32;
/// The steps in a *part*, which is what a block has in one stream.
const PART: usize = 4;

/// The instructions that multiply a tile of inputs by a panel of weights.
pub trait Dots: Copy {
    type Simd: Words;
    type Input: Pod;
    const TILE_ROWS: usize;
    /// From this many tiles on, decoding a panel once into memory costs less than decoding it for each.
    const TILES_TO_DECODE_ONCE: usize = usize::MAX;

    fn simd(self) -> Self::Simd;
    /// Where a part keeps the weight of this step and column.
    fn place(step: usize, column: usize) -> usize;
    fn narrow(self, inputs: &[f32; BLOCK]) -> [Self::Input; BLOCK];
    fn multiply(self, tile: Tile, weights: Weights, ahead: Ahead);

    /// As `Simd::enter`.
    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        crate::simd::Simd::enter(self.simd(), work)
    }
}

pub struct Tile<'a> {
    pub rows: usize,
    /// `[block][row][step]`, of `Dots::Input`.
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

/// Runs `body` with a value that implements [`Dots`]: that of `rounding`, or else the exact one for `isa`.
macro_rules! dispatch_dots {
    ($isa:expr, $rounding:expr, |$dots:ident| $body:expr) => {
        match $rounding {
            #[cfg(target_arch = "x86_64")]
            Some($crate::Bf16Dots::Amx($dots)) => $crate::bfloat16::enter!($dots, $body),
            #[cfg(all(test, target_arch = "x86_64"))]
            Some($crate::Bf16Dots::AmxModel($dots)) => $crate::bfloat16::enter!($dots, $body),
            #[cfg(target_arch = "x86_64")]
            Some($crate::Bf16Dots::Avx512($dots)) => $crate::bfloat16::enter!($dots, $body),
            #[cfg(target_arch = "aarch64")]
            Some($crate::Bf16Dots::Bfmmla($dots)) => $crate::bfloat16::enter!($dots, $body),
            None => $crate::simd::dispatch!($isa, |simd| {
                let $dots = $crate::bfloat16::Widened(simd);
                $body
            }),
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

/// Keeps a loop that needs all registers out of its caller. A function with target features is inlined into one with the
/// same features whatever its attributes say, and this one has none.
#[inline(never)]
fn apart(work: impl FnOnce()) {
    work();
}

/// The order that x86's instructions want: each column's weights for two steps lie side by side.
#[cfg(target_arch = "x86_64")]
const fn place_in_pairs(step: usize, column: usize, panel: usize) -> usize {
    step / 2 * 2 * panel + 2 * column + step % 2
}
