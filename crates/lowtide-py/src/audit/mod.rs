//! The bindings of `lowtide._native.audit`.

#[pyo3::pymodule(submodule, name = "audit")]
pub mod exports {}
