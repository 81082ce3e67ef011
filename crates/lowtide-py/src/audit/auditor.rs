//! The audit's dispatch mode: decides what each op is owed, and keeps the account.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lowtide_audit::kernel::Reproduction;
use lowtide_audit::{Duty, Ledger, Names, Phase, Place, Schedule, Site, Unchecked};
use lowtide_codec::fp8::Threads;
use lowtide_ops::{AuditRule, Role};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::{FxHashMap, FxHashSet};

use super::batches::in_groups;
use super::bench::device_of;
use super::check::{Brief, Check, Copies, Outcome, signature};
use super::finding::Finding;
use super::parsed::{Op, Parsed};
use super::places::Places;
use super::scratch::Scratch;
use super::tools::{attempt, reading, use_tool};
use super::watch::Watch;
use crate::dispatch::Invocation;
use crate::operators::Operators;
use crate::torch::bindings;

/// A step with more distinct calls than this starts again on its costlier checks.
const SIGNATURES_KEPT: usize = 1 << 16;

/// The audit blocks open in this process.
static OPEN_BLOCKS: AtomicUsize = AtomicUsize::new(0);

pub struct State {
    pub ledger: Ledger,
    pub places: Places,
    pub watch: Watch,
    schedule: Schedule,
    operators: Operators,
    rules: FxHashMap<u32, Arc<AuditRule>>,
    /// By the index of their findings.
    reproductions: FxHashMap<usize, Arc<Reproduction>>,
    /// The calls that have had the costlier checks in this step.
    signatures: FxHashSet<u64>,
    scratch: Scratch,
    was_in_backward: bool,
    /// The process that opened the block. Data-loader workers inherit the mode, and are left alone.
    process: u32,
}

/// See the module's description.
#[pyclass(frozen, subclass, module = "lowtide._native.audit")]
pub struct Auditor {
    state: Mutex<State>,
    repairs: bool,
    only: Option<Names>,
    ignored: Names,
}

/// Who called an op.
#[derive(Clone, Copy, PartialEq)]
enum Caller {
    Step,
    /// A budget, to recompute a value.
    Tape,
}

/// Runs `work`, and turns a panic into an ordinary exception.
pub fn guarded<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let cause = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("panic");
        Err(PyRuntimeError::new_err(format!(
            "internal error in lowtide.audit: {cause}\nhelp: please report this; zero the gradients \
             and run the step again, with the op in ignore= or without the audit"
        )))
    })
}

/// Runs an op that a budget is recomputing, under the audit if one is open.
pub fn replay<'py>(
    invocation: Invocation<'_, 'py>,
    run: impl Fn() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = invocation.func.py();
    if OPEN_BLOCKS.load(Relaxed) == 0 {
        return run();
    }
    match use_tool(py, |it| &it.active, ())?.cast::<Auditor>() {
        Ok(auditor) => auditor.get().dispatch(&invocation, Caller::Tape),
        Err(_) => run(),
    }
}

#[pymethods]
impl Auditor {
    #[new]
    fn new(repair: bool, every: u64, only: Option<Vec<String>>, ignore: Vec<String>) -> Auditor {
        let state = State {
            ledger: Ledger::default(),
            places: Places::default(),
            watch: Watch::default(),
            schedule: Schedule::new(every),
            operators: Operators::default(),
            rules: FxHashMap::default(),
            reproductions: FxHashMap::default(),
            signatures: FxHashSet::default(),
            scratch: Scratch::default(),
            was_in_backward: false,
            process: 0,
        };
        let (only, ignored) = (only.map(Names::new), Names::new(ignore));
        Auditor { state: Mutex::new(state), repairs: repair, only, ignored }
    }

