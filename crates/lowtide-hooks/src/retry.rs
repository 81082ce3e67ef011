//! Asks the CUDA allocator again after a refusal, once memory has been freed, or spills the request.
//!
//! A node of backward cannot be run twice, so this happens inside the allocation: `retry.cpp` takes
//! the place of the allocator's virtual `allocate`. By then the allocator has let go of its lock.
//! `raw_alloc` is left alone: its slot moves between releases, and no guess is safe to try.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_uint, c_void};
use std::sync::OnceLock;

use lowtide_units::Bytes;

use crate::hook::Library;
use crate::{Answer, DataPtr, Device, HookError, Refusal, Remedies};

const GET_ALLOCATOR: &CStr = c"_ZN3c1012GetAllocatorERKNS_10DeviceTypeE";
/// Two values of `c10::DeviceType`.
const CPU: i8 = 0;
const CUDA: i8 = 1;
/// In the table of `c10::Allocator`, it follows the two destructors.
const ALLOCATE_SLOT: usize = 2;

struct Hook {
    /// The address of the real `allocate`.
    allocate: usize,
    remedies: Remedies,
}

static HOOK: OnceLock<Hook> = OnceLock::new();
/// The virtual table's slot for the CPU's allocator, and the real `allocate`.
static CPU_HOOK: OnceLock<(usize, usize)> = OnceLock::new();

thread_local! {
    /// The device that has refused this thread's present request.
    static REFUSED: Cell<Option<u8>> = const { Cell::new(None) };
    static LAST_REQUEST: Cell<usize> = const { Cell::new(0) };
}

unsafe extern "C-unwind" {
    /// Only its address is used.
    fn lowtide_allocate();
}

pub(crate) fn note_refusal(device: u8) {
    REFUSED.set(Some(device));
}

/// The real `allocate` of the allocator with this virtual `table`, if that is the CPU's.
fn allocate_on_cpu(table: &*mut usize) -> Option<usize> {
    let slot = table.wrapping_add(ALLOCATE_SLOT) as usize;
    CPU_HOOK.get().filter(|hook| hook.0 == slot).map(|hook| hook.1)
}

#[unsafe(no_mangle)]
extern "C" fn lowtide_set_inside(allocator: &*mut usize, is_inside: bool) {
    if allocate_on_cpu(allocator).is_none() {
        crate::quiet::set_inside(is_inside);
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn lowtide_before_allocate(
    allocator: &*mut usize,
    bytes: usize,
    spilled: &mut DataPtr,
) -> usize {
    let on_cpu = allocate_on_cpu(allocator);
    REFUSED.set(None);
    if let Some(pointer) = crate::spill::by_level(on_cpu.is_none(), Bytes(bytes as u64)) {
        *spilled = pointer;
    }
    if let Some(allocate) = on_cpu {
        return allocate;
    }
    if let Some(device) = crate::outsize::release_before(bytes as u64) {
        (HOOK.wait().remedies.release_cache)(device);
    }
    LAST_REQUEST.set(bytes);
    HOOK.wait().allocate
}

#[unsafe(no_mangle)]
extern "C-unwind" fn lowtide_after_failure(
    bytes: usize,
    attempt: c_uint,
    spilled: &mut DataPtr,
) -> bool {
    let Some((device, Hook { remedies, .. })) = REFUSED.take().zip(HOOK.get()) else {
        return false;
    };
    match (remedies.relieve)(Refusal { device, bytes: bytes as u64, attempt }) {
        Answer::Fail => false,
        Answer::Retry => true,
        Answer::Spill(tier) => {
            let address = crate::tiers::allocate_in(&tier, Bytes(bytes as u64), 0);
            let served = address.map(|it| *spilled = DataPtr::in_tier(it, Device::Cuda(device)));
            served.map_err(remedies.lacks_room).is_ok()
        }
    }
}

/// The size that this thread last asked the hooked allocator for, which proves that the hook works.
pub fn last_request() -> u64 {
    LAST_REQUEST.get() as u64
}

/// From now on, a refused request is made again for as long as `remedies` say so. Only the
/// first call counts. CUDA must have started, with its native allocator.
pub fn hook_refusals(remedies: Remedies) -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        // What follows a refusal may call CUDA's own runtime, which ROCm does not have.
        Library::loaded("libc10_cuda.so")?;
        crate::hook_cuda_allocator()?;
        let slot = allocate_slot(CUDA)?;
        // SAFETY: every allocator's table has that slot, and `retry.cpp` has its signature.
        unsafe {
            HOOK.get_or_init(|| Hook { allocate: *slot, remedies });
            overwrite(slot, lowtide_allocate as *const c_void as usize)
        }
    };
    DONE.get_or_init(install).clone()
}

/// From now on, the CPU's requests can be [spilled](crate::set_spill).
pub fn hook_cpu_requests() -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        crate::hook_cpu_allocator()?;
        let slot = allocate_slot(CPU)?;
        // SAFETY: as for CUDA's.
        unsafe {
            CPU_HOOK.get_or_init(|| (slot as usize, *slot));
            overwrite(slot, lowtide_allocate as *const c_void as usize)
        }
    };
    DONE.get_or_init(install).clone()
}

fn allocate_slot(device_type: i8) -> Result<*mut usize, HookError> {
    type Get = unsafe extern "C-unwind" fn(*const i8) -> *const *mut usize;
    let get = Library::loaded("libc10.so")?.find(GET_ALLOCATOR)?;
    // SAFETY: the mangled name spells out this signature, and an allocator is never freed.
    Ok(unsafe { (*std::mem::transmute::<*mut c_void, Get>(get)(&device_type)).add(ALLOCATE_SLOT) })
}

/// # Safety
/// `slot` must be a word of a loaded library's data that may take `value`.
unsafe fn overwrite(slot: *mut usize, value: usize) -> Result<(), HookError> {
    let failure = || HookError::Unrecognised("its allocator's table cannot be written".into());
    let is_writable = is_writable(slot as usize).ok_or_else(failure)?;
    let size = crate::pages::page_size();
    let page = slot.map_addr(|address| address / size * size).cast();
    // SAFETY: the page holds data, and is left as it was. The slot changes by one aligned store.
    unsafe {
        if libc::mprotect(page, size, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return Err(failure());
        }
        slot.write_volatile(value);
        if !is_writable {
            libc::mprotect(page, size, libc::PROT_READ);
        }
    }
    Ok(())
}

/// `None` unless `address` is in a page of data.
fn is_writable(address: usize) -> Option<bool> {
    let region = crate::regions::regions().into_iter().find(|it| it.addresses.contains(&address));
    region.filter(|it| !it.is_executable).map(|it| it.is_writable)
}
