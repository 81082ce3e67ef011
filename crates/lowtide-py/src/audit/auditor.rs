//! The audit's dispatch mode: reads each op for the [`Audit`], and does what that asks.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lowtide_audit::kernel::{self, Context, Copies};
use lowtide_audit::recompute::Watch;
use lowtide_audit::{Audit, Caller, NodeSites, Place, Site};
use lowtide_codec::fp8::Threads;
use lowtide_ops::AuditRule;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;

use super::batches::in_groups;
use super::bench::{TorchBench, defined_outputs};
use super::derivatives::{self, Unhooked};
use super::finding::Finding;
use super::parsed::{Op, Parsed};
use super::scratch::Scratch;
use super::tools::{attempt, hidden, reading, use_tool};
use crate::dispatch::Invocation;
use crate::operators::Operators;
use crate::sites::Sites;
use crate::torch::bindings;

/// The audit blocks open in this process.
static OPEN_BLOCKS: AtomicUsize = AtomicUsize::new(0);

/// What the threads of an audited step share.
pub struct Shared {
    pub audit: Audit,
    /// Use it only where modes cannot see.
    pub watch: Watch,
    pub nodes: NodeSites,
    /// The last op, if its derivative is suspect.
    pub unhooked: Option<Unhooked>,
    /// The last autograd node in which a kernel was wrong.
    pub faulty_node: Option<u64>,
    sites: Sites,
    /// By line and module, and then by op.
    places: FxHashMap<(u32, u32), Vec<Site>>,
    operators: Operators,
    rules: FxHashMap<u32, Arc<AuditRule>>,
    scratch: Scratch,
}

/// See the module's description.
#[pyclass(frozen, subclass, module = "lowtide._native.audit")]
pub struct Auditor(Mutex<Shared>);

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
        Auditor(Mutex::new(Shared {
            audit: Audit::new(repair, every, only, ignore),
            watch: Watch::default(),
            nodes: NodeSites::default(),
            unhooked: None,
            faulty_node: None,
            sites: Sites::default(),
            places: FxHashMap::default(),
            operators: Operators::default(),
            rules: FxHashMap::default(),
            scratch: Scratch::default(),
        }))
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
        state.nodes.interrupt(bindings(py)?.newest_node(py)?);
        OPEN_BLOCKS.fetch_add(1, Relaxed);
        Ok(state.audit.open())
    }

    /// The block closes. Returns what there is to print.
    fn close(&self, py: Python<'_>) -> PyResult<Option<String>> {
        OPEN_BLOCKS.fetch_sub(1, Relaxed);
        let _unhooked = self.state(py).unhooked.take();
        let mut state = self.state(py);
        state.nodes.interrupt(bindings(py)?.newest_node(py)?);
        state.scratch = Scratch::default();
        Ok(state.audit.close())
    }

    /// The optimizer with this `id` has finished an update.
    fn updated(&self, py: Python<'_>, optimizer: usize) {
        self.state(py).audit.updated(optimizer);
    }

    /// Whether checkpoints and custom Functions are to be followed now.
    #[getter]
    fn is_on_duty(&self, py: Python<'_>) -> bool {
        self.state(py).audit.is_on_duty()
    }

    /// Whether checkpoints are to be compared with their replays.
    #[getter]
    fn follows_regions(&self, py: Python<'_>) -> bool {
        self.state(py).audit.follows_checkpoints()
    }

    /// A custom Function's forward begins. `probe` can call it, unless it needs no check.
    fn enter_function(&self, name: &str, probe: &Bound<'_, PyAny>) -> PyResult<()> {
        guarded(|| super::functions::enter(self, name, probe))
    }

    /// A graph from `torch.compile` begins.
    fn enter_compiled(&self, py: Python<'_>) -> PyResult<()> {
        guarded(|| super::functions::enter_compiled(self, py))
    }

    /// A compiled region is about to run. `graph` can run it again, unless it is `None`.
    fn check_compiled(&self, graph: &Bound<'_, PyAny>) -> PyResult<()> {
        guarded(|| super::compiled::check(self, graph))
    }

    fn findings(&self, py: Python<'_>) -> Vec<Finding> {
        self.state(py).audit.findings().map(|(it, script)| Finding::new(it, script)).collect()
    }

    fn checked(&self, py: Python<'_>) -> u64 {
        self.state(py).audit.ledger().checked()
    }

    fn unchecked(&self, py: Python<'_>) -> BTreeMap<String, u64> {
        self.state(py).audit.ledger().unchecked().map(|(op, calls)| (op.into(), calls)).collect()
    }

    fn summary(&self, py: Python<'_>) -> String {
        self.state(py).audit.ledger().summary(0)
    }

    fn to_json(&self, py: Python<'_>) -> String {
        self.state(py).audit.ledger().to_json()
    }
}

