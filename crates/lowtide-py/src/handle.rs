//! What autograd holds in place of a saved tensor.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lowtide_budget::{Request, Session, backward, forward};
use lowtide_ops::TensorShape;
use lowtide_tape::HandleId;
use lowtide_units::Bytes;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::backend::Torch;
use crate::errors::{SessionResult, internal_error};
use crate::offload;
use crate::originals::{self, Original, Role};
use crate::shared::{Chore, SharedSession, in_destructor};
use crate::tensors::{
    Layout, attribute_of, detached, detached_in_sight, is_plain_type, key_of, storage_of,
    version_of,
};
use crate::tiles::{SavedRows, is_deferred};
use crate::torch::{Bindings, bindings};

/// What lowtide's saved-tensor hooks pass between them.
#[pyclass(frozen, module = "lowtide._native")]
pub struct Handle(Mutex<Arc<Contents>>);

enum Contents {
    Ours(SavedTensor),
    Deferred(Box<SavedRows>),
    /// The user has registered hooks for this one tensor.
    Users {
        packed: Py<PyAny>,
        unpack: Py<PyAny>,
    },
}

impl Handle {
    pub fn pack(shared: &Arc<SharedSession>, tensor: &Bound<'_, PyAny>) -> PyResult<Handle> {
        let is_deferred = is_deferred(bindings(tensor.py())?, tensor) && !shared.is_reentered();
        let contents =
            match is_deferred.then(|| SavedRows::pack(shared, tensor)).transpose()?.flatten() {
                Some(rows) => Contents::Deferred(Box::new(rows)),
                None => Contents::Ours(SavedTensor::pack(shared, tensor)?),
            };
        Ok(Handle(Mutex::new(Arc::new(contents))))
    }

