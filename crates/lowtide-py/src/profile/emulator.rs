//! Reads ops on the meta device for the emulator, and hands back its estimate.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lowtide_ops::TensorShape;
use lowtide_ops::cuda::{Attention, Cast, Gpu};
use lowtide_ops::rows::{RowOp, has_exact_scalars};
use lowtide_profile::emulate::{self, Call, Operand};
use lowtide_profile::{Circumstances, Estimate, Phase};
use lowtide_text::{Bytes, Limit};
use lowtide_timeline::cuda::Settings;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyFloat, PyInt, PyTuple, PyWeakrefReference};
use rustc_hash::FxHashMap;

use super::observer::Observer;
use super::recording::Recording;
use super::stack::Probes;
use crate::budget::BudgetState;
use crate::operators::Operators;
use crate::tensors::{bytes_of, each_tensor, storage_of};
use crate::torch::bindings;

type Freed = Arc<Mutex<Vec<u64>>>;

/// The callback of a weak reference to a storage. It can run at any moment, so it only takes note.
#[pyclass(frozen)]
struct Reaper(u64, Freed);

#[pymethods]
impl Reaper {
    fn __call__(&self, _reference: &Bound<'_, PyAny>) {
        self.1.lock().unwrap_or_else(PoisonError::into_inner).push(self.0);
    }
}

/// Mirrors the dictionary that `lowtide._estimate.kernels` makes.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct AttentionCall {
    shapes: (Vec<u64>, Vec<u64>, Vec<u64>),
    dtype: String,
    rows_are_dense: bool,
    has_mask: bool,
    is_causal: bool,
    enable_gqa: bool,
    has_dropout: bool,
    needs_grad: bool,
    enabled: (bool, bool),
}

/// Autograd's running node, and the flags of a [`Call`]: `is_managed`, `is_kept` and `may_tile`.
#[derive(FromPyObject)]
struct Place(Option<u64>, bool, bool, bool);

fn add_once(reasons: &mut Vec<String>, reason: String) {
    if !reasons.contains(&reason) {
        reasons.push(reason);
    }
}

struct Emulation {
    observer: Observer,
    emulator: emulate::Emulator,
    operators: Operators,
    watched: FxHashMap<u64, Py<PyWeakrefReference>>,
    freed: Freed,
    code: Circumstances,
}

impl Emulation {
    fn release(&mut self) {
        let keys = std::mem::take(&mut *self.freed.lock().unwrap_or_else(PoisonError::into_inner));
        keys.iter().for_each(|key| drop(self.watched.remove(key)));
        self.emulator.release(&mut self.observer.profile, &keys);
    }

