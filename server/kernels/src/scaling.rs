//! Kernels that scale the columns of each row.

use crate::{BlockPool, Fields, Kernel, kernel::Call, math::sum_pairs, simd::dispatch};

/// `x * weight`, where the weight has one value, or one for each column.
pub struct StoredScale {
    weight: Vec<f32>,
}

impl StoredScale {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let factor: f32 = fields.get("factor")?;
        Ok(Self { weight: fields.get::<&[f32]>("weight")?.iter().map(|weight| weight * factor).collect() })
    }
}

impl Kernel for StoredScale {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        match *operands {
            [width] if [1, width].contains(&self.weight.len()) => Ok(width),
            _ => Err(format!("{} weights cannot scale operands that are {operands:?} wide", self.weight.len())),
        }
    }

    fn needs_all_rows(&self) -> bool {
        false
    }

    fn run(&mut self, Call { cpu, rows, operands, .. }: Call, out: &mut [f32]) {
        let width = out.len() / rows.max(1);
        cpu.for_each_row(out, width, |row, out| {
            let pairs = out.iter_mut().zip(&operands[0][row * width..]);
            match self.weight[..] {
                [weight] => pairs.for_each(|(out, x)| *out = x * weight),
                _ => pairs.zip(&self.weight).for_each(|((out, x), weight)| *out = x * weight),
            }
        });
    }
}

/// For consecutive spans at the start of a row, the sum of each one's squares times its factor.
pub struct SpanSquares {
    widths: Vec<usize>,
    factors: Vec<f32>,
}

impl SpanSquares {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        Ok(Self { widths: fields.get("widths")?, factors: fields.get("factors")? })
    }
}

impl Kernel for SpanSquares {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        match *operands {
            [width] if width >= self.widths.iter().sum() && self.factors.len() == self.widths.len() => {
                Ok(self.widths.len())
            }
            _ => Err(format!("spans of {:?} do not fit operands that are {operands:?} wide", self.widths)),
        }
    }

    fn needs_all_rows(&self) -> bool {
        false
    }

    fn run(&mut self, Call { cpu, rows, operands, .. }: Call, out: &mut [f32]) {
        // The work is in the operand, so the size of the output does not say how to divide it.
        const ROWS_PER_TASK: usize = 4;
        let (isa, spans, width) = (cpu.isa, self.widths.len(), operands[0].len() / rows.max(1));
        cpu.pool.for_each_chunk(out, ROWS_PER_TASK * spans, |task, out, _| {
            for (offset, sums) in out.chunks_exact_mut(spans).enumerate() {
                let mut rest = &operands[0][(task * ROWS_PER_TASK + offset) * width..][..width];
                for ((sum, &length), factor) in sums.iter_mut().zip(&self.widths).zip(&self.factors) {
                    let span;
                    (span, rest) = rest.split_at(length);
                    dispatch!(isa, |_simd| *sum = factor * sum_pairs(span, span, |a, b| a * b));
                }
            }
        });
    }
}

/// RMS normalization of such spans, given the mean square of each. Later columns pass through.
pub struct SpanNorm {
    weights: Vec<Vec<f32>>,
    epsilon: f32,
}

impl SpanNorm {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let weights = fields.get::<Vec<&[f32]>>("weights")?.into_iter().map(<[f32]>::to_vec).collect();
        Ok(Self { weights, epsilon: fields.get("epsilon")? })
    }
}

impl Kernel for SpanNorm {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        let normed: usize = self.weights.iter().map(Vec::len).sum();
        match *operands {
            [width, spans] if width >= normed && spans == self.weights.len() => Ok(width),
            _ => Err(format!("a norm of {normed} columns does not fit operands that are {operands:?} wide")),
        }
    }

    fn needs_all_rows(&self) -> bool {
        false
    }

    fn run(&mut self, Call { cpu, rows, operands, .. }: Call, out: &mut [f32]) {
        let (width, spans) = (out.len() / rows.max(1), self.weights.len());
        cpu.for_each_row(out, width, |row, mut rest| {
            rest.copy_from_slice(&operands[0][row * width..][..width]);
            for (weights, mean_square) in self.weights.iter().zip(&operands[1][row * spans..]) {
                let span;
                (span, rest) = rest.split_at_mut(weights.len());
                let scale = 1.0 / (mean_square + self.epsilon).sqrt();
                span.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * weight);
            }
        });
    }
}
