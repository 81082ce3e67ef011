//! Keeps Ctrl-C from landing in the middle of a change to PyTorch's state, or in a destructor.
//!
//! Python runs a signal's handler between any two lines, so no `try` can make such a change whole.
//! Inside an [`uninterrupted`] section, handlers are replaced by one that takes a note. They run at
//! the first line of Python after it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyKeyboardInterrupt, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use smallvec::SmallVec;

/// Real-time signals follow these, and no program raises from them.
const SIGNALS: std::ops::Range<i32> = 1..if cfg!(windows) { 23 } else { 32 };

const SIGINT: i32 = 2;

/// What has to wait for the end of a section.
enum Held {
    Signal {
        number: i32,
        frame: Py<PyAny>,
    },
    /// A handler ran just before it could be replaced, or just after it was put back.
    Raised(PyErr),
}

static HELD: Mutex<VecDeque<Held>> = Mutex::new(VecDeque::new());

thread_local!(static IS_IN_SECTION: Cell<bool> = const { Cell::new(false) });
// Whether the open section has put off Python's own handler of Ctrl-C.
thread_local!(static HOLDS_CTRL_C: Cell<bool> = const { Cell::new(false) });

fn held() -> MutexGuard<'static, VecDeque<Held>> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyfunction]
fn hold(number: i32, frame: Py<PyAny>) {
    held().push_back(Held::Signal { number, frame });
}

/// The C functions behind `signal`, whose own wrappers are Python code and could be interrupted.
struct Signals {
    get: Py<PyAny>,
    set: Py<PyAny>,
    hold: Py<PyAny>,
    on_ctrl_c: Py<PyAny>,
}

static FUNCTIONS: PyOnceLock<Signals> = PyOnceLock::new();

/// Comes with the module's import, since looking these up could itself be interrupted.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let module = py.import("_signal")?;
    let (get, set) = (module.getattr("getsignal")?.unbind(), module.getattr("signal")?.unbind());
    let hold = wrap_pyfunction!(hold, py)?.into_any().unbind();
    let on_ctrl_c = module.getattr("default_int_handler")?.unbind();
    FUNCTIONS.get_or_init(py, || Signals { get, set, hold, on_ctrl_c });
    Ok(())
}

impl Signals {
    fn handler<'py>(&self, py: Python<'py>, number: i32) -> Option<Bound<'py, PyAny>> {
        self.get.bind(py).call1((number,)).ok().filter(|handler| handler.is_callable())
    }

    /// Returns false on any thread but the main one, where no handler ever runs.
    fn replace(&self, number: i32, handler: &Bound<'_, PyAny>) -> bool {
        let py = handler.py();
        loop {
            match lowtide_hooks::keeping_action(number, || self.set.call1(py, (number, handler))) {
                Ok(_) => return true,
                Err(error) if error.traceback(py).is_none() && is_refusal(py, &error) => {
                    return false;
                }
                // Python runs the handlers that are due before it changes one.
                Err(error) => held().push_back(Held::Raised(error)),
            }
        }
    }
}

fn is_refusal(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<pyo3::exceptions::PyOSError>(py)
}

/// The handlers that an open section has replaced.
struct Section<'py> {
    py: Python<'py>,
    signals: &'py Signals,
    handlers: SmallVec<[(i32, Bound<'py, PyAny>); 4]>,
}

impl<'py> Section<'py> {
    fn open(py: Python<'py>) -> Option<Section<'py>> {
        let signals = FUNCTIONS.get(py).filter(|_| !IS_IN_SECTION.replace(true))?;
        let handlers: SmallVec<_> = SIGNALS
            .filter_map(|number| Some((number, signals.handler(py, number)?)))
            .take_while(|(number, _)| signals.replace(*number, signals.hold.bind(py)))
            .collect();
        let is_default =
            |it: &(i32, Bound<'_, PyAny>)| it.0 == SIGINT && it.1.is(&signals.on_ctrl_c);
        HOLDS_CTRL_C.set(handlers.iter().any(is_default));
        Some(Section { py, signals, handlers })
    }
}

impl Drop for Section<'_> {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        for (number, handler) in &self.handlers {
            if self.signals.handler(self.py, *number).is_some_and(|now| now.is(&self.signals.hold))
            {
                self.signals.replace(*number, handler);
            }
        }
        IS_IN_SECTION.set(false);
        HOLDS_CTRL_C.set(false);
        for _ in 0..if self.handlers.is_empty() { 0 } else { held().len() } {
            // SAFETY: the function takes no argument. A full queue leaves it to the next section.
            unsafe { pyo3::ffi::Py_AddPendingCall(Some(deliver), std::ptr::null_mut()) };
        }
    }
}

/// Python calls this on the main thread, where it would run a handler.
extern "C" fn deliver(_: *mut c_void) -> c_int {
    let next = if IS_IN_SECTION.get() { None } else { held().pop_front() };
    let outcome = Python::try_attach(|py| {
        let result = match next? {
            Held::Raised(error) => Err(error),
            Held::Signal { number, frame } => {
                FUNCTIONS.get(py)?.handler(py, number)?.call1((number, frame))
            }
        };
        result.err().map(|error| error.restore(py))
    });
    if outcome.flatten().is_some() { -1 } else { 0 }
}

/// Runs the handlers that are due, for long work that can fail cleanly. In a section it raises for
/// a plain Ctrl-C alone, since any other handler could run any code.
pub fn check(py: Python<'_>) -> PyResult<()> {
    py.check_signals()?;
    let is_ctrl_c = |it: &Held| matches!(it, Held::Signal { number: SIGINT, .. });
    let index = held().iter().position(is_ctrl_c).filter(|_| HOLDS_CTRL_C.get());
    match index.and_then(|index| held().remove(index)) {
        Some(_) => Err(PyKeyboardInterrupt::new_err(())),
        None => Ok(()),
    }
}

/// For what [`check`] raised where nothing can fail: raises it at the next line of Python instead.
pub fn put_off(py: Python<'_>, error: PyErr) {
    uninterrupted(py, || held().push_back(Held::Raised(error)));
}

/// Runs `work`, which has to be short, with signal handlers put off.
pub fn uninterrupted<T>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    let _section = Section::open(py);
    work()
}

/// A function or method that runs [`uninterrupted`]. No line of Python comes before it.
#[pyclass(frozen, dict, module = "lowtide._native")]
pub struct Uninterrupted {
    /// Python 3.11 may collect garbage as it makes the `__dict__`, while this is still all zeros.
    function: Option<Py<PyAny>>,
}

#[pymethods]
impl Uninterrupted {
    #[new]
    fn new(function: Py<PyAny>) -> Uninterrupted {
        Uninterrupted { function: Some(function) }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let function = self.function.as_ref().expect("`new` sets it");
        uninterrupted(args.py(), || function.call(args.py(), args, kwargs))
    }

    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Bound<'py, PyAny>>,
        _class: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static METHOD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        match instance {
            Some(it) => METHOD.import(this.py(), "types", "MethodType")?.call1((this, it)),
            None => Ok(this.into_any()),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)
    }
}
