//! The PyTorch functions that only audits call, and ways to work without being noticed.

use lowtide_audit::Dtype;
use pyo3::call::PyCallArgs;
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::torch::bindings;

/// Mirrors `lowtide._audit.tools.Tools`, which describes each field.
#[derive(FromPyObject)]
pub struct Tools {
    dtypes: std::collections::HashMap<String, Py<PyAny>>,
    pub device_type: Py<PyType>,
    pub strided: Py<PyAny>,
    pub empty_strided: Py<PyAny>,
    pub active: Py<PyAny>,
    pub device_name: Py<PyAny>,
    pub host_storage: Py<PyAny>,
    pub download: Py<PyAny>,
    pub upload: Py<PyAny>,
    pub fill: Py<PyAny>,
    pub dirty: Py<PyAny>,
    pub has_room_on_device: Py<PyAny>,
    pub is_tiling: Py<PyAny>,
    pub synchronize: Py<PyAny>,
    pub has_reduced_precision: Py<PyAny>,
    pub stand_in: Py<PyAny>,
    pub decomposition: Py<PyAny>,
    pub with_autograd: Py<PyAny>,
    pub is_updating: Py<PyAny>,
    pub host_generators: Py<PyAny>,
    pub save: Py<PyAny>,
    pub version: String,
}

/// The tools, and the dtype objects in the order of [`Dtype::ALL`].
static TOOLS: PyOnceLock<(Tools, Vec<Py<PyAny>>)> = PyOnceLock::new();

/// Hands over the tools. Only the first call counts.
#[pyfunction]
pub fn bind(py: Python<'_>, mut tools: Tools) {
    let dtypes = Dtype::ALL.map(|(_, name)| tools.dtypes.remove(name).unwrap_or_else(|| py.None()));
    TOOLS.get_or_init(py, || (tools, dtypes.into()));
}

fn bound(py: Python<'_>) -> PyResult<&'static (Tools, Vec<Py<PyAny>>)> {
    TOOLS.get(py).ok_or_else(|| PyRuntimeError::new_err("no audit has been made yet"))
}

pub fn tools(py: Python<'_>) -> PyResult<&'static Tools> {
    Ok(&bound(py)?.0)
}

pub fn dtype_object(py: Python<'_>, dtype: Dtype) -> PyResult<&Bound<'_, PyAny>> {
    Ok(bound(py)?.1[dtype as usize].bind(py))
}

/// `None` for anything but a dtype that audits can read.
pub fn dtype_of(object: &Bound<'_, PyAny>) -> PyResult<Option<Dtype>> {
    Ok(bound(object.py())?.1.iter().position(|it| it.is(object)).map(|index| Dtype::ALL[index].0))
}

/// Calls the tool that `pick` chooses, out of sight of modes and the compiler.
pub fn use_tool<'py>(
    py: Python<'py>,
    pick: impl FnOnce(&Tools) -> &Py<PyAny>,
    args: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    bindings(py)?.helper(py, pick(tools(py)?), args)
}

/// Puts an allocator switch back, also when a panic unwinds.
struct Restore<T: Copy>(fn(T) -> T, T);

impl<T: Copy> Drop for Restore<T> {
    fn drop(&mut self) {
        self.0(self.1);
    }
}

/// Runs `work` without charging its memory to any budget.
pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Restore(lowtide_hooks::set_uncounted, lowtide_hooks::set_uncounted(true));
    work()
}

/// Runs `work` with every new host block full of NaNs.
pub fn poisoned<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Restore(lowtide_hooks::set_poison, lowtide_hooks::set_poison(Some([0xFF; 4])));
    work()
}

/// Runs `work` where no mode sees its ops and no budget its memory.
pub fn hidden<T>(py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    uncounted(|| bindings(py)?.unseen(py, work))
}

/// A cheaper [`hidden`], for work that reads tensors and runs no op except through [`use_tool`].
pub fn reading<T>(py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let is_observed = bindings(py)?.has_function_mode(py)?;
    if is_observed { hidden(py, work) } else { uncounted(work) }
}

/// A check that raises is a check that cannot be made. Interrupts still stop the step.
pub fn attempt<T>(py: Python<'_>, result: PyResult<T>) -> PyResult<Option<T>> {
    match result {
        Err(error) if error.is_instance_of::<PyException>(py) => Ok(None),
        other => other.map(Some),
    }
}
