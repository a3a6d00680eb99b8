//! CPU kernels for transformer inference.
//!
//! Weights keep their stored values, and arithmetic is float32, but in products with quantized or bfloat16 weights.
//! Every output element has one order of summation, whatever else the batch holds and however the work falls to
//! threads, so a row's result depends on that row alone. That is batch invariance.

mod adapter;
mod attention;
mod batch;
mod bfloat16;
mod cache;
mod convolution;
mod element;
mod experts;
mod fields;
mod group;
mod group_norm;
mod groupwise;
mod images;
#[cfg(target_arch = "x86_64")]
mod int16;
mod kernel;
mod latent;
mod math;
mod matmul;
mod memory;
mod norm;
mod operations;
mod pool;
mod program;
mod quantized;
pub mod sampling;
mod scaling;
mod scan;
mod signal;
mod simd;
mod spans;
#[cfg(test)]
mod tests;
mod tile;

use std::io;

pub use adapter::{Adapter, LowRank, MatrixUpdate};
pub use batch::{BLOCK_SIZE, Batch, BatchImages, Sequence};
pub use bfloat16::Bf16Dots;
pub use cache::{BlockPool, Placement};
pub use element::{Dtype, Element};
pub use fields::{Field, Fields};
pub use group::Group;
pub use groupwise::{BitPlane, ByteArray, Groupwise, GroupwiseRows, Levels};
pub use half::{bf16, f16};
pub use kernel::Kernel;
pub use math::Activation;
pub use matmul::{Epilogue, Matrix};
pub use norm::Norm;
pub use operations::kernel;
pub use program::{Index, Op, Program, Rows, Value};
pub use quantized::{Bits, IntegerDots};
pub use simd::Isa;

/// Whether bfloat16 matrices can be multiplied as 16-bit integers beside `isa`.
pub fn has_int16_dots(isa: Isa) -> bool {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(_) | Isa::Avx2(_) => !int16::Int16Dots::available(isa).is_empty(),
        _ => false,
    }
}

/// The instruction set, threads and memory that kernels run on.
pub struct Cpu {
    isa: Isa,
    /// Whether products keep as much of their inputs as they can.
    exact: bool,
    /// For the bfloat16 matrices that are packed from now on. Without it their arithmetic is float32.
    bf16_dots: Option<Bf16Dots>,
    /// Whether those products take each input as the sum of two bfloat16 values, which keeps 16 bits and not 8.
    splits_inputs: bool,
    /// With these, those matrices are multiplied as 16-bit integers instead.
    #[cfg(target_arch = "x86_64")]
    int16_dots: Option<int16::Int16Dots>,
    integer_dots: IntegerDots,
    pool: pool::Pool,
    weights: memory::Arena,
    /// The left side of the current matrix product, if it is too large for each thread to have its own.
    packed_input: memory::Buffer,
    /// The products of the parts of mixed matrices.
    part_sums: memory::Buffer,
    /// The current product's input times the A of each row's adapter.
    shrunk: memory::Buffer,
}

impl Cpu {
    /// `threads` counts the caller, which works too.
    pub fn new(isa: Isa, threads: usize) -> io::Result<Self> {
        let pool = pool::Pool::new(threads)?;
        Ok(Self {
            isa,
            exact: true,
            bf16_dots: None,
            splits_inputs: false,
            #[cfg(target_arch = "x86_64")]
            int16_dots: None,
            integer_dots: IntegerDots::available(isa)[0],
            pool,
            weights: memory::Arena::default(),
            packed_input: memory::Buffer::default(),
            part_sums: memory::Buffer::default(),
            shrunk: memory::Buffer::default(),
        })
    }

    /// `dots` is one of `IntegerDots::available` for the `isa`. Without this call the fastest is used.
    pub fn with_integer_dots(self, dots: IntegerDots) -> Self {
        assert!(IntegerDots::available(self.isa).iter().any(|own| own.name() == dots.name()));
        Self { integer_dots: dots, ..self }
    }

    /// Lets products round their inputs. `dots` is one of `Bf16Dots::available` for the `isa`.
    pub fn with_rounding(self, dots: Option<Bf16Dots>) -> Self {
        assert!(dots.is_none_or(|dots| Bf16Dots::available(self.isa).iter().any(|own| own.name() == dots.name())));
        Self { exact: false, bf16_dots: dots, ..self }
    }

    pub fn with_split_inputs(self, splits_inputs: bool) -> Self {
        Self { splits_inputs, ..self }
    }

    /// They need `has_int16_dots` for the `isa`.
    pub fn with_int16_dots(self, wanted: bool) -> Self {
        assert!(!wanted || has_int16_dots(self.isa));
        Self {
            #[cfg(target_arch = "x86_64")]
            int16_dots: wanted.then(|| int16::Int16Dots::available(self.isa)[0]),
            ..self
        }
    }

    /// Calls `work(index, row)` on the threads, for each row of `width` values in `out`.
    fn for_each_row(&mut self, out: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        // Handing a task to another core costs about as much as going over this many values.
        const VALUES_PER_TASK: usize = 4096;
        if width == 0 {
            return;
        }
        let rows_per_task = VALUES_PER_TASK.div_ceil(width);
        self.pool.for_each_chunk(out, rows_per_task * width, |task, rows, _| {
            for (offset, row) in rows.chunks_exact_mut(width).enumerate() {
                work(task * rows_per_task + offset, row);
            }
        });
    }
}
