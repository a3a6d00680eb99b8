//! A mixture of experts: each row goes through the few feed-forward blocks that its router scores highest.

use std::sync::Arc;

use crate::{Cpu, Matrix, matmul::Input, memory::Buffer};

pub struct Expert {
    pub up: Arc<Matrix>,
    pub down: Arc<Matrix>,
}

pub struct Experts {
    pub experts: Vec<Expert>,
    pub top_k: usize,
    /// Scale the chosen experts' probabilities to add up to one.
    pub renormalize: bool,
}

impl Experts {
    /// A row adds up its experts in the order of their numbers, whatever the other rows chose.
    pub(crate) fn run(&self, cpu: &mut Cpu, x: &[f32], scores: &[f32], out: &mut [f32], scratch: &mut Buffer) {
        out.fill(0.0);
        for (Expert { up, down }, chosen_by) in self.experts.iter().zip(self.route(scores)) {
            let (rows, width) = (chosen_by.len(), up.inputs());
            let (outer, inner) = scratch.floats(rows * (width + up.outputs())).split_at_mut(rows * width);
            for (to, &(row, _)) in outer.chunks_exact_mut(width).zip(&chosen_by) {
                to.copy_from_slice(&x[row * width..][..width]);
            }
            up.multiply(cpu, Input::plain(rows, outer), None, inner);
            down.multiply(cpu, Input::plain(rows, inner), None, outer);
            for (from, &(row, weight)) in outer.chunks_exact(width).zip(&chosen_by) {
                out[row * width..].iter_mut().zip(from).for_each(|(sum, value)| *sum += weight * value);
            }
        }
    }

    /// For each expert, the rows that chose it, with their weights.
    fn route(&self, scores: &[f32]) -> Vec<Vec<(usize, f32)>> {
        let mut chosen_by = vec![Vec::new(); self.experts.len()];
        let mut ranking: Vec<usize> = (0..self.experts.len()).collect();
        for (row, scores) in scores.chunks_exact(self.experts.len()).enumerate() {
            ranking.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            let odds = |&expert: &usize| (scores[expert] - scores[ranking[0]]).exp();
            let chosen = &ranking[..self.top_k];
            let total: f32 = if self.renormalize { chosen } else { &ranking }.iter().map(odds).sum();
            for expert in chosen {
                chosen_by[*expert].push((row, odds(expert) / total));
            }
        }
        chosen_by
    }
}
