//! Follows a tensor's version without holding its memory.

use pyo3::intern;
use pyo3::prelude::*;

use crate::internals::Counter;
use crate::tensors::{Kind, attribute_of, call_on, hide_from_collector};
use crate::torch::bindings;

pub fn version_of(tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
    match bindings(tensor.py())?.internals.and_then(|it| it.counter_of(tensor)) {
        Some(counter) => Ok(counter.version()),
        None => attribute_of(tensor, intern!(tensor.py(), "_version"))?.extract(),
    }
}

enum Source {
    Counter(Counter),
    /// A tensor that shares the counter, and has no elements.
    Probe(Py<PyAny>),
}

/// A tensor's version counter, and what it once said.
pub struct Version {
    source: Source,
    pub then: u64,
}

impl Version {
    /// `None` for an inference tensor. A weak reference would upset `swap_tensors`.
    pub fn of(tensor: &Bound<'_, PyAny>, kind: &Kind) -> PyResult<Option<Version>> {
        let (py, torch) = (tensor.py(), bindings(tensor.py())?);
        if let Some(internals) = torch.internals {
            let version = |it: Counter| Version { then: it.version(), source: Source::Counter(it) };
            return Ok(internals.counter_of(tensor).map(version));
        }
        torch.without_modes(py, || {
            let Ok(then) = version_of(tensor) else { return Ok(None) };
            let probe = call_on(tensor, intern!(py, "detach"))?;
            probe.setattr(intern!(py, "data"), kind.empty(py))?;
            hide_from_collector(&probe);
            Ok(Some(Version { source: Source::Probe(probe.unbind()), then }))
        })
    }

    pub fn now(&self, py: Python<'_>) -> PyResult<u64> {
        match &self.source {
            Source::Counter(counter) => Ok(counter.version()),
            Source::Probe(probe) => version_of(probe.bind(py)),
        }
    }

    pub fn has_changed(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.now(py)? != self.then)
    }

    /// The new `tensor`, or one like it, with this counter. Call it
    /// [unseen](crate::torch::Bindings::unseen).
    pub fn shared_with<'py>(&self, tensor: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = tensor.py();
        match &self.source {
            Source::Counter(counter) => {
                counter.give_to(&tensor);
                Ok(tensor)
            }
            Source::Probe(probe) => {
                let shared = probe.bind(py).call_method0(intern!(py, "detach"))?;
                shared.setattr(intern!(py, "data"), tensor).map(|()| shared)
            }
        }
    }
}