    /// Unless it `may_copy`, a tensor that is offloaded comes over its own storage.
    pub fn load<'py>(&self, py: Python<'py>, may_copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let contents = self.contents().clone();
        match &*contents {
            Contents::Ours(saved) => saved.unpack(py, may_copy),
            Contents::Deferred(saved) => saved.unpack(py),
            Contents::Users { packed, unpack } => unpack.bind(py).call1((packed,)),
        }
    }

    fn contents(&self) -> MutexGuard<'_, Arc<Contents>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Handle {
    pub fn unpack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.load(py, true)
    }

    /// What a custom Function would plainly have got in place of `unpacked`, autograd's new wrapper.
    fn as_original<'py>(&self, unpacked: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let contents = self.contents().clone();
        match &*contents {
            Contents::Ours(saved) => saved.as_original(unpacked),
            Contents::Deferred(_) | Contents::Users { .. } => Ok(unpacked),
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
struct SavedTensor {
    /// It has the tensor's version counter, and also its data unless the tape has the storage.
    /// `None` where `original` always serves.
    tensor: Option<Py<PyAny>>,
    /// Present if the tape has the storage.
    layout: Option<Arc<Layout>>,
    /// Present if autograd would have held the tensor itself.
    original: Option<Arc<Original>>,
    /// A leaf's `requires_grad` when it was saved.
    needed_grad: Option<bool>,
    version: u64,
    registration: Option<(Arc<SharedSession>, HandleId)>,
    was_unpacked: AtomicBool,
}

impl SavedTensor {
    fn pack(shared: &Arc<SharedSession>, tensor: &Bound<'_, PyAny>) -> PyResult<SavedTensor> {
        let py = tensor.py();
        let torch = bindings(py)?;
        let is_plain = is_plain_type(torch, tensor);
        let version = version_of(tensor)?;
        let mut handle = SavedTensor {
            tensor: None,
            layout: None,
            original: None,
            needed_grad: None,
            version,
            registration: None,
            was_unpacked: AtomicBool::new(false),
        };
        let role = originals::role_of(torch, tensor)?;
        let is_own_result = role == Role::OwnResult;
        let mut is_ordinary = false;
        // A tracer has to see where each saved tensor comes from, or it makes a constant of it.
        let is_ours = !shared.is_reentered() && !torch.is_being_traced(py)?;
        if is_ours {
            shared.with(py, |session| {
                if is_plain && session.is_passing_through() {
                    is_ordinary = true;
                    return Ok(());
                }
                let parts = session.backend().kinds.take_apart(tensor)?;
                is_ordinary = parts.is_some();
                let key = parts.as_ref().map(|parts| key_of(&parts.storage));
                let unknown = TensorShape::default();
                let shape = parts.as_ref().map_or(&unknown, |parts| &parts.layout.shape);
                let packed = forward::pack(session, key, shape, || torch.newest_node(py))?;
                handle.registration = packed.map(|(id, _)| (shared.clone(), id));
                let value = packed.and_then(|(_, value)| value);
                let parts = value.and_then(|id| session.tape().store().buffer(id)).and(parts);
                handle.layout = parts.map(|parts| session.backend().kinds.share(parts.layout));
                let buffer = value.and_then(|id| session.tape().store().buffer(id));
                if let (Some(layout), Some(buffer), false) = (&handle.layout, buffer, is_own_result)
                {
                    handle.original = Some(buffer.originals.share(tensor, layout));
                }
                Ok(())
            })?;
        }
        handle.tensor = match &handle.layout {
            Some(layout) => Some(torch.without_modes(py, || layout.kind.version_probe(tensor))?),
            None if !is_own_result => {
                handle.original = Some(Original::new(tensor, None));
                None
            }
            None if is_ordinary => Some(detached(tensor)?),
            None => Some(detached_in_sight(tensor)?),
        }
        .map(Bound::unbind);
        match (role, &handle.original) {
            (Role::Announced, Some(original)) => original.announce(),
            (Role::Leaf, _) => handle.needed_grad = Some(needs_grad(tensor)?),
            (Role::Input, Some(original)) if is_ours => original.suspect(py),
            _ => {}
        }
        Ok(handle)
    }

    fn unpack<'py>(&self, py: Python<'py>, may_copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let torch = bindings(py)?;
        let tensor = &self.versioned(py);
        check_version(tensor, self.version, self.layout.as_deref())?;
        self.check_requires_grad(torch, py)?;
        let Some((shared, id)) = &self.registration else { return Ok(tensor.clone()) };
        if self.layout.is_none() && (shared.is_reentered() || shared.is_broken()) {
            return Ok(tensor.clone());
        }
        let (storage, copy) = shared.with(py, |session| {
            let task = torch.graph_task.call0(py)?.extract::<i64>(py)?;
            session.backend().graph_task = Some(task);
            if !session.in_backward() && task != -1 {
                join_backward(py, torch, shared, session)?;
            }

            let buffer = backward::unpack(session, *id, || running_node(py, torch))?;
            let storage = buffer.map(|buffer| buffer.acquire(py, false)).transpose()?.cloned();
            backward::give_away(session, *id, |node| is_asked_by_formula(py, torch, Some(node)))?;
            let is_formula = || is_asked_by_formula(py, torch, None);
            let is_outside = may_copy && self.layout.is_none();
            let copy = is_outside.then(|| offload::for_formula(session, tensor, is_formula));
            let copy = copy.transpose()?.flatten();
            if session.backend().update_hooks.may_run(py)? {
                session.settle_checksums()?;
            }
            Ok((storage, copy))
        })?;
        let Some(layout) = &self.layout else { return Ok(copy.unwrap_or_else(|| tensor.clone())) };
        let storage = storage.ok_or_else(|| internal_error("a saved tensor was not restored"))?;
        self.was_unpacked.store(true, Relaxed);
        if let Some(original) = self.original.as_ref().and_then(|it| it.tensor(py)) {
            return Ok(original);
        }
        let unpacked = torch.without_modes(py, || {
            let unpacked = tensor.call_method0(intern!(py, "detach"))?;
            unpacked.setattr(intern!(py, "data"), layout.rebuild(&storage)?)?;
            Ok(unpacked)
        })?;
        if !may_copy || offload::offloaded_bytes(&storage) == Bytes::ZERO {
            return Ok(unpacked);
        }
        let is_formula = || is_asked_by_formula(py, torch, None);
        let copy = shared.with(py, |session| {
            let copy = offload::for_formula(session, &unpacked, is_formula)?;
            if let Some(mover) = session.backend().mover.as_mut().filter(|_| copy.is_none()) {
                mover.check_in_place(&storage)?;
            }
            if session.backend().update_hooks.may_run(py)? {
                session.settle_checksums()?;
            }
            Ok(copy)
        })?;
        Ok(copy.unwrap_or(unpacked))
    }

    fn as_original<'py>(&self, unpacked: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = unpacked.py();
        let Some(original) = &self.original else { return Ok(unpacked) };
        if let Some(tensor) = original.tensor(py).filter(|_| original.is_intact()) {
            return Ok(tensor);
        }
        if let (Some(identity), Some((shared, _))) = (original.take_identity(), &self.registration)
        {
            identity.give_to(&unpacked)?;
            let storage = bindings(py)?.without_overrides(py, || storage_of(&unpacked))?;
            shared.with(py, |session| {
                let store = session.tape().store();
                if let Some(buffer) =
                    store.value_at(key_of(&storage)).and_then(|id| store.buffer(id))
                {
                    buffer.originals.renew(original, &unpacked);
                }
                Ok(())
            })?;
        }
        Ok(unpacked)
    }

    /// Under hooks, autograd goes by what a leaf needed then. Without them, by what it needs now.
    fn check_requires_grad(&self, torch: &Bindings, py: Python<'_>) -> PyResult<()> {
        let Some(then) = self.needed_grad else { return Ok(()) };
        let Some(leaf) = self.original.as_ref().and_then(|it| it.tensor(py)) else { return Ok(()) };
        if !torch.is_grad_enabled.call0(py)?.is_truthy(py)? || needs_grad(&leaf)? == then {
            return Ok(());
        }
        Err(PyRuntimeError::new_err(format!(
            "requires_grad of a tensor of shape {:?} was changed between the forward that saved it \
             and a backward with create_graph=True, which lowtide cannot follow\nhelp: set \
             requires_grad before the forward, or after that backward",
            attribute_of(&leaf, intern!(py, "shape"))?.extract::<Vec<i64>>()?
        )))
    }

    /// A tensor with its version counter.
    fn versioned<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        let own = self.tensor.as_ref().map(|tensor| tensor.bind(py).clone());
        own.or_else(|| self.original.as_ref()?.tensor(py)).expect("it holds one or the other")
    }
}

