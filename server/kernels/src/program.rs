//! A model's operations, recorded once and replayed at every step with no Python in between.

use std::sync::{Arc, Mutex};

use crate::{
    Adapter, Batch, BlockPool, Cpu, Group, Kernel, Matrix, Norm, kernel::Call, matmul::Input, memory::Buffer,
    simd::dispatch,
};

/// The result of an operation: a row of float32 for each token.
pub type Value = usize;

/// What an embedding is looked up by.
#[derive(Clone, Copy)]
pub enum Index {
    Token,
    Position,
}

pub enum Op {
    /// The caller's input of this number.
    Input {
        number: usize,
        width: usize,
    },
    /// Row `index - first` of the table, or zeros if another rank has that row.
    Embed {
        table: Arc<Matrix>,
        by: Index,
        first: usize,
    },
    Norm {
        x: Value,
        norm: Arc<Norm>,
    },
    Linear {
        x: Value,
        matrix: Arc<Matrix>,
        residual: Option<Value>,
    },
    /// `a + factor * b`, or without `a` just the product.
    AddScaled {
        a: Option<Value>,
        b: Value,
        factor: f32,
    },
    Multiply {
        a: Value,
        b: Value,
    },
    /// Any other operation.
    Kernel {
        operands: Vec<Value>,
        kernel: Box<dyn Kernel>,
    },
    AllReduce {
        x: Value,
        group: Arc<Mutex<Group>>,
    },
    /// Joins the ranks' rows side by side.
    AllGather {
        x: Value,
        widths: Vec<usize>,
        group: Arc<Mutex<Group>>,
    },
}

impl Op {
    fn operands(&self) -> impl Iterator<Item = Value> {
        let mut others: &[Value] = &[];
        let operands = match *self {
            Self::Kernel { ref operands, .. } => {
                others = operands;
                [None, None]
            }
            Self::Input { .. } | Self::Embed { .. } => [None, None],
            Self::Norm { x, .. } | Self::AllReduce { x, .. } | Self::AllGather { x, .. } => [Some(x), None],
            Self::Linear { x, residual, .. } => [Some(x), residual],
            Self::AddScaled { a, b, .. } => [a, Some(b)],
            Self::Multiply { a, b } => [Some(a), Some(b)],
        };
        operands.into_iter().flatten().chain(others.iter().copied())
    }

    /// As `Kernel::needs_all_rows`, and for the same reason with no wildcard.
    fn needs_all_rows(&self) -> bool {
        match self {
            Self::Embed { .. } => true,
            Self::Kernel { kernel, .. } => kernel.needs_all_rows(),
            Self::Input { .. }
            | Self::Norm { .. }
            | Self::Linear { .. }
            | Self::AddScaled { .. }
            | Self::Multiply { .. }
            | Self::AllReduce { .. }
            | Self::AllGather { .. } => false,
        }
    }
}

/// What a run computes.
pub struct Rows<'a> {
    pub count: usize,
    /// One for each row, or empty if no row has one.
    pub adapters: Vec<Option<&'a Adapter>>,
}

/// The last operation's value is the program's output.
#[derive(Default)]
pub struct Program {
    ops: Vec<Op>,
    values: Vec<Stored>,
    pools: Vec<BlockPool>,
    /// Buffers of dead values. The last freed is the first reused, as it is still in the cache.
    spare: Vec<Buffer>,
    scratch: Buffer,
    /// The last operation that needs every row. After it rows do not meet, so only `logits_indices` are computed.
    last_on_all_rows: Option<Value>,
    /// The rows at position 0. Models give that token a few huge activations, which their last layers cancel, so
    /// rounding its inputs moves its logprobs far more than any other's.
    first_tokens: Vec<usize>,
}

struct Stored {
    width: usize,
    last_use: Value,
    /// For a product: a norm that it applies to its operand, in place of reading that norm's value.
    own_norm: Option<Arc<Norm>>,
    buffer: Option<Buffer>,
}

impl Program {
    /// Its operations keep what lasts between steps in `pools`.
    pub fn new(pools: Vec<BlockPool>) -> Self {
        Self { pools, ..Self::default() }
    }

