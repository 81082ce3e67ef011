//! A storage without memory, and the tensors on it.
//!
//! They are of the class `Deferred`, whose ops come to `entry.rs`. When the storage has to be made,
//! each of them is pointed at the real one and becomes a plain `Tensor`.

use std::sync::{Arc, Mutex};

use lowtide_budget::tiling;
use lowtide_tape::Site;
use lowtide_tile::{Body, Counted, RowMap};
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use super::job::{Job, Output};
use super::leaves::Pins;
use super::pending::{self, Pending};
use super::sweep::{self, Place, Sweep};
use super::{Node, locked};
use crate::devices::StreamId;
use crate::errors::internal_error;
use crate::header::Header;
use crate::shared::SharedSession;
use crate::tensors::{Kind, Layout, storage_of};
use crate::torch::{Bindings, bindings};

/// Rows on such a multiple are at the same address, modulo any alignment, in a part of a storage.
const ALIGNED_ROWS: u64 = 64;

/// What a deferred storage stands for.
#[derive(Clone)]
pub enum Contents {
    /// A wide matrix.
    Rows(Arc<Node>, Arc<Pins>),
    /// A narrow result that is waiting to share a sweep.
    Pending(Arc<Pending>),
}

/// Shared by a deferred storage and what autograd has saved of it.
#[derive(Default)]
pub struct Fate {
    /// A plain step would hold it for as long as any of them lives.
    counted: Mutex<Option<Counted>>,
    /// The real storage, if it has been made and may have been written since.
    pub written: Mutex<Option<Py<PyAny>>>,
}

impl Fate {
    pub fn new(counted: Option<Counted>) -> Arc<Fate> {
        Arc::new(Fate { counted: Mutex::new(counted), ..Fate::default() })
    }

    /// Whether autograd has saved a tensor on the storage.
    pub fn is_saved(self: &Arc<Fate>) -> bool {
        Arc::strong_count(self) > 1
    }
}

/// See the module's description.
pub struct Deferred {
    pub shared: Arc<SharedSession>,
    pub kind: Arc<Kind>,
    pub stream: Option<StreamId>,
    pub fate: Arc<Fate>,
    /// `None` once it has been made.
    contents: Mutex<Option<Contents>>,
    tensors: Mutex<Vec<Py<PyWeakrefReference>>>,
}

/// An attribute of the storage's Python object, which lives as long as any tensor on it.
#[pyclass(frozen, module = "lowtide._native")]
struct Owner(Arc<Deferred>);

/// Who needs a deferred tensor's elements.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    /// As in `aten.sort.default`. It has none if the user is not to be told of it.
    pub name: Option<&'a str>,
    /// See [`Place::site`].
    pub site: Option<Site>,
}

pub fn is_deferred(torch: &Bindings, object: &Bound<'_, PyAny>) -> bool {
    object.get_type().is(&torch.tiles.deferred_type)
}

