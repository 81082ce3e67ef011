//! The text that users read, and the sizes that they type. Takes plain data and does no I/O.

mod census;
pub mod check;
mod demo;
mod failure;
mod hazard;
mod holders;
mod note;
mod offloaded;
mod quantized;
mod refusal;
mod remedy;
mod size;
mod step;
mod table;
mod tally;
mod tiled;
mod tradeoff;

pub use census::{Census, Optimizer};
pub use demo::{DemoRun, demo_difference, demo_table};
pub use failure::{BudgetFailure, Floor, OpSite, ReplayCause, ReplayFailure, Shortfall, Stage};
pub use hazard::Hazard;
pub use holders::{Activation, HolderKind, Holders, Logits};
pub use note::Note;
pub use offloaded::{Obstacle, Offloaded, Offloading, parse_host, transfer_differs};
pub use quantized::Quantized;
pub use refusal::Refusal;
pub use size::{Bytes, Limit, LimitError, LimitKind};
pub use step::{Counting, StepSummary};
pub use table::table;
pub use tally::Tally;
pub use tiled::{Tiled, changed_since_deferred, product_differs};
pub use tradeoff::{Choice, tradeoff_table};
