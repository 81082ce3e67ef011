//! Fetches what is away for the ops, replays and nodes that read it, within an iteration's windows.

use lowtide_plan::{OpId, Position, ValueId};
use lowtide_tape::{Away, Backend};
use lowtide_units::{Bytes, Nanos};

use super::lasting::offload_if_short;
use super::saved::may_send;
use super::{is_offloading, lessons_of, standing, transfer};
use crate::error::Done;
use crate::session::Session;
use crate::step::Step;

/// A replay with more inputs gets no copies.
const MOST_LENT: usize = 6;

/// Work is about to read a storage that is away. Its copy is then on its way, room permitting, and
/// so are those that come next. [`release`] follows, once the reader has it.
pub fn fetch<B: Backend>(session: &mut Session<B>, away: Away) -> Done<(), B> {
    // A measurement of the event has the copy in it already, unless that is new.
    let is_new =
        |it: &&Step<B>| it.cursor().is_none() || !it.learned().offloading.lasting.has_settled();
    let step = session.step.as_deref().filter(is_new);
    let reserved = step.map_or(Bytes::ZERO, |it| it.reserved_but_unused(session.tape.graph()));
    fetch_beside(session, away, reserved)
}

/// The same, for work that takes `reserved` bytes besides.
fn fetch_beside<B: Backend>(session: &mut Session<B>, away: Away, reserved: Bytes) -> Done<(), B> {
    let copies = standing(session).is_some_and(|it| it.copies);
    let window = lessons_of(session).map(|it| it.traffic.window());
    // Its checksum needs room as a result's does.
    session.step.iter_mut().for_each(|step| step.note_result(away.bytes, false));
    if copies && Some(away.bytes) > window {
        session.sample()?;
        offload_if_short(session, away.bytes + reserved, away.bytes)?;
        session.evict_for(away.bytes + reserved)?;
        session.step.iter_mut().for_each(|step| step.reserve_more(away.bytes));
    }
    transfer(session, |mover, offloading| offloading.traffic.note_use(mover, away))
}

/// Lets go of a copy that is too large for the window.
pub fn release<B: Backend>(session: &mut Session<B>, away: Away) -> Done<(), B> {
    match lessons_of(session).is_some_and(|it| away.bytes > it.traffic.window()) {
        true => before_write(session, away),
        false => Ok(()),
    }
}

/// A storage that is away is about to be written, so its copy is of no more use.
pub fn before_write<B: Backend>(session: &mut Session<B>, away: Away) -> Done<(), B> {
    transfer(session, |mover, offloading| offloading.traffic.forget(mover, away.block))
}

/// Has kernels wait for all that is on its way out.
pub fn finish_sends<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    transfer(session, |mover, offloading| offloading.traffic.finish_sends(mover, Bytes::ZERO))
}

/// Kernels have waited for so many bytes that were not prefetched.
pub fn note_blocking<B: Backend>(session: &mut Session<B>, bytes: Bytes) {
    lessons_of(session).into_iter().for_each(|it| it.traffic.timeline.block(bytes));
}

/// An iteration is about to be recorded.
pub(crate) fn open_windows<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    if !is_offloading(session) {
        return Ok(());
    }
    let (may_send, Some(standing)) = (may_send(session), standing(session)) else { return Ok(()) };
    let Some(judge) = session.step.as_ref().map(|step| step.judge()) else { return Ok(()) };
    let room = judge.target().map(|target| judge.shown(target));
    transfer(session, |mover, offloading| {
        offloading.saved.begin_iteration();
        offloading.traffic.close(mover)?;
        offloading.traffic.begin_iteration(standing, room, may_send);
        Ok(())
    })
}

/// The iteration needs the windows' room. If it `is_cramped`, so will the next ones.
pub(super) fn close_windows<B: Backend>(session: &mut Session<B>, is_cramped: bool) -> Done<(), B> {
    if lessons_of(session).is_none_or(|it| it.traffic.windows() == Bytes::ZERO) {
        return Ok(());
    }
    transfer(session, |mover, offloading| {
        offloading.traffic.is_cramped |= is_cramped;
        offloading.traffic.close(mover)
    })
}

/// A backward or a block is over, and anything may be written from here on. So every transfer
/// ends and is compared. If the iteration `is_whole`, the next one will follow its order.
pub(crate) fn end_transfers<B: Backend>(session: &mut Session<B>, is_whole: bool) -> Done<(), B> {
    if !is_offloading(session) {
        return Ok(());
    }
    let step = session.step.as_ref().filter(|_| is_whole);
    let peak = step.map(|it| it.judge().shown(it.meter().peak()));
    transfer(session, |mover, offloading| {
        offloading.traffic.first_peak = offloading.traffic.first_peak.or(peak);
        let closed = offloading.traffic.end_iteration(mover, is_whole);
        let confirmed = closed.and_then(|()| mover.confirm(&|_| !is_whole));
        confirmed.and(mover.settle(true))
    })
}

/// Waits for the comparisons of the transfers so far, and raises if one failed.
pub(crate) fn settle_transfers<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    match is_offloading(session) {
        true => transfer(session, |mover, _| mover.settle(false)),
        false => Ok(()),
    }
}

