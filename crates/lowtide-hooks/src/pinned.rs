//! Host memory that CUDA's kernels can address. It comes straight from the runtime, because
//! PyTorch's pinned allocator rounds each request up to a power of two.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::LazyLock;

use lowtide_text::Obstacle;
use lowtide_units::Bytes;

/// `cudaHostAllocPortable | cudaHostAllocMapped`.
const FLAGS: c_uint = 3;
/// A real runtime gives whole pages, and promises less.
const ALIGNMENT: usize = 512;

struct Runtime {
    allocate: unsafe extern "C" fn(*mut *mut c_void, usize, c_uint) -> c_int,
    free: unsafe extern "C" fn(*mut c_void) -> c_int,
    clear_error: unsafe extern "C" fn() -> c_int,
    synchronize: unsafe extern "C" fn() -> c_int,
    get_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    set_device: unsafe extern "C" fn(c_int) -> c_int,
}

/// # Safety
/// `F` must be the type of the runtime's function `name`.
#[cfg(target_os = "linux")]
unsafe fn find<F>(name: &CStr) -> Option<F> {
    use crate::hook::Library;
    // In the order of the dynamic linker, so that it is the one that PyTorch calls.
    let local = |_| Library::loaded("libc10_cuda.so")?.find(name);
    let address = Library::process().find(name).or_else(local).ok()?;
    // SAFETY: the caller vouches for the type, which is a pointer.
    Some(unsafe { std::mem::transmute_copy(&address) })
}

#[cfg(not(target_os = "linux"))]
unsafe fn find<F>(_: &CStr) -> Option<F> {
    None
}

// SAFETY: these are the signatures in `cuda_runtime_api.h`.
static RUNTIME: LazyLock<Option<Runtime>> = LazyLock::new(|| unsafe {
    Some(Runtime {
        allocate: find(c"cudaHostAlloc")?,
        free: find(c"cudaFreeHost")?,
        clear_error: find(c"cudaGetLastError")?,
        synchronize: find(c"cudaDeviceSynchronize")?,
        get_device: find(c"cudaGetDevice")?,
        set_device: find(c"cudaSetDevice")?,
    })
});

pub(crate) struct Pinned(usize);

impl Pinned {
    pub fn new(len: u64) -> Result<Pinned, Obstacle> {
        let runtime = RUNTIME.as_ref().ok_or(Obstacle::PinRefused(Bytes(len)))?;
        let mut start = std::ptr::null_mut();
        // SAFETY: `start` is a place for the address. A refusal would be the next kernel's error.
        unsafe {
            if (runtime.allocate)(&mut start, len as usize + ALIGNMENT, FLAGS) != 0 {
                (runtime.clear_error)();
                return Err(Obstacle::PinRefused(Bytes(len)));
            }
        }
        Ok(Pinned(start as usize))
    }

    pub fn address(&self) -> u64 {
        self.0.next_multiple_of(ALIGNMENT) as u64
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: no block is left in it, and the call waits for the kernels that are queued.
        RUNTIME.iter().for_each(|runtime| _ = unsafe { (runtime.free)(self.0 as *mut c_void) });
    }
}

pub(crate) fn current_device() -> Option<u8> {
    let mut index = 0;
    // SAFETY: `index` is a place for the answer.
    let status = unsafe { (RUNTIME.as_ref()?.get_device)(&mut index) };
    (status == 0).then_some(index as u8)
}

/// Waits for all the work on a device. An error stays pending, for PyTorch to raise.
pub(crate) fn synchronize(index: u8) {
    let Some((runtime, current)) = RUNTIME.as_ref().zip(current_device()) else { return };
    // SAFETY: these take only numbers, and the current device is put back.
    unsafe {
        (runtime.set_device)(index.into());
        (runtime.synchronize)();
        (runtime.set_device)(current.into());
    }
}

/// How much more may be pinned, if that is at least `wanted`. A `size` is taken on trust.
pub(crate) fn allowed(size: Option<Bytes>, held: Bytes, wanted: Bytes) -> Result<Bytes, Obstacle> {
    let (room, obstacle) = match size {
        Some(size) => (size.above(held), Obstacle::HostSize(size)),
        None => {
            let host = crate::system::host_memory();
            let (reserve, ranks) = (host.reserve(), host.ranks);
            (host.spare(held), Obstacle::HostShort { wanted, held, reserve, ranks })
        }
    };
    if room >= wanted { Ok(room) } else { Err(obstacle) }
}
