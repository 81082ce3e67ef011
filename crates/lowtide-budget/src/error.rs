//! Why a session could not go on.

use lowtide_plan::PlanError;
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
    /// A search was interrupted, or the checker rejected its plan.
    Plan(PlanError),
}

impl<E> From<E> for Error<E> {
    fn from(error: E) -> Self {
        Error::Backend(error)
    }
}

pub(crate) type Done<T, B> = Result<T, Error<<B as Backend>::Error>>;
