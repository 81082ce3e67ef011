//! The meters that a device can have, and how a step reads each.

use lowtide_budget::{Gauge, Reading};
use lowtide_hooks::Device;
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;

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
