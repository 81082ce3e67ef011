//! Where `lowtide run` writes its report.

use std::path::PathBuf;

use pyo3::prelude::*;

#[pyfunction]
pub fn report_path(path: PathBuf, rank: Option<u32>) -> PathBuf {
    lowtide_cli::report_path(path, rank)
}

#[pyfunction]
pub fn report_obstacle(path: PathBuf, force: bool) -> Option<String> {
    lowtide_cli::report_obstacle(path, force)
}
