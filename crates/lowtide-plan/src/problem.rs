//! A timeline to plan for.
//!
//! Steps happen in a fixed order. A value is *held* from the step that makes or needs it until the
//! step that gives it up. While held it is resident, and its bytes are part of the steps' own
//! figures. Between two holds the planner either keeps it, at its own expense, or makes it again.

use crate::graph::{Graph, ValueId};

/// One moment of the timeline. Its parts happen in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// Held values that are let go, and that the planner may keep.
    pub offers: Vec<ValueId>,
    /// Held values that are let go and cannot be kept, because their buffers were overwritten.
    pub losses: Vec<ValueId>,
    /// Whether ops may run again here: each at most once, in the order of first runs.
    pub may_replay: bool,
    /// Bytes beyond the planner's control during those replays.
    pub idle: u64,
    /// Values that must now be resident. They are held from here on.
    pub needs: Vec<ValueId>,
    /// Values that the step makes for the first time. They are held from here on.
    pub makes: Vec<ValueId>,
    /// Bytes beyond the planner's control at the step's peak, held values included.
    pub busy: u64,
}

/// What to plan. Every value in `graph` has a producer and starts absent; roots are left out.
#[derive(Clone, Debug, Default)]
pub struct Problem {
    /// The ops that may run again.
    pub graph: Graph,
    /// The timeline.
    pub steps: Vec<Step>,
}

impl Problem {
    /// Whether a search over limits, which plans a dozen times, would take minutes.
    pub fn is_too_long_to_search(&self) -> bool {
        self.steps.len() > 40_000
    }

    /// The cost of running every op once.
    pub fn forward_cost(&self) -> u64 {
        self.graph.ops().map(|op| self.graph[op].cost).sum()
    }

    /// No plan has a lower peak.
    pub fn lower_bound(&self) -> u64 {
        self.steps.iter().map(|step| step.busy).max().unwrap_or(0)
    }
}
