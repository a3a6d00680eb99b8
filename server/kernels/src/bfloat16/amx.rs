//! AMX, whose instruction adds a whole block's steps to 16 by 16 sums.
//!
//! Its registers are matrices, which Intel calls tiles. Those of the sums are 0 and 1 for the upper rows, and 2 and 3
//! for the lower ones. The inputs are in 4 and 5, and the weights in 6 and 7. Weights can reach a register only through
//! memory, so each block is decoded there, one block before it is multiplied.

use std::arch::{
    asm,
    x86_64::{__cpuid_count, __m512i},
};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use half::bf16;

use super::{
    Ahead, BLOCK, Dots, Tile, Weights,
    avx512::Avx512Bf16,
    enter,
    panels::{GROUPS, PARTS},
};
use crate::{memory::Line, simd::Avx512};

const REGISTER_ROWS: usize = 16;
const ROW_BYTES: usize = size_of::<Line>();

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
#[derive(Clone, Copy, Default)]
pub struct Config {
    pub palette: u8,
    pub reserved: [u8; 15],
    pub row_bytes: [u16; 16],
    pub rows: [u8; 16],
}

/// The instructions. The tests put a model of them in the processor's place.
///
/// # Safety
/// Between `configure` and `release`, a thread may use the registers that it gave rows to. A load or a store needs
/// memory for as many rows, `stride` bytes apart.
pub trait Tiles: Copy {
    unsafe fn configure(self, config: &Config);
    unsafe fn release(self);
    unsafe fn load<const TO: usize>(self, from: &[u8], stride: usize);
    unsafe fn store<const FROM: usize>(self, to: &mut [u8], stride: usize);
    unsafe fn add_product<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self);
    /// With signed bytes as inputs, unsigned ones as weights, and integer sums.
    unsafe fn add_byte_product<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self);
    unsafe fn zero<const REGISTER: usize>(self);
}

/// Holding one proves that the processor has the instructions, and that this process may use them.
#[derive(Debug, Clone, Copy)]
pub struct Hardware(());

impl Hardware {
    pub(crate) fn detect() -> Option<Self> {
        // bfloat16, the registers, and bytes. Every processor with one of them has all three.
        const FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        // SAFETY: every x86-64 processor has the instruction, and one with AVX-512 has this leaf.
        #[allow(unused_unsafe, reason = "Rust 1.89 still calls it unsafe")]
        let features = unsafe { __cpuid_count(7, 0) }.edx;
        (features & FEATURES == FEATURES && ask_for_registers()).then_some(Self(()))
    }
}

/// Linux saves the registers only for a process that has asked, and kills any other that uses them.
#[cfg(target_os = "linux")]
fn ask_for_registers() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_ulong = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_ulong = 18;
    // SAFETY: the call takes no memory, and only widens what the process may do.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn ask_for_registers() -> bool {
    false
}