    #[pyo3(signature = (func, types, args, kwargs=None))]
    fn __torch_dispatch__<'py>(
        &self,
        func: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(answer) = bindings(func.py())?.defer_to_subclass(func, types, args, kwargs)? {
            return Ok(answer);
        }
        guarded(|| self.dispatch(&Invocation { func, args, kwargs }, Caller::Step))
    }

    /// A block opens. Returns whether its ops have to be seen at all.
    fn open(&self, py: Python<'_>, threads: usize) -> PyResult<bool> {
        lowtide_audit::set_threads(Threads { count: threads, team: lowtide_hooks::openmp_team() });
        let mut state = self.state(py);
        state.places.interrupt(py)?;
        state.schedule.enter();
        state.signatures.clear();
        state.process = std::process::id();
        OPEN_BLOCKS.fetch_add(1, Relaxed);
        Ok(state.schedule.duty() == Duty::Full || (self.repairs && state.ledger.has_culprits()))
    }

    /// The block closes. Returns what there is to print.
    fn close(&self, py: Python<'_>) -> PyResult<Option<String>> {
        OPEN_BLOCKS.fetch_sub(1, Relaxed);
        let mut state = self.state(py);
        state.places.interrupt(py)?;
        state.scratch = Scratch::default();
        Ok(state.ledger.news())
    }

    /// The optimizer with this `id` has finished an update.
    fn updated(&self, py: Python<'_>, optimizer: usize) {
        self.state(py).schedule.updated(optimizer);
    }

    /// Whether checkpoints and custom Functions are to be followed now.
    #[getter]
    pub fn is_on_duty(&self, py: Python<'_>) -> bool {
        let state = self.state(py);
        state.schedule.duty() == Duty::Full && state.process == std::process::id()
    }

    /// Whether checkpoints are to be compared with their replays.
    #[getter]
    fn follows_regions(&self, py: Python<'_>) -> bool {
        self.only.is_none() && self.is_on_duty(py)
    }

    /// A custom Function's forward begins. `probe` can call it, unless it needs no check.
    fn enter_function(&self, name: &str, probe: &Bound<'_, PyAny>) -> PyResult<()> {
        guarded(|| super::functions::enter(self, name, probe))
    }

    /// A graph from `torch.compile` begins.
    fn enter_compiled(&self, py: Python<'_>) -> PyResult<()> {
        guarded(|| super::functions::enter_compiled(self, py))
    }

    fn findings(&self, py: Python<'_>) -> Vec<Finding> {
        let state = self.state(py);
        let findings = state.ledger.findings().iter().enumerate();
        findings
            .map(|(at, it)| Finding::new(it.clone(), state.reproductions.get(&at).cloned()))
            .collect()
    }

    fn checked(&self, py: Python<'_>) -> u64 {
        self.state(py).ledger.checked()
    }

    fn unchecked(&self, py: Python<'_>) -> BTreeMap<String, u64> {
        self.state(py).ledger.unchecked().map(|(op, calls)| (op.into(), calls)).collect()
    }

    fn summary(&self, py: Python<'_>) -> String {
        self.state(py).ledger.summary(0)
    }

    fn to_json(&self, py: Python<'_>) -> String {
        self.state(py).ledger.to_json()
    }
}

impl State {
    fn op(&mut self, func: &Bound<'_, PyAny>) -> PyResult<Op> {
        let operator = self.operators.get(func)?;
        let rule = self.rules.entry(operator.index).or_insert_with(|| {
            Arc::new(AuditRule::of(&operator.name, &operator.argument_names, &operator.rule))
        });
        Ok(Op { rule: rule.clone(), operator })
    }

    /// Whether this is the step's first call with this signature.
    pub fn is_first(&mut self, signature: u64) -> bool {
        if self.signatures.len() >= SIGNATURES_KEPT {
            self.signatures.clear();
        }
        self.signatures.insert(signature)
    }
}

impl Auditor {
    /// Never run an op that a mode could see while holding this.
    pub fn state(&self, py: Python<'_>) -> MutexGuard<'_, State> {
        self.state.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the user's `only` and `ignore` leave this op or Function to be checked.
    pub fn covers(&self, name: &str) -> bool {
        !self.ignored.contains(name) && self.only.as_ref().is_none_or(|only| only.contains(name))
    }

    fn dispatch<'py>(
        &self,
        call: &Invocation<'_, 'py>,
        caller: Caller,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, torch) = (call.func.py(), bindings(call.func.py())?);
        let mut state = self.state(py);
        let op = state.op(call.func)?;
        let run = || torch.with_lazy_bits(py, || op.operator.call(call.args, call.kwargs));
        let is_on_duty = state.schedule.duty() == Duty::Full;
        let is_owed = is_on_duty || (self.repairs && state.ledger.is_culprit(&op.rule.op));
        if !is_owed || state.process != std::process::id() {
            drop(state);
            return run();
        }
        let is_in_backward = torch.graph_task.call0(py)?.extract::<i64>(py)? != -1;
        if std::mem::replace(&mut state.was_in_backward, is_in_backward) && !is_in_backward {
            state.signatures.clear();
        }
        let (site, is_compiled) = state.places.here(py, &op.rule.op)?;
        if caller == Caller::Step {
            state.places.claim_node(py, &site)?;
        }
        let is_watched = is_on_duty && caller == Caller::Step && self.only.is_none();
        let is_recorded = is_watched && state.watch.is_recording();
        drop(state);
        let is_checked = op.rule.role != Role::Bookkeeping && self.covers(&op.rule.op);
        if !is_checked && !is_recorded && (op.rule.role == Role::Bookkeeping || !is_watched) {
            return run();
        }
        if op.rule.is_batch
            && let Some(result) = in_groups(call, |it| self.dispatch(it, caller))?
        {
            return Ok(result);
        }

        let parsed = reading(py, || Parsed::new(&op, call))?;
        let watch = |work: &mut dyn FnMut(&mut Watch) -> PyResult<()>| match is_watched {
            true => attempt(py, reading(py, || work(&mut self.state(py).watch))).map(drop),
            false => Ok(()),
        };
        // Autograd detaches what it saves, differently in the two runs of a checkpoint.
        if op.rule.detaches() {
            return watch(&mut |watch| watch.detached(&parsed)).and_then(|()| run());
        }
        let (mut operands, mut blank) = (None, None);
        watch(&mut |watch| {
            operands = watch.before(&parsed)?;
            blank =
                if op.rule.role == Role::Computes { watch.blank_operand(&parsed)? } else { None };
            Ok(())
        })?;
        let skip = |why| run().inspect(|_| self.state(py).ledger.tally(&op.rule.op, Some(why)));
        let result = match op.rule.role {
            _ if !is_checked || op.rule.role == Role::Blank => run(),
            _ if is_compiled => skip(Unchecked::Compiled),
            _ if parsed.call.draws() => skip(Unchecked::Random),
            Role::Computes if !parsed.has_opaque => {
                self.run_checked(py, &parsed, &site, blank, run)
            }
            _ => skip(Unchecked::NoReference),
        };
        watch(&mut |watch| watch.after(&parsed, &site, operands.take(), result.as_ref().ok()))?;
        result
    }

