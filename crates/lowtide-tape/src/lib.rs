//! Records ops, drops saved values and replays them under a limit.
//!
//! The [`Tape`] knows nothing of Python or PyTorch: it drives a [`Backend`]. A *value* is the
//! contents of one storage between two writes. Three invariants keep results identical:
//!
//! 1. A saved value is dropped only when the tape is its sole owner, and is checksummed then.
//! 2. A replayed value is compared with that checksum before backward returns.
//! 3. What cannot be made again is a *root*, and is kept for as long as an op may read it.

mod backend;
mod backward;
mod block;
mod budget;
mod calls;
mod chunks;
mod coast;
mod episode;
mod forecast;
mod holdings;
mod packing;
mod plans;
mod record;
mod region;
mod replay;
mod rounding;
mod saved;
mod stopwatch;
mod tape;
mod tuning;
mod units;
mod values;
mod verdict;
mod writes;

pub use backend::{Backend, Borrowed, DeviceTag, Error, Reading, Site, StorageKey, Verdict};
pub use budget::{Budget, DeviceProfile, Report};
pub use calls::Stage;
pub use chunks::Footprint;
pub use episode::Mark;
pub use forecast::{BackwardGraph, Edge, Gradient, Node, Request};
pub use packing::Codec;
pub use record::{Access, Fresh, Intent, Operand, Pending, Ran};
pub use saved::HandleId;
pub use tape::Tape;
pub use tuning::Search;
pub use verdict::Ending;
