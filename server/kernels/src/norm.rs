//! RMS and layer normalization.

use crate::{
    math::{sum, sum_pairs},
    simd::Simd,
};

pub struct Norm {
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
    /// Subtract the mean first, as layer normalization does and RMS normalization does not.
    pub centered: bool,
}

impl Norm {
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(&self, _simd: S, row: &mut [f32]) {
        assert_eq!(row.len(), self.weight.len());
        let width = row.len() as f32;
        if self.centered {
            let mean = sum(row) / width;
            row.iter_mut().for_each(|value| *value -= mean);
        }
        let scale = 1.0 / (sum_pairs(row, row, |a, b| a * b) / width + self.epsilon).sqrt();
        row.iter_mut().zip(&self.weight).for_each(|(value, weight)| *value = *value * scale * weight);
        if let Some(bias) = &self.bias {
            row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        }
    }
}
