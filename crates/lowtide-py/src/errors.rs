//! Turns a session's errors into Python's.

use lowtide_budget::Error;
use lowtide_plan::PlanError;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::torch::bindings;

/// What every use of a session returns.
pub type SessionResult<T> = Result<T, Error<PyErr>>;

pub fn to_python(py: Python<'_>, error: Error<PyErr>) -> PyErr {
    match error {
        Error::Backend(error) => error,
        Error::Plan(error) => planner_error(error),
        // `failures::explained` has seen to those that can come.
        Error::Budget(shortage) => internal_error(&format!("{shortage:?}")),
        Error::Replay(failure) => replay_error(py, failure.to_string()),
    }
}

pub fn replay_error(py: Python<'_>, message: String) -> PyErr {
    let exception = bindings(py).and_then(|torch| torch.replay_error.bind(py).call1((message,)));
    exception.map_or_else(|error| error, PyErr::from_value)
}

pub fn planner_error(error: PlanError) -> PyErr {
    let raised = crate::searches::take_interruption().filter(|_| error == PlanError::Interrupted);
    raised.unwrap_or_else(|| internal_error(&error.to_string()))
}

pub fn internal_error(cause: &str) -> PyErr {
    PyRuntimeError::new_err(format!(
        "internal error in lowtide: {cause}\nhelp: zero the gradients and run the step again; \
         please report this, and set LOWTIDE_DISABLE=1 if it comes back"
    ))
}
