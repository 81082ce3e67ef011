//! The object through which Python drives one thread's session. It is also the dispatch mode.

use std::sync::{Arc, Mutex, PoisonError};

use lowtide_budget::blocks::{self, Ending};
use lowtide_budget::failures::Shortage;
use lowtide_budget::offloading::{self, UpdateSizes};
use lowtide_budget::{DeviceTag, Progress, Request, Session, backward, failures, forward, scopes};
use lowtide_ops::OpClass;
use lowtide_text::{Counting, Note};
use lowtide_units::{Bytes, Digest};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::autograd::{AutogradGraph, read_graph};
use crate::backend::Torch;
use crate::budget::{BudgetState, StepReport, device_profile};
use crate::bypass::Standby;
use crate::custom::function::FunctionCall;
use crate::custom::watch;
use crate::dispatch::Invocation;
use crate::failures::{Refused, explained, message};
use crate::guard::within;
use crate::handle::Handle;
use crate::meters::{gauge_of, watched_by};
use crate::offload::{self, GradientHooks, TorchMover};
use crate::originals;
use crate::refusals::allocator_of;
use crate::shared::SharedSession;
use crate::tensors::key_of;
use crate::tiles::{self, Hooks, Outcome};
use crate::torch::bindings;
use crate::updates::UpdateHooks;

/// A block whose device was guessed, until the first op that needs gradients settles it.
struct Guess {
    tag: DeviceTag,
    /// Called with the right device, to open the block again there.
    relocate: Py<PyAny>,
}

/// See the module's description.
#[pyclass(frozen, subclass, module = "lowtide._native")]
pub struct Recorder {
    pub session: Arc<SharedSession>,
    pub standby: Standby,
    guess: Mutex<Option<Guess>>,
    /// Is given an op's exception, and may return another to raise in its place.
    on_error: Py<PyAny>,
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(on_error: Py<PyAny>) -> Recorder {
        let (standby, guess) = Default::default();
        Recorder { session: Arc::new(SharedSession::new()), standby, guess, on_error }
    }

