//! Moves weights, gradients and state out when a step is short of room, and back when it is not.

use lowtide_tape::{Backend, Moved, Scope};
use lowtide_text::{Limit, LimitKind};
use lowtide_units::{Bytes, Nanos};

use super::fetching::close_windows;
use super::saved::{send_saved, send_unrecorded, send_unrecorded_if_short};
use super::{lessons_of, standing, transfer};
use crate::budget::Budget;
use crate::error::Done;
use crate::session::Session;

/// Finding tensors takes a pass over Python's heap, so each move frees one part in this many of the
/// limit at least.
const NOTCHES: u64 = 16;
/// After a search in vain, the next waits for so many steps, unless memory has grown.
const STEPS_BETWEEN_SEARCHES: u32 = 64;
const MOST_RETRIES: u32 = 16;
/// A step waits for what is away so many times at most: a weight is read twice, and then updated.
const CROSSINGS: u64 = 4;

#[derive(Default)]
pub(super) struct Lessons {
    pub since_peak: Bytes,
    /// What the last plan recomputed beyond one forward, which more room would save.
    pub crowding: Nanos,
    /// The last search found nothing more at these lasting bytes, so many steps ago.
    exhausted: Option<(Bytes, u32)>,
    /// How often this step has searched all the same.
    retries: u32,
    /// What a tier has served in the device's place, and for which nothing has left yet.
    owed: Bytes,
    /// After the present work's last spill: what was owed for live blocks, and what the tiers held.
    last_spill: Option<(Bytes, Bytes)>,
    /// What a passthrough had saved when it ended, unless that has left since.
    pub burden: Bytes,
    /// The most that the steps since the last move have wanted, and how many they were.
    most_wanted: Bytes,
    calm_steps: u32,
    /// How many there were when it was last asked whether anything could come back.
    looked_at: u32,
    /// So many of them come before anything is brought back. It grows each time.
    patience: u32,
    has_moved_back: bool,
    /// The iterations in a row that have been forgiven because something left after their peak.
    pub mended: u32,
}

impl Lessons {
    fn is_exhausted(&self, bytes: Bytes) -> bool {
        self.exhausted.is_some_and(|(then, _)| bytes <= then + then / 32)
    }

    /// Whether everything is where it was when the last step began.
    pub fn has_settled(&self) -> bool {
        self.calm_steps > 1
    }

    fn note_move(&mut self) {
        (self.most_wanted, self.calm_steps, self.looked_at) = Default::default();
        if std::mem::take(&mut self.has_moved_back) {
            self.patience = (self.patience * 4).clamp(8, 1 << 12);
        }
    }
}

/// Comes before a step that would begin with `now` bytes in use and `free` more. Moves what is
/// above its limit already, or brings back what the last steps have had room for.
pub(crate) fn make_way<B: Backend>(
    backend: &mut B,
    budget: &mut Budget,
    (now, free): (Bytes, Bytes),
) -> Result<(), B::Error> {
    budget.learned.offloading.begin_step();
    let Some(mover) = backend.mover() else { return Ok(()) };
    let (standing, limit, kind) = (mover.standing(), budget.judge.limit(), budget.judge.kind());
    let offloading = &mut budget.learned.offloading;
    offloading.timeline().link = standing.link;
    let (lessons, is_away) = (&mut offloading.lasting, standing.held.total() > Bytes::ZERO);
    (lessons.owed, lessons.burden, lessons.since_peak, lessons.retries) = Default::default();
    lessons.exhausted.take_if(|(_, steps)| {
        *steps += 1;
        *steps > STEPS_BETWEEN_SEARCHES
    });
    if kind == LimitKind::Extra {
        return Ok(());
    }
    let capacity = now.saturating_add(free);
    let (wanted, level) = match limit {
        Limit::Bytes(it) if now > Bytes(it) => (now - Bytes(it - it / 8), None),
        Limit::Bytes(it) => (Bytes::ZERO, Some(Bytes(it))),
        Limit::Min if standing.is_elective || is_away => (Bytes::MAX, None),
        Limit::Min => (Bytes::ZERO, None),
        // A model that was too large has filled the device as it loaded.
        Limit::Auto if is_away && !offloading.is_on => ((capacity / 4).above(free), None),
        Limit::Auto => (Bytes::ZERO, Some(capacity - free / 4)),
    };
    if wanted > Bytes::ZERO && !lessons.is_exhausted(now) {
        if let Some(Moved { bytes, .. }) = mover.move_out(wanted, Scope::default())? {
            lessons.exhausted = (bytes < wanted).then(|| (now.above(bytes), 0));
            lessons.note_move();
        }
    } else if let Some(level) =
        level.filter(|_| lessons.calm_steps > lessons.looked_at + lessons.patience)
    {
        let spare = level.above(lessons.most_wanted + level / NOTCHES * 2);
        if spare > level / NOTCHES || spare >= standing.held.total() {
            let spare = offloading.saved.keep_gradients(spare);
            if is_away && spare > Bytes::ZERO {
                mover.move_back(spare)?;
            }
            lessons.has_moved_back = true;
            offloading.is_on = offloading.saved.sends_any();
            lessons.exhausted = None;
        }
        (lessons.most_wanted, lessons.looked_at) = (Bytes::ZERO, lessons.calm_steps);
        lessons.patience = lessons.patience.max(8);
    }
    offloading.is_on |= mover.standing().held.total() > Bytes::ZERO;
    budget.learned.tiling.distrusts_room |= offloading.is_on;
    Ok(())
}

