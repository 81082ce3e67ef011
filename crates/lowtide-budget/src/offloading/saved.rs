//! Sends away what an iteration makes: saved values as they are released, and finished gradients.

use lowtide_plan::{Form, Residence, ValueId};
use lowtide_tape::{Backend, Origin};
use lowtide_text::LimitKind;
use lowtide_units::{Bytes, Digest, Nanos};

use super::lasting::turn_offloading_on;
use super::{lessons_of, standing, transfer};
use crate::error::Done;
use crate::host::REPLAY_COST;
use crate::meter::Measurements;
use crate::session::Session;

const SMALLEST_SENT: Bytes = Bytes(64 << 10);
/// Finding unrecorded values takes a pass over the tape, so one part in this many leaves at once.
const UNRECORDED_NOTCHES: u64 = 8;
/// The cost of recomputing a value is added up over at most so many ops.
const LONGEST_WALK: usize = 16;

#[derive(Default)]
pub(super) struct Lessons {
    /// So many bytes of gradients leave in each backward, and so many have in this one.
    gradient_quota: Bytes,
    gradients_sent: Bytes,
    /// Values that cannot be recomputed have been in the way.
    sends_roots: bool,
    /// Those that can have been recomputed over and over.
    sends_all: bool,
    /// For each site and size, the time that recomputing takes. It is worked out once, so that timing
    /// noise cannot make one iteration differ from the next.
    replay_costs: Measurements<Nanos>,
}

impl Lessons {
    pub fn begin_iteration(&mut self) {
        self.gradients_sent = Bytes::ZERO;
    }

    pub fn sends_any(&self) -> bool {
        self.gradient_quota > Bytes::ZERO || self.sends_roots || self.sends_all
    }

    /// So many more have had to leave in the middle of a step.
    pub fn send_more_gradients(&mut self, bytes: Bytes) {
        self.gradient_quota += bytes;
        self.gradients_sent += bytes;
    }

    /// Spends `spare` room on keeping gradients, and returns what is left of it.
    pub fn keep_gradients(&mut self, spare: Bytes) -> Bytes {
        let left = spare.above(self.gradient_quota);
        self.gradient_quota = self.gradient_quota.above(spare);
        left
    }
}

/// Unless the step never offloads: whether the coming backward is to tell of each gradient that it
/// finishes, and whether those from before the step have to stay.
pub fn sends_gradients<B: Backend>(session: &mut Session<B>) -> Option<(bool, bool)> {
    let sends_all = wants_lowest(session);
    let has_quota = lessons_of(session).is_some_and(|it| it.saved.gradient_quota > Bytes::ZERO);
    let spares_old = session.step.as_ref()?.judge().kind() == LimitKind::Extra;
    standing(session).map(|_| (sends_all || has_quota, spares_old))
}

/// A gradient of so many `bytes` is finished. `send` starts to move it, and returns whether it has:
/// one that is away already counts too.
pub fn send_gradient<B: Backend>(
    session: &mut Session<B>,
    bytes: Bytes,
    send: impl FnOnce(&mut B) -> Result<bool, B::Error>,
) -> Done<(), B> {
    let sends_all = wants_lowest(session);
    let Some(lessons) = lessons_of(session).map(|it| &mut it.saved) else { return Ok(()) };
    if !sends_all && lessons.gradients_sent >= lessons.gradient_quota {
        return Ok(());
    }
    lessons.gradients_sent += bytes;
    session.sample()?;
    let is_sent = send(session.backend())?;
    transfer(session, |mover, offloading| match is_sent {
        true => offloading.traffic.note_send(mover, bytes, None),
        false => Ok(()),
    })
}

/// Whether it is under `"min"`, with a tier that the user has named or that it could not do without.
pub(super) fn wants_lowest<B: Backend>(session: &mut Session<B>) -> bool {
    let is_on = lessons_of(session).is_some_and(|it| it.is_on);
    standing(session).is_some_and(|it| it.is_elective || is_on)
        && session.step.as_ref().is_some_and(|step| step.judge().ceiling().is_none())
}

/// Whether the iteration may send anything away.
pub(super) fn may_send<B: Backend>(session: &mut Session<B>) -> bool {
    let is_elective = standing(session).is_some_and(|it| it.is_elective);
    let Some(step) = session.step.as_ref() else { return false };
    (is_elective && step.is_under_pressure()) || step.learned().offloading.saved.sends_any()
}

