//! Puts the rows of images in among those of tokens.

use crate::{BlockPool, Fields, Kernel, kernel::Call};

/// `text_gen.layers.ops.Ops.merge_images`.
pub struct MergeImages {
    part: usize,
}

impl MergeImages {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        Ok(Self { part: fields.get("part")? })
    }
}

impl Kernel for MergeImages {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        match *operands {
            [width] => Ok(width),
            _ => Err(format!("images are merged into one operand, not {}", operands.len())),
        }
    }

    fn needs_all_rows(&self) -> bool {
        true
    }

    fn run(&mut self, Call { cpu, batch, rows, operands, .. }: Call, out: &mut [f32]) {
        let (width, images) = (out.len() / rows.max(1), &batch.images);
        let stride = images.embeddings.len() / images.indices.len().max(1);
        cpu.for_each_row(out, width, |row, out| {
            let x = &operands[0][row * width..][..width];
            let Ok(index) = images.indices.binary_search(&(row as u32)) else { return out.copy_from_slice(x) };
            out.copy_from_slice(&images.embeddings[index * stride..][..stride][self.part * width..][..width]);
            if self.part > 0 {
                out.iter_mut().zip(x).for_each(|(out, x)| *out += x);
            }
        });
    }
}
