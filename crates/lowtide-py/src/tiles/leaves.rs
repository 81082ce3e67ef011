//! The real tensors that deferred ones are made from.
//!
//! An op reads its arguments when it is called, but a deferred one reads them later. So a leaf is
//! copied before anything writes to it, and a write that nobody announced is an error. Its version
//! shows most of those, and its checksum the rest.

use std::sync::{Arc, Mutex};

use lowtide_budget::forward::{Access, Operand};
use lowtide_ops::TensorShape;
use lowtide_text::changed_since_deferred;
use lowtide_tile::Body;
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use smallvec::smallvec;

use super::{Graph, Node, checksum, locked};
use crate::backend::{Checksum, Torch};
use crate::buffer::Source;
use crate::devices::StreamId;
use crate::errors::{internal_error, replay_error};
use crate::shared::SharedSession;
use crate::tensors::{
    Kind, Layout, Parts, base_of, bytes_of, is_parameter, key_of, requires_grad, storage_of,
};
use crate::torch::bindings;
use crate::versions::Version;

/// A tensor up to this size is copied at once, so that nothing has to watch it.
const SMALL: u64 = 64 << 10;
/// Vectorised kernels may round differently at another address modulo this.
const ALIGNMENT: u64 = 64;

/// One storage, as it was when a deferred op was given it.
pub struct Leaf {
    kind: Arc<Kind>,
    pub bytes: u64,
    /// The parameter that owns it, if one does.
    weight: Option<Py<PyAny>>,
    /// An optimizer may write to it from a hook in backward.
    pub is_trained: bool,
    stream: Option<StreamId>,
    state: Mutex<State>,
    /// Of the bytes that it was given, for as long as anyone else could have written to them.
    checksum: Mutex<Option<Checksum>>,
}

enum State {
    /// The storage itself. Unless it is pinned, the tape may free it and make it again.
    Original {
        storage: Py<PyWeakrefReference>,
        pinned: Option<(Py<PyAny>, usize)>,
        /// An inference tensor has none.
        version: Option<Arc<Version>>,
    },
    Copy(Py<PyAny>),
}

/// A tensor on a leaf.
pub struct Stored {
    pub leaf: Arc<Leaf>,
    pub layout: Layout,
}

/// All of a storage, from the element `start` on, as a vector of so many elements.
fn vector(kind: &Arc<Kind>, start: u64, elements: u64) -> Layout {
    let (sizes, strides) = (smallvec![elements as i64], smallvec![1]);
    let shape = TensorShape { sizes, strides, item_bytes: kind.item_bytes };
    Layout { kind: kind.clone(), shape, offset: start }
}

impl Stored {
    /// A copy of a tensor that is small, or that another library could write to at any time.
    pub fn copy_if_cheap(tensor: &Bound<'_, PyAny>, parts: &Parts<'_>) -> PyResult<Option<Stored>> {
        let (py, Parts { storage, layout }) = (tensor.py(), parts);
        let is_foreign = || {
            let is_own = storage.call_method0(intern!(py, "resizable"))?.is_truthy()?;
            Ok::<_, PyErr>(!is_own && weight_of(tensor)?.is_none())
        };
        if layout.shape.extent() > SMALL && !is_foreign()? {
            return Ok(None);
        }
        let Kind { item_bytes, device, .. } = &*layout.kind;
        let offset = layout.offset % (ALIGNMENT / item_bytes);
        let elements = offset + layout.shape.extent() / item_bytes;
        let span = vector(&layout.kind, layout.offset - offset, elements);
        let copy = bindings(py)?
            .bare(py, || storage_of(&span.rebuild(storage)?.call_method0(intern!(py, "clone"))?))?;
        let leaf = Leaf {
            kind: layout.kind.clone(),
            bytes: elements * item_bytes,
            weight: None,
            is_trained: false,
            stream: device.current_stream(py)?,
            state: Mutex::new(State::Copy(copy.unbind())),
            checksum: Mutex::new(None),
        };
        Ok(Some(Stored { leaf: Arc::new(leaf), layout: Layout { offset, ..layout.clone() } }))
    }
}

fn weight_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let base = base_of(tensor)?;
    Ok(is_parameter(bindings(tensor.py())?, &base)?.then_some(base))
}

impl Leaf {
    pub fn new(
        shared: &SharedSession,
        tensor: &Bound<'_, PyAny>,
        Parts { storage, layout }: &Parts<'_>,
    ) -> PyResult<Leaf> {
        let (py, torch) = (tensor.py(), bindings(tensor.py())?);
        let version = Version::of(tensor, &layout.kind)?.map(Arc::new);
        let weight = weight_of(tensor)?;
        let is_trained =
            weight.as_ref().map_or(Ok(false), requires_grad)? && torch.is_grad_enabled(py)?;
        let weak = PyWeakrefReference::new(storage)?.unbind();
        Ok(Leaf {
            kind: layout.kind.clone(),
            bytes: bytes_of(storage)?,
            weight: weight.map(Bound::unbind),
            is_trained,
            stream: layout.kind.device.current_stream(py)?,
            state: Mutex::new(State::Original { storage: weak, pinned: None, version }),
            checksum: Mutex::new(Some(checksum::of(shared, storage, &layout.kind)?)),
        })
    }

    pub fn is_weight(&self) -> bool {
        self.weight.is_some()
    }