/// `id` has just been released, and the tracer has yet to hear of that.
pub(crate) fn offload_released<B: Backend>(session: &mut Session<B>, id: ValueId) -> Done<(), B> {
    let Some(standing) =
        standing(session).filter(|_| !session.in_backward() && is_sendable(session, id))
    else {
        return Ok(());
    };
    let is_root = session.tape.store().is_root(id);
    let Some(step) = session.step.as_ref() else { return Ok(()) };
    let (offloading, bytes) = (&step.learned().offloading, session.tape.graph()[id].bytes());
    // A plan cannot free a root, but each one that leaves is room for what it would recompute.
    let is_faster = || {
        let earlier = step.judge().target().zip(step.precedent());
        let short = earlier.map(|(target, it)| it.plain_rise.above(target.above(it.start)));
        let traffic = &offloading.traffic;
        standing.is_elective && Some(traffic.saved_bytes()) < short && traffic.has_slack(bytes)
    };
    let (cost, sends_all) = (offloading.traffic.cost_of(bytes), offloading.saved.sends_all);
    let is_due = match is_root {
        true => offloading.saved.sends_roots || is_faster(),
        false => sends_all && saving_of_move(session, id) > Nanos::ZERO,
    };
    // Under "min", replaying a cheap chain, such as a residual sum, would fetch all its inputs.
    if is_due || wants_lowest(session) {
        return send(session, id, Occasion::Release).map(drop);
    }
    if is_root || !standing.is_elective {
        return Ok(());
    }
    let saving = saving_of_move(session, id);
    if let Some(step) = session.step.as_mut().filter(|_| saving > Nanos::ZERO) {
        step.learned_mut().offloading.traffic.note_offer(bytes);
        step.tracer_mut().into_iter().for_each(|tracer| tracer.offer_move(id, cost, saving));
    }
    if session.policy().plans_to_store(id, Form::Host)
        && !send(session, id, Occasion::Plan)?
        && let Some(step) = session.step.as_mut()
    {
        // The plan keeps nothing to make it from, so it is of no more use.
        let moved = step.tracer().map(|it| it.trace().moved);
        step.tracer_mut().into_iter().for_each(|tracer| tracer.follow(None));
        step.learned_mut().offloading.traffic.most_moved = moved;
    }
    Ok(())
}

/// Sends the private roots, now and from now on. So it does `recomputable` values that are
/// worth it. Returns the bytes that have left.
pub(super) fn send_saved<B: Backend>(
    session: &mut Session<B>,
    recomputable: bool,
) -> Done<Bytes, B> {
    let Some(lessons) = lessons_of(session).map(|it| &mut it.saved) else {
        return Ok(Bytes::ZERO);
    };
    let flag = if recomputable { &mut lessons.sends_all } else { &mut lessons.sends_roots };
    if std::mem::replace(flag, true) {
        return Ok(Bytes::ZERO);
    }
    let mut sent = Bytes::ZERO;
    for id in Vec::from_iter(session.tape.graph().values()) {
        let is_chosen = is_sendable(session, id)
            && (session.tape.store().is_root(id)
                || (recomputable && saving_of_move(session, id) > Nanos::ZERO));
        let bytes = if is_chosen { session.tape.graph()[id].bytes() } else { continue };
        if send(session, id, Occasion::Shortage)? {
            sent += bytes;
        }
    }
    transfer(session, |mover, offloading| {
        offloading.lasting.since_peak += sent;
        offloading.traffic.finish_sends(mover, Bytes::ZERO)
    })?;
    if sent > Bytes::ZERO {
        turn_offloading_on(session, sent, Bytes::ZERO);
    }
    Ok(sent)
}

/// Comes after a reading of the meter, and before room is made for `need` bytes. What a lean iteration
/// has left unrecorded leaves first, since it would otherwise recompute without end.
pub(crate) fn send_unrecorded_if_short<B: Backend>(
    session: &mut Session<B>,
    need: Bytes,
) -> Done<(), B> {
    if session.tape.graph().unrecorded_bytes() == Bytes::ZERO || session.refusals.is_relieving() {
        return Ok(());
    }
    send_unrecorded(session, session.policy().excess(need)).map(drop)
}

