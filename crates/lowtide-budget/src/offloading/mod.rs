//! Decides what leaves the device, and when it is fetched.
//!
//! Weights, gradients and optimizer state are *lasting*. They leave when a step is short of room and
//! then stay away, so each step looks like the one before and its plan serves again. A saved value
//! leaves as its user releases it, if the plan says so, and is a root from then on.
//!
//! Copies on their way take a *window* of the limit. The meter counts all of it, full or not, so
//! that a plan does not depend on the prefetching that depends on the plan.

mod fetching;
mod lasting;
mod saved;
mod traffic;
mod update;

use lowtide_offload::Timeline;
use lowtide_tape::{Backend, Mover, Standing};
use lowtide_text::Note;
use lowtide_units::{Bytes, Nanos};

pub use fetching::{before_write, fetch, finish_sends, note_blocking, release};
pub(crate) use fetching::{
    begin_backward, end_transfers, fetch_for_node, fetch_inputs, note_node, note_saving, note_work,
    open_windows, settle_transfers,
};
pub use lasting::may_spill;
pub(crate) use lasting::{
    make_way, mend_overshoot, move_lasting, note_offloaded_step, offload_if_short, shed_burden,
};
pub(crate) use saved::{offload_released, send_unrecorded, send_unrecorded_if_short};
pub use saved::{send_gradient, sends_gradients};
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
    /// In this step, a lean iteration has needed the room of its unrecorded values.
    has_sent_unrecorded: bool,
    /// As of the step's last transfer: what is away, and what the windows take of the device.
    held: Bytes,
    windows: Bytes,
    lasting: lasting::Lessons,
    saved: saved::Lessons,
    traffic: traffic::Traffic,
    update: update::Lessons,
}

impl Lessons {
    fn begin_step(&mut self) {
        if std::mem::take(&mut self.has_sent_unrecorded) && !self.is_on {
            self.traffic = traffic::Traffic::default();
        }
        (self.held, self.windows, self.traffic.timeline, self.traffic.written) = Default::default();
    }

    /// What is moved or fetched in this step, on a model of the device.
    pub fn timeline(&mut self) -> &mut Timeline {
        &mut self.traffic.timeline
    }

    /// What a step that uses so many `bytes` would use if nothing were away.
    pub fn without_offloading(&self, bytes: Bytes) -> Bytes {
        (bytes + self.held).above(self.windows)
    }

    /// How much a plan for the last iteration may move.
    pub fn movable_bytes(&self) -> Bytes {
        self.traffic.movable
    }

    /// What the windows would take besides, if a plan began to move saved values.
    pub fn room_for_moves(&self) -> Bytes {
        self.traffic.room_for_moves
    }

    /// What a plan leaves free, since it decides itself when saved values come back.
    pub fn slack(&self) -> Bytes {
        self.traffic.slack
    }

    /// A plan has recomputed for so long, in an iteration with this `forward`.
    pub fn note_replays(&mut self, replays: Nanos, forward: Nanos) {
        self.lasting.crowding = replays.above(forward);
    }

    /// So many bytes have been saved unrecorded, and have to leave before the next backward.
    pub fn set_burden(&mut self, bytes: Bytes) {
        self.lasting.burden = bytes;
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

/// `None` unless the open step may offload.
fn standing<B: Backend>(session: &mut Session<B>) -> Option<Standing> {
    session.step.as_ref()?;
    session.tape.backend().mover().map(|mover| mover.standing())
}

fn lessons_of<B: Backend>(session: &mut Session<B>) -> Option<&mut Lessons> {
    Some(&mut session.step.as_mut()?.learned_mut().offloading)
}

/// Does `work` between two readings of the meter, and brings the step's accounts up to date.
fn transfer<B: Backend, T: Default>(
    session: &mut Session<B>,
    work: impl FnOnce(&mut dyn Mover<B>, &mut Lessons) -> Result<T, B::Error>,
) -> Done<T, B> {
    session.sample()?;
    let Some((step, mover)) = session.step.as_mut().zip(session.tape.backend().mover()) else {
        return Ok(T::default());
    };
    let lessons = &mut step.learned_mut().offloading;
    let result = work(mover, lessons);
    let (standing, obstacle) = (mover.standing(), mover.take_obstacle());
    lessons.traffic.timeline.link = standing.link;
    let padding = if standing.copies { lessons.traffic.padding() } else { Bytes::ZERO };
    lessons.held = standing.held.total();
    lessons.windows = if standing.copies { lessons.traffic.windows() } else { Bytes::ZERO };
    obstacle.into_iter().for_each(|it| step.note(Note::NotOffloaded(it)));
    step.note_transfer(standing.held, padding)?;
    Ok(result?)
}

/// Whether a storage could leave the device under its tensors, and kernels still read it there.
pub(crate) fn may_move<B: Backend>(session: &mut Session<B>) -> bool {
    standing(session).is_some_and(|it| it.moves_in_place)
}

pub(crate) fn is_anything_away<B: Backend>(session: &mut Session<B>) -> bool {
    standing(session).is_some_and(|it| it.held.total() > Bytes::ZERO)
}

/// Whether anything is away, or may leave without a shortage.
pub(crate) fn is_offloading<B: Backend>(session: &mut Session<B>) -> bool {
    let Some(standing) = standing(session) else { return false };
    standing.is_elective
        || standing.held.total() > Bytes::ZERO
        || lessons_of(session).is_some_and(|it| it.is_on || it.has_sent_unrecorded)
}
