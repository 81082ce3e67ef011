//! Takes a tensor apart into a storage and a layout, and puts it together again.

use std::ops::Range;
use std::sync::Arc;

use lowtide_ops::TensorShape;
use lowtide_tape::StorageKey;
use lowtide_units::Digest;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PySlice, PyString, PyTuple};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::devices::Device;
use crate::header::{Fingerprint, Header};
use crate::internals::Mold;
use crate::interner::Interner;
use crate::torch::{Bindings, bindings};

/// What ordinary tensors with the same device, dtype and lazy bits have in common.
pub struct Kind {
    pub device: Arc<Device>,
    pub is_complex: bool,
    pub is_boolean: bool,
    pub is_float: bool,
    pub is_conj: bool,
    pub is_neg: bool,
    pub dtype_address: usize,
    pub item_bytes: u64,
    /// A tensor of this kind with no elements.
    empty: Py<PyAny>,
    mold: Option<Mold>,
}

/// Everything about a tensor except its storage. It has no Python object for the garbage collector
/// to count and visit.
#[derive(Clone)]
pub struct Layout {
    pub kind: Arc<Kind>,
    pub shape: TensorShape,
    pub offset: u64,
}

/// An ordinary strided tensor, taken apart.
pub struct Parts<'py> {
    pub storage: Bound<'py, PyAny>,
    pub layout: Layout,
}

/// A storage's Python object lives as long as the storage, so its address identifies it.
pub fn key_of(storage: &Bound<'_, PyAny>) -> StorageKey {
    StorageKey(storage.as_ptr() as usize)
}

pub fn bytes_of(storage: &Bound<'_, PyAny>) -> PyResult<u64> {
    // FP8 layers need no bindings.
    let torch = bindings(storage.py()).ok();
    match torch.and_then(|torch| torch.internals?.bytes_of(torch, storage)) {
        Some(bytes) => Ok(bytes),
        None => storage.call_method0(intern!(storage.py(), "nbytes"))?.extract(),
    }
}

pub fn storage_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    call_on(tensor, intern!(tensor.py(), "untyped_storage"))
}

pub fn requires_grad(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let torch = bindings(tensor.py())?;
    let internals = torch.internals.filter(|_| is_plain_type(torch, tensor));
    match internals.and_then(|it| it.requires_grad(tensor)) {
        Some(answer) => Ok(answer),
        None => attribute_of(tensor, intern!(tensor.py(), "requires_grad"))?.is_truthy(),
    }
}

/// The tensor that it is a view of, or else itself.
pub fn base_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let base = attribute_of(tensor, intern!(tensor.py(), "_base"))?;
    Ok(if base.is_none() { tensor.clone() } else { base })
}

/// Reads one of `Tensor`'s properties, without running any code of a subclass.
pub fn attribute_of<'py>(
    tensor: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, torch) = (tensor.py(), bindings(tensor.py())?);
    if is_plain_type(torch, tensor) {
        return tensor.getattr(name);
    }
    let property = torch.tensor_type.bind(py).getattr(name)?;
    let Some(get) = property.getattr_opt(intern!(py, "__get__"))? else {
        // On a class, `__dict__` is the class's own.
        return py
            .get_type::<PyAny>()
            .call_method1(intern!(py, "__getattribute__"), (tensor, name));
    };
    torch.without_overrides(py, || get.call1((tensor,)))
}

/// The same for a method.
pub fn call_on<'py>(
    tensor: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, torch) = (tensor.py(), bindings(tensor.py())?);
    match is_plain_type(torch, tensor) {
        true => tensor.call_method0(name),
        false => {
            torch.without_overrides(py, || torch.tensor_type.bind(py).call_method1(name, (tensor,)))
        }
    }
}

/// `tensor.detach()`, as a plain tensor unless its class has a dispatch handler.
pub fn detached<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, torch) = (tensor.py(), bindings(tensor.py())?);
    match has_handler(torch, tensor)? {
        true => detached_in_sight(tensor),
        false => torch.without_modes(py, || call_on(tensor, intern!(py, "detach"))),
    }
}

