//! The traces of one recording, with the names that they share.

use crate::labels::Labels;
use crate::trace::{Device, DeviceKind, Trace};

/// The phase in which lowtide runs forward ops again.
pub const RECOMPUTE: &str = "recompute";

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
    /// What budgets did meanwhile, if any step ran under one.
    pub budget: Option<Budgeting>,
}

/// The summary of the budgeted steps in a recording.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Budgeting {
    /// The device that they were counted on.
    pub device: Device,
    /// How many there were.
    pub steps: u64,
    /// Names and sentences, as `lowtide run` prints them.
    pub figures: Vec<(String, String)>,
    /// Levels of active memory for a chart to mark, such as the limit, by name.
    pub marks: Vec<(String, u64)>,
    /// For each place at which tiling began, the most bytes in one step and a description.
    pub tiled: Vec<(u64, String)>,
}

impl Timeline {
    /// What budgets did on the device of `trace`.
    pub fn budget_of(&self, trace: &Trace) -> Option<&Budgeting> {
        self.budget.as_ref().filter(|budget| budget.device == trace.device)
    }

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
    /// Read from an export of `torch.profiler`.
    Profiler,
}
