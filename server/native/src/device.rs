//! The processor, the weights packed for it, and the group of shards.

use std::{
    fs::File,
    os::fd::{BorrowedFd, RawFd},
    sync::{Arc, Mutex},
};

use pyo3::{buffer::PyBuffer, exceptions::PyValueError, prelude::*};
use text_gen_kernels::{
    self as kernels, Activation, Bf16Dots, Bits, Dtype, Epilogue, Groupwise, IntegerDots, Isa, bf16, f16,
};

use crate::{
    arrays,
    groupwise::{GroupwiseForm, RowsFields},
};

/// The names of the instruction sets that this processor has, fastest first.
#[pyfunction]
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

/// The names of the bfloat16 dot products that this processor has beside an instruction set, fastest first.
#[pyfunction]
pub fn bf16_dots(instruction_set: &str) -> PyResult<Vec<&'static str>> {
    Ok(Bf16Dots::available(parse_isa(instruction_set)?).into_iter().map(Bf16Dots::name).collect())
}

/// Whether it can multiply bfloat16 weights as 16-bit integers.
#[pyfunction]
pub fn has_int16_dots(instruction_set: &str) -> PyResult<bool> {
    Ok(kernels::has_int16_dots(parse_isa(instruction_set)?))
}

/// As `bf16_dots`, for dot products of bytes. The last needs nothing more than the instruction set does.
#[pyfunction]
pub fn integer_dots(instruction_set: &str) -> PyResult<Vec<&'static str>> {
    Ok(IntegerDots::available(parse_isa(instruction_set)?).into_iter().map(IntegerDots::name).collect())
}

fn parse_isa(name: &str) -> PyResult<Isa> {
    Isa::available().into_iter().find(|isa| isa.name() == name).ok_or_else(|| lacks(name))
}

fn lacks(name: &str) -> PyErr {
    PyValueError::new_err(format!("this processor has no {name}"))
}

pub fn parse_dtype(name: &str) -> PyResult<Dtype> {
    match name {
        "float32" => Ok(Dtype::F32),
        "float16" => Ok(Dtype::F16),
        "bfloat16" => Ok(Dtype::Bf16),
        _ => Err(PyValueError::new_err(format!("no dtype is called {name}"))),
    }
}

#[pyclass(frozen)]
pub struct Cpu(Mutex<kernels::Cpu>);

#[pymethods]
impl Cpu {
    /// Unless it is `exact`, products may round their inputs, and those with bfloat16 weights use `bf16_dots`.
    /// With `split_inputs` those also multiply what the rounding leaves out. With `int16_dots` they use 16-bit
    /// integers instead.
    #[new]
    #[pyo3(signature = (
        instruction_set, threads, exact=true, bf16_dots=None, integer_dots=None, split_inputs=false, int16_dots=false
    ))]
    fn new(
        instruction_set: &str,
        threads: usize,
        exact: bool,
        bf16_dots: Option<&str>,
        integer_dots: Option<&str>,
        split_inputs: bool,
        int16_dots: bool,
    ) -> PyResult<Self> {
        let isa = parse_isa(instruction_set)?;
        let find =
            |name| Bf16Dots::available(isa).into_iter().find(|own| own.name() == name).ok_or_else(|| lacks(name));
        let (mut cpu, dots) = (kernels::Cpu::new(isa, threads)?, bf16_dots.map(find).transpose()?);
        if let Some(name) = integer_dots {
            let found = IntegerDots::available(isa).into_iter().find(|own| own.name() == name);
            cpu = cpu.with_integer_dots(found.ok_or_else(|| lacks(name))?);
        }
        if int16_dots && !kernels::has_int16_dots(isa) {
            return Err(lacks("dot products of 16-bit integers"));
        }
        if !exact {
            cpu = cpu.with_rounding(dots).with_split_inputs(split_inputs).with_int16_dots(int16_dots);
        }
        Ok(Self(Mutex::new(cpu)))
    }
}

