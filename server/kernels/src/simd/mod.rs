//! The few vector operations that the kernels are written in, and the choice of instruction set at run time.

mod integers;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod neon_integers;
mod portable;
mod portable_integers;
pub(crate) mod vectors;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_integers;

use half::{bf16, f16};
pub(crate) use integers::{Integers, STEP};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon_integers::NeonIntegers;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_integers::{Avx2Integers, Avx512Integers};

/// One instruction, unlike `f32::max`. A NaN in `value` is passed over.
#[inline(always)]
pub fn larger(best: f32, value: f32) -> f32 {
    if value > best { value } else { best }
}

/// An instruction set. Holding a value of the type proves that the processor has it.
pub trait Simd: Copy + Send + Sync {
    type Vector: Copy;
    const LANES: usize;
    /// The columns of a weight panel, which are also those of a tile of sums.
    const PANEL: usize = 2 * Self::LANES;
    /// The most rows of sums that fit in registers.
    const TILE_ROWS: usize;

    /// Runs `work` in a function compiled for this instruction set. Only what is inlined into it benefits, which is
    /// why the kernels say `#[inline(always)]` throughout. Plain loops are vectorized by the compiler.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// `mul_add` for one lane, rounded the same way.
    fn fma(self, a: f32, b: f32, sum: f32) -> f32;
    /// Reads the first `LANES` values.
    fn load(self, from: &[f32]) -> Self::Vector;
    fn load_f16(self, from: &[f16]) -> Self::Vector;
    /// Reads `PANEL` values and returns the even and the odd ones, which takes only a shift and a mask.
    fn load_bf16_pairs(self, from: &[bf16]) -> [Self::Vector; 2];
    fn store(self, vector: Self::Vector, to: &mut [f32]);
}

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

impl Isa {
    /// The fastest first. The last is always the portable one.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Self::Neon),
            Some(Self::Portable(Portable)),
        ];
        candidates.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }

    pub(crate) fn panel(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::PANEL
        }
        dispatch!(self, |simd| of(simd))
    }

    pub(crate) fn tile_rows(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::TILE_ROWS
        }
        dispatch!(self, |simd| of(simd))
    }
}

/// Compiles `body` once for each instruction set, and runs the one for `isa`.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512($simd) => $crate::simd::enter!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2($simd) => $crate::simd::enter!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon($simd) => $crate::simd::enter!($simd, $body),
            $crate::Isa::Portable($simd) => $crate::simd::enter!($simd, $body),
        }
    };
}

/// Runs `body` in a function of its own, compiled for `simd`.
macro_rules! enter {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::enter(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}

pub(crate) use {dispatch, enter};

/// Asks for a cache line ahead of its use. Any address will do, since nothing is read.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that the program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
