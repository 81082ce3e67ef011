//! Counts tensor bytes by watching PyTorch's allocators.
//!
//! Nothing here links against PyTorch. On Linux the hooks rewrite import slots of libraries that
//! are already loaded. Elsewhere they report [`HookError::Unsupported`], and callers count blocks
//! themselves with [`adopt`].

mod gauge;
#[cfg(target_os = "linux")]
mod hook;
mod system;

pub use gauge::{Device, Reading, Watch, adopt, disown, set_in_use};
#[cfg(target_os = "linux")]
pub use hook::{hook_cpu_allocator, hook_cuda_allocator};
pub use system::available_memory;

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

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hook_cpu_allocator() -> Result<(), HookError> {
    Err(HookError::Unsupported)
}

/// Always fails on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn hook_cuda_allocator() -> Result<(), HookError> {
    Err(HookError::Unsupported)
}
