//! The text that users read, and the sizes that they type. Takes plain data and does no I/O.

pub mod check;
mod demo;
mod failure;
mod hazard;
mod note;
mod quantized;
mod size;
mod step;
mod table;
mod tally;
mod tradeoff;

pub use demo::{DemoRun, demo_difference, demo_table};
pub use failure::{BudgetFailure, Floor, OpSite, ReplayCause, ReplayFailure, Shortfall};
pub use hazard::Hazard;
pub use note::Note;
pub use quantized::Quantized;
pub use size::{Bytes, Limit, LimitError, LimitKind};
pub use step::{Counting, Holder, HolderKind, StepSummary};
pub use table::table;
pub use tally::Tally;
pub use tradeoff::{Choice, tradeoff_table};
