//! The router's chat templates, for the checks that compare them with transformers'.

use std::path::PathBuf;

use pyo3::{exceptions::PyValueError, prelude::*};

#[pyclass(frozen)]
pub struct PromptRenderer(text_gen_router::PromptRenderer);

#[pymethods]
impl PromptRenderer {
    #[new]
    fn new(tokenizer: PathBuf) -> PyResult<Self> {
        text_gen_router::PromptRenderer::load(&tokenizer).map(Self).map_err(PyValueError::new_err)
    }

    fn render(&self, body: &str) -> PyResult<(String, Vec<u32>)> {
        self.0.render(body).map_err(PyValueError::new_err)
    }
}
