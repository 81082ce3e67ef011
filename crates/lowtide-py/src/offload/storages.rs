//! Storages whose bytes are in a tier.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use lowtide_hooks::{Block, DataPtr, Tier};
use lowtide_text::Obstacle;
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;

use crate::devices::Device;
use crate::tensors::{bytes_of, slice_of};
use crate::torch::bindings;

static IS_RECOGNISED: AtomicBool = AtomicBool::new(false);
static SLICE_DELETER: AtomicUsize = AtomicUsize::new(0);

/// Looks for the pointer in `probe`, a new CPU storage. Nothing is moved unless it is found.
#[pyfunction]
pub fn recognise_storages(probe: &Bound<'_, PyAny>) -> PyResult<bool> {
    // SAFETY: `probe` keeps its storage alive.
    let is_found = unsafe { DataPtr::is_recognised(implementation(probe)?, address_of(probe)?) };
    IS_RECOGNISED.store(is_found, Relaxed);
    let slice = probe.get_item(slice_of(probe.py(), 0..1)?)?;
    SLICE_DELETER.store(
        // SAFETY: likewise, and the pointer has been found.
        if is_found { unsafe { DataPtr::deleter(implementation(&slice)?) } } else { 0 },
        Relaxed,
    );
    Ok(is_found)
}

pub fn are_recognised() -> bool {
    IS_RECOGNISED.load(Relaxed)
}

fn implementation(storage: &Bound<'_, PyAny>) -> PyResult<usize> {
    storage.getattr(intern!(storage.py(), "_cdata"))?.extract()
}

pub fn address_of(storage: &Bound<'_, PyAny>) -> PyResult<usize> {
    bindings(storage.py())?.storage_address.bind(storage.py()).call1((storage,))?.extract()
}

/// The address and the block of a storage that is in a tier.
pub fn block_of(storage: &Bound<'_, PyAny>) -> Option<(usize, Block)> {
    let has_blocks = lowtide_hooks::in_tiers().total() > Bytes::ZERO;
    // A deferred tensor's storage refuses to give an address.
    let address = has_blocks.then(|| address_of(storage))?.ok()?;
    Some((address, lowtide_hooks::block_at(address)?))
}

/// A storage of `device` that borrows these bytes.
pub fn over<'py>(
    py: Python<'py>,
    device: &Device,
    (address, bytes): (usize, Bytes),
) -> PyResult<Bound<'py, PyAny>> {
    bindings(py)?.offload.over.bind(py).call1((address, &device.torch_device, bytes.0))
}

/// Its distance from an address at which the CPU's allocator could have put it.
pub fn skew_of(storage: &Bound<'_, PyAny>) -> PyResult<u8> {
    Ok((address_of(storage)? % 64) as u8)
}

/// Whether nothing but the storage owns its bytes, or it is a slice of one of these `files`, as
/// loaders make them. Any other owner, such as NumPy, may go on using them.
pub fn owns_bytes(storage: &Bound<'_, PyAny>, files: &[Range<usize>]) -> PyResult<bool> {
    let (address, own) = (address_of(storage)?, implementation(storage)?);
    // SAFETY: it is alive, and storages are recognised if anything is to be moved.
    let (is_allocated, deleter) = unsafe { (DataPtr::is_allocated(own), DataPtr::deleter(own)) };
    let is_slice = deleter == SLICE_DELETER.load(Relaxed);
    Ok(is_allocated || (is_slice && files.iter().any(|it| it.contains(&address))))
}

/// `old` has the former memory of a storage that [owned](owns_bytes) it, and is about to go.
pub fn give_up(old: Bound<'_, PyAny>) -> PyResult<()> {
    if !owns_bytes(&old, &[])? {
        let address = address_of(&old)?;
        lowtide_hooks::disown(address);
        // SAFETY: they are a loaded file's, and their one storage has other memory now.
        unsafe { lowtide_hooks::discard_loaded(address..address + bytes_of(&old)? as usize) };
    }
    Ok(())
}

/// A new storage of `device`, in `tier`.
pub fn in_tier<'py>(
    py: Python<'py>,
    device: &Device,
    (tier, bytes, skew): (&Tier, Bytes, u8),
) -> PyResult<Result<Bound<'py, PyAny>, Obstacle>> {
    let address = match py.detach(|| lowtide_hooks::allocate_in(tier, bytes, skew)) {
        Ok(address) => address,
        Err(obstacle) => return Ok(Err(obstacle)),
    };
    let storage = over(py, device, (address, bytes))?;
    // SAFETY: it is new and only borrows the block, and a tier is used only if storages are recognised.
    unsafe { DataPtr::take_over(implementation(&storage)?) };
    Ok(Ok(storage))
}

/// Exchanges the bytes of two storages of one size and device, which no running op has in hand.
pub fn swap(first: &Bound<'_, PyAny>, second: &Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: both are alive, and storages are recognised as above.
    unsafe { DataPtr::swap(implementation(first)?, implementation(second)?) };
    Ok(())
}
