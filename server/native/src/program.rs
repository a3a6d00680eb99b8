//! Recording and replaying a model's operations.

use std::sync::Arc;

use pyo3::{
    buffer::PyBuffer,
    exceptions::PyValueError,
    prelude::*,
    types::{PyDict, PyList, PyString},
};
use text_gen_kernels::{
    self as kernels, Batch, BatchImages, BlockPool, Field, Fields, Index, Norm, Op, Rows, Sequence, Value,
};

use crate::{
    adapter::Adapter,
    arrays::{values, values_mut},
    device::{Cpu, Group, Matrix},
};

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

/// `text_gen.backends.base.Batch`.
#[derive(FromPyObject)]
struct BatchFields {
    tokens: PyBuffer<u32>,
    slots: PyBuffer<u32>,
    starts: PyBuffer<u32>,
    counts: PyBuffer<u32>,
    draft_counts: PyBuffer<u32>,
    block_tables: PyBuffer<u32>,
    logits_indices: PyBuffer<u32>,
    images: Option<ImagesFields>,
}

#[derive(FromPyObject)]
struct ImagesFields {
    indices: PyBuffer<u32>,
    embeddings: PyBuffer<f32>,
    visible_ends: PyBuffer<u32>,
}

impl ImagesFields {
    fn view(&self) -> PyResult<BatchImages<'_>> {
        Ok(BatchImages {
            indices: values(&self.indices)?,
            embeddings: values(&self.embeddings)?,
            visible_ends: values(&self.visible_ends)?,
        })
    }
}

impl BatchFields {
    fn view(&self) -> PyResult<Batch<'_>> {
        let &[_, groups, table_len] = self.block_tables.shape() else {
            return Err(PyValueError::new_err("the block tables do not have three dimensions"));
        };
        let (tables, draft_counts) = (values(&self.block_tables)?, values(&self.draft_counts)?);
        let rows = values(&self.starts)?.iter().zip(values(&self.counts)?).zip(values(&self.slots)?);
        let sequences = rows.enumerate().map(|(row, ((&start, &count), &slot))| Sequence {
            positions: start as usize..(start + count) as usize,
            drafts: draft_counts.get(row).map_or(0, |&drafts| drafts as usize),
            tables: &tables[slot as usize * groups * table_len..][..groups * table_len],
            table_len,
        });
        Ok(Batch {
            sequences: sequences.collect(),
            tokens: values(&self.tokens)?,
            logits_indices: values(&self.logits_indices)?,
            images: self.images.as_ref().map(ImagesFields::view).transpose()?.unwrap_or_default(),
        })
    }
}

fn fields(record: &Bound<'_, PyDict>) -> PyResult<Fields> {
    record.iter().map(|(name, value)| Ok((name.extract()?, field(&value)?))).collect::<PyResult<_>>().map(Fields)
}

fn field(value: &Bound<'_, PyAny>) -> PyResult<Field> {
    Ok(if value.is_none() {
        Field::None
    } else if let Ok(matrix) = value.cast::<Matrix>() {
        Field::Matrix(Arc::clone(&matrix.get().0))
    } else if let Ok(record) = value.cast::<PyDict>() {
        Field::Record(fields(record)?)
    } else if let Ok(list) = value.cast::<PyList>() {
        Field::List(list.iter().map(|item| field(&item)).collect::<PyResult<_>>()?)
    } else if value.is_instance_of::<PyString>() {
        Field::Text(value.extract()?)
    } else if let Ok(array) = PyBuffer::<f32>::get(value) {
        Field::Floats(values(&array)?.to_vec())
    } else {
        Field::Number(value.extract()?)
    })
}

#[pyclass]
pub struct Program(kernels::Program);

impl Program {
    fn push(&mut self, op: Op) -> PyResult<Value> {
        self.0.push(op).map_err(PyValueError::new_err)
    }
}

#[pymethods]
impl Program {
    /// Allocates the pools, each given as its number of blocks and the bytes of one.
    #[new]
    fn new(pools: Vec<(usize, usize)>) -> PyResult<Self> {
        let pools = pools.into_iter().map(|(blocks, block_bytes)| BlockPool::new(blocks, block_bytes));
        Ok(Self(kernels::Program::new(pools.collect::<Result<_, _>>()?)))
    }

    fn swap_pools(&mut self, mut other: PyRefMut<'_, Self>) {
        self.0.swap_pools(&mut other.0);
    }

    fn copy_block(&mut self, cpu: &Bound<'_, Cpu>, pool: usize, source: usize, destination: usize) {
        cpu.get().run(cpu.py(), |cpu| self.0.copy_block(cpu, pool, source, destination));
    }

    fn accept_drafts(&mut self, cpu: &Bound<'_, Cpu>, counts: PyBuffer<u32>) -> PyResult<()> {
        let counts = values(&counts)?;
        cpu.get().run(cpu.py(), |cpu| self.0.accept_drafts(cpu, counts));
        Ok(())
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

    fn multiply(&mut self, a: Value, b: Value) -> PyResult<Value> {
        self.push(Op::Multiply { a, b })
    }

    fn apply(&mut self, operation: &str, definition: &Bound<'_, PyDict>, operands: Vec<Value>) -> PyResult<Value> {
        let kernel = kernels::kernel(operation, &fields(definition)?).map_err(PyValueError::new_err)?;
        self.push(Op::Kernel { operands, kernel })
    }

    fn all_reduce(&mut self, x: Value, group: &Group) -> PyResult<Value> {
        self.push(Op::AllReduce { x, group: Arc::clone(&group.0) })
    }

    fn all_gather(&mut self, x: Value, widths: Vec<usize>, group: &Group) -> PyResult<Value> {
        self.push(Op::AllGather { x, widths, group: Arc::clone(&group.0) })
    }

    #[pyo3(signature = (cpu, rows, batch, inputs, out, adapters=Vec::new()))]
    fn run(
        &mut self,
        cpu: &Bound<'_, Cpu>,
        rows: usize,
        batch: Option<BatchFields>,
        inputs: Vec<PyBuffer<f32>>,
        mut out: PyBuffer<f32>,
        adapters: Vec<Option<Bound<'_, Adapter>>>,
    ) -> PyResult<()> {
        let batch = batch.as_ref().map(BatchFields::view).transpose()?.unwrap_or_default();
        let inputs = inputs.iter().map(values).collect::<PyResult<Vec<_>>>()?;
        let adapters = adapters.iter().map(|adapter| Some(&adapter.as_ref()?.get().0)).collect();
        let (rows, out) = (Rows { count: rows, adapters }, values_mut(&mut out)?);
        cpu.get().run(cpu.py(), |cpu| self.0.run(cpu, rows, &batch, &inputs, out));
        Ok(())
    }
}
