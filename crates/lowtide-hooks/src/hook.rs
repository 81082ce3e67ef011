//! Rewrites import slots in PyTorch's libraries, so that their allocators report to the gauges.
//!
//! They stay for the life of the process, since blocks allocated under them must be seen when they
//! are freed. The pool sits one level lower, where `alloc_cpu` calls `posix_memalign`, so that a
//! refusal raises PyTorch's own error and no C++ exception is ours to make.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Once, OnceLock};

use crate::HookError;
use crate::arena::Arena;
use crate::gauge::{Device, GAUGES, Totals};
use crate::journal::{self, Change};
use crate::pages::{self, System};
use crate::pool::Answer;
use crate::spares::{ALIGNMENT, Block, SPARE_SIZES};
use crate::switches::{is_uncounted, poison};
use crate::tiers::TIERS;

// `C-unwind`, because a failed allocation throws a C++ exception through the hook.
type Allocate = unsafe extern "C-unwind" fn(usize) -> *mut c_void;
type Free = unsafe extern "C-unwind" fn(*mut c_void);
type Report = unsafe extern "C-unwind" fn(*mut c_void, i64, usize, usize, TorchDevice);
type ReportRefusal = unsafe extern "C-unwind" fn(i64, usize, usize, TorchDevice);
// Python ends a daemon thread by unwinding it from the call that takes the lock.
type ReleaseLock = unsafe extern "C-unwind" fn() -> *mut c_void;
type TakeLock = unsafe extern "C-unwind" fn(*mut c_void);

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
const REPORT_REFUSAL: &CStr = c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE";
const RELEASE_LOCK: &CStr = c"PyEval_SaveThread";
const TAKE_LOCK: &CStr = c"PyEval_RestoreThread";

static REAL_ALLOCATE: OnceLock<Allocate> = OnceLock::new();
static REAL_FREE: OnceLock<Free> = OnceLock::new();
static REAL_REPORT: OnceLock<Report> = OnceLock::new();
static REAL_REPORT_REFUSAL: OnceLock<ReportRefusal> = OnceLock::new();
static REAL_LOCK: OnceLock<(ReleaseLock, TakeLock)> = OnceLock::new();

unsafe extern "C-unwind" fn allocate(bytes: usize) -> *mut c_void {
    // SAFETY: the real function gets the argument that its caller meant for it.
    let block = unsafe { REAL_ALLOCATE.wait()(bytes) };
    if !block.is_null() {
        GAUGES.lock().allocated(block as usize, bytes as u64, false);
        if let Some(pattern) = poison() {
            // SAFETY: the block has `bytes` bytes, and nobody else has it yet.
            fill(unsafe { std::slice::from_raw_parts_mut(block.cast(), bytes) }, pattern);
        }
    }
    block
}

fn fill(block: &mut [MaybeUninit<u8>], pattern: [u8; 4]) {
    let pattern = pattern.map(MaybeUninit::new);
    let (words, rest) = block.as_chunks_mut();
    words.fill(pattern);
    rest.copy_from_slice(&pattern[..rest.len()]);
}

// How often this thread has reached the pool's two hooks.
thread_local!(static POOL_CALLS: Cell<u8> = const { Cell::new(0) });

unsafe extern "C" fn pool_allocate(out: *mut *mut c_void, alignment: usize, bytes: usize) -> c_int {
    POOL_CALLS.set(POOL_CALLS.get().wrapping_add(1));
    let answer = if is_uncounted() {
        Answer::AskTheSystem
    } else {
        let mut gauges = GAUGES.lock();
        let in_use = gauges.host_in_use();
        gauges.pool.request(bytes, alignment, in_use)
    };
    let status = match answer {
        Answer::OutOfMemory => libc::ENOMEM,
        // SAFETY: as in `allocate`.
        Answer::AskTheSystem => unsafe { libc::posix_memalign(out, alignment, bytes) },
        Answer::Block(address) => {
            // SAFETY: the caller of `posix_memalign` passes a place for the address.
            unsafe { out.write(address as *mut c_void) };
            0
        }
    };
    if status != 0 {
        GAUGES.lock().note_refusal(Device::Cpu, bytes as u64);
    }
    status
}

