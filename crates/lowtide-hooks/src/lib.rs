//! Counts, caches and limits tensor bytes from inside PyTorch's allocators, hides lowtide's
//! dispatch modes from its dispatcher, keeps replays away from its default generators, and gives
//! storages memory off their device.
//!
//! Nothing here links against PyTorch. On Linux the hooks rewrite import slots of libraries that
//! are already loaded. Elsewhere they report [`HookError::Unsupported`], and callers count blocks
//! themselves with [`adopt`].

// Without the hooks, nothing calls the code that serves them.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod arena;
#[cfg(target_os = "linux")]
mod bypass;
mod disk;
#[cfg(target_os = "linux")]
mod dispatcher;
#[cfg(target_os = "linux")]
mod extensions;
mod gauge;
mod generators;
mod getters;
mod handle;
#[cfg(target_os = "linux")]
mod hook;
mod huge;
pub mod journal;
mod mapped;
mod nesting;
mod openmp;
mod outsize;
#[cfg(target_os = "linux")]
mod pages;
mod pinned;
mod pointers;
mod pool;
#[cfg(target_os = "linux")]
mod quiet;
mod regions;
#[cfg(target_os = "linux")]
mod retry;
mod signals;
mod spares;
mod spill;
mod switches;
mod system;
mod thread_state;
mod threads;
mod tiers;

#[cfg(target_os = "linux")]
pub use bypass::{begin_bypass, end_bypass, hook_views};
pub use disk::{Shelf, check_folder};
#[cfg(target_os = "linux")]
pub use dispatcher::{as_dispatched, hide_modes, hook_dispatcher};
#[cfg(target_os = "linux")]
pub use extensions::hook_extensions;
pub use gauge::{Device, Reading, Watch, adopt, disown, set_in_use};
pub use generators::{DrawWatch, Drawn, Generator};
pub use getters::{Getter, StreamGetter, requires_grad};
pub use handle::{PoolHandle, cached_bytes};
#[cfg(target_os = "linux")]
pub use hook::{hook_cpu_allocator, hook_cuda_allocator, hook_interpreter_lock, hook_pool};
pub use huge::prefer_huge_pages;
pub use mapped::read_ahead;
pub use openmp::openmp_team;
pub use outsize::SegmentGuard;
#[cfg(target_os = "linux")]
use pages::System;
pub use pointers::DataPtr;
pub use regions::{discard_loaded, loaded_files};
#[cfg(target_os = "linux")]
pub use retry::{hook_cpu_requests, hook_refusals, last_request};
pub use signals::keeping_action;
pub use spill::{Spill, set_spill};
pub use switches::{set_poison, set_uncounted};
pub use system::available_memory;
pub use thread_state::{ThreadState, ThreadsKeys, thread_state};
pub use threads::others_run_ops;
pub use tiers::{Block, Lease, Tier, allocate_in, block_at, in_tiers, reserve_in};

/// Why an allocator cannot be watched.
#[derive(Clone, Debug, thiserror::Error)]
pub enum HookError {
    /// This operating system has no hook.
    #[error("the allocator can be watched only on Linux")]
    Unsupported,
    /// The library or one of its symbols is not as expected.
    #[error("this build of PyTorch cannot be hooked: {0}")]
    Unrecognised(String),
}

/// A request that a CUDA device's allocator could not serve.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    /// The device's index.
    pub device: u8,
    /// The size asked for.
    pub bytes: u64,
    /// How often this request has been refused before.
    pub attempt: u32,
}

/// What to do about a [`Refusal`].
#[derive(Clone, Debug)]
pub enum Answer {
    /// Let it stand.
    Fail,
    /// Memory has been freed, so ask again.
    Retry,
    /// Serve the request from this tier.
    Spill(Tier),
}

/// What the hook on the CUDA allocator calls, from inside a request and outside the allocator's lock.
#[derive(Clone, Copy, Debug)]
pub struct Remedies {
    /// Frees memory if it can.
    pub relieve: fn(Refusal) -> Answer,
    /// Hears why a tier could not serve a request either.
    pub lacks_room: fn(lowtide_text::Obstacle),
    /// Empties the cache of the device with this index, for a [`SegmentGuard`].
    pub release_cache: fn(u8),
}

/// Sets of dispatch keys, as the bits of a `c10::DispatchKeySet`.
#[derive(Clone, Copy, Debug)]
pub struct DispatchKeys {
    /// A key that the dispatcher excludes for a mode's handler, and for nothing else.
    pub only_for_handlers: u64,
    /// The keys that [`as_dispatched`] puts back.
    pub restored: u64,
}

/// The mode that some ops go past.
#[derive(Clone, Copy, Debug)]
pub struct Bypass {
    /// The address of its Python class, which is never freed.
    pub class: usize,
    /// The dispatch keys that lead to modes, without the bits of any backend.
    pub keys: u64,
    /// Autograd's key, which is excluded inside a kernel.
    pub autograd: u64,
    /// Hears of the newest autograd node after each view that has.
    pub note_view: fn(u64),
}

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hook_views(_: Bypass) -> Result<(), HookError> {
    Err(HookError::Unsupported)
}

/// Every op comes to the mode on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn begin_bypass(_: Device, _: u64, _: std::sync::Weak<[lowtide_units::Bytes]>) {}

/// See [`begin_bypass`].
#[cfg(not(target_os = "linux"))]
pub fn end_bypass() {}

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hook_dispatcher(_: DispatchKeys) -> Result<(), HookError> {
    Err(HookError::Unsupported)
}

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hide_modes(_: usize) -> bool {
    false
}

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hook_refusals(_: Remedies) -> Result<(), HookError> {
    Err(HookError::Unsupported)
}

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hook_extensions(_: fn(*mut std::ffi::c_void) -> bool) -> Result<(), HookError> {
    Err(HookError::Unsupported)
}

/// No request is seen on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn last_request() -> u64 {
    0
}

/// Runs `work` as things are.
#[cfg(not(target_os = "linux"))]
pub fn as_dispatched<T>(work: impl FnOnce(bool) -> T) -> T {
    work(false)
}

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hook_cpu_allocator() -> Result<(), HookError> {
    Err(HookError::Unsupported)
}

#[cfg(not(target_os = "linux"))]
pub use {
    hook_cpu_allocator as hook_cpu_requests, hook_cpu_allocator as hook_cuda_allocator,
    hook_cpu_allocator as hook_interpreter_lock, hook_cpu_allocator as hook_pool,
};

/// There are no pages to pool on this operating system.
#[cfg(not(target_os = "linux"))]
enum System {}

#[cfg(not(target_os = "linux"))]
impl arena::Pages for System {
    fn map(&mut self, _: std::ops::Range<usize>) -> bool {
        match *self {}
    }

    fn unmap(&mut self, _: std::ops::Range<usize>) -> bool {
        match *self {}
    }
}

/// The index of an empty slot, which is added if there is none.
fn vacancy<T>(slots: &mut Vec<Option<T>>) -> usize {
    slots.iter().position(Option::is_none).unwrap_or_else(|| {
        slots.push(None);
        slots.len() - 1
    })
}
