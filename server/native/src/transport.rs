//! The shard's calls. Messages cross into Python as protobuf's bytes.

use std::path::PathBuf;

use prost::Message;
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};
use text_gen_proto::{RunRequest, StepResult};
use text_gen_transport::{self as transport, Call};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

#[pyclass]
pub struct Listener(transport::Listener);

#[pymethods]
impl Listener {
    #[staticmethod]
    fn on_socket(path: PathBuf) -> PyResult<Self> {
        Ok(Self(transport::Listener::on_socket(&path)?))
    }

    #[staticmethod]
    fn on_tcp(host: &str, secret: &str) -> PyResult<Self> {
        Ok(Self(transport::Listener::on_tcp(host, secret)?))
    }

    #[getter]
    fn address(&self) -> &str {
        &self.0.address
    }

    fn accept(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match py.detach(|| self.0.accept()).ok_or_else(|| PyRuntimeError::new_err("the gRPC thread has ended"))? {
            Call::Start(start) => Start { request: start.request.encode_to_vec(), call: Some(start) }.into_py_any(py),
            Call::Run(run) => (Requests(run.requests), Results(Some(run.results))).into_py_any(py),
        }
    }
}

#[pyclass]
pub struct Start {
    #[pyo3(get)]
    request: Vec<u8>,
    call: Option<transport::Start>,
}

#[pymethods]
impl Start {
    fn answer(&mut self, response: &[u8]) -> PyResult<()> {
        self.take()?.answer(Ok(decode(response)?));
        Ok(())
    }

    fn refuse(&mut self, why: String) -> PyResult<()> {
        self.take()?.answer(Err(why));
        Ok(())
    }
}

impl Start {
    fn take(&mut self) -> PyResult<transport::Start> {
        self.call.take().ok_or_else(|| PyRuntimeError::new_err("the call has had its answer"))
    }
}

/// Apart from `Results`, so that one thread can wait here while another sends.
#[pyclass]
pub struct Requests(UnboundedReceiver<RunRequest>);

#[pymethods]
impl Requests {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> Option<Vec<u8>> {
        py.detach(|| self.0.blocking_recv().map(|request| request.encode_to_vec()))
    }
}

#[pyclass]
pub struct Results(Option<UnboundedSender<StepResult>>);

#[pymethods]
impl Results {
    /// Never waits. If the router has gone, the end of its requests says so.
    fn send(&self, result: &[u8]) -> PyResult<()> {
        let sender = self.0.as_ref().ok_or_else(|| PyRuntimeError::new_err("the call has ended"))?;
        drop(sender.send(decode(result)?));
        Ok(())
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

fn decode<M: Message + Default>(bytes: &[u8]) -> PyResult<M> {
    M::decode(bytes).map_err(|error| PyValueError::new_err(error.to_string()))
}