    #[pyo3(signature = (func, types, args, kwargs=None))]
    fn __torch_dispatch__<'py>(
        this: &Bound<'py, Self>,
        func: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (torch, recorder) = (bindings(func.py())?, this.get());
        let call = Invocation { func, args, kwargs };
        if tiles::has_deferred(torch, types) {
            let outcome = tiles::meet_deferred(Some(recorder), &call);
            originals::forget_last_op();
            return match outcome.map_err(|error| recorder.deferred_op_failed(func, error))? {
                Outcome::Done(result) => Ok(result),
                Outcome::Plain(args) if types.len()? == 1 => {
                    recorder.record(&Invocation { args: &args, ..call }, false)
                }
                // Another subclass may come first.
                Outcome::Plain(args) => within(this.clone().into_any(), || func.call(args, kwargs)),
            };
        }
        if let Some(answer) = torch.defer_to_subclass(func, types, args, kwargs)? {
            originals::forget_last_op();
            return Ok(answer);
        }
        recorder.record(&call, true)
    }

    /// Runs the forward of a custom Function. Returns what it returns, and what it saves.
    fn call_function<'py>(
        &self,
        forward: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if self.session.tiles.is_active() && !self.session.is_reentered() {
            let name: String = forward.getattr(intern!(forward.py(), "name"))?.extract()?;
            tiles::before_function(&self.session, &name, args)?;
        }
        FunctionCall { recorder: self, forward, args }.run()
    }

    /// The saved-tensor hook for saving.
    fn pack(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Handle> {
        Handle::pack(&self.session, tensor)
    }

    /// The saved-tensor hook for loading.
    fn unpack<'py>(&self, handle: &Bound<'py, Handle>) -> PyResult<Bound<'py, PyAny>> {
        handle.get().unpack(handle.py())
    }

    #[getter]
    fn is_broken(&self) -> bool {
        self.session.is_broken()
    }

    /// How many values, ops and handles are on record.
    fn record_count(&self, py: Python<'_>) -> PyResult<usize> {
        self.session.with(py, |session| Ok(session.tape().record_count()))
    }

    fn set_force_replay(&self, py: Python<'_>, force: bool) -> PyResult<()> {
        self.tell(py, |session| session.set_force_replay(force))
    }

    /// Opens a block on `device`, or moves the open one there. `relocate` is given if the device
    /// is a guess. Returns the most bytes that may be in use, if there is a limit.
    #[pyo3(signature = (state, device, meter, free, relocate=None))]
    fn enter(
        &self,
        state: &Bound<'_, BudgetState>,
        device: &Bound<'_, PyAny>,
        meter: Bound<'_, PyAny>,
        free: u64,
        relocate: Option<Py<PyAny>>,
    ) -> PyResult<Option<u64>> {
        let (profile, watched) = (device_profile(device)?, watched_by(&meter));
        let gauge = gauge_of(meter);
        let (tag, allocator) = (profile.tag, allocator_of(device, &self.session)?);
        let outlet = state.borrow().outlet.clone();
        let known = state.borrow_mut().mover.take();
        let mover = match known.filter(|it| it.serves(device)) {
            None => TorchMover::new(&outlet, device)?.map(Box::new),
            known => known,
        };
        let ceiling = self.session.with(state.py(), |session| {
            forget_update_hooks(session);
            (session.backend().mover, session.backend().outlet) = (mover, Arc::downgrade(&outlet));
            let is_moving = session.in_step();
            let counts_results = profile.counting == Counting::OpOutputs;
            let counts_foreign = state.borrow().is_total() && profile.is_synchronous();
            let ceiling =
                blocks::enter(session, || state.borrow_mut().lend(), profile, gauge, Bytes(free));
            if ceiling.is_err() && !is_moving {
                let closed = blocks::exit(session, Ending::Raised, false);
                closed.into_iter().for_each(|it| state.borrow_mut().give_back(it.0));
                session.backend().mover = None;
            }
            let ceiling = ceiling?;
            lowtide_budget::refusals::set_allocator(session, allocator);
            state.borrow_mut().terms = failures::terms(session);
            let backend = session.backend();
            backend.watched = watched;
            (backend.counts_results, backend.counts_foreign) = (counts_results, counts_foreign);
            Ok(ceiling.map(|ceiling| ceiling.0))
        })?;
        self.replace_guess(relocate.map(|relocate| Guess { tag, relocate }));
        Ok(ceiling)
    }

    /// Comes before `exit`, and frees the deferred tensors that are left from what may change.
    fn end_tiles(&self, py: Python<'_>, has_failed: bool) -> PyResult<()> {
        self.session.tiles.end_block(py, &self.session, has_failed)
    }

    /// Closes the block, leaves its report in `state`, and returns a warning if one is due.
    fn exit(
        &self,
        state: &Bound<'_, BudgetState>,
        raised: bool,
        refused: Option<Refused>,
        is_marked: bool,
    ) -> PyResult<Option<String>> {
        let py = state.py();
        self.replace_guess(None);
        self.standby.end();
        self.session.with(py, |session| {
            let raised = raised || failures::is_interrupted(session);
            let ending = match (&refused, raised) {
                (Some(_), _) => Ending::OutOfMemory,
                (_, true) => Ending::Raised,
                _ => Ending::Normal,
            };
            (session.backend().counts_results, session.backend().counts_foreign) = (false, false);
            let Some((budget, report, verdict)) = blocks::exit(session, ending, is_marked) else {
                return Ok(None);
            };
            let verdict = explained(py, session, verdict, refused.as_ref());
            let mut state = state.borrow_mut();
            state.give_back(budget);
            state.mover = session.backend().mover.take();
            if report.as_ref().is_some_and(|it| it.summary.offloading.held.host > Bytes::ZERO) {
                state.outlet.stand_by();
            }
            let Some(report) = report else { return verdict.map(|()| None) };
            let summary = &report.summary;
            let warning =
                (summary.overshoot() > Bytes::ZERO && !raised).then(|| summary.overshoot_warning());
            state.tally.add(summary, raised || verdict.is_err());
            crate::profile::note_step(summary, raised || verdict.is_err());
            state.last = Some(Py::new(py, StepReport(report, self.session.clone()))?);
            verdict.map(|()| warning)
        })
    }

    /// Raises the `BudgetError` for an op that was `refused` between an unmarked step's calls.
    fn interrupt(&self, py: Python<'_>, refused: Refused) -> PyResult<()> {
        self.session.with(py, |session| {
            let verdict = failures::interrupt(session);
            explained(py, session, verdict, Some(&refused))
        })
    }

    /// The message for what was `refused` after a backward of `state`'s. Of the bytes `in_use` now,
    /// so many are the optimizer's `temporaries`.
    fn explain_update(
        &self,
        state: &Bound<'_, BudgetState>,
        refused: Refused,
        in_use: u64,
        temporaries: u64,
    ) -> PyResult<Option<String>> {
        let (py, terms) = (state.py(), state.borrow().terms.clone());
        let shortage = terms.map(|it| Shortage::in_update(it, Bytes(in_use), Bytes(temporaries)));
        let explain = |it| self.tell(py, |session| message(py, session, it, Some(&refused)))?;
        shortage.map(explain).transpose()
    }

    fn may_save_in_backward(&self, py: Python<'_>) -> PyResult<bool> {
        self.tell(py, |session| backward::may_save(session))
    }

    fn is_thread_bound(&self, py: Python<'_>) -> PyResult<bool> {
        self.tell(py, |session| backward::is_thread_bound(session))
    }

    /// Runs `engine`, a backward from the nodes `roots` to `inputs` tensors, under the session's eye.
    fn run_backward<'py>(
        &self,
        engine: &Bound<'py, PyAny>,
        roots: Vec<Bound<'py, PyAny>>,
        options: (bool, bool, usize, bool),
    ) -> PyResult<Bound<'py, PyAny>> {
        let (retains_graph, creates_graph, inputs, accumulates) = options;
        let py = engine.py();
        if self.session.with(py, |session| Ok(session.in_backward()))? {
            return engine.call0();
        }
        let torch = bindings(py)?;
        let newest = torch.newest_node(py)?;
        let mut extent = Digest::of((inputs, accumulates));
        for root in &roots {
            let sequence: u64 = root.call_method0(intern!(py, "_sequence_nr"))?.extract()?;
            extent = Digest::of((extent, newest.wrapping_sub(sequence)));
        }
        let request = Request { extent, retains_graph, creates_graph };
        Hooks::before_backward(py, &self.session)?;
        let wants_graph = self.session.with(py, |session| {
            let prepared = backward::prepare(session, request, newest);
            self.standby.follow(py, session)?;
            prepared
        })?;
        let tiled = Hooks::first_node(&self.session).filter(|_| !creates_graph);
        let sending = self.tell(py, offloading::sends_gradients)?;
        let sending = sending.filter(|it| accumulates && !creates_graph && (wants_graph || it.0));
        let first = if wants_graph || sending.is_some() { Some(0) } else { tiled };
        let graph = first.map(|first| torch.unseen(py, || read_graph(roots, accumulates, first)));
        let (mut graph, mut hooks) = (graph.transpose()?.unwrap_or_default(), Hooks::default());
        let hooked = tiled.map_or(Ok(()), |_| hooks.install(py, &self.session, &mut graph));
        let (mut gradient_hooks, mut new_leaves) = (GradientHooks::default(), Vec::new());
        let hooked = hooked.and_then(|()| {
            let installed = sending.map(|it| gradient_hooks.install(&self.session, &graph, it));
            installed.transpose().map(|leaves| new_leaves = leaves.unwrap_or_default())
        });
        let AutogradGraph { nodes, leaves, .. } =
            if wants_graph { graph } else { AutogradGraph::default() };
        let begun = self.session.with(py, |session| {
            if let Some(mover) = &mut session.backend().mover {
                mover.finder.new_leaves = new_leaves;
            }
            let gradients = session.backend().gradient_storages(&leaves).map_err(Into::into);
            let protected = gradients.and_then(|storages| {
                storages
                    .iter()
                    .try_for_each(|it| backward::before_accumulation(session, key_of(it)))
            });
            backward::begin(session, &nodes, request).and(protected)
        });
        drop(nodes);
        let result = begun.and(hooked).and_then(|()| engine.call0());
        let unhooked =
            hooks.remove(py, &self.session, result.is_ok()).and(gradient_hooks.remove(py));
        let result = result.and_then(|result| unhooked.map(|()| result));
        let ended = self.session.with(py, |session| {
            if result.is_err() {
                failures::note_error(session);
            }
            let counted = session.backend().count_gradients(&leaves);
            let ended = backward::end(session, result.is_ok());
            session.backend().mover.iter_mut().for_each(|mover| mover.finder.new_leaves.clear());
            let followed = self.standby.follow(py, session);
            ended.and(counted.and(followed).map_err(Into::into))
        });
        let result = result?;
        ended.map(|()| result)
    }

    /// See [`offload::begin_update`]. The `sizes` are those of [`UpdateSizes`].
    fn begin_update(
        &self,
        state: &Bound<'_, BudgetState>,
        now: u64,
        sizes: [u64; 5],
        is_in_block: bool,
    ) -> PyResult<Option<u64>> {
        let [new_state, temporaries, free, read, written] = sizes.map(Bytes);
        let sizes = (Bytes(now), UpdateSizes { new_state, temporaries, free, read, written });
        let begin = |session: &mut Session<Torch>| {
            offload::begin_update(session, &mut state.borrow_mut(), sizes, is_in_block)
        };
        Ok(self.session.with(state.py(), begin)?.map(|bytes| bytes.0))
    }

    /// If `graph_task` is this session's backward, raises now for any replay that has gone wrong.
    fn settle_checksums(&self, py: Python<'_>, graph_task: i64) -> PyResult<()> {
        self.session.with(py, |session| match session.backend().graph_task == Some(graph_task) {
            true => session.settle_checksums(),
            false => Ok(()),
        })
    }

    /// Somebody has taken a raw pointer to `storage`.
    fn expose(&self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.session.is_reentered() {
            return Ok(());
        }
        if self.session.tiles.is_active() {
            self.session.tiles.before_write(&self.session, storage)?;
        }
        self.session.with(storage.py(), |session| {
            session
                .backend()
                .mover
                .iter_mut()
                .for_each(|it| it.finder.note_exposed(key_of(storage)));
            offload::before_write(session, storage)
        })?;
        if watch::defer_exposure(key_of(storage)) {
            return Ok(());
        }
        self.tell(storage.py(), |session| forward::expose(session, key_of(storage)))
    }

    fn begin_region(&self, py: Python<'_>) -> PyResult<()> {
        self.session.with(py, |session| {
            forget_update_hooks(session);
            scopes::begin_region(session).and(Ok(self.standby.follow(py, session)?))
        })
    }

    fn end_region(&self, py: Python<'_>) -> PyResult<()> {
        self.session.with(py, scopes::end_region)
    }

    /// An FSDP2 unit is about to gather `bytes` and run.
    fn enter_unit(&self, py: Python<'_>, key: usize, bytes: u64) -> PyResult<()> {
        self.session.with(py, |session| {
            session.backend().mover.iter().for_each(|mover| mover.note_sharded());
            scopes::enter_unit(session, key, Bytes(bytes))
        })
    }

    fn leave_unit(&self, py: Python<'_>, key: usize, last_output: u64) -> PyResult<()> {
        self.session.with(py, |session| scopes::leave_unit(session, key, last_output))
    }

    fn begin_chunks(&self, py: Python<'_>, measures: bool) -> PyResult<()> {
        self.session.with(py, |session| {
            scopes::begin_chunks(session, measures).and(Ok(self.standby.follow(py, session)?))
        })
    }

    fn end_chunks(&self, py: Python<'_>) -> PyResult<()> {
        self.tell(py, scopes::end_chunks)
    }

    /// A compiled region is kept, because of `obstacle` or else because it is a CUDA graph.
    fn note_kept(&self, py: Python<'_>, obstacle: Option<String>) -> PyResult<()> {
        self.tell(py, |session| session.note(obstacle.map_or(Note::CudaGraph, Note::CompiledKept)))
    }

    /// An outermost module call has returned. Returns whether that ends its step.
    fn call_returned(&self, py: Python<'_>) -> bool {
        self.tell(py, blocks::call_returned).is_err()
            || matches!(self.progress(py), Progress::Finished | Progress::Abandoned)
    }

    /// Whether a further module call belongs to the open step.
    fn expects_backward(&self, py: Python<'_>) -> bool {
        self.progress(py) == Progress::Forward
    }

    fn is_step_over(&self, py: Python<'_>) -> bool {
        self.progress(py) == Progress::Finished
    }

    fn set_keeping(&self, py: Python<'_>, begins: bool) -> PyResult<()> {
        self.tell(py, |session| scopes::set_keeping(session, begins))
    }

    /// Whether the running code is inside `keep()`, and whether its ops may be tiled.
    fn scope(&self, py: Python<'_>) -> PyResult<(bool, bool)> {
        self.session.with(py, |session| {
            Ok((scopes::is_keeping(session), lowtide_budget::tiling::may_defer(session)))
        })
    }
}

