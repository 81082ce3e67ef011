//! A C++ extension reads and writes its arguments through raw pointers. So a deferred one is made
//! first, and one that a deferred tensor depends on is copied.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_void;
use std::panic::catch_unwind;
use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::entry::{before_function, make_whole};
use crate::shared::SharedSession;

const READER: &str = "a C++ extension";

thread_local!(static SESSION: RefCell<Weak<SharedSession>> = const { RefCell::new(Weak::new()) });

/// A chain begins on this thread. Without the hook, a raw pointer to a deferred tensor is an error.
pub fn watch(shared: &Arc<SharedSession>) {
    SESSION.set(Arc::downgrade(shared));
    let _ = lowtide_hooks::hook_extensions(inspect);
}

fn inspect(object: *mut c_void) -> bool {
    let prepare = |py: Python<'_>| {
        // SAFETY: pybind11 passes a live object, or null.
        let Some(object) = (unsafe { Bound::from_borrowed_ptr_or_opt(py, object.cast()) }) else {
            return Ok(());
        };
        let shared = SESSION.try_with(|it| it.borrow().upgrade()).ok().flatten();
        match shared.filter(|it| it.tiles.is_active() && !it.is_reentered()) {
            Some(shared) => before_function(&shared, READER, &PyTuple::new(py, [object])?),
            None => make_whole(&object, READER, false),
        }
    };
    // pybind11 raises a `TypeError` from the exception that it finds.
    catch_unwind(|| Python::attach(|py| prepare(py).map_err(|error| error.restore(py)).is_ok()))
        .unwrap_or(false)
}
