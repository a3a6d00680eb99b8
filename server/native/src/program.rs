//! Recording and replaying a model's operations.

use std::sync::Arc;

use pyo3::{buffer::PyBuffer, exceptions::PyValueError, prelude::*};
use text_gen_kernels::{
    self as kernels, Attention, AttentionShape, Batch, Expert, Experts, Index, KvCache, Norm, Op, Sequence, Value,
};

use crate::{
    arrays::{rows, values, values_mut},
    device::{Cpu, Group, Matrix, parse_dtype},
};

#[pyfunction]
pub fn cache_block_bytes(dtype: &str, num_kv_heads: usize, head_dim: usize) -> PyResult<usize> {
    Ok(KvCache::block_bytes(parse_dtype(dtype)?, num_kv_heads, head_dim))
}

/// `text_gen.backends.loading.NormValues`.
#[derive(FromPyObject)]
struct NormFields {
    weight: PyBuffer<f32>,
    bias: Option<PyBuffer<f32>>,
    epsilon: f32,
    centered: bool,
}

impl NormFields {
    fn into_norm(self) -> PyResult<Norm> {
        let bias = self.bias.map(|bias| values(&bias).map(<[f32]>::to_vec)).transpose()?;
        Ok(Norm { weight: values(&self.weight)?.to_vec(), bias, epsilon: self.epsilon, centered: self.centered })
    }
}

/// `text_gen.layers.ops.Heads`.
#[derive(FromPyObject)]
struct HeadsFields {
    num_heads: usize,
    num_kv_heads: usize,
    head_dim: usize,
    scale: f32,
    window: Option<usize>,
    softcap: Option<f32>,
    alibi_slopes: Option<Vec<f32>>,
}

/// `text_gen.backends.base.Batch`.
#[derive(FromPyObject)]
struct BatchFields {
    tokens: PyBuffer<u32>,
    slots: PyBuffer<u32>,
    starts: PyBuffer<u32>,
    counts: PyBuffer<u32>,
    block_tables: PyBuffer<u32>,
    logits_indices: PyBuffer<u32>,
}

impl BatchFields {
    fn view(&self) -> PyResult<Batch<'_>> {
        let tables = rows(&self.block_tables)?;
        let spans = values(&self.starts)?.iter().zip(values(&self.counts)?);
        let sequences = spans.zip(values(&self.slots)?).map(|((&start, &count), &slot)| Sequence {
            positions: start as usize..(start + count) as usize,
            blocks: tables[slot as usize],
        });
        Ok(Batch {
            sequences: sequences.collect(),
            tokens: values(&self.tokens)?,
            logits_indices: values(&self.logits_indices)?,
        })
    }
}

#[pyclass]
#[derive(Default)]
pub struct Program(kernels::Program);

impl Program {
    fn push(&mut self, op: Op) -> PyResult<Value> {
        self.0.push(op).map_err(PyValueError::new_err)
    }
}

#[pymethods]
impl Program {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn output_width(&self) -> usize {
        self.0.output_width()
    }

    fn input(&mut self, number: usize, width: usize) -> PyResult<Value> {
        self.push(Op::Input { number, width })
    }

    fn embed(&mut self, table: &Matrix, by_position: bool, first: usize) -> PyResult<Value> {
        let by = if by_position { Index::Position } else { Index::Token };
        self.push(Op::Embed { table: Arc::clone(&table.0), by, first })
    }

    fn norm(&mut self, x: Value, norm: NormFields) -> PyResult<Value> {
        self.push(Op::Norm { x, norm: Arc::new(norm.into_norm()?) })
    }

    fn linear(&mut self, x: Value, matrix: &Matrix, residual: Option<Value>) -> PyResult<Value> {
        self.push(Op::Linear { x, matrix: Arc::clone(&matrix.0), residual })
    }

    fn add_scaled(&mut self, a: Option<Value>, b: Value, factor: f32) -> PyResult<Value> {
        self.push(Op::AddScaled { a, b, factor })
    }

    /// Also allocates the layer's cache, of the given dtype and number of blocks.
    fn attend(
        &mut self,
        qkv: Value,
        rotation: Option<Value>,
        heads: HeadsFields,
        norms: (Option<NormFields>, Option<NormFields>),
        cache: (String, usize),
    ) -> PyResult<Value> {
        let HeadsFields { num_heads, num_kv_heads, head_dim, scale, window, softcap, alibi_slopes } = heads;
        let attention = Box::new(Attention {
            shape: AttentionShape { num_heads, num_kv_heads, head_dim },
            scale,
            window,
            softcap,
            alibi_slopes,
            query_norm: norms.0.map(NormFields::into_norm).transpose()?,
            key_norm: norms.1.map(NormFields::into_norm).transpose()?,
        });
        let cache = KvCache::new(parse_dtype(&cache.0)?, num_kv_heads, head_dim, cache.1)?;
        self.push(Op::Attention { qkv, rotation, attention, cache })
    }

    fn experts(
        &mut self,
        x: Value,
        scores: Value,
        experts: Vec<(PyRef<'_, Matrix>, PyRef<'_, Matrix>)>,
        top_k: usize,
        renormalize: bool,
    ) -> PyResult<Value> {
        let experts = experts.iter().map(|(up, down)| Expert { up: Arc::clone(&up.0), down: Arc::clone(&down.0) });
        self.push(Op::Experts { x, scores, experts: Experts { experts: experts.collect(), top_k, renormalize } })
    }

    fn all_reduce(&mut self, x: Value, group: &Group) -> PyResult<Value> {
        self.push(Op::AllReduce { x, group: Arc::clone(&group.0) })
    }

    fn all_gather(&mut self, x: Value, widths: Vec<usize>, group: &Group) -> PyResult<Value> {
        self.push(Op::AllGather { x, widths, group: Arc::clone(&group.0) })
    }

    fn run(
        &mut self,
        cpu: &Bound<'_, Cpu>,
        rows: usize,
        batch: Option<BatchFields>,
        inputs: Vec<PyBuffer<f32>>,
        mut out: PyBuffer<f32>,
    ) -> PyResult<()> {
        let batch = batch.as_ref().map(BatchFields::view).transpose()?.unwrap_or_default();
        let inputs = inputs.iter().map(values).collect::<PyResult<Vec<_>>>()?;
        let out = values_mut(&mut out)?;
        cpu.get().run(cpu.py(), |cpu| self.0.run(cpu, rows, &batch, &inputs, out));
        Ok(())
    }
}
