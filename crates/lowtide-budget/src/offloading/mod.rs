//! Decides what leaves the device, and when it is fetched.
//!
//! Weights, gradients and optimizer state are *lasting*. They leave when a step is short of room and
//! then stay away, so each step looks like the one before and its plan serves again. A saved value
//! leaves as its user releases it. That makes it a root, which costs a plan nothing.
//!
//! Copies on their way take a *window* of the limit. The meter counts all of it, full or not, so
//! that a plan does not depend on the prefetching that depends on the plan.

mod lasting;
mod saved;
mod traffic;
mod update;

use lowtide_offload::Timeline;
use lowtide_tape::{Backend, Mover, Standing};
use lowtide_text::Note;
use lowtide_units::Bytes;

pub(crate) use lasting::make_way;
pub use lasting::may_spill;
pub use saved::{send_gradient, sends_gradients};
pub use traffic::{before_write, fetch, finish_sends, note_blocking, release};
pub use update::{Update, UpdateSizes};

use crate::error::Done;
use crate::session::Session;

/// Gradients leave anew in each step, so their leaving cannot excuse one step after another.
const MOST_MENDED: u32 = 3;

/// What a budget knows of its offloading.
#[derive(Default)]
pub(crate) struct Lessons {
    /// A step has not fitted without it. From then on it also keeps steps from thrashing.
    pub is_on: bool,
    lasting: lasting::Lessons,
    saved: saved::Lessons,
    traffic: traffic::Traffic,
    update: update::Lessons,
}

impl Lessons {
    /// What is moved or fetched in this step, on a model of the device.
    pub fn timeline(&mut self) -> &mut Timeline {
        &mut self.traffic.timeline
    }

    /// What a plan leaves free, since it decides itself when saved values come back.
    pub fn slack(&self) -> Bytes {
        self.traffic.slack
    }

    /// The step has reached a new peak.
    pub fn note_peak(&mut self) {
        self.lasting.since_peak = Bytes::ZERO;
    }

    /// Whether enough has left since the peak for the next iteration not to have this `overshoot`.
    pub fn has_mended(&mut self, overshoot: Bytes) -> bool {
        let lasting::Lessons { since_peak, mended, .. } = &mut self.lasting;
        *mended = if overshoot == Bytes::ZERO { 0 } else { *mended + 1 };
        overshoot <= *since_peak && *mended <= MOST_MENDED
    }
}

impl<B: Backend> Session<B> {
    /// `None` unless the open step may offload.
    fn standing(&mut self) -> Option<Standing> {
        self.step.as_ref()?;
        self.tape.backend().mover().map(|mover| mover.standing())
    }

    fn offloading(&mut self) -> Option<&mut Lessons> {
        Some(&mut self.step.as_mut()?.learned_mut().offloading)
    }

    /// Does `work` between two readings of the meter, and brings the step's accounts up to date.
    fn transfer<T: Default>(
        &mut self,
        work: impl FnOnce(&mut dyn Mover<B>, &mut Lessons) -> Result<T, B::Error>,
    ) -> Done<T, B> {
        self.sample()?;
        let Some((step, mover)) = self.step.as_mut().zip(self.tape.backend().mover()) else {
            return Ok(T::default());
        };
        let lessons = &mut step.learned_mut().offloading;
        let result = work(mover, lessons);
        let (standing, obstacle) = (mover.standing(), mover.take_obstacle());
        lessons.traffic.timeline.link = standing.link;
        let padding = if standing.copies { lessons.traffic.padding() } else { Bytes::ZERO };
        let windows = if standing.copies { lessons.traffic.windows() } else { Bytes::ZERO };
        obstacle.into_iter().for_each(|it| step.note(Note::NotOffloaded(it)));
        step.note_transfer(standing.held, padding, windows)?;
        Ok(result?)
    }

    /// Whether anything is away, or may leave without a shortage.
    fn is_offloading(&mut self) -> bool {
        let Some(standing) = self.standing() else { return false };
        standing.is_elective
            || standing.held.total() > Bytes::ZERO
            || self.offloading().is_some_and(|it| it.is_on)
    }
}
