//! Sees each tensor that a pybind11 extension is given, just before it can take a raw pointer.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::HookError;
use crate::hook::Library;

/// `pybind11::detail::type_caster<at::Tensor>::load`, which every extension imports from PyTorch.
const LOAD: &CStr = c"_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb";
const OWNER: &str = "libtorch_python.so";

type Load = unsafe extern "C-unwind" fn(*mut c_void, *mut c_void, bool) -> bool;

/// Is given the Python object, and returns whether the extension may have it.
pub type Inspect = fn(*mut c_void) -> bool;

static REAL: OnceLock<(Load, Inspect)> = OnceLock::new();
static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

unsafe extern "C-unwind" fn load(caster: *mut c_void, object: *mut c_void, converts: bool) -> bool {
    let (real, inspect) = REAL.wait();
    // SAFETY: the real function gets its caller's arguments.
    inspect(object) && unsafe { real(caster, object, converts) }
}

fn loaded_libraries() -> Vec<String> {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        names: *mut c_void,
    ) -> c_int {
        // SAFETY: the linker passes a valid entry, and `names` is the vector below.
        unsafe {
            let name = CStr::from_ptr((*info).dlpi_name).to_string_lossy().into_owned();
            (*names.cast::<Vec<String>>()).push(name);
        }
        0
    }
    let mut names = Vec::<String>::new();
    // SAFETY: `note` only adds to the vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names
}

/// Hooks the extensions that have been loaded since the last call. The first `inspect` stays.
pub fn hook_extensions(inspect: Inspect) -> Result<(), HookError> {
    let real = Library::loaded(OWNER)?.find(LOAD)?;
    // SAFETY: the mangled name spells out this signature, and a `handle` is passed as its pointer.
    REAL.get_or_init(|| (unsafe { std::mem::transmute::<*mut c_void, Load>(real) }, inspect));
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    for name in loaded_libraries() {
        // PyTorch's own bindings go through the dispatcher.
        if name.starts_with('/') && !name.ends_with(OWNER) && seen.insert(name.clone()) {
            // SAFETY: `load` has the symbol's signature. Most libraries do not import it.
            let _ = Library::loaded(&name)
                .and_then(|it| unsafe { it.redirect(LOAD, load as *const c_void) });
        }
    }
    Ok(())
}
