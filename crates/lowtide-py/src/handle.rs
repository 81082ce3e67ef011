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
    Layout, attribute_of, detached, detached_in_sight, is_plain_type, key_of, requires_grad,
    storage_of,
};
use crate::tiles::{SavedRows, is_deferred};
use crate::torch::{Bindings, bindings};
use crate::versions::{Version, version_of};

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

/// What stands for a saved tensor, besides its [`Original`].
enum Body {
    /// The tape has the storage.
    OnTape(Arc<Layout>, Version),
    /// A node's own result, detached, and its version then.
    Result(Py<PyAny>, u64),
    /// The original always serves, and had this version.
    Original(u64),
}

/// A saved tensor. Hooks switch off autograd's check for in-place writes, so it is made here.
struct SavedTensor {
    body: Body,
    /// Present if autograd would have held the tensor itself.
    original: Option<Arc<Original>>,
    /// A leaf's `requires_grad` when it was saved.
    needed_grad: Option<bool>,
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
            body: Body::Original(version),
            original: None,
            needed_grad: None,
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
                let is_resident = value.and_then(|id| session.tape().store().buffer(id)).is_some();
                let Some(parts) = parts.filter(|_| is_resident) else { return Ok(()) };
                let layout = session.backend().kinds.share(parts.layout);
                let version = Version::of(tensor, &layout.kind)?;
                let version = version.ok_or_else(|| internal_error("a version has gone"))?;
                let buffer = value.and_then(|id| session.tape().store().buffer(id));
                let buffer = buffer.filter(|_| !is_own_result);
                handle.original = buffer.map(|it| it.originals.share(tensor, &layout));
                handle.body = Body::OnTape(layout, version);
                Ok(())
            })?;
        }
        match handle.body {
            Body::OnTape(..) => {}
            _ if is_own_result => {
                let detach = if is_ordinary { detached } else { detached_in_sight };
                handle.body = Body::Result(detach(tensor)?.unbind(), version);
            }
            _ => handle.original = Some(Original::new(tensor, None)),
        }
        match (role, &handle.original) {
            (Role::Announced, Some(original)) => original.announce(),
            (Role::Leaf, _) => handle.needed_grad = Some(requires_grad(tensor)?),
            (Role::Input, Some(original)) if is_ours => original.suspect(py),
            _ => {}
        }
        Ok(handle)
    }

    fn unpack<'py>(&self, py: Python<'py>, may_copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let torch = bindings(py)?;
        let (tensor, then) = match &self.body {
            Body::OnTape(layout, version) => {
                check_version(py, version, layout)?;
                self.check_requires_grad(torch, py)?;
                return self.unpack_from_tape(py, (layout, version), may_copy);
            }
            Body::Result(tensor, then) => (Some(tensor.bind(py).clone()), *then),
            Body::Original(then) => (self.original.as_ref().and_then(|it| it.tensor(py)), *then),
        };
        let tensor = tensor.expect("an original that is not on the tape is never let go");
        let now = version_of(&tensor)?;
        if now != then {
            let sizes: Vec<i64> = attribute_of(&tensor, intern!(py, "shape"))?.extract()?;
            return Err(modified(&tensor, &sizes, now, then));
        }
        self.check_requires_grad(torch, py)?;
        let is_usable = |it: &&(Arc<SharedSession>, _)| !(it.0.is_reentered() || it.0.is_broken());
        let Some((shared, id)) = self.registration.as_ref().filter(is_usable) else {
            return Ok(tensor);
        };
        let copy = shared.with(py, |session| {
            serve(py, shared, session, *id)?;
            let is_formula = || is_asked_by_formula(py, torch, None);
            let copy = may_copy.then(|| offload::for_formula(session, &tensor, is_formula));
            let copy = copy.transpose()?.flatten();
            settle_before_updates(py, session).map(|()| copy)
        })?;
        Ok(copy.unwrap_or(tensor))
    }

    fn unpack_from_tape<'py>(
        &self,
        py: Python<'py>,
        (layout, version): (&Layout, &Version),
        may_copy: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let torch = bindings(py)?;
        let (shared, id) = self.registration.as_ref().expect("the tape knows of it");
        let storage = shared.with(py, |session| {
            let storage = serve(py, shared, session, *id)?;
            settle_before_updates(py, session).map(|()| storage)
        })?;
        let storage = storage.ok_or_else(|| internal_error("a saved tensor was not restored"))?;
        self.was_unpacked.store(true, Relaxed);
        if let Some(original) = self.original.as_ref().and_then(|it| it.tensor(py)) {
            return Ok(original);
        }
        let unpacked =
            torch.without_modes(py, || version.shared_with(layout.rebuild(&storage)?))?;
        if !may_copy || offload::offloaded_bytes(&storage) == Bytes::ZERO {
            return Ok(unpacked);
        }
        let is_formula = || is_asked_by_formula(py, torch, None);
        let copy = shared.with(py, |session| {
            let copy = offload::for_formula(session, &unpacked, is_formula)?;
            if let Some(mover) = session.backend().mover.as_mut().filter(|_| copy.is_none()) {
                mover.check_in_place(&storage)?;
            }
            settle_before_updates(py, session).map(|()| copy)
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
        if !torch.is_grad_enabled(py)? || requires_grad(&leaf)? == then {
            return Ok(());
        }
        Err(PyRuntimeError::new_err(format!(
            "requires_grad of a tensor of shape {:?} was changed between the forward that saved it \
             and a backward with create_graph=True, which lowtide cannot follow\nhelp: set \
             requires_grad before the forward, or after that backward",
            attribute_of(&leaf, intern!(py, "shape"))?.extract::<Vec<i64>>()?
        )))
    }
}

