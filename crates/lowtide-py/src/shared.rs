//! One session, reachable from its own thread, from autograd's threads and from destructors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use lowtide_budget::{Session, backward};
use lowtide_tape::HandleId;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::backend::Torch;
use crate::errors::{SessionResult, internal_error, to_python};
use crate::failures::explained;
use crate::tiles::Registry;

/// Work that a destructor asks for. It can run at any moment, also while the session is in use.
pub enum Chore {
    Release { handle: HandleId, written: bool },
    AbandonBackward,
}

pub struct SharedSession {
    pub tiles: Registry,
    session: Mutex<Session<Torch>>,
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

impl SharedSession {
    pub fn new() -> SharedSession {
        SharedSession {
            tiles: Registry::default(),
            session: Mutex::new(Session::new(Torch::default())),
            user: AtomicUsize::new(0),
            chores: Mutex::new(Vec::new()),
            has_chores: AtomicBool::new(false),
            broken: AtomicBool::new(false),
        }
    }

    /// Whether a bug has left the session in a state that cannot be trusted.
    pub fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    /// Whether this thread is inside [`SharedSession::with`], as in a finalizer that it set off.
    pub fn is_reentered(&self) -> bool {
        self.user.load(Relaxed) == this_thread()
    }

    /// Runs `work` on the session. A panic becomes an ordinary exception.
    pub fn with<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Session<Torch>) -> SessionResult<T>,
    ) -> PyResult<T> {
        if self.is_reentered() {
            return Err(PyRuntimeError::new_err(
                "lowtide was called from inside an op that it was recomputing\nhelp: put that \
                 code inside `with lowtide.keep():`",
            ));
        }
        let mut session = self.session.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        if self.is_broken() {
            return Err(internal_error("this graph was recorded before an earlier internal error"));
        }
        self.user.store(this_thread(), Relaxed);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let result = work(&mut session);
            let result = explained(py, &session, result, None);
            self.do_chores(py, &mut session);
            result
        }));
        self.user.store(0, Relaxed);
        self.broken.store(outcome.is_err(), Relaxed);
        drop(session);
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

    /// [`SharedSession::with`], for `work` that only takes note of something.
    pub fn tell(&self, py: Python<'_>, work: impl FnOnce(&mut Session<Torch>)) -> PyResult<()> {
        self.with(py, |session| {
            work(session);
            Ok(())
        })
    }

    /// Does `chore` now, or as soon as whoever is using the session has finished.
    pub fn request(&self, py: Python<'_>, chore: Chore) {
        self.chores.lock().unwrap_or_else(PoisonError::into_inner).push(chore);
        self.has_chores.store(true, Relaxed);
        if self.user.load(Relaxed) == 0 {
            // Only a broken session refuses, and it has said so already.
            let _ = self.with(py, |_| Ok(()));
        }
    }

    fn do_chores(&self, py: Python<'_>, session: &mut Session<Torch>) {
        while self.has_chores.swap(false, Relaxed) {
            let chores =
                std::mem::take(&mut *self.chores.lock().unwrap_or_else(PoisonError::into_inner));
            for chore in chores {
                let result = match chore {
                    Chore::Release { handle, written } => session.release_handle(handle, written),
                    Chore::AbandonBackward => backward::end(session, false),
                };
                if let Err(error) = result {
                    to_python(py, error).write_unraisable(py, None);
                }
            }
        }
    }
}

/// Runs Python calls in a destructor, which may find an exception on its way up the stack.
pub fn in_destructor(work: impl FnOnce(Python<'_>)) {
    Python::try_attach(|py| {
        let in_flight = PyErr::take(py);
        work(py);
        in_flight.into_iter().for_each(|error| error.restore(py));
    });
}
