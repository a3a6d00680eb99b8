//! The processor, the weights packed for it, and the group of shards.

use std::{
    fs::File,
    os::fd::{BorrowedFd, RawFd},
    sync::{Arc, Mutex},
};

use pyo3::{buffer::PyBuffer, exceptions::PyValueError, prelude::*};
use text_gen_kernels::{self as kernels, Activation, Bits, Dtype, Epilogue, IntegerRow, Isa, bf16, f16};

use crate::arrays;

/// The names of the instruction sets that this processor has, fastest first.
#[pyfunction]
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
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
    #[new]
    fn new(instruction_set: &str, threads: usize) -> PyResult<Self> {
        let isa = Isa::available().into_iter().find(|isa| isa.name() == instruction_set);
        let isa = isa.ok_or_else(|| PyValueError::new_err(format!("this processor has no {instruction_set}")))?;
        Ok(Self(Mutex::new(kernels::Cpu::new(isa, threads)?)))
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
}

#[pyclass(frozen)]
pub struct Matrix(pub Arc<kernels::Matrix>);

#[pymethods]
impl Matrix {
    /// Packs the rows of `parts`, one after another. 16-bit weights come as their bits. With `bits` they are quantized.
    #[new]
    #[pyo3(signature = (cpu, parts, inputs, dtype, bias, epilogue, bits=None))]
    fn new(
        cpu: &Bound<'_, Cpu>,
        parts: &Bound<'_, PyAny>,
        inputs: usize,
        dtype: &str,
        bias: Option<Vec<f32>>,
        epilogue: EpilogueFields,
        bits: Option<u32>,
    ) -> PyResult<Self> {
        let (bits, epilogue) = (bits.map(parse_bits).transpose()?, epilogue.with_bias(bias)?);
        match parse_dtype(dtype)? {
            Dtype::F32 => pack::<f32, f32>(cpu, parts, inputs, bits, epilogue),
            Dtype::F16 => pack::<u16, f16>(cpu, parts, inputs, bits, epilogue),
            Dtype::Bf16 => pack::<u16, bf16>(cpu, parts, inputs, bits, epilogue),
        }
    }

    /// Packs rows that are quantized already. Each part is its levels, and the bits of its bfloat16 scales.
    #[staticmethod]
    fn of_integers(
        cpu: &Bound<'_, Cpu>,
        parts: Vec<(PyBuffer<u8>, PyBuffer<u16>)>,
        inputs: usize,
        bits: u32,
        bias: Option<Vec<f32>>,
        epilogue: EpilogueFields,
    ) -> PyResult<Self> {
        let (bits, epilogue) = (parse_bits(bits)?, epilogue.with_bias(bias)?);
        let mut rows = Vec::new();
        for (levels, scales) in &parts {
            let pairs = arrays::rows(levels)?.into_iter().zip(arrays::rows(scales)?);
            rows.extend(pairs.map(|(levels, scales)| IntegerRow { levels, scales: bytemuck::cast_slice(scales) }));
        }
        let matrix =
            cpu.get().run(cpu.py(), |cpu| kernels::Matrix::pack_integers(cpu, &rows, inputs, bits, epilogue))?;
        Ok(Self(Arc::new(matrix)))
    }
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
    bits: Option<Bits>,
    epilogue: Epilogue,
) -> PyResult<Matrix> {
    let parts: Vec<PyBuffer<Raw>> = parts.extract()?;
    let mut rows: Vec<&[E]> = Vec::new();
    for part in &parts {
        rows.extend(arrays::rows(part)?.into_iter().map(bytemuck::cast_slice::<Raw, E>));
    }
    let matrix = cpu.get().run(cpu.py(), |cpu| kernels::Matrix::pack(cpu, &rows, inputs, bits, epilogue))?;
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