/// Tells the tape of an unpack. Returns the storage, if the tape has it.
fn serve<'py>(
    py: Python<'py>,
    shared: &Arc<SharedSession>,
    session: &mut Session<Torch>,
    id: HandleId,
) -> SessionResult<Option<Bound<'py, PyAny>>> {
    let torch = bindings(py)?;
    let task = torch.graph_task(py)?;
    session.backend().graph_task = Some(task);
    if !session.in_backward() && task != -1 {
        join_backward(py, torch, shared, session)?;
    }
    let buffer = backward::unpack(session, id, || running_node(py, torch))?;
    let storage = buffer.map(|buffer| buffer.acquire(py, false)).transpose()?.cloned();
    backward::give_away(session, id, |node| is_asked_by_formula(py, torch, Some(node)))?;
    Ok(storage)
}

/// A hook that updates a weight must not be given a gradient that is still in doubt.
fn settle_before_updates(py: Python<'_>, session: &mut Session<Torch>) -> SessionResult<()> {
    if session.backend().update_hooks.may_run(py)? { session.settle_checksums() } else { Ok(()) }
}

/// Raises as autograd would, if a tensor with this `layout` has been written to.
pub fn check_version(py: Python<'_>, version: &Version, layout: &Layout) -> PyResult<()> {
    match version.now(py)? {
        now if now == version.then => Ok(()),
        now => Err(modified(layout.kind.empty(py), &layout.shape.sizes, now, version.then)),
    }
}

/// The error for a saved tensor with these `sizes` and the dtype of `model`.
fn modified(model: &Bound<'_, PyAny>, sizes: &[i64], now: u64, expected: u64) -> PyErr {
    // The first words are autograd's own, which users search for and tests match.
    let error = |dtype| {
        PyRuntimeError::new_err(format!(
            "one of the variables needed for gradient computation has been modified by an inplace \
             operation: [{dtype} {sizes:?}] is at version {now}; expected version {expected} \
             instead.\nhelp: torch.autograd.set_detect_anomaly(True) shows the op that saved it"
        ))
    };
    attribute_of(model, intern!(model.py(), "dtype")).map_or_else(|failure| failure, error)
}

impl Drop for SavedTensor {
    fn drop(&mut self) {
        let Some((shared, handle)) = self.registration.take() else { return };
        in_destructor(|py| {
            let written = *self.was_unpacked.get_mut()
                && matches!(&self.body, Body::OnTape(_, it) if it.has_changed(py).unwrap_or(false));
            // Let go first, so that the tape finds the storage free.
            (self.body, self.original) = (Body::Original(0), None);
            shared.request(py, Chore::Release { handle, written });
        });
    }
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
