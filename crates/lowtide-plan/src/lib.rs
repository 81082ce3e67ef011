//! Chooses how each value is held between its uses. Knows nothing of tensors, Python or files.
//!
//! A [`Graph`] says which op makes each value. A [`Replayer`] holds any [`Machine`] under a limit
//! by evicting values and making them again: a running step is one machine, and the planner's
//! simulation is another. A [`Problem`] is a measured iteration, the [`Planner`] turns it into a
//! [`Plan`], and [`check`] judges a plan without sharing the planner's logic.

mod anneal;
mod check;
mod evict;
mod graph;
mod greedy;
mod lossy;
mod lowered;
mod machine;
mod plan;
mod planner;
mod problem;
mod replay;
mod search;
pub mod sequence;
mod work;

pub use check::{Outcome, Violation, check};
pub use graph::{
    Graph, Input, Locks, NewOp, Op, OpId, Position, Residence, Value, ValueId, ValueMap,
};
pub use machine::Machine;
pub use plan::{Action, Plan, Stage};
pub use planner::{PlanError, Planner, Solution};
pub use problem::{Event, Form, Problem, Storable};
pub use replay::Replayer;
pub use search::Effort;
pub use work::{Host, Poll, set_host};
