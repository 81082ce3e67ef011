//! Turns what allocators did, or would do, into a labelled timeline. Knows nothing of Python.

mod budgeted;
mod calls;
pub mod emulate;
mod estimate;
mod events;
mod history;
mod ledger;
mod models;
mod profile;
mod text;

pub use budgeted::{BudgetTerms, Budgeted};
pub use calls::{Calls, Code};
pub use estimate::{Circumstances, Estimate};
pub use history::{HISTORY_EVENTS, refine};
pub use models::{ModelId, Models};
pub use profile::{Entry, Owner, Phase, Profile, Site};
pub use text::usage_table;
