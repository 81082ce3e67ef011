//! The bindings of `lowtide._native.profile`.

#[pyo3::pymodule(submodule, name = "profile")]
pub mod exports {}
