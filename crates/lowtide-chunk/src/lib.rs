//! The decisions behind `lowtide.chunked`: what to split, where to cut, and what may be joined.
//!
//! It knows arguments and outputs only as lists of [`Leaf`], and memory only as numbers.

mod account;
mod batch;
mod join;
mod probe;
mod ranks;
mod sizer;

pub use account::Account;
pub use batch::{Batch, BatchError, Content, Leaf};
pub use join::{JoinError, Joint};
pub use probe::{Differences, ProbeError, Runs, Schedule, probe_rows};
pub use ranks::{Ranks, UnequalRanks};
pub use sizer::{Cut, Sizer};
