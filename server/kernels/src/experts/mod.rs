//! A mixture of experts: each row goes through the few feed-forward blocks that its router scores highest.
//!
//! A pair is a row with one of its experts. The pairs are sorted by expert, so that each expert's weights are read
//! once, and all experts multiply in one parallel loop. A row then adds up its pairs in the order of its own choice,
//! whatever the other rows chose.

mod routing;

use std::{ops::Range, sync::Arc};

use self::routing::{Choice, Routing};
use crate::{
    Adapter, BlockPool, Cpu, Fields, Kernel, Matrix,
    kernel::{Call, expect_widths},
    math::sigmoid,
    matmul::{Input, Product, multiply_all},
    memory::Buffer,
    simd::dispatch,
};

/// A step is cut into stretches with about this many rows for each expert. That is enough to hide the reading of its
/// weights, and it bounds the memory of the pairs.
const ROWS_PER_EXPERT: usize = 96;
/// These take about as long as handing a task to another core.
const LOGITS_PER_TASK: usize = 512;
const SUMS_PER_TASK: usize = 1024;

pub struct MoE {
    routing: Routing,
    up: Vec<Arc<Matrix>>,
    down: Vec<Arc<Matrix>>,
    gates_shared: bool,
}

/// Some rows of the operands.
struct Operands<'a> {
    x: &'a [f32],
    logits: &'a [f32],
    shared: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    adapters: &'a [Option<&'a Adapter>],
}

/// The pairs in the order of their experts.
struct Sorted {
    /// Expert `e` has the places `starts[e]..starts[e + 1]`.
    starts: Vec<usize>,
    /// The row at each place.
    rows: Vec<u32>,
    /// The place of each choice.
    places: Vec<usize>,
}

impl Sorted {
    /// A counting sort, which moves only indices.
    fn new(choices: &[Choice], top_k: usize, experts: usize) -> Self {
        let mut starts = vec![0; experts + 1];
        choices.iter().for_each(|choice| starts[choice.index + 1] += 1);
        (0..experts).for_each(|expert| starts[expert + 1] += starts[expert]);
        let (mut next, mut rows, mut places) = (starts.clone(), vec![0; choices.len()], Vec::new());
        for (row, chosen) in (0..).zip(choices.chunks_exact(top_k)) {
            for choice in chosen {
                rows[next[choice.index]] = row;
                places.push(next[choice.index]);
                next[choice.index] += 1;
            }
        }
        Self { starts, rows, places }
    }

    /// Each chosen expert's product, with the input that `input` gives for its places. `out` has a row for each place,
    /// and so have the `adapters` unless they are empty.
    fn products<'a>(
        &'a self,
        matrices: &'a [Arc<Matrix>],
        input: impl Fn(Range<usize>) -> Input<'a>,
        adapters: &'a [Option<&'a Adapter>],
        mut out: &'a mut [f32],
    ) -> impl Iterator<Item = Product<'a>> {
        let places = self.starts.windows(2).map(|bounds| bounds[0]..bounds[1]);
        matrices.iter().zip(places).filter(|(_, places)| !places.is_empty()).map(move |(matrix, places)| {
            let out = out.split_off_mut(..places.len() * matrix.outputs()).expect("the places were counted");
            let adapters = adapters.get(places.clone()).unwrap_or_default();
            Product { matrix, x: input(places).with_adapters(adapters), residual: None, out }
        })
    }
}