/// The same, where dispatch modes and handlers have to see it.
pub fn detached_in_sight<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = tensor.py();
    bindings(py)?.without_overrides(py, || call_on(tensor, intern!(py, "detach")))
}

/// Whether nothing else refers to the object.
#[allow(unsafe_code)]
pub fn is_sole_reference(object: &Py<PyAny>) -> bool {
    // SAFETY: `object` keeps it alive, and the tape is only used with the GIL held.
    unsafe { pyo3::ffi::Py_REFCNT(object.as_ptr()) == 1 }
}

/// For a tensor that can be in no cycle. A step's worth of them would otherwise bring on a pass over
/// all of Python's heap every few steps.
#[allow(unsafe_code)]
pub fn hide_from_collector(tensor: &Bound<'_, PyAny>) {
    // SAFETY: tensors support the collector, and their destructor takes untracked ones.
    unsafe { pyo3::ffi::PyObject_GC_UnTrack(tensor.as_ptr().cast()) }
}

pub fn is_tensor(torch: &Bindings, object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(is_plain_type(torch, object)
        || object.get_type().is_subclass(torch.tensor_type.bind(object.py()))?)
}

/// Whether it is a tensor or a parameter, and no subclass of either.
pub fn is_plain_type(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> bool {
    let class = tensor.get_type();
    class.is(&torch.tensor_type) || class.is(&torch.parameter_type)
}

/// Whether its class has a `__torch_dispatch__`. To the dispatcher, any other is a plain tensor.
pub fn has_handler(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let handler = || tensor.get_type().getattr(intern!(tensor.py(), "__torch_dispatch__"));
    Ok(!is_plain_type(torch, tensor) && !handler()?.is(&torch.no_dispatch))
}

/// Whether it is a weight, of any class.
pub fn is_parameter(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(!tensor.get_type().is(&torch.tensor_type)
        && tensor.is_instance(torch.parameter_type.bind(tensor.py()))?)
}

/// Calls `visit` on each tensor in a result, which may be nested lists and tuples.
pub fn each_tensor<'py>(
    torch: &Bindings,
    result: &Bound<'py, PyAny>,
    visit: &mut impl FnMut(&Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<()> {
    if is_tensor(torch, result)? {
        return visit(result);
    }
    if result.is_instance_of::<PyTuple>() || result.is_instance_of::<pyo3::types::PyList>() {
        return result.try_iter()?.try_for_each(|item| each_tensor(torch, &item?, visit));
    }
    Ok(())
}

/// A new tensor on `storage` with the dtype of `model`, whose `mold` is the quick way to it.
/// Call it [unseen](Bindings::unseen).
pub fn tensor_on<'py>(
    storage: &Bound<'py, PyAny>,
    (model, mold): (&Bound<'py, PyAny>, Option<&Mold>),
    shape: &TensorShape,
    offset: u64,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, torch) = (storage.py(), bindings(storage.py())?);
    let TensorShape { sizes, strides, item_bytes } = shape;
    let end = offset * item_bytes + shape.extent();
    let cast = mold.map(|mold| mold.cast(torch, (storage, end), (sizes, strides, offset)));
    if let Some(tensor) = cast.transpose()?.flatten() {
        return Ok(tensor);
    }
    let tensor = model.getattr(intern!(py, "data"))?;
    let geometry = (storage, offset, PyTuple::new(py, sizes)?, PyTuple::new(py, strides)?);
    tensor.call_method1(intern!(py, "set_"), geometry).map(|_| tensor)
}

/// `PySlice::new` leaks its bounds.
pub fn slice_of<'py, T: IntoPyObject<'py>>(
    py: Python<'py>,
    range: Range<T>,
) -> PyResult<Bound<'py, PySlice>> {
    Ok(py.get_type::<PySlice>().call1((range.start, range.end, 1))?.cast_into()?)
}

fn numbers(tuple: &Bound<'_, PyAny>) -> PyResult<SmallVec<[i64; 4]>> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|number| number.extract()).collect()
}

/// What decides a tensor's [`Kind`].
#[derive(PartialEq, Eq, Hash)]
struct Traits {
    dtype: usize,
    layout: usize,
    device: Option<isize>,
    flags: [bool; 4],
}