    /// Appends an operation, or says which widths do not fit.
    pub fn push(&mut self, mut op: Op) -> Result<Value, String> {
        let value = self.ops.len();
        let width = self.width_of(&op)?;
        let mut own_norm = None;
        if let Op::Linear { x, .. } = &mut op
            && let Op::Norm { x: source, norm } = &self.ops[*x]
        {
            (*x, own_norm) = (*source, Some(Arc::clone(norm)));
        }
        for operand in op.operands() {
            self.values[operand].last_use = value;
        }
        if op.needs_all_rows() {
            self.last_on_all_rows = Some(value);
        }
        self.values.push(Stored { width, last_use: value, own_norm, buffer: None });
        self.ops.push(op);
        Ok(value)
    }

    pub fn output_width(&self) -> usize {
        self.values.last().map_or(0, |value| value.width)
    }

    fn width(&self, value: Value) -> usize {
        self.values[value].width
    }

    fn width_of(&self, op: &Op) -> Result<usize, String> {
        let expect = |value: Option<Value>, expected: usize| match value.map(|value| self.width(value)) {
            Some(width) if width != expected => Err(format!("an operand is {width} wide, not {expected}")),
            _ => Ok(expected),
        };
        match op {
            Op::Input { width, .. } => Ok(*width),
            Op::Embed { table, .. } => Ok(table.inputs()),
            Op::Norm { x, norm } => expect(Some(*x), norm.weight.len()),
            Op::Linear { x, matrix, residual } => {
                expect(Some(*x), matrix.inputs()).and(expect(*residual, matrix.outputs()))
            }
            Op::AddScaled { a, b, .. } => expect(*a, self.width(*b)),
            Op::Multiply { a, b } => expect(Some(*a), self.width(*b)),
            Op::Kernel { operands, kernel } => {
                kernel.width(&operands.iter().map(|&operand| self.width(operand)).collect::<Vec<_>>(), &self.pools)
            }
            Op::AllReduce { x, .. } => Ok(self.width(*x)),
            Op::AllGather { widths, .. } => Ok(widths.iter().sum()),
        }
    }

    /// Lets programs that were recorded for blocks of the same sizes take turns with one cache.
    pub fn swap_pools(&mut self, other: &mut Self) {
        assert!(self.pools.iter().map(BlockPool::block_bytes).eq(other.pools.iter().map(BlockPool::block_bytes)));
        std::mem::swap(&mut self.pools, &mut other.pools);
    }

    pub fn copy_block(&mut self, cpu: &mut Cpu, pool: usize, source: usize, destination: usize) {
        self.pools[pool].copy_block(cpu, source, destination);
    }

    /// Advances recurrent state over the first `counts[i]` drafts of sequence i of the last run.
    pub fn accept_drafts(&mut self, cpu: &mut Cpu, counts: &[u32]) {
        for op in &mut self.ops {
            if let Op::Kernel { kernel, .. } = op {
                kernel.accept_drafts(cpu, &mut self.pools, counts);
            }
        }
    }

    /// Runs on `rows` rows. A program that embeds or attends takes them from `batch`, and outputs its `logits_indices`.
    pub fn run(&mut self, cpu: &mut Cpu, mut rows: Rows, batch: &Batch, inputs: &[&[f32]], out: &mut [f32]) {
        batch.check();
        assert!(rows.adapters.is_empty() || rows.adapters.len() == rows.count);
        self.first_tokens.clear();
        self.first_tokens
            .extend(batch.rows().enumerate().filter(|(_, (_, position))| *position == 0).map(|(row, _)| row));
        let last = self.ops.len() - 1;
        for value in 0..=last {
            let narrows = self.last_on_all_rows == Some(value);
            let is_unread_norm = matches!(self.ops[value], Op::Norm { .. }) && self.values[value].last_use == value;
            if value == last && !narrows {
                assert_eq!(out.len(), rows.count * self.width(last));
                self.compute(cpu, value, &rows, batch, inputs, out);
            } else if !is_unread_norm {
                let mut buffer = self.spare.pop().unwrap_or_default();
                self.compute(cpu, value, &rows, batch, inputs, buffer.floats(rows.count * self.width(value)));
                self.values[value].buffer = Some(buffer);
            }
            for operand in self.ops[value].operands() {
                if self.values[operand].last_use == value {
                    self.spare.extend(self.values[operand].buffer.take());
                }
            }
            if narrows {
                self.keep_rows(&mut rows, batch.logits_indices);
            }
        }
        if let Some(buffer) = &self.values[last].buffer {
            cpu.pool.copy(buffer.written(rows.count * self.width(last)), out);
        }
        self.spare.extend(self.values.iter_mut().filter_map(|value| value.buffer.take()));
    }