/// Forward is over. Backward's hooks may write to weights, so a copy that no later one will vouch for is
/// compared with its tier now.
pub(crate) fn begin_backward<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    if !is_offloading(session) {
        return Ok(());
    }
    // What is fetched from a file stays, so a plan could not move it a second time.
    let is_file = standing(session).is_some_and(|it| it.copies && !it.link.overlaps);
    if is_file && retains_graph(session) {
        session.tracer_mut().into_iter().for_each(|tracer| tracer.withdraw_moves());
    }
    let moved = session.tracer_mut().map_or(Bytes::ZERO, |it| it.trace().moved);
    transfer(session, |mover, offloading| {
        offloading.traffic.end_forward(mover.standing(), moved);
        mover.confirm(&|block| offloading.traffic.will_fetch_again(block))
    })
}

/// Kernels run for so long.
pub(crate) fn note_work<B: Backend>(session: &mut Session<B>, cost: Nanos) {
    lessons_of(session).into_iter().for_each(|it| it.traffic.timeline.run(cost));
}

/// Autograd saves a tensor at this position.
pub(crate) fn note_saving<B: Backend>(session: &mut Session<B>, position: Position) {
    if is_offloading(session) {
        lessons_of(session).into_iter().for_each(|it| it.traffic.note_saving(position));
    }
}

/// Backward has come to a node that saved at this position.
pub(crate) fn note_node<B: Backend>(session: &mut Session<B>, position: Position) {
    lessons_of(session).into_iter().for_each(|it| it.traffic.note_node(position));
}

/// `op` is about to run again. A compiled graph may read more weights than the device holds,
/// so it reads them where they are.
pub(crate) fn fetch_inputs<B: Backend>(session: &mut Session<B>, op: OpId) -> Done<(), B> {
    if !is_offloading(session) {
        return Ok(());
    }
    let inputs = session.tape.graph()[op].inputs.clone();
    let is_lookup = session.tape.store().recipe(op).is_lookup;
    for input in &inputs {
        let Some(away) = locate(session, input.value)? else { continue };
        // A saved value stays away too: a chain, such as a residual sum, may read them all.
        if input.overwritten || !is_addressable(session, away) {
            fetch_saved(session, input.value)?;
        } else if inputs.len() <= MOST_LENT && !is_lookup {
            fetch_beside(session, away, session.tape.graph()[op].growth)?;
            let lent =
                session.tape.with_mover(input.value, |it, buffer| it.lend_copy(buffer, away.block));
            release(session, away)?;
            lent?;
        }
    }
    Ok(())
}

/// Where `id` is, once it has arrived, if it is away.
fn locate<B: Backend>(session: &mut Session<B>, id: ValueId) -> Done<Option<Away>, B> {
    if !session.tape.store().is_root(id) || !is_offloading(session) {
        return Ok(None);
    }
    let found = session.tape.with_mover(id, |mover, buffer| mover.find(buffer))?.flatten();
    if let Some(later) = found.and_then(|it| lessons_of(session)?.traffic.sent_after(it.block)) {
        transfer(session, |mover, offloading| offloading.traffic.finish_sends(mover, later))?;
    }
    Ok(found)
}

/// Whether kernels can read it where it is. An accelerator's cannot read a file.
fn is_addressable<B: Backend>(session: &mut Session<B>, away: Away) -> bool {
    session.tape.backend().mover().is_some_and(|mover| mover.is_away(away.block))
}

fn retains_graph<B: Backend>(session: &mut Session<B>) -> bool {
    session.backward().is_some_and(|it| it.request.retains_graph && !it.request.creates_graph)
}

/// A node needs `id`. If its graph is retained, it gets a copy as it does of a weight, since the
/// value would otherwise stay on the device until the last backward.
pub(crate) fn fetch_for_node<B: Backend>(session: &mut Session<B>, id: ValueId) -> Done<(), B> {
    let found = if retains_graph(session) { locate(session, id)? } else { None };
    if found.is_some_and(|it| is_addressable(session, it)) {
        Ok(())
    } else {
        fetch_saved(session, id)
    }
}

/// Brings `id` back for good, if this iteration has sent it away.
fn fetch_saved<B: Backend>(session: &mut Session<B>, id: ValueId) -> Done<(), B> {
    let found = locate(session, id)?;
    let traffic = lessons_of(session).map(|it| &it.traffic);
    let Some(away) = found.filter(|it| traffic.is_some_and(|all| all.has_sent(it.block))) else {
        return Ok(());
    };
    if standing(session).is_some_and(|it| it.copies) {
        session.tape.locks().lock(id);
        let made = session.make_room(away.bytes);
        session.tape.locks().unlock(id);
        made?;
        session.tape.set_offloaded(id, false);
        let tracer = session.tracer_mut().filter(|it| !it.has_planned_move(id));
        tracer.into_iter().for_each(|tracer| tracer.note_arrival(away.bytes));
    }
    transfer(session, |mover, offloading| offloading.traffic.note_use(mover, away))?;
    session.tape.with_mover(id, |mover, buffer| mover.adopt_copy(buffer, away.block))?;
    before_write(session, away)
}
