//! One call of PyTorch's checkpoint, as `lowtide._audit.regions` reports it.

use lowtide_audit::Place;
use lowtide_audit::recompute::{Checkpoint, Ending};
use pyo3::prelude::*;

use super::auditor::{Auditor, Shared, guarded};
use super::tensor::PyTensor;
use super::tools::{attempt, hidden, use_tool};

/// Binds a [`Checkpoint`]. It belongs to the autograd graph, and dies with it.
#[pyclass(module = "lowtide._native.audit")]
pub struct Region {
    auditor: Py<Auditor>,
    call: Checkpoint,
    /// This region's replay made the list of its thread's replayed nodes.
    owns_nodes: bool,
}

fn generators(py: Python<'_>) -> PyResult<isize> {
    use_tool(py, |it| &it.host_generators, ())?.extract()
}

#[pymethods]
impl Region {
    #[new]
    fn new(auditor: Py<Auditor>, is_reentrant: bool) -> Region {
        Region { auditor, call: Checkpoint::new(is_reentrant), owns_nodes: false }
    }

    /// The first run, or a replay, begins. Returns false for a replay inside the first run.
    fn begin(&mut self, py: Python<'_>) -> PyResult<bool> {
        if self.call.is_running() {
            return Ok(false);
        }
        self.owns_nodes = self.with(py, |call, state| {
            let (entry, _) = state.here(py, Checkpoint::NAME)?;
            Ok(call.begin(&mut state.watch, entry, generators(py)?) && state.nodes.begin_replay())
        })?;
        Ok(true)
    }

    fn deliver(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
        let py = tensor.py();
        self.with(py, |call, state| {
            let (site, _) = state.here(py, Checkpoint::NAME)?;
            let seen = PyTensor::of(tensor)?.map(|it| attempt(py, state.watch.see(&it, true)));
            Ok(call.deliver(&mut state.watch, site, seen.transpose()?.flatten()))
        })
    }

    /// `error` is the message of what the run raised.
    fn end(&mut self, py: Python<'_>, error: Option<&str>, is_selective: bool) -> PyResult<()> {
        let ending = error.map_or(Ending::Normal, Ending::Raised);
        self.with(py, |call, Shared { audit, watch, .. }| {
            let now = generators(py);
            call.end(audit, watch, ending, is_selective, now.as_ref().ok().copied());
            now.map(drop)
        })
    }

    fn unpacked(&mut self, number: usize, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.with(tensor.py(), |call, Shared { audit, watch, .. }| {
            PyTensor::of(tensor)?.map_or(Ok(()), |it| call.unpacked(audit, watch, number, &it))
        })
    }

    /// A reentrant replay has been differentiated, or has failed.
    fn finish(&mut self, py: Python<'_>) {
        if std::mem::take(&mut self.owns_nodes) {
            self.auditor.get().state(py).nodes.end_replay();
        }
    }

    fn never_replays(&mut self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |call, state| {
            call.never_replays(&mut state.audit);
            Ok(())
        })
    }

    fn lacks_cache(&mut self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |call, state| {
            let (site, _) = state.here(py, Checkpoint::NAME)?;
            call.lacks_cache(&mut state.audit, Place::clone(&site));
            Ok(())
        })
    }

    fn explain(&mut self, py: Python<'_>, message: &str) -> PyResult<Option<String>> {
        self.with(py, |call, state| Ok(call.explain(&mut state.audit, &state.watch, message)))
    }
}

impl Region {
    fn with<T>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut Checkpoint, &mut Shared) -> PyResult<T>,
    ) -> PyResult<T> {
        guarded(|| hidden(py, || work(&mut self.call, &mut self.auditor.get().state(py))))
    }
}