impl Cpu {
    /// Runs kernels while other Python threads go on.
    pub fn run<R: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut kernels::Cpu) -> R + Send) -> R {
        py.detach(|| work(&mut self.0.lock().unwrap()))
    }
}

/// `text_gen.layers.weights.Activation`.
#[derive(FromPyObject)]
enum ActivationField {
    Named(String),
    ClampedSwiglu { alpha: f32, limit: f32 },
}

#[derive(FromPyObject)]
struct EpilogueFields {
    activation: ActivationField,
    softcap: Option<f32>,
    gated: bool,
    exact: bool,
}

#[derive(Clone, Copy, FromPyObject)]
struct IntegerForm {
    bits: u32,
    wide_inputs: bool,
}

#[pyclass(frozen)]
pub struct Matrix(pub Arc<kernels::Matrix>);

#[pymethods]
impl Matrix {
    /// Packs the rows of `parts`, one after another. 16-bit weights come as their bits. A `form` quantizes them.
    #[new]
    #[pyo3(signature = (cpu, parts, inputs, dtype, bias, epilogue, form=None))]
    fn new(
        cpu: &Bound<'_, Cpu>,
        parts: &Bound<'_, PyAny>,
        inputs: usize,
        dtype: &str,
        bias: Option<Vec<f32>>,
        epilogue: EpilogueFields,
        form: Option<IntegerForm>,
    ) -> PyResult<Self> {
        let (exact, epilogue) = (epilogue.exact, epilogue.with_bias(bias)?);
        match parse_dtype(dtype)? {
            Dtype::F32 => pack::<f32, f32>(cpu, parts, inputs, form, exact, epilogue),
            Dtype::F16 => pack::<u16, f16>(cpu, parts, inputs, form, exact, epilogue),
            Dtype::Bf16 => pack::<u16, bf16>(cpu, parts, inputs, form, exact, epilogue),
        }
    }

    /// Packs rows that a checkpoint has quantized, one part after another.
    #[staticmethod]
    fn of_groupwise(
        cpu: &Bound<'_, Cpu>,
        form: GroupwiseForm,
        parts: Vec<RowsFields>,
        inputs: usize,
        block_indices: Option<PyBuffer<u32>>,
        bias: Option<Vec<f32>>,
        epilogue: EpilogueFields,
    ) -> PyResult<Self> {
        let indices = block_indices.as_ref().map(arrays::values).transpose()?;
        pack_stored(cpu, form.parse()?, &parts, inputs, indices, epilogue.with_bias(bias)?)
    }

    /// As `of_groupwise`. Each `block` inputs have a float32 scale.
    #[staticmethod]
    fn of_fp8(
        cpu: &Bound<'_, Cpu>,
        block: usize,
        parts: Vec<RowsFields>,
        inputs: usize,
        bias: Option<Vec<f32>>,
        epilogue: EpilogueFields,
    ) -> PyResult<Self> {
        pack_stored(cpu, Groupwise::fp8(block), &parts, inputs, None, epilogue.with_bias(bias)?)
    }

    /// Stacks matrices of several forms, which have no epilogue of their own.
    #[staticmethod]
    fn of_parts(parts: Vec<Bound<'_, Self>>, bias: Option<Vec<f32>>, epilogue: EpilogueFields) -> PyResult<Self> {
        let parts = parts.iter().map(|part| Arc::clone(&part.get().0)).collect();
        Ok(Self(Arc::new(kernels::Matrix::mixed(parts, epilogue.with_bias(bias)?))))
    }
}

fn pack_stored(
    cpu: &Bound<'_, Cpu>,
    form: Groupwise,
    parts: &[RowsFields],
    inputs: usize,
    indices: Option<&[u32]>,
    epilogue: Epilogue,
) -> PyResult<Matrix> {
    let parts = parts.iter().map(RowsFields::view).collect::<PyResult<Vec<_>>>()?;
    let pack = |cpu: &mut _| kernels::Matrix::pack_groupwise(cpu, form, &parts, inputs, indices, epilogue);
    Ok(Matrix(Arc::new(cpu.get().run(cpu.py(), pack)?)))
}

