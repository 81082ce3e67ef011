//! The traces of one recording, with the names that they share.

use crate::labels::Labels;
use crate::trace::{DeviceKind, Trace};

/// Everything in one file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    /// How it was made.
    pub origin: Origin,
    /// Sentences that every view shows, such as an estimate's assumptions.
    pub notes: Vec<String>,
    /// The names and stacks that the traces refer to.
    pub labels: Labels,
    /// One for each device that was used.
    pub traces: Vec<Trace>,
}

impl Timeline {
    /// The trace that a user most likely means: an accelerator's, with a history, and the fullest.
    pub fn main_trace(&self) -> Option<&Trace> {
        if let [only] = &self.traces[..] {
            return Some(only);
        }
        self.traces.iter().rev().max_by_key(|trace| {
            (trace.has_history(), trace.device.kind != DeviceKind::Cpu, trace.peaks().active)
        })
    }
}

/// How a timeline was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// Measured by `lowtide.profile`.
    #[default]
    Profile,
    /// Predicted by `lowtide.estimate`.
    Estimate,
    /// Read from PyTorch's `_dump_snapshot`.
    Snapshot,
}
