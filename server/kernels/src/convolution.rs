//! A causal depthwise convolution along a sequence, whose recurrent state is its last few inputs.
//!
//! The state holds the inputs themselves, and each output is one chain over the taps. So the bits do not depend on
//! where a sequence is cut into chunks.

use std::{ops::Range, sync::Arc};

use crate::{
    Activation, BlockPool, Cpu, Fields, Kernel, Matrix, Placement,
    kernel::{Call, expect_widths},
    memory::Disjoint,
    simd::dispatch,
    spans::{HeldDrafts, Span},
};

const CHANNELS_PER_TASK: usize = 512;
/// What comes before position 0.
static ZEROS: [f32; CHANNELS_PER_TASK] = [0.0; CHANNELS_PER_TASK];

pub struct Convolution {
    channels: usize,
    /// How many earlier positions an output sees: one fewer than there are taps.
    history: usize,
    /// `[tap][channel]`. The last tap meets the current position.
    taps: Vec<f32>,
    bias: Vec<f32>,
    activation: Activation,
    /// The state is `[position][channel]`, oldest first.
    placement: Placement,
    held: HeldDrafts,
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
        let (history, activation) = (filters.inputs() - 1, filters.activation());
        Ok(Self { channels, history, taps, bias, activation, placement, held: HeldDrafts::default() })
    }

    /// Calls `work(item, channels)` on the threads, for each of `count` items and each part of the channels.
    fn for_each_part(&self, cpu: &mut Cpu, count: usize, work: impl Fn(usize, Range<usize>) + Sync) {
        let parts = self.channels.div_ceil(CHANNELS_PER_TASK);
        cpu.pool.run(count * parts, |task, _| {
            let first = task % parts * CHANNELS_PER_TASK;
            work(task / parts, first..self.channels.min(first + CHANNELS_PER_TASK));
        });
    }

    fn filter(&self, cpu: &mut Cpu, states: &[f32], spans: &[Span], x: &[f32], out: &mut [f32]) {
        let (isa, channels, out) = (cpu.isa, self.channels, Disjoint::new(out));
        self.for_each_part(cpu, spans.last().map_or(0, |span| span.drafts.end), |row, part| {
            let span = &spans[spans.partition_point(|span| span.drafts.end <= row)];
            // SAFETY: each part of each row is given out once.
            let out = unsafe { out.part(row * channels + part.start..row * channels + part.end) };
            dispatch!(isa, |simd| {
                out.copy_from_slice(&self.bias[part.clone()]);
                for (tap, weights) in self.taps.chunks_exact(channels).enumerate() {
                    // Counted through the state and on into the sequence's rows.
                    let position = row - span.known.start + tap;
                    let inputs = if position >= self.history {
                        &x[(row + tap - self.history) * channels + part.start..]
                    } else if span.is_new {
                        &ZEROS[..]
                    } else {
                        &states[span.state + position * channels + part.start..]
                    };
                    let terms = weights[part.start..].iter().zip(inputs);
                    out.iter_mut().zip(terms).for_each(|(sum, (weight, x))| *sum += weight * x);
                }
                self.activation.apply(simd, out);
            });
        });
    }

    /// Appends each span's known rows to its state, and drops as many of the oldest.
    fn advance(&self, cpu: &mut Cpu, states: &mut [f32], spans: &[Span], x: &[f32]) {
        let (channels, states) = (self.channels, Disjoint::new(states));
        self.for_each_part(cpu, spans.len(), |span, part| {
            let Span { state, known, is_new, .. } = &spans[span];
            let at = |position: usize| state + position * channels + part.start..state + position * channels + part.end;
            for position in 0..self.history {
                let source = position + known.len();
                let inputs = if source >= self.history {
                    &x[(known.start + source - self.history) * channels..][part.clone()]
                } else if *is_new {
                    &ZEROS[..part.len()]
                } else {
                    // SAFETY: spans have distinct states, of which each part is given out once. No span is empty, so
                    // `source` is not `position`.
                    &*unsafe { states.part(at(source)) }
                };
                // SAFETY: as above.
                unsafe { states.part(at(position)) }.copy_from_slice(inputs);
            }
        });
    }
}

impl Kernel for Convolution {
    fn width(&self, operands: &[usize], pools: &[BlockPool]) -> Result<usize, String> {
        self.placement.check(pools, self.history * self.channels * size_of::<f32>())?;
        expect_widths(operands, &[self.channels]).and(Ok(self.channels))
    }

    fn needs_all_rows(&self) -> bool {
        true
    }

    fn run(&mut self, Call { cpu, pools, batch, operands, .. }: Call, out: &mut [f32]) {
        let (pool, x) = (&mut pools[self.placement.pool], operands[0]);
        let spans = Span::of(batch, self.placement, pool);
        self.filter(cpu, pool.elements(), &spans, x, out);
        self.advance(cpu, pool.elements(), &spans, x);
        self.held.hold(cpu, &spans, &[(x, self.channels)]);
    }

    fn accept_drafts(&mut self, cpu: &mut Cpu, pools: &mut [BlockPool], counts: &[u32]) {
        let spans = self.held.accept(counts);
        self.advance(cpu, pools[self.placement.pool].elements(), &spans, self.held.operand(0));
    }
}
