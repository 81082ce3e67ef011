//! Memory timelines, their files, and models of the CUDA and MPS allocators.
//!
//! Our own files and PyTorch's snapshots both become a [`Timeline`]. Everything else reads that.

mod by_size;
mod chunks;
pub mod cuda;
mod file;
mod fits;
mod gap;
mod labels;
mod levels;
pub mod mps;
mod pickle;
mod ranges;
mod snapshot;
mod timeline;
mod usage;

pub use file::{LoadError, Malformed, SaveError, create_atomically, write_atomically};
pub use fits::{Advice, Failure, Verdict, advise, fits};
pub use gap::Gap;
pub use labels::{Frame, Labels, NameId, StackId};
pub use levels::Level;
pub use timeline::{
    Action, Block, BlockId, Device, DeviceKind, Event, Kind, Lane, Origin, Peaks, Segment,
    SegmentId, Timeline, Trace,
};
pub use usage::{By, Usage};

const MIB: u64 = 1 << 20;
