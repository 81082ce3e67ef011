//! Why a session could not go on.

use lowtide_plan::Violation;
use lowtide_tape::Backend;
use lowtide_text::ReplayFailure;

use crate::failures::Shortage;

/// See the module's description.
#[derive(Debug)]
pub enum Error<E> {
    /// The backend failed.
    Backend(E),
    /// The limit cannot be met.
    Budget(Box<Shortage>),
    /// A value could not be made again.
    Replay(Box<ReplayFailure>),
    /// The checker rejected a plan, which is a fault of the planner's.
    Plan(Violation),
}

impl<E> From<E> for Error<E> {
    fn from(error: E) -> Self {
        Error::Backend(error)
    }
}

pub(crate) type Done<T, B> = Result<T, Error<<B as Backend>::Error>>;
