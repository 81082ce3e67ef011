//! The PyTorch functions that this crate calls, and a way to call them without side effects.

use lowtide_hooks::{ThreadState, thread_state};
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

use crate::custom::Interpreter;
use crate::guard::{KeyGuard, ReusedGuard, within};
use crate::internals::Internals;
use crate::interrupts::uninterrupted;

/// Mirrors `lowtide._torch.bindings.Bindings`, which describes each field.
#[derive(FromPyObject)]
pub struct Bindings {
    pub tensor_type: Py<PyType>,
    pub parameter_type: Py<PyType>,
    pub storage_type: Py<PyType>,
    pub generator_type: Py<PyType>,
    pub option_types: Vec<Py<PyType>>,
    pub header_offset: Option<usize>,
    pub internals: Option<Internals>,
    pub empty: Py<PyAny>,
    pub byte: Py<PyAny>,
    pub reinterpret: Py<PyAny>,
    pub set_conj: Py<PyAny>,
    pub set_neg: Py<PyAny>,
    pub storage_address: Py<PyAny>,
    below_autograd: KeyGuard,
    below_views: KeyGuard,
    no_torch_function: ReusedGuard,
    pub has_function_mode: Py<PyAny>,
    pub dispatch_mode_count: Py<PyAny>,
    pub is_tracing: Py<PyAny>,
    pub no_dispatch: Py<PyAny>,
    pub excluded_keys: Py<PyAny>,
    pub included_keys: Py<PyAny>,
    pub lazy_bit_keys: Py<PyAny>,
    pub force_keys: Py<PyAny>,
    pub set_eval_frame: Py<PyAny>,
    pub is_grad_enabled: Py<PyAny>,
    pub is_inference_mode: Py<PyAny>,
    pub is_outside_function: Py<PyAny>,
    pub top_hooks: Py<PyAny>,
    pub stand_by: Py<PyAny>,
    pub resume: Py<PyAny>,
    pub next_sequence: Py<PyAny>,
    pub current_node: Py<PyAny>,
    pub graph_task: Py<PyAny>,
    pub graph_task_retains: Py<PyAny>,
    pub queue_callback: Py<PyAny>,
    pub get_frame: Py<PyAny>,
    pub fp32_precision: Py<PyAny>,
    pub is_deterministic: Py<PyAny>,
    pub is_cudnn_deterministic: Py<PyAny>,
    pub searches_for_kernels: Py<PyAny>,
    pub has_mkldnn: Py<PyAny>,
    pub is_autocast_caching: Py<PyAny>,
    pub set_autocast_caching: Py<PyAny>,
    pub python: Interpreter,
    pub tiles: crate::tiles::Bindings,
    pub offload: crate::offload::Bindings,
    pub is_refusal: Py<PyAny>,
    pub rehearsal: Py<PyAny>,
    pub scramble: Py<PyAny>,
    pub describe_op: Py<PyAny>,
    pub describe_tensor: Py<PyAny>,
    pub describe_code: Py<PyAny>,
    pub name_modules: Py<PyAny>,
    pub device_of: Py<PyAny>,
    pub result_bytes: Py<PyAny>,
    pub fills_its_result: Py<PyAny>,
    pub copy_storage: Py<PyAny>,
    pub device_checksum: Py<PyAny>,
    pub join_checksums: Py<PyAny>,
    pub open_page: Py<PyAny>,
    pub close_page: Py<PyAny>,
    pub key_for_fold: Py<PyAny>,
    pub checksum_product: Py<PyAny>,
    pub checksum_item_bytes: u64,
    pub checksum_result_bytes: u64,
    pub pack_booleans: Py<PyAny>,
    pub unpack_booleans: Py<PyAny>,
    pub normalize: Py<PyAny>,
    pub normalizes_exactly: Py<PyAny>,
    pub quantize_floats: Py<PyAny>,
    pub restore_floats: Py<PyAny>,
    pub read_back: Py<PyAny>,
    pub other_thread_count: Py<PyAny>,
    pub have_same_state: Py<PyAny>,
    pub count_storage: Py<PyAny>,
    pub take_census: Py<PyAny>,
    pub budget_error: Py<PyAny>,
    pub replay_error: Py<PyAny>,
}

static BINDINGS: PyOnceLock<Bindings> = PyOnceLock::new();

/// Hands over PyTorch's functions. Only the first call counts.
#[pyfunction]
pub fn bind(py: Python<'_>, bindings: Bindings) {
    BINDINGS.get_or_init(py, || bindings);
}

