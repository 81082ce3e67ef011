//! Watches the first run of a custom call through Python's profile hook, for anything that must
//! not happen twice.

use std::cell::RefCell;
use std::sync::Arc;

use lowtide_budget::forward::Access;
use lowtide_ops::OpClass;
use lowtide_ops::custom::{self, Builtin, Code};
use lowtide_tape::StorageKey;
use lowtide_text::Hazard;
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::reach::{Reach, builtin_of, code_of, module_of, text};
use super::state::State;
use crate::arguments::Arguments;
use crate::operators::Operator;
use crate::shared::SharedSession;
use crate::torch::bindings;

thread_local! {
    /// Outermost first. A custom Function's forward may call custom ops, and other Functions.
    static WATCHES: RefCell<Vec<Watch>> = const { RefCell::new(Vec::new()) };
}

/// What one call has been seen to do.
pub struct Watch {
    session: Arc<SharedSession>,
    /// Whose code each open frame runs, as far as that matters.
    frames: Vec<Code>,
    reach: Reach,
    inputs: Vec<StorageKey>,
    made: FxHashSet<StorageKey>,
    /// The inputs whose addresses it has taken. The tape has not been told.
    pub exposed: Vec<StorageKey>,
    calls_kernel: bool,
    pub has_compiled_code: bool,
    pub has_user_code: bool,
    /// False if the hook is not called, as inside a debugger's own code.
    is_working: bool,
    /// How many custom ops are running inside it. Each answers for its own code.
    pauses: u32,
    /// The depth of a frame that is calling a custom op, until that op comes to the recorder. One
    /// with a single kernel for all devices never does.
    awaits_op: Option<usize>,
}

/// Does nothing if a watch is being updated, as when that sets off a finalizer.
fn with_watches<T: Default>(work: impl FnOnce(&mut Vec<Watch>) -> T) -> T {
    WATCHES.with(|it| it.try_borrow_mut().map(|mut it| work(&mut it)).unwrap_or_default())
}

/// False while a profiler has the hook.
pub fn is_possible(py: Python<'_>) -> PyResult<bool> {
    let is_nested = WATCHES.with(|it| it.try_borrow().map(|it| !it.is_empty()));
    match is_nested {
        Ok(false) => Ok(bindings(py)?.python.get_profile.call0(py)?.is_none(py)),
        is_nested => Ok(is_nested.is_ok()),
    }
}

/// Whether an op comes from the inside of Triton, whose interpreter copies its arguments about.
pub fn is_in_launch() -> bool {
    with_watches(|it| it.last().is_some_and(|it| it.frames.last() == Some(&Code::Launcher)))
}

/// The running code takes the address of a storage. Returns whether the tape is to hear of that later.
pub fn defer_exposure(key: StorageKey) -> bool {
    with_watches(|watches| {
        watches.iter_mut().for_each(|watch| watch.calls_kernel = true);
        let owner = watches.iter_mut().find(|watch| watch.inputs.contains(&key));
        owner.map(|watch| watch.exposed.push(key)).is_some()
    })
}

/// Runs a custom op, unseen by the watches that are open.
pub fn paused<T>(work: impl FnOnce() -> T) -> T {
    let count = with_watches(|watches| {
        watches.iter_mut().for_each(|it| (it.pauses, it.awaits_op) = (it.pauses + 1, None));
        watches.len()
    });
    let result = work();
    with_watches(|watches| watches.iter_mut().take(count).for_each(|watch| watch.pauses -= 1));
    result
}

/// An op has been found to write where its schema does not say.
pub fn note_kernel() {
    with_watches(|watches| watches.iter_mut().for_each(|watch| watch.calls_kernel = true));
}

/// An op has run, and has made `fresh`. Unless it is ATen's, it may have done more than compute.
pub fn note_op(
    operator: &Operator,
    arguments: &Arguments,
    fresh: impl Iterator<Item = StorageKey> + Clone,
    is_pure: bool,
) {
    with_watches(|watches| {
        let (rule, operands) = (&operator.rule, &arguments.operands);
        let written = || operands.iter().filter(|it| it.access != Access::Read).map(|it| it.key);
        for watch in watches.iter_mut().filter(|_| rule.class != OpClass::View) {
            watch.made.extend(fresh.clone());
            if written().any(|key| !watch.made.contains(&key)) {
                watch.reach.note(Hazard::Writes);
            } else if !(operator.is_aten || is_pure) {
                watch.reach.note(Hazard::Calls(operator.name.clone()));
            }
            // Such an op would be of no use, unless it writes without saying so.
            watch.calls_kernel |=
                !operator.is_aten && !rule.returns_fresh && written().count() == 0;
        }
    })
}

impl Watch {
    pub fn new(session: Arc<SharedSession>, inputs: Vec<StorageKey>) -> Watch {
        let (frames, reach, made, exposed) = Default::default();
        let (calls_kernel, has_compiled_code, has_user_code, is_working) = Default::default();
        Watch {
            session,
            frames,
            reach,
            inputs,
            made,
            exposed,
            calls_kernel,
            has_compiled_code,
            has_user_code,
            is_working,
            pauses: 0,
            awaits_op: None,
        }
    }

    /// The call is given `root`, or is `root`.
    pub fn add_root(&mut self, root: &Bound<'_, PyAny>) {
        if self.reach.add_root(root).is_err() {
            self.reach.note(Hazard::IsUnclear);
        }
    }