impl Shared {
    fn op(&mut self, func: &Bound<'_, PyAny>) -> PyResult<Op> {
        let operator = self.operators.get(func)?;
        let rule = self.rules.entry(operator.index).or_insert_with(|| {
            Arc::new(AuditRule::of(&operator.name, &operator.argument_names, &operator.rule))
        });
        Ok(Op { rule: rule.clone(), operator })
    }

    /// The place of the running op, and whether compiled code called it.
    pub fn here(&mut self, py: Python<'_>, op: &str) -> PyResult<(Site, bool)> {
        let (site, is_compiled) = self.sites.here(py, 0)?;
        let known = self.places.entry((site.line, site.module)).or_default();
        if let Some(place) = known.iter().find(|place| place.op == op) {
            return Ok((place.clone(), is_compiled));
        }
        let (location, module) = (self.sites.line(site), self.sites.module_name(site.module));
        let place = Arc::new(Place { op: op.into(), location, module });
        known.push(place.clone());
        Ok((place, is_compiled))
    }

    /// Credits the newest autograd node to the Function `name`, and returns where that is called.
    pub fn claim_node(&mut self, py: Python<'_>, name: &str) -> PyResult<Site> {
        let (site, _) = self.here(py, name)?;
        self.nodes.claim(bindings(py)?.newest_node(py)?, &site);
        Ok(site)
    }
}

impl Auditor {
    /// Never run an op that a mode could see while holding this.
    pub fn state(&self, py: Python<'_>) -> MutexGuard<'_, Shared> {
        self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    fn dispatch<'py>(
        &self,
        invocation: &Invocation<'_, 'py>,
        caller: Caller,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, torch) = (invocation.func.py(), bindings(invocation.func.py())?);
        let unhooked = self.state(py).unhooked.take();
        if let Some(unhooked) = unhooked {
            attempt(py, unhooked.hook(py, self))?;
        }
        let mut state = self.state(py);
        let op = state.op(invocation.func)?;
        let run =
            || torch.with_lazy_bits(py, || op.operator.call(invocation.args, invocation.kwargs));
        if !state.audit.wants(&op.rule.op) {
            drop(state);
            return run();
        }
        let (site, is_compiled) = state.here(py, &op.rule.op)?;
        if caller == Caller::Step {
            state.nodes.claim(torch.newest_node(py)?, &site);
        }
        let in_checkpoint = state.watch.is_recording();
        let duty = state.audit.duty(&op.rule, caller, is_in_backward(py)?, in_checkpoint);
        drop(state);
        let Some(duty) = duty else { return run() };
        if op.rule.is_batch
            && let Some(result) = in_groups(invocation, |it| self.dispatch(it, caller))?
        {
            return Ok(result);
        }

        let parsed = reading(py, || Parsed::new(&op, invocation))?;
        let Parsed { call, operands, .. } = &parsed;
        let watch = |work: &mut dyn FnMut(&mut Watch) -> PyResult<()>| match duty.is_watched {
            true => attempt(py, reading(py, || work(&mut self.state(py).watch))).map(drop),
            false => Ok(()),
        };
        // Autograd detaches what it saves, differently in the two runs of a checkpoint.
        if op.rule.detaches() {
            return watch(&mut |watch| watch.detached(operands)).and_then(|()| run());
        }
        let (mut seen, mut blank) = (None, None);
        watch(&mut |watch| {
            seen = watch.before(call, operands)?;
            blank = watch.blank_operand(call, operands)?;
            Ok(())
        })?;
        let result = match call.obstacle(is_compiled, parsed.has_opaque) {
            _ if !duty.is_checked => run(),
            Some(why) => run().inspect(|_| self.state(py).audit.skip(&op.rule.op, why)),
            None => self.run_checked(py, &parsed, &site, blank, caller, run),
        };
        watch(&mut |watch| {
            let outputs = result.as_ref().map_or(Ok(None), |it| parsed.outputs(it, operands))?;
            watch.after(call, operands, &site, seen.take(), &outputs.unwrap_or_default())
        })?;
        result
    }

