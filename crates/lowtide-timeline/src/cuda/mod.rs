//! A model of PyTorch's CUDA caching allocator, native backend.
//!
//! Not modelled: graph capture, `backend:cudaMallocAsync`, free-memory callbacks, the fallback to
//! a `MemPool` when memory runs out, and fragmentation inside the driver.

mod adopt;
mod allocator;
mod driver;
mod expandable;
mod replay;
mod settings;

pub use allocator::{Allocator, Deferred, Placed, Refusal};
pub(crate) use replay::Workload;
pub use replay::{Replay, lay_out, replay, smallest_capacity};
pub use settings::{Settings, SettingsError};

use crate::MIB;

/// A capacity that is never reached.
pub const UNLIMITED: u64 = 1 << 60;

/// Requests up to this size share small segments.
pub(crate) const SMALL_REQUEST: u64 = MIB;

/// The size of a small segment, and the unit in which the driver hands out memory.
pub(crate) const DRIVER_PAGE: u64 = 2 * MIB;
