//! Reads and writes the bytes of CPU storages: checksums, and masks packed into bits.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use crate::tensors::{Kind, bytes_of};
use crate::torch::bindings;

/// Lends `work` the bytes of a CPU storage.
///
/// The tape passes only storages that it alone refers to, has just been given by an op, or is
/// allowed to read as an op's input, so nothing resizes or frees them meanwhile.
fn reading<T>(storage: &Bound<'_, PyAny>, work: impl FnOnce(&[u8]) -> T) -> PyResult<T> {
    let (address, bytes) = extent(storage)?;
    // SAFETY: the storage owns these bytes, and `work` runs no Python.
    Ok(work(if address.is_null() {
        &[]
    } else {
        unsafe { std::slice::from_raw_parts(address, bytes) }
    }))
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
    let (address, bytes) = extent(&storage)?;
    // SAFETY: the storage is new and not empty, so these bytes are ours alone. They come from
    // PyTorch's allocator, and `work` only writes them.
    let target = unsafe { std::slice::from_raw_parts_mut(address, bytes) };
    Ok(reading(source, |source| work(source, target))?.then_some(storage))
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