fn parse_bits(bits: u32) -> PyResult<Bits> {
    match bits {
        4 => Ok(Bits::Four),
        8 => Ok(Bits::Eight),
        _ => Err(PyValueError::new_err(format!("no kernel for weights of {bits} bits"))),
    }
}

impl EpilogueFields {
    fn with_bias(self, bias: Option<Vec<f32>>) -> PyResult<Epilogue> {
        let activation = match self.activation {
            ActivationField::Named(name) => match (name.as_str(), self.softcap) {
                ("identity", None) => Activation::Identity,
                ("identity", Some(cap)) => Activation::Softcap(cap),
                ("silu", None) => Activation::Silu,
                ("gelu", None) => Activation::Gelu,
                ("gelu_tanh", None) => Activation::GeluTanh,
                ("relu", None) => Activation::Relu,
                ("relu2", None) => Activation::ReluSquared,
                ("sigmoid", None) => Activation::Sigmoid,
                _ => return Err(PyValueError::new_err(format!("no kernel for the activation {name}"))),
            },
            ActivationField::ClampedSwiglu { alpha, limit } => Activation::ClampedSwiglu { alpha, limit },
        };
        Ok(Epilogue { bias, activation, gated: self.gated })
    }
}

fn pack<Raw: pyo3::buffer::Element + bytemuck::Pod, E: kernels::Element>(
    cpu: &Bound<'_, Cpu>,
    parts: &Bound<'_, PyAny>,
    inputs: usize,
    form: Option<IntegerForm>,
    exact: bool,
    epilogue: Epilogue,
) -> PyResult<Matrix> {
    let parts: Vec<PyBuffer<Raw>> = parts.extract()?;
    let mut rows: Vec<&[E]> = Vec::new();
    for part in &parts {
        rows.extend(arrays::rows(part)?.into_iter().map(bytemuck::cast_slice::<Raw, E>));
    }
    let bits = form.map(|form| parse_bits(form.bits)).transpose()?;
    let mut matrix = cpu.get().run(cpu.py(), |cpu| match bits {
        None if exact => kernels::Matrix::pack_exact(cpu, &rows, inputs, epilogue),
        _ => kernels::Matrix::pack(cpu, &rows, inputs, bits, epilogue),
    })?;
    if form.is_some_and(|form| form.wide_inputs) {
        matrix.widen_inputs();
    }
    Ok(Matrix(Arc::new(matrix)))
}

#[pyclass(frozen)]
pub struct Group(pub Arc<Mutex<kernels::Group>>);

#[pymethods]
impl Group {
    #[new]
    fn new(fd: RawFd, rank: usize, size: usize) -> PyResult<Self> {
        if fd < 0 {
            return Err(PyValueError::new_err("not a file descriptor"));
        }
        // SAFETY: the caller keeps the descriptor open during the call, and it is only duplicated.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?);
        Ok(Self(Arc::new(Mutex::new(kernels::Group::join(&file, rank, size)?))))
    }

    fn broadcast(&self, py: Python<'_>, mut values: PyBuffer<u32>) -> PyResult<()> {
        let values = arrays::values_mut(&mut values)?;
        py.detach(|| self.0.lock().unwrap().broadcast(values));
        Ok(())
    }

    fn all_reduce(&self, py: Python<'_>, values: PyBuffer<f32>, mut out: PyBuffer<f32>) -> PyResult<()> {
        let (values, out) = (arrays::values(&values)?, arrays::values_mut(&mut out)?);
        py.detach(|| self.0.lock().unwrap().all_reduce(values, out));
        Ok(())
    }
}