impl MoE {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let (up, down): (Vec<Arc<Matrix>>, Vec<Arc<Matrix>>) = (fields.get("up")?, fields.get("down")?);
        let routing = Routing::new(fields.get("routing")?, up.len())?;
        let (width, inner) = (up[0].inputs(), up[0].outputs());
        let all_are =
            |matrices: &[Arc<Matrix>], shape| matrices.iter().all(|one| (one.inputs(), one.outputs()) == shape);
        if down.len() != up.len() || !all_are(&up, (width, inner)) || !all_are(&down, (inner, width)) {
            return Err("the experts differ in shape".into());
        }
        Ok(Self { routing, up, down, gates_shared: fields.get("gates_shared")? })
    }

    fn logit_count(&self) -> usize {
        self.up.len() + usize::from(self.gates_shared)
    }

    /// `top_k` choices for each row.
    fn route(&self, cpu: &mut Cpu, logits: &[f32]) -> Vec<Choice> {
        let (isa, experts, stride, top_k) = (cpu.isa, self.up.len(), self.logit_count(), self.routing.top_k);
        let mut choices = vec![Choice::default(); logits.len() / stride * top_k];
        let task_rows = LOGITS_PER_TASK.div_ceil(experts);
        cpu.pool.for_each_chunk(&mut choices, task_rows * top_k, |task, choices, scratch| {
            for (row, chosen) in (task * task_rows..).zip(choices.chunks_exact_mut(top_k)) {
                let (logits, spare) = (&logits[row * stride..][..experts], scratch.floats(2 * experts));
                dispatch!(isa, |simd| self.routing.choose(simd, logits, spare, chosen));
            }
        });
        choices
    }

    fn mix(&self, cpu: &mut Cpu, operands: Operands, scratch: &mut Buffer, out: &mut [f32]) {
        let (isa, width, inner, top_k) = (cpu.isa, self.up[0].inputs(), self.up[0].outputs(), self.routing.top_k);
        let choices = self.route(cpu, operands.logits);
        let sorted = Sorted::new(&choices, top_k, self.up.len());
        let (terms, hidden) = scratch.floats(choices.len() * (width + inner)).split_at_mut(choices.len() * width);
        let adapters =
            Vec::from_iter(sorted.rows.iter().map_while(|&row| operands.adapters.get(row as usize).copied()));
        let gathered = |places: Range<usize>| Input::gathered(operands.x, &sorted.rows[places]);
        multiply_all(cpu, sorted.products(&self.up, gathered, &adapters, hidden));
        let own = |places: Range<usize>| Input::plain(places.len(), &hidden[places.start * inner..places.end * inner]);
        multiply_all(cpu, sorted.products(&self.down, own, &adapters, terms));

        cpu.pool.for_each_chunk(out, SUMS_PER_TASK, |task, mut rest, _| {
            let mut start = task * SUMS_PER_TASK;
            while !rest.is_empty() {
                let (row, column) = (start / width, start % width);
                let sums = rest.split_off_mut(..rest.len().min(width - column)).expect("that many are left");
                dispatch!(isa, |simd| {
                    sums.fill(0.0);
                    for pair in row * top_k..(row + 1) * top_k {
                        add_scaled(sums, choices[pair].value, &terms[sorted.places[pair] * width + column..]);
                    }
                    if let Some(shared) = operands.shared {
                        let gate = sigmoid(simd, operands.logits[(row + 1) * self.logit_count() - 1]);
                        add_scaled(sums, gate, &shared[start..]);
                    }
                    if let Some(residual) = operands.residual {
                        add_scaled(sums, 1.0, &residual[start..]);
                    }
                });
                start += sums.len();
            }
        });
    }
}

impl Kernel for MoE {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        let (width, least) = (self.up[0].inputs(), 2 + usize::from(self.gates_shared));
        let expected = [width, self.logit_count(), width, width];
        expect_widths(operands, &expected[..operands.len().clamp(least, least + 1)]).and(Ok(width))
    }

    fn needs_all_rows(&self) -> bool {
        false
    }

    fn run(&mut self, Call { cpu, rows, operands, adapters, scratch, .. }: Call, out: &mut [f32]) {
        let width = self.up[0].inputs();
        let stretches = (rows * self.routing.top_k).div_ceil(ROWS_PER_EXPERT * self.up.len()).max(1);
        let stretch = rows.div_ceil(stretches).max(1);
        for (index, out) in out.chunks_mut(stretch * width).enumerate() {
            let (first, count) = (index * stretch, out.len() / width);
            let own = |operand: usize, width: usize| &operands[operand][first * width..][..count * width];
            let residual = 2 + usize::from(self.gates_shared);
            let operands = Operands {
                x: own(0, width),
                logits: own(1, self.logit_count()),
                shared: self.gates_shared.then(|| own(2, width)),
                residual: (residual < operands.len()).then(|| own(residual, width)),
                adapters: adapters.get(first..first + count).unwrap_or_default(),
            };
            self.mix(cpu, operands, scratch, out);
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}
