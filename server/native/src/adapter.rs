//! A LoRA adapter, packed for the kernels.

use std::{collections::HashMap, io, sync::Arc};

use pyo3::{buffer::PyBuffer, prelude::*};
use text_gen_kernels::{self as kernels, LowRank, MatrixUpdate};

use crate::{arrays::values, device::Matrix};

/// `text_gen.backends.lora.MatrixUpdate`.
#[derive(FromPyObject)]
struct UpdateFields {
    terms: Vec<TermFields>,
    scales: Option<PyBuffer<f32>>,
    bias: Option<PyBuffer<f32>>,
}

#[derive(FromPyObject)]
struct TermFields {
    first: usize,
    a: PyBuffer<f32>,
    b: PyBuffer<f32>,
}

impl UpdateFields {
    fn view(&self) -> PyResult<MatrixUpdate<'_>> {
        let terms = self.terms.iter().map(|TermFields { first, a, b }| {
            Ok(LowRank { first: *first, rank: a.shape()[0], a: values(a)?, b: values(b)? })
        });
        Ok(MatrixUpdate {
            terms: terms.collect::<PyResult<_>>()?,
            scales: self.scales.as_ref().map(values).transpose()?,
            bias: self.bias.as_ref().map(values).transpose()?,
        })
    }
}

#[pyclass(frozen)]
pub struct Adapter(pub kernels::Adapter);

#[pymethods]
impl Adapter {
    /// Each of `linears` says whether it is to be kept exactly. It takes no `Cpu`, so steps go on meanwhile.
    #[new]
    fn new(
        py: Python<'_>,
        linears: Vec<(Bound<'_, Matrix>, UpdateFields, bool)>,
        tables: Vec<(Bound<'_, Matrix>, UpdateFields)>,
    ) -> PyResult<Self> {
        let linears = linears.iter().map(|(matrix, update, exact)| Ok((&matrix.get().0, update.view()?, *exact)));
        let tables = tables.iter().map(|(table, update)| Ok((&table.get().0, update.view()?)));
        let (linears, tables) = (linears.collect::<PyResult<Vec<_>>>()?, tables.collect::<PyResult<Vec<_>>>()?);
        let pack = || -> io::Result<_> {
            let mut adapter = kernels::Adapter::new()?;
            for (matrix, update, exact) in &linears {
                adapter.add_linear(matrix, update, *exact)?;
            }
            let mut copies = HashMap::new();
            for (table, update) in &tables {
                let b = update.terms.first().map_or(&[][..], |term| term.b);
                let copy = copies.entry(b.as_ptr_range()).or_insert_with(|| Arc::from(b));
                adapter.add_table(table, update, Arc::clone(copy));
            }
            Ok(adapter)
        };
        Ok(Self(py.detach(pack)?))
    }
}
