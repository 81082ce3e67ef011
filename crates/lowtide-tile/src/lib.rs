//! Chains of row-wise ops, and how they run a tile of rows at a time.
//!
//! A deferred tensor is a [`Node`]: a matrix that is known by how to make any range of its rows.
//! A [`Schedule`] orders the nodes that one sweep needs, and an [`Evaluator`] makes their tiles through a
//! tensor library's [`Kernels`]. This crate never sees a tensor.

mod count;
mod evaluate;
mod graph;
mod map;
mod node;
mod schedule;
mod sizing;
mod view;
mod widths;

pub use count::{Count, Counted};
pub use evaluate::{Evaluator, Kernels};
pub use graph::Graph;
pub use map::{RowMap, Run};
pub use node::{Body, Grain, Node, Parts};
pub use schedule::{Reading, Schedule};
pub use sizing::{
    BYTES_PER_LOGIT, Demand, FEWEST_ELEMENTS, FEWEST_ROWS, is_worth_tiling, smallest_tile,
    tile_bytes,
};
pub use view::{Lead, RowView, is_in_order};
pub use widths::{NARROWEST, Role, Widths};
