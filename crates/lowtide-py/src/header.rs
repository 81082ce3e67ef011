//! Reads a tensor's geometry and kind from its `TensorImpl`, without calling Python.
#![allow(unsafe_code)]

use lowtide_ops::TensorShape;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::torch::Bindings;

/// With more dimensions, sizes and strides are stored elsewhere.
const MOST_DIMENSIONS: usize = 5;

/// A run of `TensorImpl`'s fields. `lowtide._compat.header` has checked each of them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Header {
    rank: usize,
    sizes: [i64; MOST_DIMENSIONS],
    strides: [i64; MOST_DIMENSIONS],
    pub offset: u64,
    _elements: i64,
    dtype_and_device: u32,
    _flags: u32,
    dispatch_keys: u64,
}

/// Equal only for tensors of one dtype and device that the dispatcher treats alike. Layouts, lazy
/// bits, dispatch handlers and the wrappers of `torch.func` all have dispatch keys.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint(u32, u64);

/// The C++ object behind a tensor's or a storage's Python object, if the self-test has found it.
///
/// # Safety
/// `object` must be one of those.
pub unsafe fn implementation_of<T>(object: &Bound<'_, PyAny>) -> *mut T {
    // SAFETY: the pointer follows the head that all Python objects have.
    unsafe { object.as_ptr().cast::<*mut T>().add(2).read() }
}

impl Header {
    /// `None` if it cannot be read.
    pub fn of(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> Option<Header> {
        Header::of_any_rank(torch, tensor).filter(|header| header.rank <= MOST_DIMENSIONS)
    }

    /// The same for its fingerprint.
    pub fn fingerprint_of(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> Option<Fingerprint> {
        Header::of_any_rank(torch, tensor).map(|header| header.fingerprint())
    }

    fn of_any_rank(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> Option<Header> {
        let offset = torch.header_offset?;
        // SAFETY: the object is a tensor, which keeps its `TensorImpl` alive. The self-test has found
        // the fields in these places, and any bits are a valid header.
        Some(unsafe { implementation_of::<Header>(tensor).byte_add(offset).read() })
    }

    /// Gives a tensor whose header can be read these dispatch `keys`, or takes them away.
    pub fn set_keys(torch: &Bindings, tensor: &Bound<'_, PyAny>, keys: u64, has_them: bool) {
        let Some(offset) = torch.header_offset else { return };
        // SAFETY: as in `of`. PyTorch changes the same word in the same way when it makes a subclass.
        unsafe {
            let own =
                &raw mut (*implementation_of::<Header>(tensor).byte_add(offset)).dispatch_keys;
            *own = if has_them { *own | keys } else { *own & !keys };
        }
    }

    /// Whether the dispatcher would treat both alike, but for these `keys`.
    pub fn is_like(&self, other: &Header, keys: u64) -> bool {
        (self.dtype_and_device, self.dispatch_keys | keys)
            == (other.dtype_and_device, other.dispatch_keys | keys)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint(self.dtype_and_device, self.dispatch_keys)
    }

    pub fn shape(&self, item_bytes: u64) -> TensorShape {
        let numbers = |all: &[i64]| SmallVec::from_slice(&all[..self.rank]);
        TensorShape { sizes: numbers(&self.sizes), strides: numbers(&self.strides), item_bytes }
    }
}
