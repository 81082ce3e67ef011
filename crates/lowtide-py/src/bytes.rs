//! Reads and writes the bytes of CPU storages: checksums, bit packing and FP8.
#![allow(unsafe_code)]

use std::ops::Range;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::tensors::{Kind, bytes_of};
use crate::torch::bindings;

/// Lends `work` the bytes of a CPU storage.
///
/// The tape passes only storages that it alone refers to, has just been given by an op, or is
/// allowed to read as an op's input, so nothing resizes or frees them meanwhile.
pub fn reading<T>(storage: &Bound<'_, PyAny>, work: impl FnOnce(&[u8]) -> T) -> PyResult<T> {
    let (address, bytes) = extent(storage)?;
    if address.is_null() {
        return Ok(work(&[]));
    }
    // SAFETY: the storage owns these bytes, and `work` runs no Python.
    Ok(work(unsafe { std::slice::from_raw_parts(address, bytes) }))
}

/// Lends `work` the bytes of a new CPU storage, which is not empty and which nobody else has.
pub fn writing<T>(storage: &Bound<'_, PyAny>, work: impl FnOnce(&mut [u8]) -> T) -> PyResult<T> {
    let (address, bytes) = extent(storage)?;
    // SAFETY: these bytes are ours alone. They come from PyTorch's allocator, and `work` only
    // writes them.
    Ok(work(unsafe { std::slice::from_raw_parts_mut(address, bytes) }))
}

/// A new CPU storage of `bytes` bytes, filled by `work`; `None` if that returns false.
fn filled<'py>(
    py: Python<'py>,
    kind: &Kind,
    bytes: u64,
    source: &Bound<'py, PyAny>,
    work: impl FnOnce(&[u8], &mut [u8]) -> bool,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let storage = kind.allocate(py, bytes)?;
    let is_filled = writing(&storage, |target| reading(source, |source| work(source, target)))??;
    Ok(is_filled.then_some(storage))
}

fn extent(storage: &Bound<'_, PyAny>) -> PyResult<(*mut u8, usize)> {
    let address = bindings(storage.py())?.storage_address.bind(storage.py()).call1((storage,))?;
    Ok((address.extract::<usize>()? as *mut u8, bytes_of(storage)? as usize))
}

pub fn checksum(storage: &Bound<'_, PyAny>) -> PyResult<u64> {
    reading(storage, lowtide_codec::checksum)
}

/// `None` if `mask` has more than two distinct elements.
pub fn pack<'py>(
    mask: &Bound<'py, PyAny>,
    kind: &Kind,
    bytes: u64,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let width = kind.item_bytes as usize;
    filled(mask.py(), kind, bytes, mask, |mask, bits| lowtide_codec::pack(mask, width, bits))
}

pub fn unpack<'py>(
    bits: &Bound<'py, PyAny>,
    kind: &Kind,
    bytes: u64,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let width = kind.item_bytes as usize;
    filled(bits.py(), kind, bytes, bits, |bits, mask| lowtide_codec::unpack(bits, width, mask))
}

/// Some bytes of a CPU tensor's storage, which it keeps alive.
pub struct Span<'py> {
    _storage: Bound<'py, PyAny>,
    addresses: Range<usize>,
}

impl<'py> Span<'py> {
    /// `bytes` counts from the start of the storage, and must lie inside it.
    pub fn new(tensor: &Bound<'py, PyAny>, bytes: Range<usize>) -> PyResult<Self> {
        // FP8 layers also work with no budget, and so before the bindings are there.
        let (py, storage) =
            (tensor.py(), tensor.call_method0(intern!(tensor.py(), "untyped_storage"))?);
        let is_cpu = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?;
        let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let is_backed = start != 0 && bytes.end as u64 <= bytes_of(&storage)?;
        if !is_cpu || !(is_backed || bytes.is_empty()) {
            return Err(PyValueError::new_err(
                "the FP8 codec was given a tensor with no data on the CPU\nhelp: move the layer and \
                 its input to one device, and gather sharded weights before using them",
            ));
        }
        Ok(Span { _storage: storage, addresses: start + bytes.start..start + bytes.end })
    }

    fn overlaps(&self, other: &Span<'_>) -> bool {
        let (ours, theirs) = (&self.addresses, &other.addresses);
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }
}

/// Lends `work` the bytes of an op's arguments and of its new results, without the GIL.
pub fn lend<const READ: usize, const WRITTEN: usize, T: Send>(
    py: Python<'_>,
    arguments: [Option<&Span<'_>>; READ],
    results: [&Span<'_>; WRITTEN],
    work: impl FnOnce([Option<&[u8]>; READ], [&mut [u8]; WRITTEN]) -> T + Send,
) -> PyResult<T> {
    for (index, result) in results.iter().enumerate() {
        let mut others = arguments.iter().flatten().chain(&results[..index]);
        if others.any(|other| other.overlaps(result)) {
            return Err(PyValueError::new_err("each result of the codec needs bytes of its own"));
        }
    }
    let read = |span: &Span<'_>| match &span.addresses {
        addresses if addresses.is_empty() => &[][..],
        // SAFETY: `Span::new` found these bytes inside a storage that the span keeps alive. As with
        // PyTorch's own kernels, no other thread may resize or write an argument of a running op.
        it => unsafe { std::slice::from_raw_parts(it.start as *const u8, it.len()) },
    };
    let write = |span: &Span<'_>| match &span.addresses {
        addresses if addresses.is_empty() => &mut [][..],
        // SAFETY: as above, and no other span has any of these bytes.
        it => unsafe { std::slice::from_raw_parts_mut(it.start as *mut u8, it.len()) },
    };
    let (arguments, results) = (arguments.map(|span| span.map(read)), results.map(write));
    Ok(py.detach(|| work(arguments, results)))
}
