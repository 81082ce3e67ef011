//! Changes where a storage's bytes are. Its tensors, their views and versions notice nothing.
//!
//! `UntypedStorage._swap_data_ptr_` would do, but PyTorch 2.11 lacks it, and it makes a storage
//! unresizable.
#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::gauge::Device;

/// In a `c10::StorageImpl`, the pointer follows the virtual table and the reference counts.
const OFFSET: usize = 16;

/// `c10::DataPtr`, as libstdc++ lays it out.
#[repr(C)]
pub struct DataPtr {
    data: usize,
    delete: Option<extern "C" fn(*mut c_void)>,
    context: usize,
    device: [i8; 2],
}

impl DataPtr {
    /// The owner of a block in a tier.
    pub(crate) fn in_tier(address: usize, device: Device) -> DataPtr {
        let device = match device {
            Device::Cpu => [0, -1],
            Device::Cuda(index) => [1, index as i8],
        };
        DataPtr { data: address, delete: Some(crate::tiers::delete), context: address, device }
    }

    /// Whether a new CPU storage, whose bytes are at `address`, has its pointer where we expect it.
    ///
    /// # Safety
    /// Here and below, a storage is the address of a live `c10::StorageImpl` that nobody is using.
    pub unsafe fn is_recognised(storage: usize, address: usize) -> bool {
        // SAFETY: a `StorageImpl` is longer than this, and any bits are numbers.
        let [data, _, context, device] =
            unsafe { ((storage + OFFSET) as *const [usize; 4]).read() };
        (data, context, device as u16) == (address, address, 0xff00)
    }

    /// Whether its bytes come from an allocator, and not from NumPy or another owner.
    ///
    /// # Safety
    /// As below.
    pub unsafe fn is_allocated(storage: usize) -> bool {
        // SAFETY: it is only read.
        let pointer = unsafe { &*((storage + OFFSET) as *const DataPtr) };
        pointer.context == pointer.data
    }

    /// What frees its bytes. Slices of other storages all have the same.
    ///
    /// # Safety
    /// As below.
    pub unsafe fn deleter(storage: usize) -> usize {
        // SAFETY: it is only read.
        unsafe { &*((storage + OFFSET) as *const DataPtr) }.delete.map_or(0, |it| it as usize)
    }

    /// Makes a storage that only borrows a tier's block its owner.
    ///
    /// # Safety
    /// As above, and the layout must have been recognised.
    pub unsafe fn take_over(storage: usize) {
        // SAFETY: a borrowed pointer has nothing to free, so nothing is lost.
        let pointer = unsafe { &mut *((storage + OFFSET) as *mut DataPtr) };
        pointer.context = pointer.data;
        pointer.delete = Some(crate::tiers::delete);
    }

    /// Exchanges the bytes of two storages of one size and device.
    ///
    /// # Safety
    /// As above.
    pub unsafe fn swap(first: usize, second: usize) {
        // SAFETY: a `DataPtr` has no pointer to itself, so moving it is copying its bytes.
        unsafe {
            std::ptr::swap((first + OFFSET) as *mut DataPtr, (second + OFFSET) as *mut DataPtr)
        }
    }
}
