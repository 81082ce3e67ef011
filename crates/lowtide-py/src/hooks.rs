//! The allocator hooks, for Python.

use lowtide_hooks::{DispatchKeys, Generator};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Starts counting CPU tensor bytes; raises `OSError` where that is impossible.
#[pyfunction]
pub fn hook_cpu() -> PyResult<()> {
    lowtide_hooks::hook_cpu_allocator().map_err(|error| PyOSError::new_err(error.to_string()))
}

/// Hooks the dispatcher, and hides the modes of class `mode` from it. Returns whether it could.
#[pyfunction]
pub fn hide_modes(mode: Bound<'_, PyType>, only_for_handlers: u64, restored: u64) -> bool {
    // The class is leaked, so that no other can ever have its address.
    lowtide_hooks::hook_dispatcher(DispatchKeys { only_for_handlers, restored }).is_ok()
        && lowtide_hooks::hide_modes(mode.into_ptr() as usize)
}

/// For a handler in Python: calls `work` under the dispatch keys that the op would have had.
#[pyfunction]
pub fn as_dispatched<'py>(work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    lowtide_hooks::as_dispatched(|_| work.call0())
}

/// Hooks the way to the default generator of the CPU or of CUDA. Returns whether it could.
#[pyfunction]
pub fn hook_generator(is_cuda: bool) -> bool {
    if is_cuda { Generator::Cuda } else { Generator::Cpu }.hook().is_ok()
}

/// Reads one of PyTorch's settings without Python.
#[pyclass(frozen, from_py_object, module = "lowtide._native")]
#[derive(Clone, Copy)]
pub struct Getter(lowtide_hooks::Getter);

#[pymethods]
impl Getter {
    /// See [`lowtide_hooks::Getter::of`].
    #[staticmethod]
    #[pyo3(signature = (name, *qualifiers))]
    fn of(name: &str, qualifiers: Vec<String>) -> Option<Getter> {
        let qualifiers = Vec::from_iter(qualifiers.iter().map(String::as_str));
        lowtide_hooks::Getter::of(name, &qualifiers).map(Getter)
    }

    pub fn read(&self) -> u8 {
        self.0.read()
    }
}

/// Starts noting which threads run ops, where that is possible.
#[pyfunction]
pub fn hook_threads() -> bool {
    lowtide_hooks::hook_interpreter_lock().is_ok()
}

/// Puts the pool under the CPU allocator. Returns false where that is impossible.
#[pyfunction]
pub fn hook_pool() -> bool {
    lowtide_hooks::hook_pool().is_ok()
}

/// The bytes that the pool holds and no tensor uses.
#[pyfunction]
pub fn cached_bytes() -> u64 {
    lowtide_hooks::cached_bytes()
}

/// Fills each new host block with four bytes, repeated. Returns the pattern before.
#[pyfunction]
pub fn set_poison(pattern: Option<[u8; 4]>) -> Option<[u8; 4]> {
    lowtide_hooks::set_poison(pattern)
}

/// Hides this thread's new blocks from the gauges. Returns the setting before.
#[pyfunction]
pub fn set_uncounted(uncounted: bool) -> bool {
    lowtide_hooks::set_uncounted(uncounted)
}

/// A budget's handle on the pool.
#[pyclass(frozen, module = "lowtide._native")]
pub struct PoolHandle(lowtide_hooks::PoolHandle);

#[pymethods]
impl PoolHandle {
    #[new]
    fn new() -> PoolHandle {
        PoolHandle(lowtide_hooks::PoolHandle::default())
    }

    fn open(&self, ceiling: Option<u64>, simulate_oom: bool) {
        self.0.open(ceiling, simulate_oom);
    }

    fn close(&self) {
        self.0.close();
    }
}

/// Starts following a CUDA device that has `in_use` bytes allocated; raises `OSError` if it cannot.
#[pyfunction]
pub fn hook_cuda(index: u8, in_use: u64) -> PyResult<()> {
    lowtide_hooks::hook_cuda_allocator().map_err(|error| PyOSError::new_err(error.to_string()))?;
    lowtide_hooks::set_in_use(index, in_use);
    Ok(())
}

/// Counts a host block that the hook has not seen. Returns false if it is counted already.
#[pyfunction]
pub fn adopt(address: usize, bytes: u64) -> bool {
    lowtide_hooks::adopt(address, bytes)
}

/// Stops counting an adopted block.
#[pyfunction]
pub fn disown(address: usize) {
    lowtide_hooks::disown(address);
}

/// The host memory that this process could still take.
#[pyfunction]
pub fn available_memory() -> u64 {
    lowtide_hooks::available_memory()
}
