//! Opens and closes a budget's block, which the user marks or module calls imply.

use lowtide_tape::Backend;
use lowtide_units::Bytes;

use crate::budget::Budget;
use crate::calls::Progress;
use crate::device::DeviceProfile;
use crate::error::Done;
use crate::meter::{Gauge, Meter};
use crate::offloading;
use crate::refusals;
use crate::report::Report;
use crate::session::Session;
use crate::step::Step;

/// How a block ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// At its last line.
    Normal,
    /// With an exception.
    Raised,
    /// With the device's own out-of-memory error.
    OutOfMemory,
}

/// Opens a block on a device that, for `"auto"`, has `free` more bytes. If one is open, it moves
/// there with no verdict; otherwise `budget` is asked. Returns the most that may be in use.
/// The block may be open even after an error.
pub fn enter<B: Backend>(
    session: &mut Session<B>,
    budget: impl FnOnce() -> Result<Budget, B::Error>,
    device: DeviceProfile,
    gauge: Gauge<B::Error>,
    free: Bytes,
) -> Done<Option<Bytes>, B> {
    let mut meter = Meter::new(gauge)?;
    let mut budget = session.step.take().map_or_else(budget, |step| Ok(step.into_budget()))?;
    let before = meter.now();
    let made_way = offloading::make_way(session.backend(), &mut budget, (before, free));
    let restarted = meter.restart();
    let free = free.saturating_add(before).above(meter.now());
    let smallest =
        if session.preferences.forces_replay() { Bytes(1) } else { device.smallest_freed };
    session.tape.locks().set_smallest_candidate(smallest);
    session.tape.mark_peak();
    let offloaded = session.backend().mover().map(|it| it.standing().held.total());
    let step =
        Step::new(budget, device, meter, (free, offloaded.unwrap_or_default()), &session.tape);
    let ceiling = session.step.insert(Box::new(step)).judge().ceiling();
    made_way.and(restarted)?;
    offloading::end_transfers(session, false).map(|()| ceiling)
}

/// Closes the open block. The budget comes back whatever the verdict, and so does a report. But
/// unless the user has marked it, a block without a backward or an error was no step, and has none.
pub fn exit<B: Backend>(
    session: &mut Session<B>,
    ending: Ending,
    is_marked: bool,
) -> Option<(Budget, Option<Report>, Done<(), B>)> {
    let progress = progress(session);
    let is_step = is_marked
        || ending != Ending::Normal
        || matches!(progress, Progress::Retained | Progress::Finished);
    // An unmarked step's backward was judged. What has run since, such as the optimizer, was not its part.
    let is_complete = ending == Ending::Normal && (is_marked || progress == Progress::Finished);
    let mut so_far = session.end_event(false);
    if session.regions.depth() == 0 {
        session.units.leave_all();
        so_far = so_far.and(session.stop_recording());
    }
    so_far = so_far
        .and(offloading::end_transfers(session, false))
        .and(refusals::leave_allocator(session));
    if is_step {
        offloading::note_offloaded_step(session, ending == Ending::Normal);
    }
    let (step, tape) = (session.step.take()?, &mut session.tape);
    let (budget, report, verdict) =
        step.close(tape, so_far, is_complete, ending == Ending::OutOfMemory);
    session
        .preferences
        .cap_leftovers(tape.store().plain_saved_bytes(), tape.graph().private_bytes());
    Some((budget, is_step.then_some(report), verdict))
}

/// An optimizer is about to allocate at least `bytes` of new state. Raises, before it touches
/// anything, if that cannot fit.
pub fn before_update<B: Backend>(session: &mut Session<B>, bytes: Bytes) -> Done<(), B> {
    session.end_event(false)?;
    session.make_room(bytes)?;
    session.step.as_mut().map_or(Ok(()), |step| step.judge_update(&mut session.tape, bytes))
}

/// The open block's budget.
pub fn budget<B: Backend>(session: &mut Session<B>) -> Option<&mut Budget> {
    session.step.as_mut().map(|step| step.budget_mut())
}

/// An outermost module call has returned.
pub fn call_returned<B: Backend>(session: &mut Session<B>) {
    if let Some(step) = session.step.as_mut() {
        step.calls.note_return(session.tape.saved())
    }
}

/// How far the open block has come.
pub fn progress<B: Backend>(session: &Session<B>) -> Progress {
    session.step.as_ref().map_or(Progress::Abandoned, |step| step.progress(&session.tape))
}