/// The device has refused `request` bytes inside an op, and nothing more can be freed there. Returns
/// whether a tier is to serve it. That is so only while lasting tensors could have made the room.
pub fn may_spill<B: Backend>(session: &mut Session<B>, request: Bytes) -> bool {
    let unrecorded = session.tape.graph().unrecorded_bytes();
    let (Some(standing), Some(step)) = (standing(session), session.step.as_mut()) else {
        return false;
    };
    if !step.is_in_iteration() {
        return true;
    }
    let (judge, is_on) = (step.judge(), step.learned().offloading.is_on);
    let most =
        (judge.capacity() / 3).min(if is_on { Bytes::MAX } else { judge.shown(judge.start()) });
    let is_trial = step.learned().autotuning.is_trial();
    let lessons = &mut step.learned_mut().offloading.lasting;
    // Within one op, temporaries that come and go take the same room again, as those of each tile do.
    // Debts of several ops add up, which stops a step that has nothing left to move.
    let held = standing.held.total();
    let live = lessons.last_spill.map_or(lessons.owed, |(owed, then)| owed.above(then.above(held)));
    let is_allowed = !is_trial && live + request <= most + unrecorded;
    if is_allowed {
        lessons.owed.raise_to(live + request);
        lessons.last_spill = Some((live + request, held + request));
    }
    is_allowed
}

/// Comes before work that takes `need` bytes, of which it is `sure` to take some. Moves tensors
/// if that would not fit whatever is recomputed.
pub(crate) fn offload_if_short<B: Backend>(
    session: &mut Session<B>,
    need: Bytes,
    sure: Bytes,
) -> Done<(), B> {
    if standing(session).is_none() || session.refusals.is_relieving() {
        return Ok(());
    }
    lessons_of(session).into_iter().for_each(|it| it.lasting.last_spill = None);
    session.observe()?;
    send_unrecorded_if_short(session, need)?;
    let Some(short) = shortage(session, need, sure) else { return Ok(()) };
    let (roots, mut left) = (session.tape.store().holdings().roots(), short);
    if roots > short / 8 {
        left = left.above(send_saved(session, false)?);
    }
    if left > Bytes::ZERO && move_lasting(session, left)? == Some(Bytes::ZERO) {
        make_do(session, need, sure)?;
    }
    Ok(())
}

/// By how much the step is short of what it needs so as not to thrash, if it is to offload.
fn shortage<B: Backend>(session: &mut Session<B>, need: Bytes, sure: Bytes) -> Option<Bytes> {
    let is_elective = standing(session)?.is_elective;
    let (step, graph) = (session.step.as_ref()?, session.tape.graph());
    let Some((target, utmost)) = step.judge().target().zip(step.judge().utmost()) else {
        // Under "min", only the device says what does not fit.
        return Some(step.learned().offloading.lasting.owed).filter(|&it| it > Bytes::ZERO);
    };
    let (fixed, offloading) =
        (step.meter().now().above(graph.evictable_bytes()), &step.learned().offloading);
    let owed = offloading.lasting.owed;
    // Most of what a step leaves free below its limit is only a precaution.
    let is_stuck = fixed + sure > utmost + step.judge().ceiling()?.above(utmost) / 4 * 3;
    let cannot_fit = is_stuck || step.is_over_budget() || owed > Bytes::ZERO;
    let is_hopeless = sure > step.judge().shown(utmost);
    let wanted = fixed + need + session.policy().comfort();
    let waits = offloading.traffic.timeline.link.nanos(wanted.above(target)) * CROSSINGS;
    let is_faster = is_elective && wanted > target && waits < offloading.lasting.crowding;
    if !offloading.is_on && (is_hopeless || !(cannot_fit || is_faster)) {
        return None;
    }
    let may_have_more = is_stuck && offloading.is_on && session.in_backward();
    let lessons = &mut lessons_of(session)?.lasting;
    lessons.most_wanted.raise_to(wanted);
    // Gradients may have taken the place of what was in use at the last search.
    if may_have_more && lessons.retries < MOST_RETRIES && lessons.exhausted.take().is_some() {
        lessons.retries += 1;
    }
    Some(wanted.above(target).max(owed)).filter(|&short| short > Bytes::ZERO)
}