    fn read(&mut self, value: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Vec<Operand>> {
        let (py, mut operands) = (value.py(), Vec::new());
        each_tensor(bindings(py)?, value, &mut |tensor| {
            if !tensor.getattr(intern!(py, "is_meta"))?.is_truthy()? {
                return Ok(());
            }
            let storage = storage_of(tensor)?;
            let key = storage.as_ptr() as u64;
            if !self.watched.contains_key(&key) {
                let reaper = Reaper(key, self.freed.clone());
                self.watched.insert(key, PyWeakrefReference::new_with(&storage, reaper)?.unbind());
            }
            let shape = TensorShape {
                sizes: tensor.getattr(intern!(py, "shape"))?.extract::<Vec<i64>>()?.into(),
                strides: tensor.call_method0(intern!(py, "stride"))?.extract::<Vec<i64>>()?.into(),
                item_bytes: tensor.getattr(intern!(py, "itemsize"))?.extract()?,
            };
            let is_view = !tensor.getattr(intern!(py, "_base"))?.is_none();
            operands.push(Operand { key, bytes: bytes_of(&storage)?, shape, is_view, is_written });
            Ok(())
        })?;
        Ok(operands)
    }
}

/// One `lowtide.estimate()`.
#[pyclass(frozen, module = "lowtide._native.profile")]
pub struct Emulator {
    state: Mutex<Emulation>,
    gpu: Gpu,
    capacity: u64,
    settings: Settings,
    is_over: AtomicBool,
}

impl Emulator {
    fn state(&self, py: Python<'_>) -> MutexGuard<'_, Emulation> {
        let mut state = self.state.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        state.release();
        state
    }
}

#[pymethods]
impl Emulator {
    #[new]
    fn new(
        py: Python<'_>,
        probes: Probes,
        capacity: &str,
        gpu: &str,
        torch: (u32, u32),
        caches_workspaces: bool,
    ) -> PyResult<Emulator> {
        let refuse = |text: String| PyValueError::new_err(text);
        let Ok(Limit::Bytes(capacity)) = Limit::parse(capacity) else {
            return Err(refuse(format!(
                "capacity: {capacity:?} is not a size\nhelp: write what the card has free, as in \
                 \"4GiB\" or \"3.5 GB\""
            )));
        };
        let gpu = Gpu::new(gpu, torch, caches_workspaces).map_err(|it| refuse(it.to_string()))?;
        let settings = Settings::from_env().map_err(|it| refuse(it.to_string()))?;
        let state = Emulation {
            observer: Observer::new(py, probes)?,
            emulator: emulate::Emulator::new(gpu),
            operators: Operators::default(),
            watched: FxHashMap::default(),
            freed: Freed::default(),
            code: Circumstances::default(),
        };
        Ok(Emulator { state: Mutex::new(state), gpu, capacity, settings, is_over: false.into() })
    }

    /// `func` has run. Returns whether it concerned the device.
    fn op(
        &self,
        func: &Bound<'_, PyAny>,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
        result: &Bound<'_, PyAny>,
        place: Place,
    ) -> PyResult<bool> {
        let py = func.py();
        let state = &mut *self.state(py);
        let operator = state.operators.get(func)?;
        let (mut inputs, mut dims, mut accumulates) = (Vec::new(), Vec::new(), false);
        let (mut alpha, mut second) = (None, None);
        for (index, name) in operator.argument_names.iter().enumerate() {
            if let Some(value) = args.get_item(index).ok().or(kwargs.get_item(name)?) {
                inputs.extend(state.read(&value, operator.rule.writes[index])?);
                let number = (value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>())
                    .then(|| value.extract().unwrap_or(f64::NAN));
                alpha = if name == "alpha" { number } else { alpha };
                second = if index == 1 { number } else { second };
                accumulates |= name == "accumulate" && value.is_truthy()?;
                if name == "dim" || name == "dims" {
                    dims = value
                        .extract()
                        .or_else(|_| value.extract().map(|it| vec![it]))
                        .unwrap_or_default();
                }
            }
        }
        let outputs = state.read(result, false)?;
        if inputs.is_empty() && outputs.is_empty() {
            return Ok(false);
        }
        // Other libraries' ops keep their namespace, as in `xformers.attend`.
        let name = operator.name.strip_prefix("aten.").unwrap_or(&operator.name);
        let name = name.rsplit_once('.').map_or(name, |(name, _overload)| name);
        let Place(node, is_managed, is_kept, may_tile) = place;
        let rows = operator.rows.map(|op| match op {
            RowOp::Pointwise { is_exact } => RowOp::Pointwise {
                is_exact: is_exact && has_exact_scalars(&operator.name, alpha, second),
            },
            op => op,
        });
        let call = Call {
            name,
            rule: &operator.rule,
            rows,
            inputs,
            outputs,
            dims,
            accumulates,
            node,
            is_kept,
            is_managed,
            may_tile: may_tile && !is_kept,
        };
        state.emulator.run(&mut state.observer.profile, &call);
        let op = state.observer.profile.labels.name(&operator.name);
        let phase = state.observer.claim(py, 0, true, op)?;
        state.emulator.conclude(&call, phase == Some(Phase::Forward));
        Ok(true)
    }

    /// The steps may need more than is counted, for this reason.
    fn doubt(&self, py: Python<'_>, reason: String) {
        add_once(&mut self.state(py).code.doubts, reason);
    }

