//! The bindings of `lowtide._native.files`.

#[pyo3::pymodule(submodule, name = "files")]
pub mod exports {}
