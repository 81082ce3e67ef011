//! Memory timelines, their files, and models of the CUDA and MPS allocators.
//!
//! Our own files, PyTorch's snapshots and its profiler's exports all become a [`Timeline`].
//! Everything else reads that.

mod by_size;
mod chunks;
pub mod cuda;
mod file;
mod fits;
mod gap;
mod labels;
pub mod mps;
mod pickle;
mod profiler;
mod ranges;
mod roles;
mod shortages;
mod snapshot;
mod sources;
mod timeline;
mod trace;
mod usage;

pub use file::{
    LoadError, Malformed, SaveError, create_atomically, from_bytes, load, to_bytes,
    write_atomically,
};
pub use fits::{Advice, Failure, Verdict, advise, fits};
pub use gap::{Gap, gaps};
pub use labels::{Frame, Labels, NameId, StackId};
pub use shortages::{Shortage, fatal_shortage, shortages};
pub use sources::Author;
pub use timeline::{Budgeting, Origin, RECOMPUTE, Timeline};
pub use trace::{
    Action, Block, BlockId, Device, DeviceKind, Event, Kind, Lack, Lane, Level, Peaks, Segment,
    SegmentId, Trace,
};
pub use usage::{By, Usage, recomputed, usage};

const MIB: u64 = 1 << 20;