    fn run_checked<'py>(
        &self,
        py: Python<'py>,
        parsed: &Parsed<'py>,
        site: &Site,
        blank: Option<(usize, Site)>,
        run: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let op = &parsed.call.rule.op;
        let mut state = self.state(py);
        let (is_culprit, is_first) =
            (state.ledger.is_culprit(op), state.is_first(signature(parsed)));
        let mut scratch = std::mem::take(&mut state.scratch);
        drop(state);
        let has_room = || use_tool(py, |it| &it.has_room_on_device, ())?.is_truthy();
        let runs_dirty =
            is_first && !is_culprit && (device_of(&parsed.operands).is_none() || has_room()?);
        let brief = Brief { repairs: self.repairs, is_culprit, is_first, runs_dirty, blank };
        let copies = attempt(py, Copies::take(py, parsed, &brief, &mut scratch))?;
        let mut result = run()?;
        let mut judge = |copies| match Check::new(parsed, &brief, copies, &result)? {
            Some(check) => check.judge(&mut result, || self.place(py, site)).map(Some),
            None => Ok(None),
        };
        let outcome = attempt(py, copies.map_or(Ok(None), &mut judge))?.flatten();
        self.state(py).scratch = scratch;
        let skipped = match outcome {
            None if brief.is_culprit && self.repairs => return Err(unrepairable(site)),
            None => Some(Unchecked::NoReference),
            Some(Outcome::Skipped(why)) => Some(why),
            Some(Outcome::Passed) => None,
            Some(Outcome::Repeated) => {
                self.state(py).ledger.repeat(op);
                None
            }
            Some(Outcome::Found(mut finding, reproduction)) => {
                finding.phase = phase(py, parsed, site)?;
                let mut state = self.state(py);
                let index = state.ledger.add(*finding);
                state.reproductions.extend(reproduction.map(|it| (index, Arc::new(it))));
                None
            }
        };
        self.state(py).ledger.tally(op, skipped);
        Ok(result)
    }

    /// Where to tell the user that the running op is.
    fn place(&self, py: Python<'_>, site: &Site) -> PyResult<Place> {
        let mut state = self.state(py);
        let forward =
            if state.watch.is_replaying() { None } else { state.places.of_running_node(py)? };
        Ok(Place { op: site.op.clone(), ..Place::clone(forward.as_ref().unwrap_or(site)) })
    }
}

fn unrepairable(site: &Site) -> PyErr {
    PyRuntimeError::new_err(format!(
        "{} is known to be faulty, and its call at {} has no reference to repair it with\nhelp: \
         the host may be out of memory for the float64 copies; use a smaller batch",
        site.op, site.location
    ))
}

fn phase(py: Python<'_>, parsed: &Parsed<'_>, site: &Site) -> PyResult<Phase> {
    let torch = bindings(py)?;
    if torch.graph_task.call0(py)?.extract::<i64>(py)? != -1 {
        return Ok(Phase::Backward);
    }
    let (mut is_tracked, mut writes_weight) = (false, false);
    for (index, operand) in parsed.operands.iter().enumerate() {
        is_tracked |= operand.needs_grad()? && torch.is_grad_enabled.call0(py)?.is_truthy(py)?;
        writes_weight |= operand.is_parameter()? && parsed.call.written.contains(&index);
    }
    // The first test finds updates written by hand. The second leaves out an optimizer's closure.
    let is_update = (writes_weight && site.module.is_none())
        || (!is_tracked && use_tool(py, |it| &it.is_updating, ())?.is_truthy()?);
    Ok(if is_update { Phase::Optimizer } else { Phase::Forward })
}
