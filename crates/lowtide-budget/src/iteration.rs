//! How a step's present iteration is being followed.

use lowtide_units::{Bytes, Nanos};

use crate::passthrough::Passthrough;
use crate::plans::MOST_FORWARDS;
use crate::trace::{Trace, Tracer};

/// More extra forwards than any floor needs.
const THRASHING_FORWARDS: u64 = 20;

#[derive(Default)]
pub(crate) enum Iteration {
    #[default]
    NotBegun,
    Passthrough(Passthrough),
    /// A passthrough has ended early, so what it saved cannot be freed.
    Outgrown,
    Recorded(Box<Recorded>),
    /// Its backward is over. Holds the bytes in use then, and the state that the optimizer adds.
    Update(Bytes),
    /// Its backward has raised, with so many bytes in use, and no optimizer has run since.
    Failed(Bytes),
}

#[derive(Default)]
pub(crate) struct Recorded {
    pub tracer: Tracer,
    /// It follows an [`Iteration::Outgrown`].
    pub is_late: bool,
    /// Everything is freed for a test's sake, so there is nothing to plan.
    pub is_forced: bool,
    /// The limit is out of reach, so it goes on with minimum memory, to measure its floor.
    pub is_over_budget: bool,
    pub has_evicted: bool,
    /// The meter was not read through its backward, so its trace is no measurement.
    pub is_reckoned: bool,
    /// What it saves could leave the device.
    pub may_offload: bool,
    /// It could, and nothing else is leaving, so a plan may have it record less.
    pub may_be_lean: bool,
    pub replay_cost: Nanos,
    pub most_saved: Bytes,
}

impl Iteration {
    pub fn recorded(&self) -> Option<&Recorded> {
        if let Iteration::Recorded(recorded) = self { Some(recorded) } else { None }
    }

    pub fn passthrough(&self) -> Option<&Passthrough> {
        if let Iteration::Passthrough(passthrough) = self { Some(passthrough) } else { None }
    }

    /// Whether autograd may hold tensors of it that the tape knows nothing of.
    pub fn has_unrecorded_part(&self) -> bool {
        matches!(self, Iteration::Passthrough(_) | Iteration::Outgrown)
            || self.recorded().is_some_and(|it| it.is_late)
    }

    pub fn recorded_mut(&mut self) -> Option<&mut Recorded> {
        if let Iteration::Recorded(recorded) = self { Some(recorded) } else { None }
    }

    /// The earlier iteration that it is taken to repeat.
    pub fn precedent(&self) -> Option<&Trace> {
        match self {
            Iteration::Passthrough(passthrough) => Some(&passthrough.trace),
            _ => Some(&self.recorded()?.tracer.cached()?.trace),
        }
    }
}

impl Recorded {
    /// Whether it has recomputed more than `"min"` ever would.
    pub fn is_thrashing(&self) -> bool {
        self.replay_cost > self.tracer.trace().forward_cost * THRASHING_FORWARDS
    }

    /// An op that took `cost` has run again, of ops that took `recorded` together.
    pub fn note_replay(&mut self, cost: Nanos, recorded: Nanos) {
        self.replay_cost += cost;
        self.is_over_budget |= self.replay_cost > recorded * MOST_FORWARDS;
    }

    /// Bytes have left the device, so the limit may be within reach again. But the next iteration
    /// will have other bytes in use at each event.
    pub fn note_relief(&mut self) {
        (self.tracer.traits().is_partial, self.is_over_budget) = (true, false);
    }
}