    fn run_checked<'py>(
        &self,
        py: Python<'py>,
        parsed: &Parsed<'py>,
        site: &Site,
        blank: Option<(usize, Site)>,
        caller: Caller,
        run: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Parsed { call, operands, .. } = parsed;
        if use_tool(py, |it| &it.is_tiling, ())?.is_truthy()? {
            self.state(py).audit.skip_tiles();
        }
        let has_room = || use_tool(py, |it| &it.has_room_on_device, ())?.is_truthy();
        let brief = self.state(py).audit.brief(call, operands, blank, has_room)?;
        let mut scratch = std::mem::take(&mut self.state(py).scratch);
        let copies = Copies::take(call, operands, &brief, |it| hidden(py, || scratch.copy(py, it)));
        let copies = attempt(py, copies)?;
        let mut result = run()?;
        let check = |copies| {
            let Some(actual) = defined_outputs(parsed, &result, operands)? else { return Ok(None) };
            let block_bytes = actual.iter().flatten().map(|it| it.spec.span_bytes()).collect();
            let (result, context) = (&mut result, &|| self.context(py, site));
            let bench = &mut TorchBench { parsed, result, context, block_bytes };
            let outcome = kernel::check(bench, call, operands, &brief, &copies, actual)?;
            match &outcome {
                Some(it) if it.is_fault() => self.state(py).faulty_node = running_node(py)?,
                Some(_) if caller == Caller::Step => {
                    attempt(py, derivatives::screen(self, bench, &copies, site))?;
                }
                _ => {}
            }
            Ok(outcome)
        };
        let outcome = attempt(py, copies.map_or(Ok(None), check))?.flatten();
        let mut state = self.state(py);
        state.scratch = scratch;
        state.audit.conclude(site, outcome).map_err(PyRuntimeError::new_err)?;
        Ok(result)
    }

    /// An op of backward is placed at the forward op that it serves.
    fn context(&self, py: Python<'_>, site: &Site) -> PyResult<Context> {
        let (torch, mut place) = (bindings(py)?, site.clone());
        if let Some(number) = running_node(py)?
            && !self.state(py).watch.is_replaying()
        {
            place = self.state(py).nodes.site_of(number).unwrap_or(site).clone();
        }
        Ok(Context {
            place: Place { op: site.op.clone(), ..Place::clone(&place) },
            in_backward: is_in_backward(py)?,
            in_optimizer: use_tool(py, |it| &it.is_updating, ())?.is_truthy()?,
            is_grad_enabled: torch.is_grad_enabled(py)?,
        })
    }
}

/// The number of the autograd node that this thread is running.
fn running_node(py: Python<'_>) -> PyResult<Option<u64>> {
    let node = bindings(py)?.current_node.bind(py).call0()?;
    let number = || node.call_method0(intern!(py, "_sequence_nr"))?.extract();
    (!node.is_none()).then(number).transpose()
}

pub fn is_in_backward(py: Python<'_>) -> PyResult<bool> {
    Ok(bindings(py)?.graph_task(py)? != -1)
}
