//! What a program needs from the kernel of an operation.

use crate::{Adapter, Batch, BlockPool, Cpu, memory::Buffer};

pub trait Kernel: Send + Sync {
    /// The width of its result for operands of these widths, or what does not fit.
    fn width(&self, operands: &[usize], pools: &[BlockPool]) -> Result<usize, String>;

    /// Whether it needs every row of the batch, because it reads the rows' places or carries something between them.
    /// There is no default: a kernel that was wrongly given only the sampled rows would fail in silence.
    fn needs_all_rows(&self) -> bool;

    /// Writes all of `out`, which has a row for each row of the operands.
    fn run(&mut self, call: Call, out: &mut [f32]);

    /// Advances recurrent state over the first `counts[i]` drafts of sequence i of the last run.
    fn accept_drafts(&mut self, _cpu: &mut Cpu, _pools: &mut [BlockPool], _counts: &[u32]) {}
}

/// One run of a kernel.
pub struct Call<'a> {
    pub cpu: &'a mut Cpu,
    pub pools: &'a mut [BlockPool],
    pub batch: &'a Batch<'a>,
    pub rows: usize,
    pub operands: &'a [&'a [f32]],
    /// One for each row, or empty if no row has one.
    pub adapters: &'a [Option<&'a Adapter>],
    /// No later operation reads the rows that are not among the batch's `logits_indices`.
    pub only_for_logits: bool,
    /// Shared by all kernels, so it keeps nothing between runs.
    pub scratch: &'a mut Buffer,
}

pub(crate) fn expect_widths(operands: &[usize], expected: &[usize]) -> Result<(), String> {
    if operands == expected { Ok(()) } else { Err(format!("the operands are {operands:?} wide, not {expected:?}")) }
}
