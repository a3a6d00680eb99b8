//! A causal depthwise convolution along a sequence, whose recurrent state is its last few inputs.
//!
//! The state holds the inputs themselves, and each output is one chain over the taps. So the bits do not depend on
//! where a sequence is cut into chunks.

use std::{ops::Range, sync::Arc};

use crate::{
    Activation, BlockPool, Cpu, Fields, Kernel, Matrix, Placement,
    kernel::{Call, expect_widths},
    simd::dispatch,
};

pub struct Convolution {
    channels: usize,
    /// `[tap][channel]`. The last tap meets the current position.
    taps: Vec<f32>,
    bias: Vec<f32>,
    activation: Activation,
    /// The state is `[position][channel]`, oldest first, with one position fewer than there are taps.
    placement: Placement,
    /// The inputs at the last run's drafts, which enter the state only once they are accepted.
    draft_inputs: Vec<f32>,
    /// For each sequence of the last run: its state in the pool, and its part of `draft_inputs`.
    sequences: Vec<(Range<usize>, Range<usize>)>,
}

impl Convolution {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let (filters, placement): (Arc<Matrix>, _) = (fields.get("filters")?, fields.get("placement")?);
        let channels = filters.outputs();
        let (mut taps, mut filter) = (vec![0.0; filters.inputs() * channels], vec![0.0; filters.inputs()]);
        for channel in 0..channels {
            filters.read_row(channel, &mut filter);
            taps[channel..].iter_mut().step_by(channels).zip(&filter).for_each(|(tap, weight)| *tap = *weight);
        }
        let bias = filters.bias().map_or_else(|| vec![0.0; channels], <[f32]>::to_vec);
        let activation = filters.activation();
        Ok(Self { channels, taps, bias, activation, placement, draft_inputs: Vec::new(), sequences: Vec::new() })
    }
}

impl Kernel for Convolution {
    fn width(&self, operands: &[usize], pools: &[BlockPool]) -> Result<usize, String> {
        self.placement.check(pools, (self.taps.len() - self.channels) * size_of::<f32>())?;
        expect_widths(operands, &[self.channels]).and(Ok(self.channels))
    }

    fn needs_all_rows(&self) -> bool {
        true
    }

    /// Leaves each sequence's state as it is before the drafts.
    fn run(&mut self, Call { cpu, pools, batch, operands, .. }: Call, out: &mut [f32]) {
        let (pool, x) = (&mut pools[self.placement.pool], operands[0]);
        let (isa, channels, block_bytes) = (cpu.isa, self.channels, pool.block_bytes());
        let (Placement { group, offset, size, .. }, states) = (self.placement, pool.elements::<f32>());
        self.draft_inputs.clear();
        self.sequences.clear();
        // For each row: its sequence, and how many rows of that come before it.
        let mut rows = Vec::with_capacity(batch.tokens.len());
        for (index, sequence) in batch.sequences.iter().enumerate() {
            let start = sequence.table(group)[0] as usize * block_bytes + offset;
            let state = start / size_of::<f32>()..(start + size) / size_of::<f32>();
            if sequence.positions.start == 0 {
                states[state.clone()].fill(0.0);
            }
            rows.extend((0..sequence.positions.len()).map(|before| (index, before)));
            let first_draft = self.draft_inputs.len();
            self.draft_inputs.extend_from_slice(&x[(rows.len() - sequence.drafts) * channels..rows.len() * channels]);
            self.sequences.push((state, first_draft..self.draft_inputs.len()));
        }

        cpu.for_each_row(out, channels, |row, out| {
            let (sequence, before) = rows[row];
            let (state, own) = (&states[self.sequences[sequence].0.clone()], &x[(row - before) * channels..]);
            dispatch!(isa, |simd| {
                out.copy_from_slice(&self.bias);
                for (tap, weights) in self.taps.chunks_exact(channels).enumerate() {
                    // Counted through the state and on into the sequence's rows.
                    let start = (before + tap) * channels;
                    let inputs = if start < state.len() { &state[start..] } else { &own[start - state.len()..] };
                    out.iter_mut().zip(weights.iter().zip(inputs)).for_each(|(sum, (weight, x))| *sum += weight * x);
                }
                self.activation.apply(simd, out);
            });
        });

        let mut rest = x;
        for (sequence, (state, drafts)) in batch.sequences.iter().zip(&self.sequences) {
            let own;
            (own, rest) = rest.split_at(sequence.positions.len() * channels);
            advance(&mut states[state.clone()], &own[..own.len() - drafts.len()]);
        }
    }

    fn accept_drafts(&mut self, _: &mut Cpu, pools: &mut [BlockPool], counts: &[u32]) {
        let pool = &mut pools[self.placement.pool];
        assert_eq!(counts.len(), self.sequences.len());
        for ((state, drafts), &count) in self.sequences.drain(..).zip(counts) {
            advance(&mut pool.elements()[state], &self.draft_inputs[drafts][..count as usize * self.channels]);
        }
    }
}

/// Appends `inputs`, and drops as many of the oldest.
fn advance(state: &mut [f32], inputs: &[f32]) {
    let kept = state.len().saturating_sub(inputs.len());
    state.copy_within(state.len() - kept.., 0);
    let newest = &inputs[inputs.len() - (state.len() - kept)..];
    state[kept..].copy_from_slice(newest);
}
