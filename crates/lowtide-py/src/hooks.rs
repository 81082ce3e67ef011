//! The allocator hooks and gauges, for Python.

use lowtide_budget::{Gauge, Reading};
use lowtide_hooks::{Device, DispatchKeys, Generator};
use lowtide_units::Bytes;
use pyo3::exceptions::PyOSError;
use pyo3::intern;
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

/// Follows the peak of the host, or of a hooked CUDA device.
#[pyclass(module = "lowtide._native")]
pub struct Watch(lowtide_hooks::Watch);

#[pymethods]
impl Watch {
    #[new]
    #[pyo3(signature = (cuda_index=None))]
    fn new(cuda_index: Option<u8>) -> Watch {
        Watch(lowtide_hooks::Watch::new(cuda_index.map_or(Device::Cpu, Device::Cuda)))
    }

    /// The bytes in use now, and the most since the last call.
    fn __call__(&mut self) -> (u64, u64) {
        let reading = self.0.read();
        (reading.now, reading.peak)
    }
}

/// Reads the statistics of a CUDA allocator that is not hooked.
#[pyclass(frozen, module = "lowtide._native")]
pub struct Sampler(Py<PyAny>);

#[pymethods]
impl Sampler {
    /// `statistics` returns them as nested dictionaries.
    #[new]
    fn new(statistics: Py<PyAny>) -> Sampler {
        Sampler(statistics)
    }

    /// Answers as a [`Watch`] does.
    fn __call__(&self, py: Python<'_>) -> PyResult<(u64, u64)> {
        self.read(py).map(|[now, ..]| (now.0, now.0))
    }
}

impl Sampler {
    /// The bytes in use, all that were ever allocated, and the most since the user's last reset.
    fn read(&self, py: Python<'_>) -> PyResult<[Bytes; 3]> {
        let all = self.0.bind(py).call0()?.get_item(intern!(py, "allocated_bytes"))?;
        let all = all.get_item(intern!(py, "all"))?;
        let read = |name| all.get_item(name)?.extract().map(Bytes);
        let [now, ever] = [intern!(py, "current"), intern!(py, "allocated")].map(read);
        Ok([now?, ever?, read(intern!(py, "peak"))?])
    }
}

fn sampling(sampler: Py<Sampler>) -> Gauge<PyErr> {
    let mut last = (Bytes::ZERO, Bytes::ZERO);
    Box::new(move || {
        let [now, ever, most] = Python::attach(|py| sampler.get().read(py))?;
        let (then, ever_then) = std::mem::replace(&mut last, (now, ever));
        // `cudaMallocAsync` keeps no running total, and the user may reset either figure.
        let is_counted = ever > Bytes::ZERO && ever >= ever_then;
        let bound = is_counted.then(|| then + (ever - ever_then));
        Ok(Reading { now, peak: now, bound: bound.map(|it| it.min(most).max(now)) })
    })
}

/// The device that `meter` follows, if that is a [`Watch`].
pub fn watched_by(meter: &Bound<'_, PyAny>) -> Option<Device> {
    Some(meter.cast::<Watch>().ok()?.borrow().0.device())
}

/// `meter` is a [`Watch`], a [`Sampler`], or a Python function that answers as one does.
pub fn gauge_of(meter: Bound<'_, PyAny>) -> Gauge<PyErr> {
    let reading = |(now, peak)| Reading { now: Bytes(now), peak: Bytes(peak), bound: None };
    if let Some(device) = watched_by(&meter) {
        let mut watch = Watch(lowtide_hooks::Watch::new(device));
        return Box::new(move || Ok(reading(watch.__call__())));
    }
    if let Ok(sampler) = meter.cast::<Sampler>() {
        return sampling(sampler.clone().unbind());
    }
    let read = meter.unbind();
    let call = move |py: Python<'_>| crate::torch::bindings(py)?.helper(py, &read, ())?.extract();
    Box::new(move || Python::attach(&call).map(reading))
}
