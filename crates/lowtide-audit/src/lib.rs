//! Compares results, aligns op streams and words the findings.
//!
//! It knows tensors only as bytes and strides. Whatever has to run an op does so through
//! [`kernel::Lab`] or [`formula::Function`].

mod array;
mod dtype;
mod finding;
pub mod formula;
pub mod kernel;
mod ledger;
pub mod recompute;
mod schedule;
mod slabs;
mod spec;
mod words;

pub use array::{Array, View, ViewMut};
pub use dtype::Dtype;
pub use finding::{Finding, Kind, Phase, Place, Site};
pub use ledger::{Ledger, Unchecked};
pub use schedule::{Duty, Names, Schedule};
pub use slabs::set_threads;
pub use spec::Spec;
