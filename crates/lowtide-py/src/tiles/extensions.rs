//! A C++ extension reads and writes its arguments through raw pointers. So a deferred one is made
//! first, and one that a deferred tensor depends on is copied. The same goes for `to_dlpack`.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_void;
use std::panic::catch_unwind;
use std::sync::{Arc, OnceLock, Weak};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyTuple};

use super::entry::{before_function, make_whole};
use crate::shared::SharedSession;

const READER: &str = "a C++ extension or DLPack";

thread_local!(static SESSION: RefCell<Weak<SharedSession>> = const { RefCell::new(Weak::new()) });

/// A chain begins on this thread. Without the hook, a raw pointer to a deferred tensor is an error.
pub fn watch(py: Python<'_>, shared: &Arc<SharedSession>) {
    SESSION.set(Arc::downgrade(shared));
    let _ = lowtide_hooks::hook_extensions(inspect);
    if TO_DLPACK.get().is_none() {
        let _ = hook_to_dlpack(py);
    }
}

static TO_DLPACK: OnceLock<ffi::PyCFunctionWithKeywords> = OnceLock::new();

/// Programs import the function by name, so its definition is changed in place.
fn hook_to_dlpack(py: Python<'_>) -> PyResult<()> {
    let function = py.import("torch")?.getattr("to_dlpack")?.cast_into::<PyCFunction>()?;
    // SAFETY: a built-in function's first field points to its definition, which PyTorch keeps in a
    // vector. The flags give the signature, and the GIL is held.
    unsafe {
        let definition = function.as_ptr().add(1).cast::<*mut ffi::PyMethodDef>().read();
        if (*definition).ml_flags == ffi::METH_VARARGS | ffi::METH_KEYWORDS
            && TO_DLPACK.set((*definition).ml_meth.PyCFunctionWithKeywords).is_ok()
        {
            (*definition).ml_meth.PyCFunctionWithKeywords = to_dlpack;
        }
    }
    Ok(())
}

unsafe extern "C" fn to_dlpack(
    module: *mut ffi::PyObject,
    args: *mut ffi::PyObject,
    kwargs: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    match inspect(args.cast()) {
        // SAFETY: the real function gets its caller's arguments.
        true => unsafe { TO_DLPACK.wait()(module, args, kwargs) },
        false => std::ptr::null_mut(),
    }
}

fn inspect(object: *mut c_void) -> bool {
    let prepare = |py: Python<'_>| {
        // SAFETY: the caller passes a live object, or null.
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
