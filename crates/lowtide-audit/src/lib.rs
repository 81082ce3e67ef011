//! Compares results, aligns op streams and words the findings.
//!
//! It knows tensors only as bytes and strides, behind [`Tensor`]. Whatever has to run an op does
//! so through [`kernel::Bench`], [`formula::Function`] or [`compiled::Graph`].

mod array;
mod audit;
pub mod compiled;
pub mod derivative;
mod dtype;
mod finding;
pub mod formula;
pub mod kernel;
mod ledger;
mod nodes;
pub mod recompute;
mod schedule;
mod slabs;
mod spec;
mod tensor;
mod words;

pub use array::{Array, View, ViewMut};
pub use audit::{Audit, COMPILED, Caller, Duty};
pub use dtype::Dtype;
pub use finding::{Finding, Kind, Phase, Place, Site, Verdict};
pub use ledger::{Ledger, Unchecked};
pub use nodes::NodeSites;
pub use schedule::groups;
pub use slabs::set_threads;
pub use spec::Spec;
pub use tensor::{IsAlive, Tensor, device_of};