unsafe extern "C" fn pool_free(block: *mut c_void) {
    POOL_CALLS.set(POOL_CALLS.get().wrapping_add(1));
    if pages::contains(block as usize) {
        let mut gauges = GAUGES.lock();
        let in_use = gauges.host_in_use();
        gauges.pool.give_back(block as usize, in_use);
        gauges.note_host_reserve();
        return;
    }
    // SAFETY: the caller gives up a block of `malloc`'s, or passes null, whose size is 0.
    let len = unsafe { libc::malloc_usable_size(block) };
    // SAFETY: as above. Dropping it frees it.
    let spare = unsafe { Block::new(block as usize, len) };
    if SPARE_SIZES.contains(&len) && (block as usize).is_multiple_of(ALIGNMENT) {
        let mut gauges = GAUGES.lock();
        let in_use = gauges.host_in_use();
        gauges.pool.keep_spare(spare, in_use);
    }
}

unsafe extern "C-unwind" fn free(block: *mut c_void) {
    // A raw allocation that was spilled comes back this way.
    if crate::tiers::free(block as usize) {
        return;
    }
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
    let totals = Totals { allocated: allocated as u64, reserved: reserved as u64 };
    GAUGES.lock().reported(device.index as u8, block as usize, change, totals);
    // SAFETY: as in `allocate`.
    unsafe { REAL_REPORT.wait()(block, change, allocated, reserved, device) }
}

unsafe extern "C-unwind" fn report_refusal(
    bytes: i64,
    allocated: usize,
    reserved: usize,
    device: TorchDevice,
) {
    let mut gauges = GAUGES.lock();
    gauges.note(Device::Cuda(device.index as u8), || Change::Reserved(reserved as u64));
    gauges.note_refusal(Device::Cuda(device.index as u8), bytes as u64);
    drop(gauges);
    crate::retry::note_refusal(device.index as u8);
    // SAFETY: as in `allocate`.
    unsafe { REAL_REPORT_REFUSAL.wait()(bytes, allocated, reserved, device) }
}

unsafe extern "C-unwind" fn release_lock() -> *mut c_void {
    let mark = 0u8;
    crate::threads::note_op();
    crate::bypass::note_lock(true);
    journal::before_release(&raw const mark as usize);
    // SAFETY: as in `allocate`.
    unsafe { REAL_LOCK.wait().0() }
}

unsafe extern "C-unwind" fn take_lock(thread: *mut c_void) {
    // SAFETY: as in `allocate`.
    unsafe { REAL_LOCK.wait().1(thread) };
    crate::bypass::note_lock(false);
    let mark = 0u8;
    journal::after_acquire(&raw const mark as usize);
}

/// Follows PyTorch as it gives up the interpreter's lock to run an op, and takes it back.
pub fn hook_interpreter_lock() -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        let process = Library::process();
        let (release, take) = (process.find(RELEASE_LOCK)?, process.find(TAKE_LOCK)?);
        let library = Library::loaded("libtorch_python.so")?;
        // SAFETY: these are the signatures in Python's stable ABI.
        unsafe {
            let release = std::mem::transmute::<*mut c_void, ReleaseLock>(release);
            let take = std::mem::transmute::<*mut c_void, TakeLock>(take);
            REAL_LOCK.get_or_init(|| (release, take));
            library.redirect(RELEASE_LOCK, release_lock as *const c_void)?;
            library.redirect(TAKE_LOCK, take_lock as *const c_void)
        }
    };
    DONE.get_or_init(install).clone()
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

