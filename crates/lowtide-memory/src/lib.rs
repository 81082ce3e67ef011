//! Memory timelines, their files, and models of the CUDA and MPS allocators.

mod labels;
mod timeline;

pub use labels::{Frame, Labels, NameId, StackId};
pub use timeline::{
    Action, Block, BlockId, Device, DeviceKind, Event, Kind, Lane, Origin, Peaks, Segment,
    SegmentId, Timeline, Trace,
};