impl Deferred {
    /// A new contiguous tensor that stands for `contents`.
    pub fn create<'py>(
        py: Python<'py>,
        shared: &Arc<SharedSession>,
        Output { kind, sizes }: Output,
        contents: Contents,
        fate: Arc<Fate>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let torch = bindings(py)?;
        let tensor =
            torch.bare(py, || torch.tiles.hollow.bind(py).call1((kind.empty(py), sizes)))?;
        Header::set_keys(torch, &tensor, torch.tiles.handler_keys, true);
        let deferred = Arc::new(Deferred {
            shared: shared.clone(),
            stream: kind.device.current_stream(py)?,
            kind,
            fate,
            contents: Mutex::new(Some(contents)),
            tensors: Mutex::new(vec![PyWeakrefReference::new(&tensor)?.unbind()]),
        });
        shared.tiles.add_deferred(&deferred);
        storage_of(&tensor)?.setattr(intern!(py, "_lowtide"), Owner(deferred))?;
        Ok(tensor)
    }

    /// That of `object`, if it is a deferred tensor.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<Arc<Deferred>>> {
        if !is_deferred(bindings(object.py())?, object) {
            return Ok(None);
        }
        let owner = storage_of(object)?.getattr(intern!(object.py(), "_lowtide"))?;
        Ok(Some(owner.cast::<Owner>()?.get().0.clone()))
    }

    pub fn contents(&self) -> Option<Contents> {
        locked(&self.contents).clone()
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        if let Some(Contents::Rows(node, _)) = self.contents() { Some(node) } else { None }
    }

    /// An op has written to it.
    pub fn assign(&self, py: Python<'_>, node: Arc<Node>) {
        let pins = Arc::new(Pins::of(py, [&node]));
        let _earlier = locked(&self.contents).replace(Contents::Rows(node, pins));
    }

    /// The layout of one of its tensors.
    pub fn layout_of(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Layout> {
        let header = Header::of(bindings(tensor.py())?, tensor);
        let header = header.ok_or_else(|| internal_error("a deferred tensor has no header"))?;
        Ok(Layout {
            kind: self.kind.clone(),
            shape: header.shape(self.kind.item_bytes),
            offset: header.offset,
        })
    }

    /// Makes one of its tensors of `view`, a plain tensor on its storage that nobody has seen.
    pub fn adopt(&self, view: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, torch) = (view.py(), bindings(view.py())?);
        let weak = PyWeakrefReference::new(view)?.unbind();
        view.setattr(intern!(py, "__class__"), &torch.tiles.deferred_type)?;
        Header::set_keys(torch, view, torch.tiles.handler_keys, true);
        let mut tensors = locked(&self.tensors);
        if tensors.len().is_power_of_two() {
            tensors.retain(|it| it.bind(py).upgrade().is_some());
        }
        tensors.push(weak);
        Ok(())
    }

    /// Another of its tensors, with this layout.
    pub fn view<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        layout: &Layout,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, Layout { shape, offset, .. }) = (tensor.py(), layout);
        let geometry = (&shape.sizes[..], &shape.strides[..], offset);
        let view =
            bindings(py)?.bare(py, || tensor.call_method1(intern!(py, "as_strided"), geometry))?;
        self.adopt(&view).map(|()| view)
    }

    pub fn place(&self, site: Option<Site>) -> Place<'_> {
        Place { shared: &self.shared, stream: self.stream, site }
    }

    /// Makes the storage, and plain tensors of all that are on it.
    pub fn fill(&self, py: Python<'_>, reader: Reader<'_>) -> PyResult<()> {
        let (node, _pins) = match self.contents() {
            None => return Ok(()),
            Some(Contents::Pending(_)) => return pending::run_all(py, &self.shared),
            Some(Contents::Rows(node, pins)) => (node, pins),
        };
        let bytes = Bytes(node.bytes());
        if let Some(name) = reader.name {
            self.shared.tell(py, |session| tiling::note_made_whole(session, name, bytes))?;
        }
        let jobs = [Arc::new(Job::whole(&node))];
        // Otherwise the step's plain peak would have it twice.
        let counted = locked(&self.fate.counted).take();
        let made =
            Sweep::new(self.place(reader.site), &jobs, true).run(py).inspect_err(|error| {
                *locked(&self.fate.counted) = counted;
                let Some(name) = reader.name else { return };
                let why = lowtide_text::Note::MadeWhole(name.to_owned(), bytes).to_string();
                let explain =
                    |torch: &Bindings| torch.tiles.explain.call1(py, (error.value(py), why));
                // The error itself matters more than a failure to add to it.
                let _ = bindings(py).and_then(explain);
            })?;
        // Its reader may well make two more of its size.
        if reader.name.is_some() && self.shared.with(py, |it| tiling::is_short_of(it, bytes * 2))? {
            self.shared.tiles.free_products(py, &self.shared, |_| true)?;
        }
        self.settle(&storage_of(&made[0])?)
    }

    /// `storage` has its contents.
    pub fn settle(&self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, torch) = (storage.py(), bindings(storage.py())?);
        // Another thread may have been faster.
        let Some(_contents) = locked(&self.contents).take() else { return Ok(()) };
        let tensors = std::mem::take(&mut *locked(&self.tensors));
        let tensors: Vec<_> = tensors.iter().filter_map(|it| it.bind(py).upgrade()).collect();
        torch.bare(py, || {
            for tensor in tensors.iter().filter(|it| is_deferred(torch, it)) {
                let real = self.layout_of(tensor)?.rebuild(storage)?;
                Header::set_keys(torch, tensor, torch.tiles.handler_keys, false);
                tensor.setattr(intern!(py, "__class__"), &torch.tensor_type)?;
                tensor.setattr(intern!(py, "data"), real)?;
            }
            Ok(())
        })?;
        self.shared.tiles.add_filled(storage, &self.fate)?;
        if !self.shared.with(py, |session| Ok(session.in_step() && !session.in_backward()))? {
            self.shared.tiles.keep_filled(py);
        }
        Ok(())
    }

    /// A plain tensor that equals `tensor`, for an op that only reads it, unless making all of the
    /// storage would take little more.
    pub fn excerpt<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        site: Option<Site>,
        may_lend: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(Contents::Rows(node, _pins)) = self.contents() else { return Ok(None) };
        let (py, mut layout) = (tensor.py(), self.layout_of(tensor)?);
        let is_here = self.kind.device.current_stream(py)? == self.stream;
        let first = layout.offset / node.width / ALIGNED_ROWS * ALIGNED_ROWS;
        let end = (layout.offset + layout.shape.extent() / node.item_bytes).div_ceil(node.width);
        let storage = match &node.body {
            Body::Whole(_, cache) if is_here && (may_lend || cache.is_kept()) => {
                sweep::lend(py, &self.shared, &node, cache)?
            }
            _ if end <= first || 2 * (end - first) > node.rows => return Ok(None),
            _ => {
                let map: RowMap = (first..end).map(|row| Some((0, row))).collect();
                let shape = (end - first, node.width, node.item_bytes);
                let part = Node::new(node.kind.clone(), shape, Body::Pick(map), vec![node.clone()]);
                layout.offset -= first * node.width;
                let jobs = [Arc::new(Job::whole(&part))];
                storage_of(&Sweep::new(self.place(site), &jobs, false).run(py)?[0])?
            }
        };
        bindings(py)?.bare(py, || layout.rebuild(&storage)).map(Some)
    }
}