    /// Runs `work` under this watch, which has to [be possible](is_possible).
    pub fn run<T>(
        self,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> (PyResult<T>, Watch) {
        let is_outermost = WATCHES.with_borrow_mut(|watches| {
            watches.push(self);
            watches.len() == 1
        });
        let mut was_collecting = false;
        let mut result = bindings(py).and_then(|torch| {
            if is_outermost {
                // Finalizers and the collector's callbacks would be taken for the call's own code.
                was_collecting =
                    torch.helper(py, &torch.python.pause_collector, ())?.is_truthy()?;
                torch.python.set_profile.call1(py, (wrap_pyfunction!(observe, py)?,))?;
            }
            torch.python.do_nothing.call0(py)?;
            work()
        });
        if is_outermost {
            result = unhook(py, was_collecting).and(result);
        }
        (result, WATCHES.with_borrow_mut(Vec::pop).expect("it was pushed above"))
    }

    /// Whether the call may have written to tensors without the dispatcher's knowledge.
    pub fn is_opaque(&self) -> bool {
        self.calls_kernel || self.reach.has_kernel || !self.is_working
    }

    /// The state that the call has read, if it has done nothing but compute. A replay's tensors
    /// lack the `attributes` that the first run's had.
    pub fn into_state(
        self,
        py: Python<'_>,
        attributes: &[String],
    ) -> PyResult<Result<State, Hazard>> {
        let Watch { mut reach, .. } = self;
        if !reach.is_unchanged(py)? {
            return Ok(Err(Hazard::ChangesState));
        }
        if let Some(name) = attributes.iter().find(|name| reach.names(name)) {
            reach.note(Hazard::Reaches(format!("tensor's .{name}")));
        }
        if !self.is_working || !self.frames.is_empty() || self.has_compiled_code {
            reach.note(Hazard::IsUnclear);
        }
        Ok(reach.hazard.map_or(Ok(reach.state), Err))
    }

    fn observe(
        &mut self,
        frame: &Bound<'_, PyAny>,
        event: &str,
        called: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self.is_working = true;
        match (event, self.frames.last().copied()) {
            ("call", Some(caller @ (Code::Launcher | Code::Query))) => self.frames.push(caller),
            ("call", caller) => {
                let globals = frame.getattr(intern!(frame.py(), "f_globals"))?;
                let module = module_of(&globals);
                let code = frame.getattr(intern!(frame.py(), "f_code"))?;
                let name = text(code.getattr(intern!(frame.py(), "co_name")));
                let code = match (Code::of_function(&module, &name), code_of(frame.py(), &module)?)
                {
                    (None, Code::Standard) => caller.unwrap_or(Code::User),
                    (own, code) => own.unwrap_or(code),
                };
                self.frames.push(code);
                self.calls_kernel |= code == Code::Launcher;
                self.has_compiled_code |= code == Code::Compiler;
                self.has_user_code |= code == Code::User;
                if module == "torch._ops" && name == "__call__" && calls_custom_op(frame)? {
                    self.awaits_op.get_or_insert(self.frames.len());
                } else if code == Code::Effect {
                    self.reach.note(Hazard::Calls(format!("{module}.{name}")));
                } else if code == Code::User && !self.has_compiled_code {
                    self.reach.add_frame(frame)?;
                }
            }
            ("return", _) => {
                self.calls_kernel |=
                    self.awaits_op.take_if(|it| *it == self.frames.len()).is_some();
                self.frames.pop();
            }
            ("c_call", Some(Code::User)) => match builtin_of(called)? {
                (Builtin::Harmless, _) => {}
                (Builtin::Kernel, _) => self.calls_kernel = true,
                (Builtin::Effect, name) => self.reach.note(Hazard::Calls(name)),
            },
            _ => {}
        }
        Ok(())
    }
}

/// A profiler that the call itself has started keeps the hook.
fn unhook(py: Python<'_>, was_collecting: bool) -> PyResult<()> {
    let python = &bindings(py)?.python;
    let name = python.get_profile.bind(py).call0()?.getattr(intern!(py, "__name__"));
    if text(name) == "_lowtide_observe" {
        python.set_profile.call1(py, (py.None(),))?;
    }
    if was_collecting {
        python.resume_collector.call0(py)?;
    }
    Ok(())
}

/// The profile hook. It never raises, for that would reach the user's code.
#[pyfunction(name = "_lowtide_observe")]
fn observe(frame: &Bound<'_, PyAny>, event: &str, called: &Bound<'_, PyAny>) {
    with_watches(|watches| {
        // While the session is in use, the frames are lowtide's own work.
        for watch in watches.iter_mut().filter(|it| it.pauses == 0 && !it.session.is_reentered()) {
            if watch.observe(frame, event, called).is_err() {
                watch.reach.note(Hazard::IsUnclear);
                watch.calls_kernel = true;
            }
        }
    })
}

/// For the frame of an operator's `__call__`.
fn calls_custom_op(frame: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = frame.py();
    let op = frame.getattr(intern!(py, "f_locals"))?.get_item(intern!(py, "self"));
    op.map_or(Ok(false), |op| Ok(!custom::is_torchs(op.str()?.to_str()?)))
}
