//! `lowtide._native.check`: the verdicts and the text of `lowtide check`.

#[pyo3::pymodule(submodule, name = "check")]
pub mod exports {}
