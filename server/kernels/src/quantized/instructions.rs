//! The choice among the processor's integer instructions.

#[cfg(all(test, target_arch = "x86_64"))]
use crate::bfloat16::amx_model::Model;
#[cfg(target_arch = "aarch64")]
use crate::simd::NeonIntegers;
use crate::{Isa, simd::Portable};
#[cfg(target_arch = "x86_64")]
use crate::{
    bfloat16::amx::Hardware,
    simd::{Avx2Integers, Avx512Integers},
};

/// Instructions for dot products of bytes that this processor has. All give the same bits.
#[derive(Debug, Clone, Copy)]
pub enum IntegerDots {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Integers<true>, Option<Amx>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Integers<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2Integers<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2Integers<false>),
    #[cfg(target_arch = "aarch64")]
    Dotprod(NeonIntegers<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(NeonIntegers<false>),
    Portable(Portable),
}

#[cfg(target_arch = "x86_64")]
#[derive(Debug, Clone, Copy)]
pub enum Amx {
    Hardware(Hardware),
    #[cfg(test)]
    Model(Model),
}

impl IntegerDots {
    /// Those that work beside `isa`, the fastest first. The last needs nothing more than `isa` does.
    pub fn available(isa: Isa) -> Vec<Self> {
        let candidates = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => {
                let vnni = |amx| Some(Self::Avx512Vnni(Avx512Integers::detect(simd)?, amx));
                vec![
                    Hardware::detect().and_then(|tiles| vnni(Some(Amx::Hardware(tiles)))),
                    vnni(None),
                    #[cfg(test)]
                    vnni(Some(Amx::Model(Model))),
                    Avx512Integers::detect(simd).map(Self::Avx512),
                ]
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => {
                vec![Avx2Integers::detect(simd).map(Self::AvxVnni), Avx2Integers::detect(simd).map(Self::Avx2)]
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => {
                vec![NeonIntegers::detect(simd).map(Self::Dotprod), NeonIntegers::detect(simd).map(Self::Neon)]
            }
            Isa::Portable(simd) => vec![Some(Self::Portable(simd))],
        };
        candidates.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_, Some(_)) => "amx_int8",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_, None) => "avx512_vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => "avx_vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Dotprod(_) => "dotprod",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }
}

/// As `dispatch`, for [`IntegerDots`] and a value that implements `Integers`.
macro_rules! dispatch_integers {
    ($dots:expr, |$integers:ident| $body:expr) => {
        $crate::quantized::dispatch_integers!(@ $dots, $integers, $body,
            #[cfg(target_arch = "x86_64")] Avx512Vnni, #[cfg(target_arch = "x86_64")] Avx512,
            #[cfg(target_arch = "x86_64")] AvxVnni, #[cfg(target_arch = "x86_64")] Avx2,
            #[cfg(target_arch = "aarch64")] Dotprod, #[cfg(target_arch = "aarch64")] Neon, Portable)
    };
    (@ $dots:expr, $integers:ident, $body:expr, $($(#[$only:meta])? $variant:ident),*) => {
        match $dots {
            $($(#[$only])? $crate::IntegerDots::$variant($integers, ..) => {
                $crate::simd::Integers::enter($integers, #[inline(always)] || $body)
            })*
        }
    };
}
pub(crate) use dispatch_integers;
