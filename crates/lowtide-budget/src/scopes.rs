//! The parts of a forward that its code marks: checkpoints, `keep()`, chunked calls and sharded units.

use lowtide_tape::Backend;
use lowtide_units::Bytes;

use crate::error::Done;
use crate::refusals;
use crate::session::Session;

/// Opens a checkpoint region inside any that are open.
pub fn begin_region<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    if !session.in_step() {
        session.preferences.cap_leftovers(Bytes::ZERO, Bytes::ZERO);
        session.poll(true)?;
    }
    session.start_recording()?;
    session.tracer_mut().into_iter().for_each(|tracer| tracer.traits().has_checkpoints = true);
    session.regions.begin(session.tape.saved().next_id(), session.tape.graph().next_position());
    session.revise_expected_ops();
    Ok(())
}

/// Closes the innermost region and frees what it made.
pub fn end_region<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    let Some(members) = session.regions.end(session.tape.graph(), session.tape.saved().next_id())
    else {
        return Ok(());
    };
    session.revise_expected_ops();
    let is_last = !session.in_step() && session.regions.depth() == 0;
    let freed = session.end_event(false).and_then(|()| {
        for id in members {
            session.review(id)?;
            // Autocast's cache will let go unseen, and nobody writes to what it holds.
            let store = session.tape.store();
            if is_last && store.may_be_remade(id) && session.facts(id).is_cast && store.is_saved(id)
            {
                refusals::free(session, id)?;
            }
        }
        session.begin_event(None, false)
    });
    if is_last {
        session.stop_recording()?;
    }
    freed
}

/// Results are roots from when this `begins` until it is called again to end that.
pub fn set_keeping<B: Backend>(session: &mut Session<B>, begins: bool) {
    session.depths.keep = session.depths.keep.saturating_add_signed(if begins { 1 } else { -1 });
}

/// The unit that the caller knows as `key` is about to gather `bytes` of weights and run.
pub fn enter_unit<B: Backend>(session: &mut Session<B>, key: usize, bytes: Bytes) -> Done<(), B> {
    session.units.enter(key);
    session.distrust_reckoning();
    session.sample()?;
    session.make_room(bytes)
}

/// That unit is returning, and so have any inside it. Its weights come back when backward reaches
/// the node `last_output`, so what later nodes saved, as for an auxiliary loss, has to stay.
pub fn leave_unit<B: Backend>(
    session: &mut Session<B>,
    key: usize,
    last_output: u64,
) -> Done<(), B> {
    let unit = session.units.current();
    if !session.units.leave(key) {
        return Ok(());
    }
    let (saved, store) = (session.tape.saved(), session.tape.store());
    let late = saved.range(..).rev().take_while(|it| it.node > last_output && it.unit == unit);
    let mut late: Vec<_> =
        late.filter_map(|it| it.value).filter(|&id| !store.is_root(id)).collect();
    late.sort_unstable();
    late.dedup();
    session.restore_as_roots(&late)
}

/// The state of memory between two chunks.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// What would be in use if nothing had been freed.
    pub plain: Bytes,
    /// What the limit leaves if everything is freed; `None` if there is no limit.
    pub room: Option<Bytes>,
    /// What only the tape holds, and cannot make again.
    pub roots: Bytes,
    /// What it could make again, but has room to keep.
    pub spare: Bytes,
    /// How many values, ops and handles are on record.
    pub records: u64,
}

/// Begins a chunked call. If it `measures`, its ops are recorded even where there is much room.
/// Without a budget each chunk is also a checkpoint region. Under one, the planner decides.
pub fn begin_chunks<B: Backend>(session: &mut Session<B>, measures: bool) -> Done<(), B> {
    session.depths.chunks += 1;
    if measures { session.start_recording() } else { Ok(()) }
}

/// Undoes one [`begin_chunks`], even one that failed.
pub fn end_chunks<B: Backend>(session: &mut Session<B>) {
    session.depths.chunks = session.depths.chunks.saturating_sub(1);
}

/// Takes over what the user has let go, and looks at memory.
pub fn footprint<B: Backend>(session: &mut Session<B>) -> Done<Footprint, B> {
    session.end_event(false)?;
    session.resume()?;
    let (store, step) = (session.tape.store(), session.step.as_ref());
    let lasting = step.map_or(Bytes::ZERO, |step| step.lasting(store.graph()));
    Ok(Footprint {
        plain: lasting + store.plain_saved_bytes(),
        room: step.and_then(|step| step.judge().level()).map(|level| level.above(lasting)),
        roots: store.holdings().roots(),
        spare: store.graph().private_bytes(),
        records: session.tape.record_count() as u64,
    })
}

/// The bytes of the weights that recorded ops have read and that will get gradients.
pub fn trained_bytes<B: Backend>(session: &Session<B>) -> Bytes {
    let store = session.tape.store();
    store
        .linked()
        .filter(|&id| session.facts(id).is_trained)
        .map(|id| store.graph()[id].bytes())
        .sum()
}

/// Whether the running code is inside `keep()`.
pub fn is_keeping<B: Backend>(session: &Session<B>) -> bool {
    session.depths.keep > 0
}
