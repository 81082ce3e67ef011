//! A device, and the questions that are put to it for each op.

use std::cell::Cell;

use lowtide_budget::DeviceTag;
use lowtide_hooks::{Generator, StreamGetter};
use lowtide_ops::{Hardware, OpClass, Speeds};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::guard::within;
use crate::hooks::Getter;
use crate::torch::bindings;

/// One of a device's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoPyObject, IntoPyObjectRef)]
pub struct StreamId(pub i64);

thread_local!(static HAS_SWITCHED_STREAM: Cell<bool> = const { Cell::new(false) });

/// Whether this thread has worked on another stream since the last call.
pub fn take_stream_switch() -> bool {
    HAS_SWITCHED_STREAM.take()
}

/// Mirrors `lowtide._torch.settings.Setting`.
#[derive(FromPyObject)]
pub struct Setting {
    pub get: Py<PyAny>,
    pub set: Py<PyAny>,
    pub direct: Option<Getter>,
    pub always_matters: bool,
    pub save: Option<Py<PyAny>>,
    pub is_default_dtype: bool,
    pub usual: Py<PyList>,
}

/// Mirrors `lowtide._torch.devices.Device`.
pub struct Device {
    pub tag: DeviceTag,
    pub is_cpu: bool,
    pub is_cuda: bool,
    pub is_rocm: bool,
    /// `None` where ops are timed.
    pub speeds: Option<Speeds>,
    /// A GPU's, or 0.
    pub multiprocessors: u64,
    pub settings: Vec<Setting>,
    /// The hook on the way to its default generator, if there is one.
    pub generator_hook: Option<Generator>,
    pub object: Py<PyAny>,
    pub torch_device: Py<PyAny>,
    current_stream: Option<Py<PyAny>>,
    stream_getter: Option<StreamGetter>,
    is_capturing: Option<Py<PyAny>>,
}

/// How fast a `lowtide._torch.devices.Device` is, unless its ops are timed.
pub fn speeds_of(device: &Bound<'_, PyAny>) -> PyResult<Option<Speeds>> {
    let figures: Vec<u32> = device.getattr("hardware")?.extract()?;
    let is_amd = device.getattr("is_rocm")?.extract()?;
    let hardware = match figures[..] {
        [capability, cores, kilohertz, memory_kilohertz, bus_bits] => {
            Hardware::Gpu { is_amd, capability, cores, kilohertz, memory_kilohertz, bus_bits }
        }
        [cores] => Hardware::Apple { cores },
        _ => return Ok(None),
    };
    Ok(Some(Speeds::of(hardware)))
}

/// What a GPU's matrix products borrow, by the environment and PyTorch's defaults.
#[pyfunction]
pub fn blas_workspace(is_rocm: bool, capability: u32) -> u64 {
    lowtide_ops::cuda::blas_workspace(is_rocm, capability, |name| std::env::var(name).ok())
}

impl Device {
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Device> {
        let torch_device = object.getattr("torch_device")?;
        let kind: String = torch_device.getattr("type")?.extract()?;
        let generator = if kind == "cuda" { Generator::Cuda } else { Generator::Cpu };
        let (py, stream_index) =
            (object.py(), object.getattr("stream_index")?.extract::<Option<i8>>()?);
        let device = Device {
            tag: DeviceTag(object.getattr("tag")?.extract()?),
            is_cpu: kind == "cpu",
            is_cuda: kind == "cuda",
            is_rocm: object.getattr("is_rocm")?.extract()?,
            speeds: speeds_of(&object)?,
            multiprocessors: object
                .getattr("hardware")?
                .get_item(1)
                .map_or(Ok(0), |it| it.extract())?,
            settings: object.getattr("settings")?.extract()?,
            generator_hook: object.getattr("has_generator_hook")?.is_truthy()?.then_some(generator),
            current_stream: object.getattr("current_stream")?.extract()?,
            stream_getter: None,
            is_capturing: object.getattr("is_capturing")?.extract()?,
            torch_device: torch_device.unbind(),
            object: object.unbind(),
        };
        let stream = device.current_stream(py)?;
        let agrees = |it: &StreamGetter| Some(StreamId(it.read())) == stream;
        Ok(Device {
            stream_getter: stream_index.and_then(StreamGetter::of).filter(agrees),
            ..device
        })
    }

    /// `None` on a device without streams.
    pub fn current_stream(&self, py: Python<'_>) -> PyResult<Option<StreamId>> {
        if let Some(getter) = &self.stream_getter {
            return Ok(Some(StreamId(getter.read())));
        }
        let Some(get) = &self.current_stream else { return Ok(None) };
        let stream = get.bind(py).call0()?;
        let id = match stream.cast::<PyTuple>() {
            Ok(ids) => ids.get_item(0)?,
            Err(_) => stream.getattr(intern!(py, "stream_id"))?,
        };
        Ok(Some(StreamId(id.extract()?)))
    }

    /// Runs `work` with `stream` as the current one. Nothing waits for anything.
    pub fn on_stream<T>(
        &self,
        py: Python<'_>,
        stream: Option<StreamId>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        if stream.is_none() || stream == self.current_stream(py)? {
            return work();
        }
        HAS_SWITCHED_STREAM.set(true);
        within(self.call(py, "stream", (stream,))?, work)
    }

    /// Makes the current stream wait for all that has been queued on `stream`.
    pub fn wait_for(&self, py: Python<'_>, stream: StreamId) -> PyResult<()> {
        self.call(py, "wait_for", (stream,)).map(drop)
    }

    /// Keeps the allocator from giving `storage` out again while the current stream may use it.
    pub fn record_stream(&self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        self.call(storage.py(), "record_stream", (storage,)).map(drop)
    }

    /// Whether the current stream's work goes into a CUDA graph instead of running.
    pub fn is_capturing(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_capturing.as_ref().map_or(Ok(false), |ask| ask.call0(py)?.is_truthy(py))
    }

    /// Whether an op of this class would multiply float32 on tensor cores.
    pub fn uses_tf32(&self, py: Python<'_>, class: OpClass) -> PyResult<bool> {
        let family = match class {
            OpClass::Matmul if self.is_cuda => intern!(py, "matmul"),
            OpClass::Convolution if self.is_cuda => intern!(py, "conv"),
            // Fused attention splits each number into TF32 parts.
            _ => return Ok(class == OpClass::Attention),
        };
        let precision = bindings(py)?.fp32_precision.call1(py, (intern!(py, "cuda"), family))?;
        precision.bind(py).eq(intern!(py, "tf32"))
    }

    /// Calls a method of the Python object, unseen.
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        method: &str,
        args: impl pyo3::call::PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        bindings(py)?.helper(py, &self.object.getattr(py, method)?, args)
    }
}
