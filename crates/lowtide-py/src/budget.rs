//! A budget's state between blocks, and its report, for Python.

use std::path::PathBuf;
use std::sync::Arc;

use lowtide_budget::failures::Terms;
use lowtide_budget::{Budget, DeviceProfile, DeviceTag, Precision, Report};
use lowtide_codec::DigestPlan;
use lowtide_profile::BudgetTerms;
use lowtide_text::{Counting, Limit, LimitKind, Tally};
use lowtide_units::Bytes;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::devices::speeds_of;
use crate::errors::planner_error;
use crate::failures::census;
use crate::offload::{Outlet, TorchMover};
use crate::shared::SharedSession;
use crate::torch::bindings;

/// A limit and what has been learned under it. A session has it while a block is open.
#[pyclass(weakref, module = "lowtide._native")]
pub struct BudgetState {
    limit: Limit,
    kind: LimitKind,
    precision: Precision,
    budget: Option<Budget>,
    pub outlet: Arc<Outlet>,
    /// For the latest block's device. A session has it while a block is open.
    pub mover: Option<Box<TorchMover>>,
    /// Those of the latest block.
    pub terms: Option<Terms>,
    pub tally: Tally,
    #[pyo3(get)]
    pub last: Option<Py<StepReport>>,
}

#[pymethods]
impl BudgetState {
    #[new]
    fn new(
        text: &str,
        is_extra: bool,
        is_lossy: bool,
        is_inexact: bool,
        host: Option<&str>,
        disk: Option<PathBuf>,
    ) -> PyResult<Self> {
        let precision = Precision { is_lossy, is_inexact };
        let kind = if is_extra { LimitKind::Extra } else { LimitKind::Total };
        let limit =
            Limit::parse(text).map_err(|it| PyValueError::new_err(format!("{kind}: {it}")))?;
        Ok(BudgetState {
            limit,
            kind,
            precision,
            budget: Some(Budget::new(limit, kind, precision)),
            outlet: Arc::new(Outlet::new(host, disk)?),
            mover: None,
            terms: None,
            tally: Tally::default(),
            last: None,
        })
    }

    /// Whether the limit depends on what the device has free.
    #[getter]
    fn is_auto(&self) -> bool {
        self.limit == Limit::Auto
    }

    /// Whether there is no limit but the lowest peak.
    #[getter]
    fn is_min(&self) -> bool {
        self.limit == Limit::Min
    }

    /// Whether tensors from before the block count.
    #[getter]
    pub fn is_total(&self) -> bool {
        self.kind == LimitKind::Total
    }

    /// Whether a step would begin by offloading, on a GPU with so many bytes `in_use`.
    fn has_to_make_way(&self, in_use: u64) -> bool {
        let is_above = match self.limit {
            Limit::Bytes(limit) => in_use > limit,
            Limit::Min => self.outlet.is_elective(true),
            Limit::Auto => false,
        };
        is_above && self.is_total() && self.outlet.tier(Some(0)).is_some()
    }

    /// From now on, host memory serves what CUDA refuses between steps.
    fn stand_by(&self) {
        self.outlet.stand_by();
    }

    /// What to tell the user, the first time that host memory is used unasked.
    fn take_notice(&self) -> Option<&'static str> {
        self.outlet.take_notice()
    }

    /// A few lines on all the steps so far.
    fn summary(&self, title: &str) -> String {
        self.tally.render(title)
    }

    /// Has the summary end with the gist of an out-of-memory error.
    fn note_failure(&mut self, message: &str) {
        self.tally.note_failure(message);
    }

    /// Starts afresh if a session still has the budget, after an internal error or on another thread.
    fn recover(&mut self) {
        self.budget.get_or_insert_with(|| Budget::new(self.limit, self.kind, self.precision));
    }
}

impl BudgetState {
    pub fn lend(&mut self) -> PyResult<Budget> {
        self.budget.take().ok_or_else(|| {
            PyRuntimeError::new_err(
                "this Budget is open on another thread\nhelp: give each thread its own Budget",
            )
        })
    }

    /// For an estimate of a step that begins with `now` bytes in use.
    pub fn terms_from(&self, now: Bytes) -> BudgetTerms {
        let (offset, host) = match self.kind {
            LimitKind::Total => (Bytes::ZERO, self.outlet.host.unwrap_or(Bytes::MAX)),
            LimitKind::Extra => (now, Bytes::ZERO),
        };
        let size = if let Limit::Bytes(bytes) = self.limit { Some(Bytes(bytes)) } else { None };
        // `"min"` offloads only to a tier that is named.
        let is_unnamed = self.limit == Limit::Min && self.outlet.host.is_none();
        BudgetTerms {
            limit: size.map(|it| it + offset),
            host: if is_unnamed { Bytes::ZERO } else { host },
            is_inexact: self.precision.is_inexact,
        }
    }

    pub fn idle_budget(&mut self) -> Option<&mut Budget> {
        self.budget.as_mut()
    }

    pub fn give_back(&mut self, budget: Budget) {
        self.budget = Some(budget);
    }
}

