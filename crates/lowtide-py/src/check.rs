//! `lowtide._native.check`: the verdicts and the text of `lowtide check`.

use lowtide_text::check::{self, Evidence};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::budget::StepReport;

#[pyo3::pymodule(submodule, name = "check")]
pub mod exports {
    #[pymodule_export]
    use super::{Check, demo_difference, limit_for, predicted_slowdown};
}

/// The cases that have run so far on one device.
#[pyclass(module = "lowtide._native.check")]
pub struct Check(check::Check);

#[pymethods]
impl Check {
    #[new]
    fn new(device: String, size: String, versions: Vec<(String, String)>) -> Check {
        Check(check::Check::new(device, size, versions))
    }

    fn opening(&self) -> String {
        self.0.opening()
    }

    /// Judges a case from its evidence in JSON, and returns its rows.
    fn add(&mut self, name: String, evidence: &str) -> PyResult<String> {
        Ok(self.0.add(name, Evidence::from_json(evidence).map_err(value_error)?))
    }

    fn closing(&self) -> String {
        self.0.closing()
    }

    fn to_json(&self) -> PyResult<String> {
        self.0.to_json().map_err(value_error)
    }

    fn status(&self) -> u8 {
        self.0.status()
    }
}

fn value_error(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// The limit under which to try a model that has these peaks.
#[pyfunction]
pub fn limit_for(plain: u64, checkpoint: Option<u64>) -> u64 {
    check::limit_for(plain, checkpoint)
}

/// The slowdown that a step's report prints.
#[pyfunction]
pub fn predicted_slowdown(report: &StepReport) -> f64 {
    report.0.summary.slowdown
}

/// What the demo says when lowtide's weights differ from the plain run's.
#[pyfunction]
pub fn demo_difference(device: &str, plain_repeats: bool) -> String {
    lowtide_text::demo_difference(device, plain_repeats)
}