/// Puts the pool under PyTorch's CPU allocator. It does nothing until a [`crate::PoolHandle`] opens.
pub fn hook_pool() -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        hook_cpu_allocator()?;
        let library = Library::loaded("libc10.so")?;
        // SAFETY: these have the signatures of the C functions, and the probe is freed once.
        unsafe {
            library.redirect(c"free", pool_free as *const c_void)?;
            library.redirect(c"posix_memalign", pool_allocate as *const c_void)?;
            POOL_CALLS.set(0);
            REAL_FREE.wait()(REAL_ALLOCATE.wait()(1));
        }
        // A pooled block that reached the real `free` would crash the process.
        if POOL_CALLS.get() != 2 {
            return Err(HookError::Unrecognised("it has an allocator of its own".into()));
        }
        if let Some((system, span)) = System::reserve() {
            GAUGES.lock().pool.provide(Arena::new(system, span), pages::page_size());
            // What `malloc` has cached from earlier steps would now lie idle beside the pool.
            #[cfg(target_env = "gnu")]
            // SAFETY: it only returns free pages to the system.
            unsafe {
                libc::malloc_trim(0);
            }
        }
        Ok(())
    };
    DONE.get_or_init(install).clone()
}

/// Follows the totals of CUDA's or ROCm's caching allocator, which announces them at every change.
///
/// PyTorch's own peak counter would have to be reset for each op, and it belongs to the user.
pub fn hook_cuda_allocator() -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        let core = Library::loaded("libc10.so")?;
        let library = Library::loaded("libc10_hip.so").or(Library::loaded("libc10_cuda.so"))?;
        let (real, refusal) = (core.find(REPORT)?, core.find(REPORT_REFUSAL)?);
        // SAFETY: the mangled names spell out these very signatures.
        unsafe {
            REAL_REPORT.get_or_init(|| std::mem::transmute::<*mut c_void, Report>(real));
            REAL_REPORT_REFUSAL
                .get_or_init(|| std::mem::transmute::<*mut c_void, ReportRefusal>(refusal));
            library.redirect(REPORT_REFUSAL, report_refusal as *const c_void)?;
            library.redirect(REPORT, report as *const c_void)
        }
    };
    DONE.get_or_init(install).clone()
}

/// A loaded library. It is never closed, so the real functions stay where they are.
pub(crate) struct Library(*mut c_void);

// SAFETY: the dynamic linker takes its handles from any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// All that the process has loaded globally.
    pub fn process() -> Library {
        Library(libc::RTLD_DEFAULT)
    }

    pub fn loaded(name: &str) -> Result<Library, HookError> {
        let missing = || HookError::Unrecognised(format!("{name} is not loaded"));
        let path = CString::new(name).map_err(|_| missing())?;
        // SAFETY: `path` is a C string, and with RTLD_NOLOAD no new code runs.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() { Err(missing()) } else { Ok(Library(handle)) }
    }

    pub fn find(&self, symbol: &CStr) -> Result<*mut c_void, HookError> {
        // SAFETY: the handle is open and `symbol` is a C string.
        let address = unsafe { libc::dlsym(self.0, symbol.as_ptr()) };
        if address.is_null() {
            return Err(HookError::Unrecognised(format!("it has no {}", symbol.to_string_lossy())));
        }
        Ok(address)
    }

    /// # Safety
    /// `replacement` must be a function with the signature of `symbol`.
    pub unsafe fn redirect(
        &self,
        symbol: &CStr,
        replacement: *const c_void,
    ) -> Result<(), HookError> {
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

/// A data-loader worker must not be born with its parent's limit, or with the lock held by a thread
/// that it does not have.
fn survive_forks() {
    extern "C" fn lock() {
        std::mem::forget((GAUGES.lock(), TIERS.lock()));
    }
    extern "C" fn unlock() {
        // SAFETY: `lock` took them on this thread just before the fork.
        unsafe {
            TIERS.force_unlock();
            GAUGES.force_unlock();
        }
    }
    extern "C" fn start_child() {
        unlock();
        crate::set_poison(None);
        journal::close();
        TIERS.lock().start_child();
        GAUGES.lock().pool.reset_in_child();
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers are plain functions that live as long as the process.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(lock), Some(unlock), Some(start_child));
    });
}
