//! Turns the tape's errors into Python's.

use lowtide_tape::Error;
use pyo3::prelude::*;

use crate::torch::bindings;

/// What every use of the tape returns.
pub type TapeResult<T> = Result<T, Error<PyErr>>;

pub fn to_python(py: Python<'_>, error: Error<PyErr>) -> PyErr {
    let exception = match error {
        Error::Backend(error) => return error,
        Error::Budget(failure) => bindings(py).and_then(|torch| {
            let floor = failure.floor;
            torch.budget_error.bind(py).call1((
                failure.to_string(),
                floor.bytes,
                floor.is_lower_bound,
            ))
        }),
        Error::Replay(failure) => {
            bindings(py).and_then(|torch| torch.replay_error.bind(py).call1((failure.to_string(),)))
        }
    };
    exception.map_or_else(|error| error, PyErr::from_value)
}
