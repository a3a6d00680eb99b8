//! Multiplies each head by a matrix of its own.

use std::sync::Arc;

use crate::{
    BlockPool, Fields, Kernel, Matrix,
    kernel::{Call, expect_widths},
    matmul::{Input, Product, multiply_all},
};

/// The matrices have one shape.
pub struct HeadLinear(Vec<Arc<Matrix>>);

impl HeadLinear {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        fields.get("matrices").map(Self)
    }
}

impl Kernel for HeadLinear {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        expect_widths(operands, &[self.0.iter().map(|matrix| matrix.inputs()).sum()])?;
        Ok(self.0.iter().map(|matrix| matrix.outputs()).sum())
    }

    fn needs_all_rows(&self) -> bool {
        false
    }

    fn run(&mut self, Call { cpu, rows, operands, adapters, scratch, .. }: Call, out: &mut [f32]) {
        if out.is_empty() {
            return;
        }
        let (heads, outputs) = (self.0.len(), self.0[0].outputs());
        let indices: Vec<u32> =
            (0..heads).flat_map(|head| (0..rows).map(move |row| (row * heads + head) as u32)).collect();
        let by_head = scratch.floats(out.len());
        let parts = indices.chunks(rows).zip(by_head.chunks_mut(rows * outputs));
        let products = self.0.iter().zip(parts).map(|(matrix, (indices, out))| Product {
            matrix,
            x: Input::gathered(operands[0], indices).with_adapters(adapters),
            residual: None,
            out,
        });
        multiply_all(cpu, products);
        cpu.for_each_row(out, outputs, |index, out| {
            out.copy_from_slice(&by_head[(index % heads * rows + index / heads) * outputs..][..outputs]);
        });
    }
}
