//! What autograd holds in place of a saved tensor.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lowtide_budget::{Request, Session, backward, forward};
use lowtide_ops::TensorShape;
use lowtide_tape::HandleId;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::backend::Torch;
use crate::errors::SessionResult;
use crate::originals::{self, Original};
use crate::shared::{Chore, SharedSession, in_destructor};
use crate::tensors::{Layout, is_plain_type, key_of, version_of};
use crate::torch::{Bindings, bindings};

/// What lowtide's saved-tensor hooks pass between them.
#[pyclass(frozen, module = "lowtide._native")]
pub struct Handle(Mutex<Arc<Contents>>);

enum Contents {
    Ours(Saved),
    /// The user has registered hooks for this one tensor.
    Users {
        packed: Py<PyAny>,
        unpack: Py<PyAny>,
    },
}

impl Handle {
    pub fn pack(shared: &Arc<SharedSession>, tensor: &Bound<'_, PyAny>) -> PyResult<Handle> {
        Ok(Handle(Mutex::new(Arc::new(Contents::Ours(Saved::pack(shared, tensor)?)))))
    }

    fn contents(&self) -> MutexGuard<'_, Arc<Contents>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Handle {
    pub fn unpack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let contents = self.contents().clone();
        match &*contents {
            Contents::Ours(saved) => saved.unpack(py),
            Contents::Users { packed, unpack } => unpack.bind(py).call1((packed,)),
        }
    }

    #[getter]
    fn is_handed_over(&self) -> bool {
        matches!(**self.contents(), Contents::Users { .. })
    }

    /// Gives up the tensor. From now on, it comes from `unpack(packed)`.
    fn hand_over(&self, packed: Py<PyAny>, unpack: Py<PyAny>) {
        let users = Arc::new(Contents::Users { packed, unpack });
        // It goes after the lock, since its destructor calls Python.
        let _ours = std::mem::replace(&mut *self.contents(), users);
    }
}

/// A saved tensor. Hooks switch off autograd's check for in-place writes, so it is made here.
struct Saved {
    /// The tensor itself or, if the tape has its storage, an empty one with its version counter.
    tensor: Py<PyAny>,
    /// Present if the tape has the storage.
    layout: Option<Layout>,
    /// Present if the tape has the storage, and autograd would have held the tensor itself.
    original: Option<Arc<Original>>,
    version: u64,
    registration: Option<(Arc<SharedSession>, HandleId)>,
    was_unpacked: AtomicBool,
}

impl Saved {
    fn pack(shared: &Arc<SharedSession>, tensor: &Bound<'_, PyAny>) -> PyResult<Saved> {
        let py = tensor.py();
        let torch = bindings(py)?;
        let is_plain = is_plain_type(torch, tensor);
        let version = version_of(tensor)?;
        let mut handle = Saved {
            tensor: py.None(),
            layout: None,
            original: None,
            version,
            registration: None,
            was_unpacked: AtomicBool::new(false),
        };
        let is_own_result = originals::is_own_result(torch, tensor)?;
        let mut is_ordinary = false;
        // A tracer has to see where each saved tensor comes from, or it makes a constant of it.
        if !shared.is_reentered() && !torch.is_being_traced(py)? {
            shared.with(py, |session| {
                if is_plain && session.is_passing_through() {
                    is_ordinary = true;
                    return Ok(());
                }
                let parts =
                    if is_plain { session.backend().kinds.take_apart(tensor)? } else { None };
                is_ordinary = parts.is_some();
                let key = parts.as_ref().map(|parts| key_of(&parts.storage));
                let unknown = TensorShape::default();
                let shape = parts.as_ref().map_or(&unknown, |parts| &parts.layout.shape);
                let packed = forward::pack(session, key, shape, || torch.newest_node(py))?;
                handle.registration = packed.map(|(id, _)| (shared.clone(), id));
                let buffer = packed.and_then(|(_, value)| session.tape().store().buffer(value?));
                handle.layout = buffer.and(parts).map(|parts| parts.layout);
                if let (Some(layout), Some(buffer), false) = (&handle.layout, buffer, is_own_result)
                {
                    handle.original = Some(buffer.originals.share(tensor, layout));
                }
                Ok(())
            })?;
        }
        let detach = || tensor.call_method0(intern!(py, "detach"));
        handle.tensor = match &handle.layout {
            Some(layout) => torch.without_modes(py, || layout.kind.version_probe(tensor))?,
            None if !is_own_result => tensor.clone(),
            None if is_ordinary => torch.without_modes(py, detach)?,
            None => torch.without_overrides(py, detach)?,
        }
        .unbind();
        Ok(handle)
    }

