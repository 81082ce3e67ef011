//! Does a stock checkpoint's second run repeat its first?
//!
//! Both runs are recorded as streams of ops, with a sketch of each value. Streams may differ
//! harmlessly, so a [`Region`] first asks whether backward or the model's state is affected. Only
//! then does it walk the aligned streams to the first divergence and name its cause.

mod align;
mod cause;
mod diverge;
mod region;
mod sketch;
mod stream;

pub use region::{Ending, Region};
pub use sketch::Sketch;
pub use stream::{Action, Event, History, Origin, Seen, Stream};