/// The kinds of tensor seen so far.
#[derive(Default)]
pub struct Kinds {
    kinds: FxHashMap<Traits, Arc<Kind>>,
    /// Of tensors whose headers agreed with what Python said of them.
    by_fingerprint: FxHashMap<Fingerprint, Arc<Kind>>,
    /// By the hashes of `torch.device` objects that name exactly one device.
    devices: FxHashMap<isize, Arc<Device>>,
    layouts: Interner<Layout>,
}

impl Kinds {
    /// One copy of `layout` for all the saved tensors that have it.
    pub fn share(&mut self, layout: Layout) -> Arc<Layout> {
        let digest = Digest::of((&layout.shape, layout.offset, Arc::as_ptr(&layout.kind)));
        self.layouts.intern(digest, layout, Layout::eq)
    }

    /// The device that a `device=` argument names, if lowtide knows its type.
    pub fn device(
        &mut self,
        py: Python<'_>,
        asked: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Option<Arc<Device>>> {
        let hash = asked.as_ref().map_or(Ok(-1), |device| device.hash())?;
        if let Some(device) = self.devices.get(&hash) {
            return Ok(Some(device.clone()));
        }
        let torch = bindings(py)?;
        let found = torch.helper(py, &torch.device_of, (&asked,))?;
        if found.is_none() {
            return Ok(None);
        }
        let device = Arc::new(Device::new(found)?);
        // Plain "cuda" means whichever device is current.
        if asked.map_or(Ok(true), |asked| asked.eq(&device.torch_device))? {
            self.devices.insert(hash, device.clone());
        }
        Ok(Some(device))
    }

    fn of(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Arc<Kind>>> {
        let py = tensor.py();
        let torch = bindings(py)?;
        // Asking for the dispatch keys would be shorter, and takes three times as long.
        let field = |name| tensor.getattr(name);
        let asked = |name| tensor.call_method0(name);
        let is_cpu = field(intern!(py, "is_cpu"))?.is_truthy()?;
        // Dtypes and layouts are singletons that are never freed.
        let dtype_address = field(intern!(py, "dtype"))?.as_ptr() as usize;
        let traits = Traits {
            dtype: dtype_address,
            layout: field(intern!(py, "layout"))?.as_ptr() as usize,
            device: if is_cpu { None } else { Some(field(intern!(py, "device"))?.hash()?) },
            flags: [
                field(intern!(py, "is_nested"))?.is_truthy()?,
                asked(intern!(py, "is_conj"))?.is_truthy()?,
                asked(intern!(py, "is_neg"))?.is_truthy()?,
                asked(intern!(py, "_is_zerotensor"))?.is_truthy()?,
            ],
        };
        if let Some(kind) = self.kinds.get(&traits) {
            return Ok(Some(kind.clone()));
        }
        let described = torch.helper(py, &torch.describe_tensor, (tensor,))?;
        let kind = match described.extract::<Option<(Bound<PyAny>, Bound<PyAny>, bool, bool)>>()? {
            None => None,
            Some((device, empty, is_conj, is_neg)) => Some(Arc::new(Kind {
                device: Arc::new(Device::new(device)?),
                is_complex: empty.getattr("dtype")?.getattr("is_complex")?.extract()?,
                is_boolean: empty.getattr("dtype")?.str()? == "torch.bool",
                is_float: empty.getattr("dtype")?.getattr("is_floating_point")?.extract()?,
                is_conj,
                is_neg,
                dtype_address,
                item_bytes: empty.getattr("dtype")?.getattr("itemsize")?.extract()?,
                mold: Mold::like(torch, &empty)?,
                empty: empty.unbind(),
            })),
        };
        // A wrapper from `torch.func` passes for an ordinary tensor, so only a yes is remembered.
        if let Some(kind) = kind.clone() {
            self.kinds.insert(traits, kind);
        }
        Ok(kind)
    }

    /// `None` for sparse, nested, meta and other tensors that a storage and strides do not describe.
    pub fn take_apart<'py>(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Parts<'py>>> {
        let py = tensor.py();
        let torch = bindings(py)?;
        let header = Header::of(torch, tensor);
        if let Some(header) = &header
            && let Some(kind) = self.by_fingerprint.get(&header.fingerprint())
        {
            let (shape, kind) = (header.shape(kind.item_bytes), kind.clone());
            let layout = Layout { shape, offset: header.offset, kind };
            let known = torch.internals.and_then(|it| it.storage_of(tensor));
            let storage = known.or_else(|| storage_of(tensor).ok());
            return Ok(storage.map(|storage| Parts { storage, layout }));
        }
        let parts = match is_plain_type(torch, tensor) {
            true => self.ask(tensor)?,
            false if has_handler(torch, tensor)? => None,
            // A subclass may answer these questions with code of its own.
            false => torch.unseen(py, || self.ask(&detached(tensor)?))?,
        };
        if let (Some(header), Some(Parts { layout, .. })) = (header, &parts)
            && header.shape(layout.kind.item_bytes) == layout.shape
            && header.offset == layout.offset
        {
            self.by_fingerprint.insert(header.fingerprint(), layout.kind.clone());
        }
        Ok(parts)
    }

    fn ask<'py>(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Parts<'py>>> {
        let py = tensor.py();
        let Some(kind) = self.of(tensor)? else { return Ok(None) };
        let sizes = tensor.getattr(intern!(py, "shape"))?;
        let strides = tensor.call_method0(intern!(py, "stride"))?;
        let layout = Layout {
            shape: TensorShape {
                sizes: numbers(&sizes)?,
                strides: numbers(&strides)?,
                item_bytes: kind.item_bytes,
            },
            offset: tensor.call_method0(intern!(py, "storage_offset"))?.extract()?,
            kind,
        };
        Ok(storage_of(tensor).ok().map(|storage| Parts { storage, layout }))
    }
}

impl Kind {
    /// A tensor with no elements, to be shared but never changed.
    pub fn empty<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.empty.bind(py)
    }

    /// An uninitialised storage on this kind's device.
    pub fn allocate<'py>(&self, py: Python<'py>, bytes: u64) -> PyResult<Bound<'py, PyAny>> {
        let torch = bindings(py)?;
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), &torch.byte)?;
        options.set_item(intern!(py, "device"), &self.device.torch_device)?;
        storage_of(&torch.empty.bind(py).call((bytes,), Some(&options))?)
    }
}