/// A backward is over. If it has passed the limit, as much leaves as would have prevented that.
pub(crate) fn mend_overshoot<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    offload_if_short(session, Bytes::ZERO, Bytes::ZERO)?;
    let step = session.step.as_ref().filter(|step| step.learned().offloading.is_on);
    let left =
        step.map(|it| it.judge().overshoot().above(it.learned().offloading.lasting.since_peak));
    left.filter(|&it| it > Bytes::ZERO).map_or(Ok(()), |it| move_lasting(session, it).map(drop))
}

/// Returns how much has left, unless nothing may at this moment.
pub(crate) fn move_lasting<B: Backend>(
    session: &mut Session<B>,
    bytes: Bytes,
) -> Done<Option<Bytes>, B> {
    let sent = if session.refusals.is_relieving() {
        Bytes::ZERO
    } else {
        send_unrecorded(session, bytes.max(Bytes(1)))?
    };
    if sent > Bytes::ZERO {
        return Ok(Some(sent));
    }
    let Some(step) = session.step.as_ref() else { return Ok(None) };
    let (judge, lasting) = (step.judge(), step.lasting(session.tape.graph()));
    let notch = judge.shown(judge.ceiling().unwrap_or(lasting)) / NOTCHES;
    let (wanted, spares_old) = (bytes.max(notch), judge.kind() == LimitKind::Extra);
    let scope = Scope { spares_old, takes_saved: step.has_unrecorded_part() };
    if step.learned().offloading.lasting.is_exhausted(lasting) {
        return Ok(Some(Bytes::ZERO));
    }
    let moved = transfer(session, |mover, offloading| {
        let Some(moved) = mover.move_out(wanted, scope)? else { return Ok(None) };
        let lessons = &mut offloading.lasting;
        lessons.exhausted = (moved.bytes < wanted).then(|| (lasting.above(moved.bytes), 0));
        lessons.owed = lessons.owed.above(moved.bytes);
        if moved.bytes > Bytes::ZERO {
            lessons.since_peak += moved.bytes;
            lessons.note_move();
            offloading.saved.send_more_gradients(moved.gradients);
            offloading.traffic.note_blocking(moved.bytes);
        }
        Ok(Some(moved))
    })?;
    if let Some(Moved { bytes, gradients, saved }) = moved.filter(|it| it.bytes > Bytes::ZERO) {
        turn_offloading_on(session, bytes, bytes - gradients - saved);
    }
    Ok(moved.map(|it| it.bytes))
}

/// A backward is about to run nodes that a passthrough made. Those tell lowtide nothing, so no room
/// could be made along the way.
pub(crate) fn shed_burden<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    let burden = lessons_of(session).map(|it| std::mem::take(&mut it.lasting.burden));
    let Some(burden) = burden.filter(|&it| it > Bytes::ZERO) else { return Ok(()) };
    let scope = Scope { spares_old: true, takes_saved: true };
    let moved = transfer(session, |mover, offloading| {
        let moved = mover.move_out(burden, scope)?.unwrap_or_default().bytes;
        offloading.traffic.note_blocking(moved);
        Ok(moved)
    })?;
    session.step.iter_mut().for_each(|step| step.note_relief(moved, Bytes::ZERO));
    Ok(())
}

/// So many bytes have been `moved`, of which some are `old` ones from before the step.
pub(super) fn turn_offloading_on<B: Backend>(session: &mut Session<B>, moved: Bytes, old: Bytes) {
    if let Some(step) = session.step.as_mut() {
        step.note_relief(moved, old);
        let learned = step.learned_mut();
        (learned.offloading.is_on, learned.tiling.distrusts_room) = (true, true);
    }
}

/// Nothing lasting is left to move. Rather than fail or thrash, the step does without its
/// window, and moves what it would have kept or recomputed.
fn make_do<B: Backend>(session: &mut Session<B>, need: Bytes, sure: Bytes) -> Done<(), B> {
    let Some(step) = session.step.as_ref() else { return Ok(()) };
    let fixed = step.meter().now().above(session.tape.graph().evictable_bytes());
    let (utmost, is_planned, thrashes) =
        (step.judge().utmost(), step.cursor().is_some(), step.is_thrashing());
    if Some(fixed + need) > utmost {
        close_windows(
            session,
            is_planned && Some(step.lasting(session.tape.graph()) + sure) > utmost,
        )?;
    }
    if thrashes {
        send_saved(session, true)?;
    }
    Ok(())
}

/// A step has ended. One that failed says nothing of what the next will want.
pub(crate) fn note_offloaded_step<B: Backend>(session: &mut Session<B>, has_succeeded: bool) {
    let Some(lessons) = lessons_of(session).filter(|it| it.is_on).map(|it| &mut it.lasting) else {
        return;
    };
    match has_succeeded {
        true => lessons.calm_steps += u32::from(lessons.most_wanted > Bytes::ZERO),
        false => {
            (lessons.most_wanted, lessons.calm_steps, lessons.looked_at, lessons.patience) =
                Default::default()
        }
    }
}
