//! `text_gen._native`: the kernels, and the entry points of launcher and router.

mod adapter;
mod arrays;
mod device;
mod groupwise;
mod program;
mod prompts;
mod sampling;

use std::{ffi::OsString, path::PathBuf};

use pyo3::prelude::*;

#[pyfunction]
fn run_launcher(py: Python<'_>, python: PathBuf, args: Vec<OsString>) -> i32 {
    py.detach(|| text_gen_launcher::main(&python, args))
}

#[pyfunction]
fn run_router(py: Python<'_>, args: Vec<OsString>) -> i32 {
    py.detach(|| text_gen_router::main(args))
}

/// A new private key, and its certificate.
#[pyfunction]
fn generate_identity() -> (String, String) {
    let identity = text_gen_control::Identity::generate();
    (identity.key.reveal().to_owned(), identity.certificate)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<adapter::Adapter>()?;
    module.add_class::<device::Cpu>()?;
    module.add_class::<device::Group>()?;
    module.add_class::<device::Matrix>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<prompts::PromptRenderer>()?;
    module.add_class::<sampling::NativeParams>()?;
    module.add_function(wrap_pyfunction!(device::bf16_dots, module)?)?;
    module.add_function(wrap_pyfunction!(device::has_int16_dots, module)?)?;
    module.add_function(wrap_pyfunction!(device::instruction_sets, module)?)?;
    module.add_function(wrap_pyfunction!(device::integer_dots, module)?)?;
    module.add_function(wrap_pyfunction!(sampling::sample, module)?)?;
    module.add_function(wrap_pyfunction!(sampling::score, module)?)?;
    module.add_function(wrap_pyfunction!(generate_identity, module)?)?;
    module.add_function(wrap_pyfunction!(run_launcher, module)?)?;
    module.add_function(wrap_pyfunction!(run_router, module)?)
}