    fn note_integers_read(&self, py: Python<'_>) {
        self.state(py).emulator.note_integers_read();
    }

    /// lowtide would recompute from here on.
    fn note_recomputing(&self, py: Python<'_>) {
        self.state(py).code.recomputes = true;
    }

    /// A budget may save less than is counted, for this reason.
    fn doubt_budget(&self, py: Python<'_>, reason: String) {
        add_once(&mut self.state(py).code.budget_doubts, reason);
    }

    /// The code holds these `tensors` after their last use, or has their addresses.
    fn hold(&self, tensors: &Bound<'_, PyAny>) -> PyResult<()> {
        let state = &mut *self.state(tensors.py());
        state.read(tensors, false)?.iter().for_each(|it| state.emulator.hold(it.key));
        Ok(())
    }

    /// lowtide would recompute under this budget.
    fn note_budget(&self, py: Python<'_>, budget: PyRef<'_, BudgetState>) {
        let state = &mut *self.state(py);
        let terms = budget.terms_from(Bytes(state.emulator.active()));
        state.emulator.allow_inexact(terms.is_inexact);
        let budgets = state.code.budget.into_iter().chain([terms]);
        state.code.budget = budgets.min_by_key(|it| it.limit.unwrap_or(Bytes::MAX));
        state.code.recomputes = true;
    }

    /// The function has returned, though threads that it started may go on.
    fn end(&self) {
        self.is_over.store(true, Ordering::Relaxed);
    }

    #[getter]
    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    fn end_backward(&self, py: Python<'_>) -> PyResult<()> {
        let state = &mut *self.state(py);
        state.emulator.end_backward();
        let site = state.observer.here(py)?;
        state.observer.end_backward(py, site)
    }

    /// Names the tensors of a module, an optimizer or a list.
    fn inspect(&self, holder: &Bound<'_, PyAny>) -> PyResult<()> {
        self.state(holder.py()).observer.inspect(holder)
    }

    /// `Flash`, `Efficient` or `Math`.
    fn attention_kernel(&self, call: AttentionCall) -> String {
        let (query, key, value) = call.shapes;
        let call = Attention {
            query,
            key,
            value,
            dtype: call.dtype,
            rows_are_dense: call.rows_are_dense,
            has_mask: call.has_mask,
            is_causal: call.is_causal,
            enable_gqa: call.enable_gqa,
            has_dropout: call.has_dropout,
            needs_grad: call.needs_grad,
            enabled: call.enabled,
        };
        format!("{:?}", self.gpu.attention_kernel(&call))
    }

    fn finish(&self, py: Python<'_>, assumptions: Vec<String>) -> PyResult<Findings> {
        let Emulation { observer, emulator, code, .. } = &*self.state(py);
        let code = Circumstances { assumptions, ..code.clone() };
        let profile = &observer.profile;
        let estimate = Estimate::new(profile, emulator, self.capacity, &self.settings, code)
            .map_err(crate::errors::planner_error)?;
        Ok(Findings {
            fits: estimate.fits(),
            smallest_capacity: estimate.verdict.smallest_capacity,
            floor_bytes: estimate.floor,
            host_bytes: estimate.budgeted.map_or(0, |it| it.host.0),
            slowdown: estimate.budgeted.map_or(0.0, |it| it.slowdown),
            text: estimate.to_string(),
            recording: Recording::new(estimate.timeline, "estimate"),
        })
    }
}

/// What an estimate found.
#[derive(IntoPyObject)]
pub struct Findings {
    fits: Option<bool>,
    smallest_capacity: u64,
    floor_bytes: u64,
    host_bytes: u64,
    slowdown: f64,
    text: String,
    recording: Recording,
}

/// What CUDA's autocast does to the op `name`: `Lower`, `Float`, `FloatResult` or `Widest`.
#[pyfunction]
pub fn autocast_rule(name: &str) -> String {
    format!("{:?}", Cast::of(name))
}