    fn unpack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let torch = bindings(py)?;
        let tensor = self.tensor.bind(py);
        self.check_version(tensor)?;
        let Some((shared, id)) = &self.registration else { return Ok(tensor.clone()) };
        if self.layout.is_none() && (shared.is_reentered() || shared.is_broken()) {
            return Ok(tensor.clone());
        }
        let storage = shared.with(py, |session| {
            let task = torch.graph_task.call0(py)?.extract::<i64>(py)?;
            session.backend().graph_task = Some(task);
            if !session.in_backward() && task != -1 {
                join_backward(py, torch, shared, session)?;
            }

            let buffer = backward::unpack(session, *id, || running_node(py, torch))?;
            Ok(buffer.map(|buffer| buffer.acquire(py, false)).transpose()?.cloned())
        })?;
        let (Some(layout), Some(storage)) = (&self.layout, storage) else {
            return Ok(tensor.clone());
        };
        self.was_unpacked.store(true, Relaxed);
        if let Some(original) = self.original.as_ref().and_then(|it| it.tensor(py)) {
            return Ok(original);
        }
        torch.without_modes(py, || {
            let unpacked = tensor.call_method0(intern!(py, "detach"))?;
            unpacked.setattr(intern!(py, "data"), layout.rebuild(&storage)?)?;
            Ok(unpacked)
        })
    }

    fn check_version(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let now = version_of(tensor)?;
        if now == self.version {
            return Ok(());
        }
        let shape = match &self.layout {
            Some(layout) => format!("{:?}", layout.shape.sizes),
            None => format!("{:?}", tensor.getattr("shape")?.extract::<Vec<i64>>()?),
        };
        // The first words are autograd's own, which users search for and tests match.
        Err(PyRuntimeError::new_err(format!(
            "one of the variables needed for gradient computation has been modified by an inplace \
             operation: [{} {shape}] is at version {now}; expected version {} instead.\nhelp: \
             torch.autograd.set_detect_anomaly(True) shows the op that saved it",
            tensor.getattr("dtype")?,
            self.version
        )))
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        let Some((shared, handle)) = self.registration.take() else { return };
        in_destructor(|py| {
            let written = *self.was_unpacked.get_mut()
                && version_of(self.tensor.bind(py)).is_ok_and(|now| now != self.version);
            // Let go first, so that the tape finds the storage free.
            (self.tensor, self.original) = (py.None(), None);
            shared.request(py, Chore::Release { handle, written });
        });
    }
}

fn running_node(py: Python<'_>, torch: &Bindings) -> PyResult<Option<u64>> {
    let node = Some(torch.current_node.bind(py).call0()?).filter(|node| !node.is_none());
    node.map(|node| node.call_method0(intern!(py, "_sequence_nr"))?.extract()).transpose()
}

/// A backward that began outside any block is first noticed here, and is asked to tell of its end.
fn join_backward(
    py: Python<'_>,
    torch: &Bindings,
    shared: &Arc<SharedSession>,
    session: &mut Session<Torch>,
) -> SessionResult<()> {
    let retains_graph = torch.graph_task_retains.call0(py)?.is_truthy(py)?;
    torch.queue_callback.call1(py, (BackwardEnd(Some(shared.clone())),))?;
    backward::begin(session, &[], Request { retains_graph, ..Request::default() })
}

/// Autograd calls this at the end of a backward, or destroys it uncalled if the backward fails.
#[pyclass(module = "lowtide._native")]
struct BackwardEnd(Option<Arc<SharedSession>>);

#[pymethods]
impl BackwardEnd {
    fn __call__(&mut self, py: Python<'_>) -> PyResult<()> {
        self.0
            .take()
            .map_or(Ok(()), |shared| shared.with(py, |session| backward::end(session, true)))
    }
}

impl Drop for BackwardEnd {
    fn drop(&mut self) {
        if let Some(shared) = self.0.take() {
            in_destructor(|py| shared.request(py, Chore::AbandonBackward));
        }
    }
}
