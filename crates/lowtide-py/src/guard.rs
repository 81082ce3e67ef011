//! Python context managers, entered from Rust.

use std::sync::{Mutex, OnceLock, PoisonError};

use lowtide_hooks::{ThreadsKeys, thread_state};
use pyo3::intern;
use pyo3::prelude::*;

/// Runs `work` inside a Python context manager.
pub fn within<T>(manager: Bound<'_, PyAny>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let py = manager.py();
    manager.call_method0(intern!(py, "__enter__"))?;
    let result = work();
    manager.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    result
}

/// One manager's bound methods.
struct Methods {
    enter: Py<PyAny>,
    exit: Py<PyAny>,
}

/// A kind of context manager that can be entered again once it has been left. Making one costs
/// more than entering and leaving it, so idle ones are kept.
pub struct ReusedGuard {
    make: Py<PyAny>,
    idle: Mutex<Vec<Methods>>,
}

impl FromPyObject<'_, '_> for ReusedGuard {
    type Error = PyErr;

    fn extract(make: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(ReusedGuard { make: make.to_owned().unbind(), idle: Mutex::default() })
    }
}

impl ReusedGuard {
    /// Like [`within`].
    pub fn around<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = idle().pop();
        let methods = spare.map_or_else(|| self.make(py), Ok)?;
        methods.enter.call0(py)?;
        let result = work();
        methods.exit.call1(py, (py.None(), py.None(), py.None()))?;
        idle().push(methods);
        result
    }

    fn make(&self, py: Python<'_>) -> PyResult<Methods> {
        let manager = self.make.call0(py)?;
        let (enter, exit) = (manager.getattr(py, "__enter__")?, manager.getattr(py, "__exit__")?);
        Ok(Methods { enter, exit })
    }
}

/// A guard that forces fixed dispatch keys. Once those are known, it can do without Python.
pub struct KeyGuard(ReusedGuard, OnceLock<ThreadsKeys>);

impl FromPyObject<'_, '_> for KeyGuard {
    type Error = PyErr;

    fn extract(make: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(KeyGuard(make.extract()?, OnceLock::new()))
    }
}

impl KeyGuard {
    /// Like [`within`].
    pub fn around<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        match thread_state().zip(self.1.get()) {
            Some((state, &keys)) => state.with_keys(keys, work),
            None => self.0.around(py, || {
                thread_state().map(|state| self.1.get_or_init(|| state.keys()));
                work()
            }),
        }
    }
}
