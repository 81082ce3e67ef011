//! The bindings of `lowtide._native.fp8`.

#[pyo3::pymodule(submodule, name = "fp8")]
pub mod exports {}