impl Recorder {
    /// Runs an op on ordinary tensors, or defers it if it `may_begin_chain`.
    fn record<'py>(
        &self,
        call: &Invocation<'_, 'py>,
        may_begin_chain: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Invocation { func, args, kwargs } = *call;
        if self.session.is_reentered() {
            return func.call(args, kwargs);
        }
        let (py, torch) = (func.py(), bindings(func.py())?);
        let operator =
            self.session.with(py, |session| Ok(session.backend().operators.get(func)?))?;
        let index = operator.index;
        let is_view = operator.rule.class == OpClass::View;
        let run = || {
            if self.session.tiles.is_active() {
                tiles::before_op(&self.session, &operator, call)?;
            }
            if may_begin_chain && let Some(result) = tiles::begin_chain(self, &operator, call)? {
                originals::forget_last_op();
                return Ok(result);
            }
            let result = match operator.is_dispatched {
                true => lowtide_hooks::as_dispatched(|has_own_keys| {
                    call.dispatch(self, operator, has_own_keys, None)
                }),
                false => call.dispatch(self, operator, false, None),
            }?;
            originals::note_op(torch, &result, is_view).map(|()| result)
        };
        run().map_err(|error| self.op_failed(py, index, error))
    }

    fn deferred_op_failed(&self, func: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
        match self.session.with(func.py(), |session| Ok(session.backend().operators.get(func)?)) {
            Ok(operator) => self.op_failed(func.py(), operator.index, error),
            Err(_) => error,
        }
    }

    /// Runs `work`, which cannot fail, on the session.
    fn tell<T>(&self, py: Python<'_>, work: impl FnOnce(&mut Session<Torch>) -> T) -> PyResult<T> {
        self.session.with(py, |session| Ok(work(session)))
    }

    /// An op has raised `error`. Returns what to raise.
    pub fn op_failed(&self, py: Python<'_>, op: u32, error: PyErr) -> PyErr {
        if !error.is_instance_of::<PyRuntimeError>(py) {
            return error;
        }
        let noted = self.session.with(py, |it| Ok(crate::makers::note_error(py, it, op)?));
        let ask = |()| bindings(py)?.helper(py, &self.on_error, (error.value(py),));
        match noted.and_then(ask) {
            Ok(other) if !other.is_none() => PyErr::from_value(other),
            _ => error,
        }
    }

    fn progress(&self, py: Python<'_>) -> Progress {
        self.tell(py, |session| blocks::progress(session)).unwrap_or(Progress::Finished)
    }

    fn replace_guess(&self, guess: Option<Guess>) -> Option<Guess> {
        std::mem::replace(&mut self.guess.lock().unwrap_or_else(PoisonError::into_inner), guess)
    }

    /// The step turns out to run on `tag`. Returns whether the block has to move.
    pub fn settle_device(&self, tag: DeviceTag) -> bool {
        let mut guess = self.guess.lock().unwrap_or_else(PoisonError::into_inner);
        guess.take_if(|guess| guess.tag == tag);
        guess.is_some()
    }

    pub fn relocate(&self, py: Python<'_>, device: Py<PyAny>) -> PyResult<()> {
        let Some(guess) = self.replace_guess(None) else { return Ok(()) };
        bindings(py)?.helper(py, &guess.relocate, (device,)).map(drop)
    }

    /// Whether autograd is handing its saved tensors to us, and not to PyTorch's checkpoint.
    pub fn hooks_are_on_top(py: Python<'_>) -> PyResult<bool> {
        let hooks = bindings(py)?.top_hooks.bind(py).call1((false,))?;
        let Some(unpack) = (!hooks.is_none()).then(|| hooks.get_item(1)).transpose()? else {
            return Ok(false);
        };
        let owner = unpack.getattr_opt(intern!(py, "__self__"))?;
        Ok(owner.is_some_and(|owner| owner.is_instance_of::<Recorder>()))
    }
}

/// With nothing on record, the next forward looks at each of its weights afresh.
fn forget_update_hooks(session: &mut Session<Torch>) {
    if session.tape().record_count() == 0 {
        session.backend().update_hooks = UpdateHooks::default();
    }
}