    /// The storage that it was given, unless it has been copied or freed.
    pub fn original<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        match &*locked(&self.state) {
            State::Original { storage, .. } => storage.bind(py).upgrade(),
            State::Copy(_) => None,
        }
    }

    /// Its bytes, as they were.
    pub fn storage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (storage, version) = match &*locked(&self.state) {
            State::Copy(copy) => return Ok(copy.bind(py).clone()),
            State::Original { storage, version, .. } => {
                (storage.bind(py).upgrade(), version.clone())
            }
        };
        let storage =
            storage.ok_or_else(|| internal_error("a deferred tensor has lost an input"))?;
        if bytes_of(&storage)? < self.bytes || version.map_or(Ok(false), |it| it.has_changed(py))? {
            return Err(replay_error(py, changed_since_deferred(Bytes(self.bytes))));
        }
        Ok(storage)
    }

    /// Fails unless it still has the bytes that it was given.
    pub fn verify(&self, py: Python<'_>, shared: &SharedSession) -> PyResult<()> {
        let expected = locked(&self.checksum).clone();
        if !checksum::matches(shared, &self.storage(py)?, &self.kind, expected)? {
            return Err(replay_error(py, changed_since_deferred(Bytes(self.bytes))));
        }
        if self.original(py).is_none() {
            let _needless = locked(&self.checksum).take();
        }
        Ok(())
    }

    /// From now on it reads a copy. One that cannot be read any more is left to raise when it is.
    pub fn copy(&self, py: Python<'_>) -> PyResult<()> {
        let Some(storage) = self.original(py).filter(|_| self.storage(py).is_ok()) else {
            return Ok(());
        };
        let (torch, device) = (bindings(py)?, &self.kind.device);
        let copy = device
            .on_stream(py, self.stream, || torch.helper(py, &torch.copy_storage, (&storage,)))?;
        if let Some(own) =
            self.stream.filter(|_| device.current_stream(py).ok() != Some(self.stream))
        {
            device.wait_for(py, own)?;
        }
        let _original = std::mem::replace(&mut *locked(&self.state), State::Copy(copy.unbind()));
        Ok(())
    }

    /// All of the original, for autograd to save.
    pub fn as_tensor<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(storage) = self.original(py) else { return Ok(None) };
        let whole = vector(&self.kind, 0, self.bytes / self.kind.item_bytes);
        bindings(py)?.bare(py, || whole.rebuild(&storage)).map(Some)
    }

    /// The tape has given back what was saved, which it may have made again.
    pub fn restore(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let given = storage_of(tensor)?;
        let weak = PyWeakrefReference::new(&given)?.unbind();
        let is_new = self.original(tensor.py()).is_none_or(|it| !it.is(&given));
        let _needless = match &mut *locked(&self.state) {
            State::Original { storage, pinned: None, .. } if is_new => {
                *storage = weak;
                // The tape checks what it makes.
                locked(&self.checksum).take()
            }
            _ => None,
        };
        Ok(())
    }

    /// The original, for the tape to record as an op's argument.
    pub fn as_operand(&self, py: Python<'_>) -> PyResult<Option<Operand<Torch>>> {
        let Some((tensor, storage)) = self.as_tensor(py)?.zip(self.original(py)) else {
            return Ok(None);
        };
        let (key, bytes, kind) = (key_of(&storage), self.bytes, self.kind.clone());
        let tensor = self.weight.as_ref().map_or(tensor.unbind(), |it| it.clone_ref(py));
        let (device, tensor) =
            (kind.device.tag, Source { tensor, storage: storage.unbind(), bytes, kind });
        Ok(Some(Operand { key, bytes: Bytes(bytes), device, access: Access::Read, tensor }))
    }

    fn pin(&self, py: Python<'_>) {
        if let State::Original { storage, pinned, .. } = &mut *locked(&self.state) {
            match pinned {
                Some((_, count)) => *count += 1,
                None => *pinned = storage.bind(py).upgrade().map(|it| (it.unbind(), 1)),
            }
        }
    }

    fn unpin(&self) {
        let _storage = match &mut *locked(&self.state) {
            State::Original { pinned, .. } => pinned.take_if(|(_, count)| {
                *count -= 1;
                *count == 0
            }),
            State::Copy(_) => None,
        };
    }
}

/// The leaves of some nodes, each once.
pub fn leaves_of<'a>(nodes: impl IntoIterator<Item = &'a Arc<Node>>) -> Vec<Arc<Leaf>> {
    let mut seen = rustc_hash::FxHashSet::default();
    let graph = Graph::of(nodes);
    let leaves = graph.stored().map(|stored| &stored.leaf);
    leaves.filter(|leaf| seen.insert(Arc::as_ptr(leaf))).cloned().collect()
}

/// [Verifies](Leaf::verify) those of `nodes` that are leaves.
pub fn verify<'a>(
    py: Python<'_>,
    shared: &SharedSession,
    nodes: impl IntoIterator<Item = &'a Arc<Node>>,
) -> PyResult<()> {
    let is_leaf = |it: &&Arc<Node>| matches!(it.body, Body::Stored(_) | Body::Constant(_));
    leaves_of(nodes.into_iter().filter(is_leaf)).iter().try_for_each(|it| it.verify(py, shared))
}

/// Keeps leaves in memory.
pub struct Pins(Vec<Arc<Leaf>>);

impl Pins {
    /// Something else has to hold them until this returns.
    pub fn of<'a>(py: Python<'_>, nodes: impl IntoIterator<Item = &'a Arc<Node>>) -> Pins {
        let leaves = leaves_of(nodes);
        leaves.iter().for_each(|leaf| leaf.pin(py));
        Pins(leaves)
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        self.0.iter().for_each(|leaf| leaf.unpin());
    }
}
