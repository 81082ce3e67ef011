//! Runs the planner's searches without the GIL, and stops them when a signal's handler raises.

use std::cell::RefCell;

use lowtide_plan::Poll;
use pyo3::prelude::*;

use crate::interrupts;

thread_local!(static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) });

/// See [`lowtide_plan::Host`].
pub fn host(search: &mut (dyn FnMut(Poll<'_>) + Send)) {
    let poll = || {
        let raised = Python::try_attach(|py| interrupts::check(py).err()).flatten();
        raised.map(|error| RAISED.set(Some(error))).is_some()
    };
    if Python::try_attach(|py| py.detach(|| search(&poll))).is_none() {
        search(&|| false);
    }
}

/// The exception that interrupted this thread's last search.
pub fn take_interruption() -> Option<PyErr> {
    RAISED.take()
}