/// Tries to send so many `bytes` of those values, the oldest first, and returns how many have left.
/// Later steps learn nothing from it but to record everything.
pub(crate) fn send_unrecorded<B: Backend>(
    session: &mut Session<B>,
    bytes: Bytes,
) -> Done<Bytes, B> {
    let graph = session.tape.graph();
    if bytes.min(graph.unrecorded_bytes()) == Bytes::ZERO {
        return Ok(Bytes::ZERO);
    }
    let bytes = bytes.max(graph.unrecorded_bytes() / UNRECORDED_NOTCHES);
    let mut values = Vec::from_iter(graph.values().filter(|&id| graph[id].is_unrecorded()));
    values.sort_by_key(|&id| session.tracer_mut().and_then(|it| it.order_of(id)));
    let Some(learned) = session.step.as_mut().map(|step| step.learned_mut()) else {
        return Ok(Bytes::ZERO);
    };
    learned.reliance.note_setback();
    learned.offloading.has_sent_unrecorded = true;
    let mut sent = Bytes::ZERO;
    for id in values {
        if sent >= bytes || !is_sendable(session, id) {
            continue;
        }
        match send(session, id, Occasion::Shortage)? {
            true => sent += session.tape.graph()[id].bytes(),
            // It is not tried again.
            false => session.tape.make_root(id),
        }
    }
    transfer(session, |mover, offloading| offloading.traffic.finish_sends(mover, Bytes::ZERO))?;
    session.step.iter_mut().for_each(|step| step.note_relief(Bytes::ZERO, Bytes::ZERO));
    Ok(sent)
}

fn is_sendable<B: Backend>(session: &Session<B>, id: ValueId) -> bool {
    let (store, graph, forms) = (session.tape.store(), session.tape.graph(), session.tape.forms());
    graph.contains(id)
        && graph[id].residence() == Residence::Private
        && graph[id].bytes() >= if graph[id].is_unrecorded() { Bytes(1) } else { SMALLEST_SENT }
        && !graph[id].is_locked()
        && store.origin(id) != Origin::Borrowed
        && (store.is_saved(id) || (store.is_root(id) && store.is_read(id)))
        // Making it a root would leave the comparison of its replay to nobody.
        && !store.is_replayed(id)
        && forms.copy_of(id).or(forms.tensor_of(id)).is_none()
        && (store.is_root(id) || !session.policy().must_free(id))
}

/// By how much moving `id` out and back is faster than recomputing it.
fn saving_of_move<B: Backend>(session: &mut Session<B>, id: ValueId) -> Nanos {
    let (store, graph) = (session.tape.store(), session.tape.graph());
    let mut ops = Vec::from_iter(graph[id].producer());
    for index in 0..LONGEST_WALK {
        let Some(&op) = ops.get(index) else { break };
        for input in graph[op].operands().filter(|&it| !store.is_saved(it)) {
            ops.extend(graph[input].producer().filter(|it| !ops.contains(it)));
        }
    }
    let bytes = graph[id].bytes();
    let work = Digest::of((store.site_of(id).map(|it| it.in_any_layer()), bytes));
    let Some(lessons) = session.step.as_mut().map(|it| &mut it.learned_mut().offloading) else {
        return Nanos::ZERO;
    };
    let overhead = if lessons.timeline().link.overlaps { Nanos::ZERO } else { REPLAY_COST };
    let recomputing: Nanos = ops.into_iter().map(|op| graph[op].cost + overhead).sum();
    let recomputing = lessons.saved.replay_costs.merge(work, recomputing, |first, _| first);
    recomputing.above(lessons.traffic.cost_of(bytes) * 2)
}

/// Why a value is sent.
#[derive(Clone, Copy)]
enum Occasion {
    /// It has just been released, and the plan moves it.
    Plan,
    /// It has just been released, and leaves whatever the plan.
    Release,
    /// It was released earlier, and the step is short of room.
    Shortage,
}

fn send<B: Backend>(session: &mut Session<B>, id: ValueId, occasion: Occasion) -> Done<bool, B> {
    if session.tape.is_capturing(id)? {
        return Ok(false);
    }
    session.sample()?;
    let sent = session.tape.with_mover(id, |mover, buffer| mover.send(buffer))?.flatten();
    if let Some(away) = sent.filter(|_| session.tape.store().is_plannable(id)) {
        match (session.tracer_mut(), occasion) {
            (Some(tracer), Occasion::Plan) => tracer.note_planned_move(id, away.bytes),
            (Some(tracer), Occasion::Release) => tracer.hold(id),
            _ => {}
        }
        session.tape.make_root(id);
    }
    sent.iter().for_each(|_| session.tape.set_offloaded(id, true));
    transfer(session, |mover, offloading| match sent {
        Some(away) => offloading.traffic.note_send(mover, away.bytes, Some(away.block)),
        None => Ok(()),
    })?;
    Ok(sent.is_some())
}
