//! Tells the session of each gradient as autograd finishes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lowtide_budget::offloading;
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;

use super::finder::SMALLEST_MOVED;
use crate::autograd::AutogradGraph;
use crate::shared::SharedSession;
use crate::tensors::{attribute_of, bytes_of};
use crate::torch::bindings;

/// Runs after a leaf's `AccumulateGrad` node, and so after the user's hooks and DDP's.
#[pyclass(frozen, module = "lowtide._native")]
struct Finished {
    shared: Arc<SharedSession>,
    leaf: Py<PyAny>,
    /// Some hook of this backward has run.
    has_begun: Arc<AtomicBool>,
}

/// Runs at the end of backward, before DDP writes its buckets into the gradients.
#[pyclass(frozen, module = "lowtide._native")]
struct AllFinished(Arc<SharedSession>);

#[pymethods]
impl AllFinished {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, offloading::finish_sends)
    }
}

#[pymethods]
impl Finished {
    fn __call__(&self, _results: &Bound<'_, PyAny>, given: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, torch) = (given.py(), bindings(given.py())?);
        if !self.has_begun.swap(true, Relaxed) {
            torch.queue_callback.call1(py, (AllFinished(self.shared.clone()),))?;
        }
        let found = torch.helper(py, &torch.offload.movable_gradient, (&self.leaf, given))?;
        let Some((gradient, storage)) = found.extract::<Option<(Bound<PyAny>, Bound<PyAny>)>>()?
        else {
            return Ok(());
        };
        let bytes = Bytes(bytes_of(&storage)?);
        if bytes < SMALLEST_MOVED || self.shared.is_reentered() {
            return Ok(());
        }
        self.shared.with(py, |session| {
            offloading::send_gradient(session, bytes, |backend| {
                let Some(mover) = backend.mover.as_mut() else { return Ok(false) };
                let is_ours =
                    storage.getattr(intern!(py, "device"))?.eq(&mover.device.torch_device)?
                        && !mover.outlet.is_sharded.load(Relaxed)
                        && mover.locate(&storage).is_none();
                Ok(is_ours && mover.start_send(&storage, Some(&gradient))?.is_some())
            })
        })
    }
}

/// The hooks of one backward.
#[derive(Default)]
pub struct GradientHooks(Vec<Py<PyAny>>);

impl GradientHooks {
    /// Notes which leaves of `graph` have no gradient yet. If it `sends` gradients, it hooks those
    /// and, unless it `spares_old`, the others too.
    pub fn install(
        &mut self,
        shared: &Arc<SharedSession>,
        graph: &AutogradGraph<'_>,
        (sends, spares_old): (bool, bool),
    ) -> PyResult<Vec<Py<PyAny>>> {
        let (mut new_leaves, has_begun) = (Vec::new(), Arc::<AtomicBool>::default());
        let nodes = graph.nodes.iter().zip(&graph.objects);
        for (_, node) in nodes.filter(|it| it.0.name.ends_with("AccumulateGrad")) {
            let py = node.py();
            let leaf = node.getattr(intern!(py, "variable"))?;
            let is_new = attribute_of(&leaf, intern!(py, "grad"))?.is_none();
            new_leaves.extend(is_new.then(|| leaf.clone().unbind()));
            if sends && (is_new || !spares_old) {
                let hook = Finished {
                    shared: shared.clone(),
                    leaf: leaf.unbind(),
                    has_begun: has_begun.clone(),
                };
                self.0.push(node.call_method1(intern!(py, "register_hook"), (hook,))?.unbind());
            }
        }
        Ok(new_leaves)
    }

    pub fn remove(self, py: Python<'_>) -> PyResult<()> {
        self.0.iter().try_for_each(|hook| hook.call_method0(py, intern!(py, "remove")).map(drop))
    }
}
