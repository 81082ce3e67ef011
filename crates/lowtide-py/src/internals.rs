//! Reaches a tensor's storage and version counter without calling Python, and makes tensors without
//! the dispatcher. `lowtide._compat.header` has checked each field that is used here.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::header::{Header, implementation_of};
use crate::torch::Bindings;

/// The head of a `c10::TensorImpl`.
#[repr(C)]
struct TensorImpl {
    _class_and_counts: [usize; 2],
    storage: *mut StorageImpl,
    _metadata: [usize; 2],
    /// Null in an inference tensor.
    counter: *mut VersionCounter,
}

/// The head of a `c10::StorageImpl`.
#[repr(C)]
struct StorageImpl {
    _class_and_counts: [usize; 2],
    _pointer: [usize; 4],
    /// Negative if it is symbolic.
    bytes: i64,
}

/// `c10::VariableVersion::VersionCounter`.
#[repr(C)]
struct VersionCounter {
    /// Its first two virtual functions. The second destroys and frees it.
    destructors: &'static [unsafe extern "C" fn(*mut VersionCounter); 2],
    /// The strong references are in the low half. There are never any weak ones.
    references: AtomicU64,
    version: AtomicU32,
}

/// Proof that this PyTorch is laid out so.
#[derive(Clone, Copy, FromPyObject)]
#[pyo3(transparent)]
pub struct Internals {
    /// Where a `StorageImpl` points to its Python object.
    object_offset: usize,
}

impl Internals {
    /// `None` unless the storage of this ordinary tensor has a Python object already.
    pub fn storage_of<'py>(self, tensor: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        // SAFETY: the tensor keeps its storage alive, and that its Python object.
        unsafe {
            let storage = NonNull::new((*implementation_of::<TensorImpl>(tensor)).storage)?;
            let object = storage.byte_add(self.object_offset).cast::<*mut PyObject>().read();
            Bound::from_borrowed_ptr_or_opt(tensor.py(), object)
        }
    }

    /// `None` unless it is a plain storage of a known size.
    pub fn bytes_of(self, torch: &Bindings, storage: &Bound<'_, PyAny>) -> Option<u64> {
        // SAFETY: the object keeps its `StorageImpl` alive.
        let bytes = || unsafe { (*implementation_of::<StorageImpl>(storage)).bytes };
        storage.get_type().is(&torch.storage_type).then(bytes)?.try_into().ok()
    }

    /// `None` where only Python can tell.
    pub fn requires_grad(self, tensor: &Bound<'_, PyAny>) -> Option<bool> {
        // SAFETY: the tensor keeps its `TensorImpl` alive.
        unsafe { lowtide_hooks::requires_grad(implementation_of(tensor)) }
    }

    /// `None` for an inference tensor.
    pub fn counter_of(self, tensor: &Bound<'_, PyAny>) -> Option<Counter> {
        // SAFETY: the tensor keeps both alive.
        let counter = NonNull::new(unsafe { (*implementation_of::<TensorImpl>(tensor)).counter })?;
        Some(Counter::clone(&std::mem::ManuallyDrop::new(Counter(counter))))
    }
}

/// A reference to a version counter.
pub struct Counter(NonNull<VersionCounter>);

// SAFETY: all that changes in a counter is atomic.
unsafe impl Send for Counter {}
// SAFETY: as above.
unsafe impl Sync for Counter {}

impl Counter {
    fn get(&self) -> &VersionCounter {
        // SAFETY: this reference keeps it alive.
        unsafe { self.0.as_ref() }
    }

    pub fn version(&self) -> u64 {
        self.get().version.load(Ordering::Relaxed).into()
    }

    /// Makes it the counter of `tensor`, which nobody else has seen yet.
    pub fn give_to(&self, tensor: &Bound<'_, PyAny>) {
        let ours = std::mem::ManuallyDrop::new(self.clone()).0.as_ptr();
        // SAFETY: the tensor gets one reference, and gives up the one that it had.
        let own = unsafe { &raw mut (*implementation_of::<TensorImpl>(tensor)).counter };
        // SAFETY: as above.
        drop(NonNull::new(unsafe { own.replace(ours) }).map(Counter));
    }
}

impl Clone for Counter {
    fn clone(&self) -> Counter {
        self.get().references.fetch_add(1, Ordering::Relaxed);
        Counter(self.0)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        const ONE_WEAK: u64 = 1 << 32;
        let VersionCounter { destructors, references, .. } = self.get();
        if references.fetch_sub(1, Ordering::AcqRel) == ONE_WEAK + 1 {
            references.store(0, Ordering::Relaxed);
            // SAFETY: that was the last reference, and this is what `intrusive_ptr` then does.
            unsafe { destructors[1](self.0.as_ptr()) }
        }
    }
}

/// Makes tensors of one dtype and device on any storage.
///
/// PyTorch has a cheap way to make another tensor on a tensor's own storage. So a tensor that
/// nobody else can reach points at the wanted storage for the length of that call.
pub struct Mold {
    tensor: Py<PyAny>,
    own_storage: usize,
    internals: Internals,
}

impl Mold {
    /// For tensors like `model`, which begins where its storage does. It keeps that storage alive.
    pub fn like(torch: &Bindings, model: &Bound<'_, PyAny>) -> PyResult<Option<Mold>> {
        let Some(internals) = torch.internals else { return Ok(None) };
        let tensor = torch.reinterpret.bind(model.py()).call1((model, (0,), (1,)))?;
        if Header::fingerprint_of(torch, &tensor) != Header::fingerprint_of(torch, model) {
            return Ok(None);
        }
        crate::tensors::hide_from_collector(&tensor);
        // SAFETY: the tensor keeps its `TensorImpl` alive.
        let own_storage = unsafe { (*implementation_of::<TensorImpl>(&tensor)).storage } as usize;
        Ok(Some(Mold { tensor: tensor.unbind(), own_storage, internals }))
    }

    /// A tensor that reads no further than byte `end` of `storage`. `None` if the storage is shorter
    /// or elsewhere, or in inference mode.
    pub fn cast<'py>(
        &self,
        torch: &Bindings,
        (storage, end): (&Bound<'py, PyAny>, u64),
        (sizes, strides, offset): (&[i64], &[i64], u64),
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        if self.internals.bytes_of(torch, storage).is_none_or(|bytes| bytes < end) {
            return Ok(None);
        }
        let (py, mold) = (storage.py(), self.tensor.bind(storage.py()));
        let args = (mold, PyTuple::new(py, sizes)?, PyTuple::new(py, strides)?, offset);
        let args = args.into_pyobject(py)?;
        // SAFETY: `storage` outlives the loan. The call takes its own reference before it can run any
        // Python code, so another use of the mold from such code finds nothing that it could spoil.
        let tensor = unsafe {
            let slot = &raw mut (*implementation_of::<TensorImpl>(mold)).storage;
            slot.write(implementation_of(storage));
            let tensor = torch.reinterpret.bind(py).call1(args);
            slot.write(self.own_storage as *mut StorageImpl);
            tensor
        }?;
        let fingerprint = |tensor| Header::fingerprint_of(torch, tensor);
        Ok((fingerprint(&tensor) == fingerprint(mold)).then_some(tensor))
    }
}