/// Raises as autograd would, unless `tensor` is at the `expected` version. A `layout` overrides its shape.
pub fn check_version(
    tensor: &Bound<'_, PyAny>,
    expected: u64,
    layout: Option<&Layout>,
) -> PyResult<()> {
    let now = version_of(tensor)?;
    if now == expected {
        return Ok(());
    }
    let py = tensor.py();
    let shape = match layout {
        Some(layout) => format!("{:?}", layout.shape.sizes),
        None => {
            format!("{:?}", attribute_of(tensor, intern!(py, "shape"))?.extract::<Vec<i64>>()?)
        }
    };
    // The first words are autograd's own, which users search for and tests match.
    Err(PyRuntimeError::new_err(format!(
        "one of the variables needed for gradient computation has been modified by an inplace \
             operation: [{} {shape}] is at version {now}; expected version {} instead.\nhelp: \
             torch.autograd.set_detect_anomaly(True) shows the op that saved it",
        attribute_of(tensor, intern!(py, "dtype"))?,
        expected
    )))
}

impl Drop for SavedTensor {
    fn drop(&mut self) {
        let Some((shared, handle)) = self.registration.take() else { return };
        in_destructor(|py| {
            let written = *self.was_unpacked.get_mut()
                && version_of(&self.versioned(py)).is_ok_and(|now| now != self.version);
            // Let go first, so that the tape finds the storage free.
            (self.tensor, self.original) = (None, None);
            shared.request(py, Chore::Release { handle, written });
        });
    }
}

fn needs_grad(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    attribute_of(tensor, intern!(tensor.py(), "requires_grad"))?.is_truthy()
}

pub fn running_node(py: Python<'_>, torch: &Bindings) -> PyResult<Option<u64>> {
    let node = Some(torch.current_node.bind(py).call0()?).filter(|node| !node.is_none());
    node.map(|node| node.call_method0(intern!(py, "_sequence_nr"))?.extract()).transpose()
}

/// Whether the one who unpacks is a built-in formula, that of `node` if one is given, and no hook or custom Function.
fn is_asked_by_formula(py: Python<'_>, torch: &Bindings, node: Option<u64>) -> PyResult<bool> {
    // Autograd's own threads have no frame.
    if let Ok(frame) = torch.get_frame.bind(py).call0() {
        let caller = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_name"))?;
        if !caller.eq(intern!(py, "_engine_run_backward"))? {
            return Ok(false);
        }
    }
    let class = torch.current_node.bind(py).call0()?.get_type();
    Ok(class.name()? != "CppFunction"
        && running_node(py, torch)?.is_some_and(|it| node.is_none_or(|node| it == node)))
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
