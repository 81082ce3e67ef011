//! A finding, for Python.

use std::path::PathBuf;
use std::sync::Arc;

use lowtide_audit::kernel::Reproduction;
use lowtide_audit::{Array, Spec};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::tensor::PyTensor;
use super::tools::{hidden, tools, use_tool};

/// One root cause that an audit found.
#[pyclass(frozen, module = "lowtide._native.audit")]
pub struct Finding {
    inner: lowtide_audit::Finding,
    reproduction: Option<Arc<Reproduction>>,
}

impl Finding {
    pub fn new(inner: lowtide_audit::Finding, reproduction: Option<Arc<Reproduction>>) -> Finding {
        Finding { inner, reproduction }
    }

    fn tuples<'py>(
        &self,
        py: Python<'py>,
        pick: fn(&Spec) -> &Vec<usize>,
    ) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        self.inner.inputs.iter().map(|spec| PyTuple::new(py, pick(spec))).collect()
    }
}

#[pymethods]
impl Finding {
    /// "kernel", "stale-memory", "recompute" or "formula".
    #[getter]
    fn kind(&self) -> &str {
        self.inner.kind.name()
    }

    /// As in "aten.mm.default", or the name of a Function's class.
    #[getter]
    fn op(&self) -> &str {
        &self.inner.place.op
    }

    /// "forward", "backward" or "optimizer".
    #[getter]
    fn phase(&self) -> &str {
        self.inner.phase.name()
    }

    /// "file:line". For an op of backward, the line of its forward.
    #[getter]
    fn location(&self) -> &str {
        &self.inner.place.location
    }

    /// The innermost running module, as in "blocks.0.up (Linear)".
    #[getter]
    fn module(&self) -> Option<&str> {
        self.inner.place.module.as_deref()
    }

    /// The shapes of the op's tensor arguments.
    #[getter]
    fn shapes<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        self.tuples(py, |spec| &spec.sizes)
    }

    /// Their strides.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        self.tuples(py, |spec| &spec.strides)
    }

    /// Their dtypes, as in "float32".
    #[getter]
    fn dtypes(&self) -> Vec<&str> {
        self.inner.inputs.iter().map(|spec| spec.dtype.name()).collect()
    }

    /// The norm of the error over that of the right result; infinite if they cannot be compared.
    #[getter]
    fn error(&self) -> f64 {
        self.inner.error
    }

    /// A fixed name for the cause, as in "cached-state".
    #[getter]
    fn cause(&self) -> &str {
        self.inner.cause
    }

    /// What happened.
    #[getter]
    fn message(&self) -> &str {
        &self.inner.message
    }

    /// The sizes, strides or dtype that it takes to set a kernel's fault off.
    #[getter]
    fn trigger(&self) -> Option<&str> {
        self.inner.trigger.as_deref()
    }

    /// What to do.
    #[getter]
    fn help(&self) -> &str {
        &self.inner.help
    }

    /// How often it had happened when `audit.findings` was read.
    #[getter]
    fn count(&self) -> u64 {
        self.inner.count
    }

    /// Whether the reference's result was put in place of the wrong one.
    #[getter]
    fn repaired(&self) -> bool {
        self.inner.repaired
    }

    /// Writes a standalone script that shows a kernel's fault, and its data. Returns the script's
    /// path. It makes the directory if need be, and overwrites nothing.
    fn save(&self, py: Python<'_>, directory: PathBuf) -> PyResult<PathBuf> {
        let Some(reproduction) = &self.reproduction else {
            return Err(PyValueError::new_err(format!(
                "this {} finding is about your code, so there is no kernel to write a script for\n\
                 help: see its location and help, or keep it with audit.to_json()",
                self.kind()
            )));
        };
        let dense = |it: &Array| {
            PyTensor::new(py, Spec { device: None, ..it.spec().row_major() }, it.view())
        };
        let operands =
            reproduction.case.operands.iter().map(|it| dense(it).map(|held| held.tensor));
        let tensors: Vec<_> = hidden(py, || operands.collect())?;
        let failed = |error: std::io::Error| {
            let text = format!(
                "cannot write to {}: {error}\nhelp: pass a directory that you may write to",
                directory.display()
            );
            std::io::Error::new(error.kind(), text)
        };
        let path =
            reproduction.save(&directory, &self.inner, &tools(py)?.version).map_err(failed)?;
        use_tool(py, |it| &it.save, (tensors, path.with_extension("pt")))?;
        Ok(path)
    }

    fn __str__(&self) -> String {
        self.inner.to_string()
    }

    fn __repr__(&self) -> String {
        format!(
            "<Finding {}: {} in {}, at {}>",
            self.kind(),
            self.op(),
            self.phase(),
            self.location()
        )
    }
}
