//! What autograd is doing on a session's thread.

use lowtide_plan::{Position, ValueId};
use lowtide_tape::HandleId;

use crate::forecast::{Forecast, Request};

pub(crate) enum Phase {
    /// No op is recorded, so that data loading and optimizers cost nothing.
    Idle,
    /// From the first op that needs gradients, or the first checkpoint.
    Forward,
    Backward(Box<Backward>),
}

/// A backward in progress.
pub(crate) struct Backward {
    pub request: Request,
    pub forecast: Forecast,
    /// Ops that it runs under the dispatch mode are recorded, as in a reentrant checkpoint.
    pub is_recording: bool,
    /// The node that saved what was unpacked last.
    pub node: Option<u64>,
    /// How far back along the tape it has come.
    pub position: Position,
    /// The handle being unpacked.
    pub handle: Option<HandleId>,
    /// The first position of the checkpoint region that was last replayed in one go.
    pub whole_from: Option<Position>,
    pub replayed: Vec<ValueId>,
    /// Handles from this one on were packed inside it, as by a reentrant checkpoint.
    pub first_nested: HandleId,
}

impl Phase {
    pub fn is_recording(&self) -> bool {
        self.backward().map_or(matches!(self, Phase::Forward), |backward| backward.is_recording)
    }

    pub fn set_recording(&mut self, is_recording: bool) {
        match self {
            Phase::Backward(backward) => backward.is_recording = is_recording,
            _ => *self = if is_recording { Phase::Forward } else { Phase::Idle },
        }
    }

    pub fn backward(&self) -> Option<&Backward> {
        if let Phase::Backward(backward) = self { Some(backward) } else { None }
    }

    pub fn backward_mut(&mut self) -> Option<&mut Backward> {
        if let Phase::Backward(backward) = self { Some(backward) } else { None }
    }
}