pub fn bindings(py: Python<'_>) -> PyResult<&'static Bindings> {
    BINDINGS.get(py).ok_or_else(|| PyRuntimeError::new_err("lowtide._torch was not imported"))
}

impl Bindings {
    /// Runs `work` with autograd, autocast and every mode off, so that nobody sees its ops.
    pub fn unseen<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        self.below_autograd.around(py, || self.without_overrides(py, work))
    }

    /// The same as [`Bindings::unseen`], but autograd also hears of no view and no write.
    pub fn bare<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let tracer = self.set_eval_frame.call1(py, (py.None(),))?;
        let result = self.bare_call(py, work);
        self.set_eval_frame.call1(py, (tracer,))?;
        result
    }

    /// The same for `work` that runs no Python code, which `torch.compile` could trace.
    pub fn bare_call<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        self.below_views.around(py, || self.without_overrides(py, work))
    }

    /// Runs `work` without `__torch_function__`, which is still on inside a dispatch handler if the
    /// op came from C++, as from TorchScript or a derivative formula.
    pub fn without_overrides<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        match thread_state() {
            Some(state) => state.without_overrides(work),
            None => self.no_torch_function.around(py, work),
        }
    }

    /// A cheaper [`Bindings::unseen`], for work on ordinary tensors that only modes could notice.
    pub fn without_modes<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        if self.has_function_mode(py)? {
            self.unseen(py, work)
        } else {
            self.below_autograd.around(py, work)
        }
    }

    /// Calls one of our Python helpers unseen, also by `torch.compile`, which would trace it. It
    /// may be running for a destructor, where an interrupt would be lost.
    pub fn helper<'py>(
        &self,
        py: Python<'py>,
        function: &Py<PyAny>,
        args: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let tracer = self.set_eval_frame.call1(py, (py.None(),))?;
        let result = uninterrupted(py, || self.unseen(py, || function.bind(py).call1(args)));
        self.set_eval_frame.call1(py, (tracer,))?;
        result
    }

    /// A dispatch handler runs with lazy conjugation and negation switched off, which silently
    /// breaks kernels that use them inside. This switches them on for `work`.
    pub fn with_lazy_bits<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let excluded = self.excluded_keys.bind(py).call0()?.sub(&self.lazy_bit_keys)?;
        within(self.force_keys.bind(py).call1((self.included_keys.call0(py)?, excluded))?, work)
    }

    /// What a mode answers if one of an op's `types` has a dispatch handler. Such a subclass goes
    /// before the mode, and its ops on ordinary tensors come back to the mode.
    pub fn defer_to_subclass<'py>(
        &self,
        func: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = func.py();
        if !self.has_subclass_handler(types)? {
            Ok(None)
        } else if self.is_tracing.call0(py)?.is_truthy(py)? {
            // A fake tensor's handler would in turn defer to its mode, which comes after us.
            func.call(args, kwargs).map(Some)
        } else {
            Ok(Some(py.NotImplemented().into_bound(py)))
        }
    }

    /// Whether one of PyTorch's own modes is on beside the recorder, as under `make_fx`.
    pub fn is_being_traced(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.dispatch_mode_count(py)? > 1 && self.is_tracing.call0(py)?.is_truthy(py)?)
    }

    pub fn has_subclass_handler(&self, types: &Bound<'_, PyAny>) -> PyResult<bool> {
        for class in types.try_iter()? {
            if !class?.getattr(intern!(types.py(), "__torch_dispatch__"))?.is(&self.no_dispatch) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether gradients are on, or may be off only because a custom Function's forward is running.
    pub fn may_build_graph(&self, py: Python<'_>) -> PyResult<bool> {
        let asks = |question: &Py<PyAny>| question.call0(py)?.is_truthy(py);
        Ok(self.is_grad_enabled(py)?
            || !(asks(&self.is_outside_function)? || asks(&self.is_inference_mode)?))
    }

    /// The sequence number of the newest autograd node of this thread.
    pub fn newest_node(&self, py: Python<'_>) -> PyResult<u64> {
        let next = || self.next_sequence.bind(py).call0()?.extract::<u64>();
        thread_state().map_or_else(|| Ok(next()?.saturating_sub(1)), |it| Ok(it.newest_node()))
    }

    pub fn is_grad_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        read(py, ThreadState::is_grad_enabled, &self.is_grad_enabled)
    }

    /// Autograd's id of the running backward, or -1.
    pub fn graph_task(&self, py: Python<'_>) -> PyResult<i64> {
        read(py, ThreadState::graph_task, &self.graph_task)
    }

    pub fn dispatch_mode_count(&self, py: Python<'_>) -> PyResult<usize> {
        read(py, ThreadState::mode_count, &self.dispatch_mode_count)
    }

    pub fn has_function_mode(&self, py: Python<'_>) -> PyResult<bool> {
        read(py, ThreadState::has_function_mode, &self.has_function_mode)
    }
}

/// Reads a thread's state `directly`, or where that cannot be done, through Python's `getter`.
fn read<'py, T: FromPyObjectOwned<'py, Error = PyErr>>(
    py: Python<'py>,
    directly: fn(&ThreadState) -> T,
    getter: &Py<PyAny>,
) -> PyResult<T> {
    thread_state().map_or_else(|| getter.bind(py).call0()?.extract(), |state| Ok(directly(state)))
}
