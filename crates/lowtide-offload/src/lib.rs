//! The arithmetic of offloading. It knows sizes and times, and no tensor.

mod choice;
mod gaps;
mod host;
mod order;
mod prefetch;
mod timeline;

pub use choice::{Role, best_moves, choose, runs_of};
pub use gaps::Gaps;
pub use host::HostMemory;
pub use prefetch::{Name, Prefetcher, Transfers, window_for};
pub use timeline::{Lane, Link, Timeline};
