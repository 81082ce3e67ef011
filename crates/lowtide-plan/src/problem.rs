//! An iteration to plan for.
//!
//! Events happen in a fixed order. A value is *held* from the event that makes or needs it until the
//! event that releases it. While held it is resident, and its bytes are part of the events' own
//! figures. Between two holds a plan keeps it in some [`Form`], at its own expense, or makes it again.
//!
//! A value without a producer is a *root*, and is held until it is lost. One that no event makes, as a
//! weight or optimizer state, is there from the start. A plan may store and free a root between uses.

use lowtide_units::{Bytes, Nanos};

use crate::graph::{Graph, ValueId};

/// A way in which a value can be held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Form {
    /// As ops read it.
    #[default]
    Tensor,
    /// One bit for each element of a mask.
    Bits,
    /// Quantized to eight bits.
    Fp8,
    /// Unchanged, in the host's memory.
    Host,
}

impl Form {
    /// Whether it gives back every byte. Any other form may serve an event, but never a replay.
    pub fn is_exact(self) -> bool {
        match self {
            Form::Tensor | Form::Bits | Form::Host => true,
            Form::Fp8 => false,
        }
    }

    /// Whether it takes the device's memory. The way to any other is a lane beside the kernels'.
    pub fn is_on_device(self) -> bool {
        match self {
            Form::Tensor | Form::Bits | Form::Fp8 => true,
            Form::Host => false,
        }
    }
}

/// A form that a value may be stored in.
#[derive(Clone, Copy, Debug)]
pub struct Storable {
    /// The value.
    pub value: ValueId,
    /// The form.
    pub form: Form,
    /// The event that first releases the value. It can be stored as the event before ends.
    pub event: usize,
    /// Its size in that form.
    pub bytes: Bytes,
    /// What storing it takes.
    pub store_cost: Nanos,
    /// What getting it back takes.
    pub load_cost: Nanos,
}

/// One moment of the iteration. Its parts happen in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct Event {
    /// Held values that are let go, and that a plan may keep.
    pub released: Vec<ValueId>,
    /// Held values that are let go and cannot be kept, as when their buffers are overwritten.
    pub lost: Vec<ValueId>,
    /// Whether ops may run again here: each at most once, in the order of first runs.
    pub may_replay: bool,
    /// Bytes beyond a plan's control during those replays.
    pub idle: Bytes,
    /// Values that must now be resident. They are held from here on.
    pub needs: Vec<ValueId>,
    /// Values that the event makes for the first time. They are held from here on.
    pub makes: Vec<ValueId>,
    /// Bytes beyond a plan's control at the event's peak, held values included.
    pub busy: Bytes,
    /// What its own work takes, as far as that is known.
    pub duration: Nanos,
}

/// What to plan.
#[derive(Clone, Debug, Default)]
pub struct Problem {
    /// The values, which start absent, and the ops that may run again.
    pub graph: Graph,
    /// What happens.
    pub events: Vec<Event>,
    /// The forms besides [`Form::Tensor`] that are on offer.
    pub storables: Vec<Storable>,
}

impl Problem {
    /// Whether a search over limits, which plans a dozen times, would get nowhere within its bound.
    pub fn is_too_long_to_search(&self) -> bool {
        self.events.len() > 40_000
    }

    /// The cost of running every op once.
    pub fn forward_cost(&self) -> Nanos {
        self.graph.ops().map(|op| self.graph[op].cost).sum()
    }

    /// No plan that leaves the roots where they are has a lower peak.
    pub fn lower_bound(&self) -> Bytes {
        self.events.iter().map(|event| event.busy).max().unwrap_or_default()
    }
}
