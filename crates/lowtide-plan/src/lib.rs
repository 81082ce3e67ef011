//! Chooses what to keep and what to recompute. Knows nothing of tensors, Python or files.
//!
//! A [`Graph`] says which op makes each value. A [`Replayer`] holds any [`Machine`] under a limit
//! by evicting values and making them again: the live tape is one machine, and the planner's
//! simulation is another. A [`Problem`] is a measured timeline, [`solve`] turns it into a
//! [`Plan`], and [`check`] judges a plan without sharing the planner's logic.

mod anneal;
mod check;
mod evict;
mod graph;
mod greedy;
mod plan;
mod problem;
mod replay;
mod rounding;
mod search;
mod sequence;

pub use check::{Outcome, Violation, check};
pub use graph::{Graph, Input, NewOp, Op, OpId, Residence, Value, ValueId, ValueMap};
pub use plan::Plan;
pub use problem::{Problem, Step};
pub use replay::{Machine, Replayer};
pub use rounding::{Roundable, after_rounding, solve_rounding};
pub use search::{Effort, Solution, frontier, lowest, polish, solve};
pub use sequence::SequenceOp;
