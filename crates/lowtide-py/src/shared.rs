//! One tape, reachable from its own thread, from autograd's threads and from destructors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use lowtide_tape::{HandleId, Tape};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::backend::Torch;
use crate::errors::{TapeResult, to_python};

/// Work that a destructor asks for. It can run at any moment, also while the tape is in use.
pub enum Chore {
    Release { handle: HandleId, written: bool },
    AbandonBackward,
}

pub struct SharedTape {
    tape: Mutex<Tape<Torch>>,
    /// The thread that has the lock, or 0.
    user: AtomicUsize,
    chores: Mutex<Vec<Chore>>,
    has_chores: AtomicBool,
    broken: AtomicBool,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark) as usize)
}

impl SharedTape {
    pub fn new() -> SharedTape {
        SharedTape {
            tape: Mutex::new(Tape::new(Torch::default())),
            user: AtomicUsize::new(0),
            chores: Mutex::new(Vec::new()),
            has_chores: AtomicBool::new(false),
            broken: AtomicBool::new(false),
        }
    }

    /// Whether a bug has left the tape in a state that cannot be trusted.
    pub fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    /// Whether this thread is inside [`SharedTape::with`], as in a finalizer that it set off.
    pub fn is_reentered(&self) -> bool {
        self.user.load(Relaxed) == this_thread()
    }

    /// Runs `work` on the tape. A panic becomes an ordinary exception.
    pub fn with<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Tape<Torch>) -> TapeResult<T>,
    ) -> PyResult<T> {
        if self.is_reentered() {
            return Err(PyRuntimeError::new_err(
                "lowtide was called from inside an op that it was recomputing\nhelp: put that \
                 code inside `with lowtide.keep():`",
            ));
        }
        let mut tape = self.tape.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        if self.is_broken() {
            return Err(internal_error("this graph was recorded before an earlier internal error"));
        }
        self.user.store(this_thread(), Relaxed);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let result = work(&mut tape);
            self.do_chores(py, &mut tape);
            result
        }));
        self.user.store(0, Relaxed);
        self.broken.store(outcome.is_err(), Relaxed);
        drop(tape);
        match outcome {
            Ok(result) => result.map_err(|error| to_python(py, error)),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                Err(internal_error(
                    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("panic"),
                ))
            }
        }
    }

    /// Does `chore` now, or as soon as whoever is using the tape has finished.
    pub fn request(&self, py: Python<'_>, chore: Chore) {
        self.chores.lock().unwrap_or_else(PoisonError::into_inner).push(chore);
        self.has_chores.store(true, Relaxed);
        if self.user.load(Relaxed) == 0 {
            // Only a broken tape refuses, and it has said so already.
            let _ = self.with(py, |_| Ok(()));
        }
    }

    fn do_chores(&self, py: Python<'_>, tape: &mut Tape<Torch>) {
        while self.has_chores.swap(false, Relaxed) {
            let chores =
                std::mem::take(&mut *self.chores.lock().unwrap_or_else(PoisonError::into_inner));
            for chore in chores {
                let result = match chore {
                    Chore::Release { handle, written } => tape.release_handle(handle, written),
                    Chore::AbandonBackward => tape.end_backward(false),
                };
                if let Err(error) = result {
                    to_python(py, error).write_unraisable(py, None);
                }
            }
        }
    }
}

fn internal_error(cause: &str) -> PyErr {
    PyRuntimeError::new_err(format!(
        "internal error in lowtide: {cause}\nhelp: zero the gradients and run the step again; \
         please report this, and set LOWTIDE_DISABLE=1 if it comes back"
    ))
}

/// Runs Python calls in a destructor, which may find an exception on its way up the stack.
pub fn in_destructor(work: impl FnOnce(Python<'_>)) {
    Python::try_attach(|py| {
        let in_flight = PyErr::take(py);
        work(py);
        in_flight.into_iter().for_each(|error| error.restore(py));
    });
}
