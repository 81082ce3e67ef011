//! Rewrites import slots in PyTorch's libraries, so that their allocators report to the gauges.
//!
//! The hooks only count: each calls the real function with the same arguments. They stay for the
//! life of the process, since blocks allocated under them must be seen when they are freed.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::sync::{Once, OnceLock};

use crate::HookError;
use crate::gauge::{GAUGES, set_in_use};

// `C-unwind`, because a failed allocation throws a C++ exception through the hook.
type Allocate = unsafe extern "C-unwind" fn(usize) -> *mut c_void;
type Free = unsafe extern "C-unwind" fn(*mut c_void);
type Report = unsafe extern "C-unwind" fn(*mut c_void, i64, usize, usize, TorchDevice);

/// `c10::Device`.
#[repr(C)]
#[derive(Clone, Copy)]
struct TorchDevice {
    kind: i8,
    index: i8,
}

const ALLOCATE: &CStr = c"_ZN3c109alloc_cpuEm";
const FREE: &CStr = c"_ZN3c108free_cpuEPv";
const REPORT: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";

static REAL_ALLOCATE: OnceLock<Allocate> = OnceLock::new();
static REAL_FREE: OnceLock<Free> = OnceLock::new();
static REAL_REPORT: OnceLock<Report> = OnceLock::new();

unsafe extern "C-unwind" fn allocate(bytes: usize) -> *mut c_void {
    // SAFETY: the real function gets the argument that its caller meant for it.
    let block = unsafe { REAL_ALLOCATE.wait()(bytes) };
    if !block.is_null() {
        GAUGES.lock().allocated(block as usize, bytes as u64, false);
    }
    block
}

unsafe extern "C-unwind" fn free(block: *mut c_void) {
    // Counted first: once it is free, another thread may be given the same address.
    GAUGES.lock().freed(block as usize);
    // SAFETY: as in `allocate`.
    unsafe { REAL_FREE.wait()(block) }
}

unsafe extern "C-unwind" fn report(
    block: *mut c_void,
    change: i64,
    allocated: usize,
    reserved: usize,
    device: TorchDevice,
) {
    set_in_use(device.index as u8, allocated as u64);
    // SAFETY: as in `allocate`.
    unsafe { REAL_REPORT.wait()(block, change, allocated, reserved, device) }
}

/// Counts every block that PyTorch's CPU allocator hands out from now on.
pub fn hook_cpu_allocator() -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        let library = Library::loaded("libc10.so")?;
        // SAFETY: the mangled names spell out these very signatures.
        unsafe {
            let real = std::mem::transmute::<*mut c_void, Free>(library.find(FREE)?);
            REAL_FREE.get_or_init(|| real);
            let real = std::mem::transmute::<*mut c_void, Allocate>(library.find(ALLOCATE)?);
            REAL_ALLOCATE.get_or_init(|| real);
            // Frees first, so that no block is counted and then missed.
            library.redirect(FREE, free as *const c_void)?;
            library.redirect(ALLOCATE, allocate as *const c_void)
        }
    };
    DONE.get_or_init(install).clone()
}

/// Follows the CUDA caching allocator's totals, which it announces at every allocation and free.
///
/// PyTorch's own peak counter would have to be reset for each op, and it belongs to the user.
pub fn hook_cuda_allocator() -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        let real = Library::loaded("libc10.so")?.find(REPORT)?;
        // SAFETY: the mangled name spells out this very signature.
        unsafe {
            REAL_REPORT.get_or_init(|| std::mem::transmute::<*mut c_void, Report>(real));
            Library::loaded("libc10_cuda.so")?.redirect(REPORT, report as *const c_void)
        }
    };
    DONE.get_or_init(install).clone()
}

/// A loaded library. It is never closed, so the real functions stay where they are.
struct Library(*mut c_void);

impl Library {
    fn loaded(name: &str) -> Result<Library, HookError> {
        let missing = || HookError::Unrecognised(format!("{name} is not loaded"));
        let path = CString::new(name).map_err(|_| missing())?;
        // SAFETY: `path` is a C string, and with RTLD_NOLOAD no new code runs.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() { Err(missing()) } else { Ok(Library(handle)) }
    }

    fn find(&self, symbol: &CStr) -> Result<*mut c_void, HookError> {
        // SAFETY: the handle is open and `symbol` is a C string.
        let address = unsafe { libc::dlsym(self.0, symbol.as_ptr()) };
        if address.is_null() {
            return Err(HookError::Unrecognised(format!("it has no {}", symbol.to_string_lossy())));
        }
        Ok(address)
    }

    /// # Safety
    /// `replacement` must be a function with the signature of `symbol`.
    unsafe fn redirect(&self, symbol: &CStr, replacement: *const c_void) -> Result<(), HookError> {
        survive_forks();
        // SAFETY: the handle is open, and the slot changes by one aligned store.
        let replaced = unsafe {
            plthook::ObjectFile::open_by_handle(self.0)
                .and_then(|object| object.replace(&symbol.to_string_lossy(), replacement))
        };
        replaced.map_err(|error| HookError::Unrecognised(error.to_string()))?.discard();
        Ok(())
    }
}

/// A data-loader worker must not be born with the lock held by a thread that it does not have.
fn survive_forks() {
    extern "C" fn lock() {
        std::mem::forget(GAUGES.lock());
    }
    extern "C" fn unlock() {
        // SAFETY: `lock` took it on this thread just before the fork.
        unsafe { GAUGES.force_unlock() }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers are plain functions that live as long as the process.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock));
    });
}
