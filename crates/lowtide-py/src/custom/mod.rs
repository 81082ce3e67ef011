//! Custom ops and custom Functions: which calls may run again, and how.
//!
//! Each call is [watched](watch) for anything that must not happen twice. The first of its kind that
//! only computes is also [rehearsed](rehearsal), to prove that it repeats.

pub mod function;
mod reach;
pub mod rehearsal;
mod standing;
mod state;
mod trial;
pub mod watch;

use pyo3::prelude::*;
use pyo3::types::PyType;

pub use standing::Standings;
pub use state::Conduct;
pub use trial::Attempt;

/// Mirrors `lowtide._torch.python_code.Interpreter`.
#[derive(FromPyObject)]
pub struct Interpreter {
    get_profile: Py<PyAny>,
    set_profile: Py<PyAny>,
    pause_collector: Py<PyAny>,
    resume_collector: Py<PyAny>,
    after_launch: Py<PyAny>,
    do_nothing: Py<PyAny>,
    kernel_names: Py<PyAny>,
    partial_type: Py<PyType>,
    cached_results: Py<PyAny>,
    cache_type: Py<PyType>,
    names_of: Py<PyAny>,
    modules: Py<PyAny>,
    standard_modules: Py<PyAny>,
    function_type: Py<PyType>,
    namespace_type: Py<PyType>,
    wrapper_types: Vec<Py<PyType>>,
    instance_size: usize,
}
