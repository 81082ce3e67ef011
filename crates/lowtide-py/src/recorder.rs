//! The object through which Python drives one thread's tape. It is also the dispatch mode.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use lowtide_report::Note;
use lowtide_tape::{DeviceTag, Ending, OpClass, Request, Stage, Tape};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHasher;

use crate::autograd::read_graph;
use crate::backend::Torch;
use crate::budget::{BudgetState, StepReport, device_profile};
use crate::dispatch::Invocation;
use crate::handle::Handle;
use crate::host::Meter;
use crate::originals;
use crate::shared::SharedTape;
use crate::tensors::key_of;
use crate::torch::bindings;

/// A block whose device was guessed, until the first op that needs gradients settles it.
struct Guess {
    tag: DeviceTag,
    /// Called with the right device, to open the block again there.
    relocate: Py<PyAny>,
}

/// See the module's description.
#[pyclass(frozen, subclass, module = "lowtide._native")]
pub struct Recorder {
    pub tape: Arc<SharedTape>,
    guess: Mutex<Option<Guess>>,
}

#[pymethods]
impl Recorder {
    #[new]
    fn new() -> Recorder {
        Recorder { tape: Arc::new(SharedTape::new()), guess: Mutex::new(None) }
    }

    #[pyo3(signature = (func, types, args, kwargs=None))]
    fn __torch_dispatch__<'py>(
        &self,
        func: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let torch = bindings(func.py())?;
        if let Some(answer) = torch.defer_to_subclass(func, types, args, kwargs)? {
            originals::forget_last_op();
            return Ok(answer);
        }
        if self.tape.is_reentered() {
            return func.call(args, kwargs);
        }
        let py = func.py();
        let operator = self.tape.with(py, |tape| Ok(tape.backend().operators.get(func)?))?;
        let call = Invocation { func, args, kwargs };
        let is_view = operator.rule.class == OpClass::View;
        let result = match operator.is_dispatched {
            true => lowtide_host::as_dispatched(|has_own_keys| {
                call.dispatch(self, operator, has_own_keys)
            }),
            false => call.dispatch(self, operator, false),
        }?;
        originals::note_op(torch, &result, is_view)?;
        Ok(result)
    }

    /// The saved-tensor hook for saving.
    fn pack(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Handle> {
        Handle::pack(&self.tape, tensor)
    }

    /// The saved-tensor hook for loading.
    fn unpack<'py>(&self, handle: &Bound<'py, Handle>) -> PyResult<Bound<'py, PyAny>> {
        handle.get().unpack(handle.py())
    }

    #[getter]
    fn is_broken(&self) -> bool {
        self.tape.is_broken()
    }

    /// How many values, ops and handles are on record.
    fn record_count(&self, py: Python<'_>) -> PyResult<usize> {
        self.tape.with(py, |tape| Ok(tape.record_count()))
    }

    fn set_force_replay(&self, py: Python<'_>, force: bool) -> PyResult<()> {
        self.tape.with(py, |tape| {
            tape.set_force_replay(force);
            Ok(())
        })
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
        let (profile, mut meter) = (device_profile(device)?, Meter::new(meter));
        let (tag, now) = (profile.tag, meter.read()?.now);
        let ceiling = self.tape.with(state.py(), |tape| {
            let budget = tape.withdraw().map_or_else(|| state.borrow_mut().lend(), Ok)?;
            let backend = tape.backend();
            backend.counts_results = profile.counting == lowtide_report::Counting::OpOutputs;
            backend.counts_foreign = state.borrow().is_total() && profile.is_synchronous();
            tape.enter(budget, profile, meter, now, free);
            Ok(tape.ceiling())
        })?;
        self.replace_guess(relocate.map(|relocate| Guess { tag, relocate }));
        Ok(ceiling)
    }

    /// Closes the block, leaves its report in `state`, and returns a warning if one is due. Unless the
    /// user has marked it, a block without a backward or an error was no step, and leaves nothing.
    fn exit(
        &self,
        state: &Bound<'_, BudgetState>,
        raised: bool,
        refused: bool,
        is_marked: bool,
    ) -> PyResult<Option<String>> {
        let py = state.py();
        self.replace_guess(None);
        let ending = match (refused, raised) {
            (true, _) => Ending::DeviceRefused,
            (_, true) => Ending::Raised,
            _ => Ending::Normal,
        };
        self.tape.with(py, |tape| {
            (tape.backend().counts_results, tape.backend().counts_foreign) = (false, false);
            let is_step =
                is_marked || raised || matches!(tape.stage(), Stage::Lingering | Stage::Finished);
            // Its backward was judged. What has run since, such as the optimizer, was not its part.
            let is_late = !is_marked && !raised && tape.stage() != Stage::Finished;
            let ending = if is_late { Ending::Raised } else { ending };
            let Some((budget, report, verdict)) = tape.exit(ending) else { return Ok(None) };
            let mut state = state.borrow_mut();
            state.give_back(budget);
            if !is_step {
                return verdict.map(|()| None);
            }
            let summary = &report.summary;
            let warning = (summary.overshoot() > 0 && !raised).then(|| summary.overshoot_warning());
            state.tally.add(summary, raised || verdict.is_err());
            state.last = Some(Py::new(py, StepReport(report))?);
            verdict.map(|()| warning)
        })
    }

    fn may_save_in_backward(&self, py: Python<'_>) -> PyResult<bool> {
        self.tell(py, |tape| tape.may_save_in_backward())
    }

    fn is_thread_bound(&self, py: Python<'_>) -> PyResult<bool> {
        self.tell(py, |tape| tape.is_thread_bound())
    }

    /// Runs `engine`, a backward from the nodes `roots` to `inputs` tensors, under the tape's eye.
    fn run_backward<'py>(
        &self,
        engine: &Bound<'py, PyAny>,
        roots: Vec<Bound<'py, PyAny>>,
        options: (bool, bool, usize, bool),
    ) -> PyResult<Bound<'py, PyAny>> {
        let (retains_graph, creates_graph, inputs, accumulates) = options;
        let py = engine.py();
        if self.tape.with(py, |tape| Ok(tape.in_backward()))? {
            return engine.call0();
        }
        let torch = bindings(py)?;
        let newest = torch.newest_node(py)?;
        let mut extent = FxHasher::default();
        (inputs, accumulates).hash(&mut extent);
        for root in &roots {
            let sequence: u64 = root.call_method0(intern!(py, "_sequence_nr"))?.extract()?;
            newest.wrapping_sub(sequence).hash(&mut extent);
        }
        let request = Request { extent: extent.finish(), retains_graph, creates_graph };
        let wants_graph = self.tape.with(py, |tape| tape.prepare_backward(request))?;
        let graph = wants_graph.then(|| torch.unseen(py, || read_graph(roots, accumulates)));
        let (graph, leaves) =
            graph.transpose()?.map(|it| (it.graph, it.leaves)).unwrap_or_default();
        let begun = self.tape.with(py, |tape| {
            let gradients = tape.backend().gradient_storages(&leaves).map_err(Into::into);
            let protected = gradients.and_then(|storages| {
                storages.iter().try_for_each(|storage| tape.before_accumulation(key_of(storage)))
            });
            tape.begin_backward(&graph, request).and(protected)
        });
        drop(graph);
        let result = begun.and_then(|()| engine.call0());
        let ended = self.tape.with(py, |tape| {
            let counted = tape.backend().count_gradients(&leaves);
            tape.end_backward(result.is_ok()).and(counted.map_err(Into::into))
        });
        let result = result?;
        ended.map(|()| result)
    }

    /// An optimizer is about to step, and to allocate at least `bytes` of new state.
    fn before_update(&self, py: Python<'_>, bytes: u64) -> PyResult<()> {
        self.tape.with(py, |tape| tape.before_update(bytes))
    }

    /// If `graph_task` is this tape's backward, raises now for any replay that has gone wrong.
    fn settle_checksums(&self, py: Python<'_>, graph_task: i64) -> PyResult<()> {
        self.tape.with(py, |tape| match tape.backend().graph_task == Some(graph_task) {
            true => tape.settle_checksums(),
            false => Ok(()),
        })
    }

    /// Somebody has taken a raw pointer to `storage`.
    fn expose(&self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.tape.is_reentered() {
            return Ok(());
        }
        self.tape.with(storage.py(), |tape| {
            tape.expose(key_of(storage));
            Ok(())
        })
    }

    fn begin_region(&self, py: Python<'_>) -> PyResult<()> {
        self.tape.with(py, |tape| tape.begin_region())
    }

    fn end_region(&self, py: Python<'_>) -> PyResult<()> {
        self.tape.with(py, |tape| tape.end_region())
    }

    /// An FSDP2 unit is about to gather `bytes` and run.
    fn enter_unit(&self, py: Python<'_>, key: usize, bytes: u64) -> PyResult<()> {
        self.tape.with(py, |tape| tape.enter_unit(key, bytes))
    }

    fn leave_unit(&self, py: Python<'_>, key: usize, last_output: u64) -> PyResult<()> {
        self.tape.with(py, |tape| tape.leave_unit(key, last_output))
    }

    fn begin_chunks(&self, py: Python<'_>, measures: bool) -> PyResult<()> {
        self.tape.with(py, |tape| tape.begin_chunks(measures))
    }

    fn end_chunks(&self, py: Python<'_>) -> PyResult<()> {
        self.tell(py, Tape::end_chunks)
    }

    /// A compiled region is kept, because of `obstacle` or else because it is a CUDA graph.
    fn note_kept(&self, py: Python<'_>, obstacle: Option<String>) -> PyResult<()> {
        self.tell(py, |tape| tape.note(obstacle.map_or(Note::CudaGraph, Note::CompiledKept)))
    }

    /// An outermost module call has returned. Returns whether that ends its step.
    fn call_returned(&self, py: Python<'_>) -> bool {
        self.tell(py, Tape::call_returned).is_err()
            || matches!(self.stage(py), Stage::Finished | Stage::Fruitless)
    }

    /// Whether a further module call belongs to the open step.
    fn expects_backward(&self, py: Python<'_>) -> bool {
        self.stage(py) == Stage::Forward
    }

    fn is_step_over(&self, py: Python<'_>) -> bool {
        self.stage(py) == Stage::Finished
    }

    fn set_keeping(&self, py: Python<'_>, begins: bool) -> PyResult<()> {
        self.tape.with(py, |tape| {
            if begins {
                tape.begin_keep()
            } else {
                tape.end_keep()
            }
            Ok(())
        })
    }
}

impl Recorder {
    /// Runs `work`, which cannot fail, on the tape.
    fn tell<T>(&self, py: Python<'_>, work: impl FnOnce(&mut Tape<Torch>) -> T) -> PyResult<T> {
        self.tape.with(py, |tape| Ok(work(tape)))
    }

    fn stage(&self, py: Python<'_>) -> Stage {
        self.tell(py, |tape| tape.stage()).unwrap_or(Stage::Finished)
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

    /// Whether autograd is handing its saved tensors to us, and not to a stock checkpoint.
    pub fn hooks_are_on_top(&self, py: Python<'_>) -> PyResult<bool> {
        let hooks = bindings(py)?.top_hooks.bind(py).call1((false,))?;
        let Some(unpack) = (!hooks.is_none()).then(|| hooks.get_item(1)).transpose()? else {
            return Ok(false);
        };
        let owner = unpack.getattr_opt(intern!(py, "__self__"))?;
        Ok(owner.is_some_and(|owner| owner.is_instance_of::<Recorder>()))
    }
}
