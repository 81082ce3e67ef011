//! Turns what allocators did, or would do, into a labelled timeline. Knows nothing of Python.

pub mod emulate;
mod estimate;
mod headroom;
mod history;
mod ledger;
mod profile;
mod text;
mod thinning;

pub use estimate::Estimate;
pub use headroom::Headroom;
pub use history::{HISTORY_EVENTS, refine};
pub use profile::{Entry, Owner, Phase, Profile, Site};
pub use text::usage_table;