impl PartialEq for Layout {
    fn eq(&self, other: &Layout) -> bool {
        Arc::ptr_eq(&self.kind, &other.kind) && self.is_like(other)
    }
}

impl Layout {
    /// Whether both make the same tensor of a storage.
    pub fn is_like(&self, other: &Layout) -> bool {
        let traits = |kind: &Kind| (kind.dtype_address, kind.is_conj, kind.is_neg);
        (&self.shape, self.offset) == (&other.shape, other.offset)
            && traits(&self.kind) == traits(&other.kind)
    }

    /// Whether every byte of a storage of this size belongs to exactly one element.
    pub fn covers(&self, bytes: u64) -> bool {
        self.offset == 0 && self.shape.bytes() == bytes && self.shape.is_dense()
    }

    /// Like [`Layout::rebuild`], and it needs gradients if `model` does, since some kernels ask.
    pub fn rebuild_like<'py>(
        &self,
        storage: &Bound<'py, PyAny>,
        model: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (tensor, name) = (self.rebuild(storage)?, intern!(storage.py(), "requires_grad"));
        if requires_grad(model)? {
            tensor.setattr(name, true)?;
        }
        Ok(tensor)
    }

    /// A new tensor on `storage`. Call it [unseen](Bindings::unseen).
    pub fn rebuild<'py>(&self, storage: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, Kind { mold, empty, .. }) = (storage.py(), &*self.kind);
        let tensor = tensor_on(storage, (empty.bind(py), mold.as_ref()), &self.shape, self.offset)?;
        if self.kind.is_conj {
            bindings(py)?.set_conj.call1(py, (&tensor, true))?;
        }
        if self.kind.is_neg {
            bindings(py)?.set_neg.call1(py, (&tensor, true))?;
        }
        Ok(tensor)
    }
}
