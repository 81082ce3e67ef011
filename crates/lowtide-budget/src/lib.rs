//! Holds a training step to a memory limit. It decides, and the tape carries out.
//!
//! A [`Session`] owns one thread's tape, its phase, its policy and, while a budget's block is open,
//! the *step* with its meter. [`forward`], [`backward`], [`scopes`] and [`blocks`] drive it as
//! PyTorch's events come. Each *iteration*, a forward and its backward, is measured as a problem for
//! the planner, and the plan is followed when the same iteration comes again.

mod aim;
mod autotuning;
pub mod backward;
pub mod blocks;
mod budget;
mod calls;
pub mod custom;
mod device;
mod error;
pub mod failures;
mod forecast;
pub mod forward;
mod fsdp;
mod host;
pub mod intent;
mod iteration;
mod lean;
mod logits;
mod meter;
mod moment;
pub mod offloading;
mod passthrough;
mod phase;
mod pinning;
mod plans;
mod policy;
mod probe;
mod quantizer;
pub mod refusals;
mod regions;
mod report;
pub mod scopes;
mod session;
mod step;
mod stopwatch;
mod storing;
pub mod tiling;
mod totals;
mod trace;
mod verdict;
mod writes;

pub use budget::{Budget, Precision};
pub use calls::Progress;
pub use device::{DeviceProfile, DeviceTag};
pub use error::Error;
pub use forecast::{Edge, Node, Request};
pub use meter::{Gauge, Reading};
pub use moment::Moment;
pub use passthrough::Passthrough;
pub use report::Report;
pub use session::Session;
pub use trace::Signature;