    fn keep_rows(&mut self, rows: &mut Rows, logits_indices: &[u32]) {
        self.first_tokens
            .retain_mut(|row| logits_indices.binary_search(&(*row as u32)).map(|kept| *row = kept).is_ok());
        for Stored { width, buffer, .. } in &mut self.values {
            let Some(buffer) = buffer else { continue };
            let values = buffer.floats(rows.count * *width);
            for (to, &from) in logits_indices.iter().enumerate() {
                values.copy_within(from as usize * *width..(from as usize + 1) * *width, to * *width);
            }
        }
        rows.count = logits_indices.len();
        rows.adapters = logits_indices.iter().map_while(|&row| rows.adapters.get(row as usize).copied()).collect();
    }

    fn compute(&mut self, cpu: &mut Cpu, value: Value, rows: &Rows, batch: &Batch, inputs: &[&[f32]], out: &mut [f32]) {
        let (isa, width, values) = (cpu.isa, self.width(value), &self.values);
        let (rows, adapters) = (rows.count, &rows.adapters[..]);
        let get = |operand: Value| {
            let Stored { width, buffer, .. } = &values[operand];
            buffer.as_ref().expect("operands are alive").written(rows * width)
        };
        let row_of = |operand: Value, row: usize| &get(operand)[row * values[operand].width..][..values[operand].width];
        let only_for_logits = self.last_on_all_rows == Some(value);
        match &mut self.ops[value] {
            Op::Input { number, .. } => cpu.pool.copy(inputs[*number], out),
            Op::Embed { table, by, first } => {
                let indices: Vec<usize> = match by {
                    Index::Token => batch.tokens.iter().map(|&token| token as usize).collect(),
                    Index::Position => batch.rows().map(|(_, position)| position).collect(),
                };
                cpu.for_each_row(out, width, |row, out| match indices[row].checked_sub(*first) {
                    Some(index) if index < table.outputs() => {
                        table.read_row(index, out);
                        if let Some(Some(adapter)) = adapters.get(row) {
                            adapter.update_row(table, index, out);
                        }
                    }
                    _ => out.fill(0.0),
                });
            }
            Op::Norm { x, norm } => cpu.for_each_row(out, width, |row, out| {
                out.copy_from_slice(row_of(*x, row));
                dispatch!(isa, |simd| norm.apply(simd, out));
            }),
            Op::Linear { x, matrix, residual } => {
                let x =
                    Input::plain(rows, get(*x)).with_norm(values[value].own_norm.as_deref()).with_adapters(adapters);
                matrix.multiply(cpu, x.with_precise_rows(&self.first_tokens), residual.map(get), out);
            }
            Op::AddScaled { a, b, factor } => cpu.for_each_row(out, width, |row, out| {
                out.iter_mut().zip(row_of(*b, row)).for_each(|(out, b)| *out = *factor * b);
                if let Some(a) = *a {
                    out.iter_mut().zip(row_of(a, row)).for_each(|(out, a)| *out += a);
                }
            }),
            Op::Multiply { a, b } => cpu.for_each_row(out, width, |row, out| {
                out.iter_mut().zip(row_of(*a, row).iter().zip(row_of(*b, row))).for_each(|(out, (a, b))| *out = a * b);
            }),
            Op::Kernel { operands, kernel } => {
                let operands = &operands.iter().map(|&operand| get(operand)).collect::<Vec<_>>();
                let (pools, scratch) = (&mut self.pools[..], &mut self.scratch);
                kernel.run(Call { cpu, pools, batch, rows, operands, adapters, only_for_logits, scratch }, out);
            }
            Op::AllReduce { x, group } => group.lock().unwrap().all_reduce_on(&mut cpu.pool, get(*x), out),
            Op::AllGather { x, widths, group } => {
                group.lock().unwrap().all_gather(&mut cpu.pool, get(*x), widths, out);
            }
        }
    }
}