// The intrinsics are not stable. The compiler never uses these registers, so they last from one `asm!` to the next.
impl Tiles for Hardware {
    #[inline(always)]
    unsafe fn zero<const REGISTER: usize>(self) {
        // SAFETY: `self` proves the feature, and the caller the register.
        unsafe { asm!("tilezero tmm{}", const REGISTER, options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn add_byte_product<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        // SAFETY: `self` proves the feature, and the caller the registers.
        unsafe {
            asm!(
                "tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const INPUTS, const WEIGHTS,
                options(nomem, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn configure(self, config: &Config) {
        // SAFETY: `self` proves the feature, and a `Config` is as long as the read.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn release(self) {
        // SAFETY: `self` proves the feature.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const TO: usize>(self, from: &[u8], stride: usize) {
        // SAFETY: `self` proves the feature, and the caller the register and the memory.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]", const TO, in(reg) from.as_ptr(), in(reg) stride,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn store<const FROM: usize>(self, to: &mut [u8], stride: usize) {
        // SAFETY: `self` proves the feature, and the caller the register and the memory.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}", in(reg) to.as_mut_ptr(), in(reg) stride, const FROM,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn add_product<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        // SAFETY: `self` proves the feature, and the caller the registers.
        unsafe {
            asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const INPUTS, const WEIGHTS,
                options(nomem, nostack, preserves_flags),
            );
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Amx<T> {
    pub(super) vectors: Avx512Bf16,
    pub(super) tiles: T,
}

/// A decoded block: for each pair of steps, the left columns and the right ones.
type Block = [[Line; 2]; GROUPS];

impl<T: Tiles> Amx<T> {
    #[inline(always)]
    fn multiply_blocks(self, tile: Tile, weights: Weights, ahead: Ahead) {
        let (simd, tiles, rows, blocks) = (self.simd(), self.tiles, tile.rows, weights.blocks());
        assert!((1..=2 * REGISTER_ROWS).contains(&rows));
        let (upper, lower) = (rows.min(REGISTER_ROWS), rows.saturating_sub(REGISTER_ROWS));
        let mut config = Config { palette: 1, ..Config::default() };
        for (register, rows) in [upper, upper, lower, lower, upper, lower, GROUPS, GROUPS].into_iter().enumerate() {
            config.rows[register] = rows as u8;
            config.row_bytes[register] = if rows > 0 { ROW_BYTES as u16 } else { 0 };
        }
        let stride = 2 * ROW_BYTES;
        let sums: &mut [u8] = &mut cast_slice_mut(tile.sums)[..rows * stride];
        // SAFETY: the registers of the lower rows are used only if there are such rows, and `sums` has all rows.
        unsafe {
            // This zeroes the registers too.
            tiles.configure(&config);
            if !tile.is_first {
                tiles.load::<0>(sums, stride);
                tiles.load::<1>(&sums[ROW_BYTES..], stride);
                if lower > 0 {
                    tiles.load::<2>(&sums[upper * stride..], stride);
                    tiles.load::<3>(&sums[upper * stride + ROW_BYTES..], stride);
                }
            }
        }
        let inputs = |block: usize| &tile.inputs[block * rows..][..rows];
        let mut decoded = [Block::zeroed(); 2];
        weights.for_each_group::<_, _, REGISTER_ROWS, false>(
            simd,
            ahead,
            0..blocks,
            #[inline(always)]
            |block, part, half, words| {
                for (line, words) in decoded[block % 2][2 * part + half].iter_mut().zip(words) {
                    // SAFETY: the two are equally long, and any bits are valid in a line.
                    *line = unsafe { std::mem::transmute::<__m512i, Line>(words) };
                }
                if part == PARTS - 1 && half == 1 && block > 0 {
                    // SAFETY: the registers were configured above, for this many rows.
                    unsafe { self.add_block(inputs(block - 1), &decoded[(block - 1) % 2]) };
                }
            },
        );
        // SAFETY: as above.
        unsafe {
            if let Some(last) = blocks.checked_sub(1) {
                self.add_block(inputs(last), &decoded[last % 2]);
            }
            tiles.store::<0>(sums, stride);
            tiles.store::<1>(&mut sums[ROW_BYTES..], stride);
            if lower > 0 {
                tiles.store::<2>(&mut sums[upper * stride..], stride);
                tiles.store::<3>(&mut sums[upper * stride + ROW_BYTES..], stride);
            }
            // Otherwise every switch of threads would save them.
            tiles.release();
        }
    }

    /// # Safety
    /// The registers are configured for as many rows as `inputs` has.
    #[inline(always)]
    unsafe fn add_block(self, inputs: &[Line], weights: &Block) {
        let (tiles, weights): (T, &[u8]) = (self.tiles, cast_slice(weights));
        // SAFETY: a block has a row for each of a register's, and the caller vouches for the rest.
        unsafe {
            tiles.load::<4>(cast_slice(inputs), ROW_BYTES);
            tiles.load::<6>(weights, 2 * ROW_BYTES);
            tiles.add_product::<0, 4, 6>();
            tiles.load::<7>(&weights[ROW_BYTES..], 2 * ROW_BYTES);
            tiles.add_product::<1, 4, 7>();
            if inputs.len() > REGISTER_ROWS {
                tiles.load::<5>(cast_slice(&inputs[REGISTER_ROWS..]), ROW_BYTES);
                tiles.add_product::<2, 5, 6>();
                tiles.add_product::<3, 5, 7>();
            }
        }
    }
}

impl<T: Tiles> Dots for Amx<T> {
    type Simd = Avx512;
    const TILE_ROWS: usize = 2 * REGISTER_ROWS;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.vectors.simd()
    }

    #[inline(always)]
    fn place(step: usize, column: usize) -> usize {
        Avx512Bf16::place(step, column)
    }

    #[inline(always)]
    fn narrow(self, inputs: &[f32; BLOCK]) -> [bf16; BLOCK] {
        self.vectors.narrow(inputs)
    }

    #[inline(always)]
    fn multiply(self, tile: Tile, weights: Weights, ahead: Ahead) {
        enter!(self, self.multiply_blocks(tile, weights, ahead));
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.vectors.enter(work)
    }
}