/// Reads a `lowtide._torch.devices.Device`.
pub fn device_profile(device: &Bound<'_, PyAny>) -> PyResult<DeviceProfile> {
    let speeds = speeds_of(device)?;
    let share = DigestPlan::share(bindings(device.py())?.checksum_result_bytes);
    Ok(DeviceProfile {
        name: device.getattr("torch_device")?.str()?.to_string(),
        tag: DeviceTag(device.getattr("tag")?.extract()?),
        counting: match device.getattr("counting")?.extract::<String>()?.as_str() {
            "exact" => Counting::Exact,
            "sampled" => Counting::Sampled,
            _ => Counting::OpOutputs,
        },
        speeds,
        checksum_share: speeds.map(|_| share),
        jitter: Bytes(device.getattr("jitter")?.extract()?),
        workspace: Bytes(device.call_method0("workspace")?.extract()?),
        margin: device.call_method0("margin")?.extract()?,
        survives_refusals: device.getattr("survives_refusals")?.extract()?,
        smallest_freed: Bytes(device.getattr("smallest_drop")?.extract()?),
    })
}

/// One point of `Budget.tradeoff()`.
#[pyclass(frozen, get_all, module = "lowtide._native")]
pub struct Choice {
    /// The limit to ask for, total or extra as the budget's is.
    limit_bytes: u64,
    /// The peak that it should give.
    peak_bytes: u64,
    /// What is in host memory besides.
    host_bytes: u64,
    /// What is on disk besides.
    disk_bytes: u64,
    /// The extra time, as a share of the plain step's: 0.1 is 10% slower.
    slowdown: f64,
}

#[pymethods]
impl Choice {
    fn __repr__(&self) -> String {
        let Choice { limit_bytes, peak_bytes, slowdown, .. } = self;
        format!(
            "Choice(limit_bytes={limit_bytes}, peak_bytes={peak_bytes}, slowdown={slowdown:.3})"
        )
    }
}

/// What happened in one `with budget:` block. Sizes are bytes, total or extra as the limit is.
#[pyclass(frozen, module = "lowtide")]
pub struct StepReport(pub Report, pub Arc<SharedSession>);

#[pymethods]
impl StepReport {
    /// The most in use at once, kernels' workspace included.
    #[getter]
    fn peak_bytes(&self) -> u64 {
        self.0.summary.peak.0
    }

    /// The limit; for `"min"`, the peak that was reached.
    #[getter]
    fn limit_bytes(&self) -> u64 {
        self.0.summary.limit.unwrap_or(self.0.summary.peak).0
    }

    /// The peak that the step would have had without lowtide.
    #[getter]
    fn plain_peak_bytes(&self) -> u64 {
        self.0.summary.plain_peak.0
    }

    /// How many ops ran again.
    #[getter]
    fn recomputed_ops(&self) -> u64 {
        self.0.summary.recomputed_ops
    }

    /// The size of the saved tensors that `lossy="fp8"` quantized. If 0, the gradients are exact.
    #[getter]
    fn rounded_bytes(&self) -> u64 {
        self.0.summary.quantized.iter().flatten().map(|it| it.bytes.0).sum()
    }

    /// The size of the results, such as logits, whose further ops ran in tiles of rows.
    #[getter]
    fn tiled_bytes(&self) -> u64 {
        self.0.summary.tiled.iter().map(|it| it.bytes.0).sum()
    }

    /// The most that was offloaded to host memory.
    #[getter]
    fn host_bytes(&self) -> u64 {
        self.0.summary.offloading.held.host.0
    }

    /// The most that was offloaded to disk.
    #[getter]
    fn disk_bytes(&self) -> u64 {
        self.0.summary.offloading.held.disk.0
    }

    /// How long kernels are predicted to wait for transfers.
    #[getter]
    fn wait_seconds(&self) -> f64 {
        self.0.summary.offloading.wait_seconds
    }

    /// The expected extra time, as a share of the plain step's: 0.1 is 10% slower.
    #[getter]
    fn slowdown(&self) -> f64 {
        self.0.summary.slowdown
    }

    /// The numbers that cost nothing to read, by their names, for a logger.
    fn as_dict<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyDict>> {
        let figures = PyDict::new(this.py());
        for name in [
            "limit_bytes",
            "peak_bytes",
            "plain_peak_bytes",
            "recomputed_ops",
            "tiled_bytes",
            "host_bytes",
            "disk_bytes",
            "wait_seconds",
            "rounded_bytes",
            "slowdown",
        ] {
            figures.set_item(name, this.getattr(name)?)?;
        }
        Ok(figures)
    }

    /// The least limit that could work. The first use takes a search.
    #[getter]
    fn floor_bytes(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(py.detach(|| self.0.floor()).map_err(planner_error)?.bytes.0)
    }

    /// The points of the curve, and its table.
    fn _tradeoff(&self, py: Python<'_>) -> PyResult<(Vec<Choice>, String)> {
        let choices = py.detach(|| self.0.tradeoff()).map_err(planner_error)?;
        let table = lowtide_text::tradeoff_table(&choices, self.0.summary.kind);
        let point = |it: lowtide_text::Choice| Choice {
            limit_bytes: it.limit.0,
            peak_bytes: it.peak.0,
            host_bytes: it.offloaded.host.0,
            disk_bytes: it.offloaded.disk.0,
            slowdown: it.slowdown,
        };
        Ok((choices.into_iter().map(point).collect(), table))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let StepReport(Report { summary, peak, .. }, session) = self;
        let census = census(py, &summary.device, None)?;
        // A session that has had an internal error can name nothing.
        let holders = session.with(py, |it| Ok(peak.holders(it.tape(), &census, summary.kind)));
        let floor = py.detach(|| self.0.floor()).map_err(planner_error)?;
        Ok(summary.render(floor, &holders.unwrap_or_default()))
    }
}
