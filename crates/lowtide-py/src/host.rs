//! The allocator hooks and gauges, for Python.

use lowtide_host::{Device, DispatchKeys, Generator, Terms};
use lowtide_tape::Reading;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Starts counting CPU tensor bytes; raises `OSError` where that is impossible.
#[pyfunction]
pub fn hook_cpu() -> PyResult<()> {
    lowtide_host::hook_cpu_allocator().map_err(|error| PyOSError::new_err(error.to_string()))
}

/// Hooks the dispatcher, and hides the modes of class `mode` from it. Returns whether it could.
#[pyfunction]
pub fn hide_modes(mode: Bound<'_, PyType>, only_for_handlers: u64, restored: u64) -> bool {
    // The class is leaked, so that no other can ever have its address.
    lowtide_host::hook_dispatcher(DispatchKeys { only_for_handlers, restored }).is_ok()
        && lowtide_host::hide_modes(mode.into_ptr() as usize)
}

/// For a handler in Python: calls `work` under the dispatch keys that the op would have had.
#[pyfunction]
pub fn as_dispatched<'py>(work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    lowtide_host::as_dispatched(|_| work.call0())
}

/// Hooks the way to the default generator of the CPU or of CUDA. Returns whether it could.
#[pyfunction]
pub fn hook_generator(is_cuda: bool) -> bool {
    if is_cuda { Generator::Cuda } else { Generator::Cpu }.hook().is_ok()
}

/// Starts noting which threads run ops, where that is possible.
#[pyfunction]
pub fn hook_threads() -> bool {
    lowtide_host::hook_interpreter_lock().is_ok()
}

/// Puts the pool under the CPU allocator. Returns false where that is impossible.
#[pyfunction]
pub fn hook_pool() -> bool {
    lowtide_host::hook_pool().is_ok()
}

/// The bytes that the pool holds and no tensor uses.
#[pyfunction]
pub fn cached_bytes() -> u64 {
    lowtide_host::cached_bytes()
}

/// Fills each new host block with four bytes, repeated. Returns the pattern before.
#[pyfunction]
pub fn set_poison(pattern: Option<[u8; 4]>) -> Option<[u8; 4]> {
    lowtide_host::set_poison(pattern)
}

/// Hides this thread's new blocks from the gauges. Returns the setting before.
#[pyfunction]
pub fn set_uncounted(uncounted: bool) -> bool {
    lowtide_host::set_uncounted(uncounted)
}

/// A budget's claim on the pool.
#[pyclass(frozen, module = "lowtide._native")]
pub struct Lease(lowtide_host::Lease);

#[pymethods]
impl Lease {
    #[new]
    fn new() -> Lease {
        Lease(lowtide_host::Lease::default())
    }

    fn open(&self, ceiling: Option<u64>, refuses: bool) {
        self.0.open(Terms { ceiling, refuses });
    }

    /// Returns the size of the last allocation that was refused since `open`.
    fn close(&self) -> Option<u64> {
        self.0.close()
    }
}

/// Starts following a CUDA device that has `in_use` bytes allocated; raises `OSError` if it cannot.
#[pyfunction]
pub fn hook_cuda(index: u8, in_use: u64) -> PyResult<()> {
    lowtide_host::hook_cuda_allocator().map_err(|error| PyOSError::new_err(error.to_string()))?;
    lowtide_host::set_in_use(index, in_use);
    Ok(())
}

/// Counts a host block that the hook has not seen. Returns false if it is counted already.
#[pyfunction]
pub fn adopt(address: usize, bytes: u64) -> bool {
    lowtide_host::adopt(address, bytes)
}

/// Stops counting an adopted block.
#[pyfunction]
pub fn disown(address: usize) {
    lowtide_host::disown(address);
}

/// The host memory that this process could still take.
#[pyfunction]
pub fn available_memory() -> u64 {
    lowtide_host::available_memory()
}

/// Follows the peak of the host, or of a hooked CUDA device.
#[pyclass(module = "lowtide._native")]
pub struct Watch(lowtide_host::Watch);

#[pymethods]
impl Watch {
    #[new]
    #[pyo3(signature = (cuda_index=None))]
    fn new(cuda_index: Option<u8>) -> Watch {
        Watch(lowtide_host::Watch::new(cuda_index.map_or(Device::Cpu, Device::Cuda)))
    }

    /// The bytes in use now, and the most since the last call.
    fn __call__(&mut self) -> (u64, u64) {
        let reading = self.0.read();
        (reading.now, reading.peak)
    }
}

/// A [`Watch`], or a Python function that answers as one does.
pub enum Meter {
    Gauge(lowtide_host::Watch),
    Function(Py<PyAny>),
}

impl Meter {
    pub fn new(meter: Bound<'_, PyAny>) -> Meter {
        match meter.cast::<Watch>() {
            Ok(watch) => Meter::Gauge(lowtide_host::Watch::new(watch.borrow().0.device())),
            Err(_) => Meter::Function(meter.unbind()),
        }
    }

    pub fn read(&mut self) -> PyResult<Reading> {
        let (now, peak) = match self {
            Meter::Gauge(watch) => {
                let reading = watch.read();
                (reading.now, reading.peak)
            }
            Meter::Function(read) => {
                Python::attach(|py| crate::torch::bindings(py)?.helper(py, read, ())?.extract())?
            }
        };
        Ok(Reading { now, peak })
    }
}
