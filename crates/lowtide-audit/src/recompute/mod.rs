//! Does PyTorch's checkpoint's second run repeat its first?
//!
//! Both runs are recorded as streams of ops, with a sketch of each value. Streams may differ
//! harmlessly, so a `Region` first asks whether backward or the model's state is affected. Only
//! then does it walk the aligned streams to the first divergence and name its cause.

mod align;
mod cause;
mod checkpoint;
mod diverge;
mod histories;
mod region;
mod sketch;
mod stream;
mod watch;

pub use checkpoint::Checkpoint;
pub use region::Ending;
use region::Region;
pub use sketch::Sketch;
pub use stream::Seen;
use stream::{Action, Event, History, Origin, Stream};
pub use watch::Watch;
