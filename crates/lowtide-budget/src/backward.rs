//! Serves saved tensors to a backward: [`prepare`], [`begin`], each [`unpack`], and [`end`].

use lowtide_plan::{Machine, Residence, ValueId};
use lowtide_tape::{Backend, Handle, HandleId, StorageKey, Work};
use lowtide_units::{Bytes, Digest};
use smallvec::SmallVec;

use crate::error::Done;
use crate::forecast::{Forecast, Node, Request, Segment};
use crate::offloading;
use crate::phase::Backward;
use crate::refusals;
use crate::session::Session;
use crate::trace::Signature;

type ValueIds = SmallVec<[ValueId; 8]>;

fn opening(request: Request) -> Signature {
    Signature { structure: Digest::of(request), size: Bytes::ZERO }
}

/// False if the iteration is a known one whose backward saved nothing. Should it save after all, and
/// lowtide is not told, those tensors are simply kept.
pub fn may_save<B: Backend>(session: &Session<B>) -> bool {
    let precedent = session.step.as_ref().and_then(|step| step.precedent());
    precedent.is_none_or(|trace| trace.traits.saves_in_backward)
}

/// Whether it has to run on this thread, for replays to choose the kernels that the first runs did.
pub fn is_thread_bound<B: Backend>(session: &Session<B>) -> bool {
    session.step.as_ref().is_some_and(|step| step.learned().is_thread_bound)
}

/// Finishes the forward. Returns whether [`begin`] needs the autograd graph, which is slow to read:
/// not if this very backward has been measured from this very state.
pub fn prepare<B: Backend>(
    session: &mut Session<B>,
    request: Request,
    newest_node: u64,
) -> Done<bool, B> {
    session.end_event(true)?;
    session.review_passthrough(|| Ok(newest_node))?;
    session.step.iter_mut().for_each(|step| step.note_backward(request, newest_node));
    offloading::shed_burden(session)?;
    if request.creates_graph {
        keep_autotuned(session)?;
    }
    session.observe()?;
    let Some(step) = session.step.as_ref().filter(|step| !step.is_passing_through()) else {
        return Ok(false);
    };
    let tracer = step.tracer().filter(|_| step.device().counts_exactly() || step.reckons());
    let base = step.lasting(session.tape.graph());
    Ok(!tracer.is_some_and(|tracer| tracer.expects(opening(request), base, step.device().jitter)))
}

/// A backward that makes a graph has to run on autograd's thread, which would search for kernels of
/// its own. So what such kernels made is brought back now, and kept from now on.
fn keep_autotuned<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    let (store, graph) = (session.tape.store(), session.tape.graph());
    let autotuned = graph.ops().filter(|&op| store.recipe(op).is_autotuned);
    let values: Vec<_> = autotuned.flat_map(|op| graph[op].results()).collect();
    let Some(step) = session.step.as_mut().filter(|_| !values.is_empty()) else { return Ok(()) };
    step.learned_mut().keeps_autotuned = true;
    session.restore_as_roots(&values)
}

/// It is about to add, unseen, to the gradient in this storage.
pub fn before_accumulation<B: Backend>(session: &mut Session<B>, key: StorageKey) -> Done<(), B> {
    crate::forward::expose(session, key);
    let Some(root) = session.tape.store().value_at(key) else { return Ok(()) };
    session.tracer_mut().into_iter().for_each(|tracer| tracer.traits().reads_gradients = true);
    session.protect(root).map(drop)
}

/// Starts a backward through `nodes`, if they were read. [`end`] must follow, even if this fails.
pub fn begin<B: Backend>(
    session: &mut Session<B>,
    nodes: &[Node],
    request: Request,
) -> Done<(), B> {
    let ended = session.end_event(true);
    session.makers().set_work(Work::Node(None));
    let workspace = session.step.as_ref().map_or(Bytes::ZERO, |step| step.device().workspace);
    let forecast =
        Forecast::new(nodes, request, |node| session.tape.saved().saves(node), workspace);
    let (segment, position) = (forecast.opening(), session.tape.graph().next_position());
    let (is_recording, node, handle, whole_from, replayed) = Default::default();
    session.set_backward(Some(Backward {
        request,
        forecast,
        is_recording,
        node,
        position,
        handle,
        whole_from,
        replayed,
        first_nested: session.tape.saved().next_id(),
    }));
    session.tape.reclaim_live();
    ended?;
    session.begin_iteration()?;
    offloading::begin_backward(session)?;
    if let Some(tracer) = session.tracer_mut() {
        tracer.end_run();
        tracer.note_node(None);
    }
    session.begin_event(Some(opening(request)), false)?;
    reserve(session, segment)
}

/// The storage behind a handle, made again if need be; `None` if the caller has the tensor.
/// `running` names the autograd node that asks, which may not be the one that saved.
pub fn unpack<B: Backend>(
    session: &mut Session<B>,
    id: HandleId,
    running: impl FnOnce() -> Result<Option<u64>, B::Error>,
) -> Done<Option<&B::Buffer>, B> {
    session.tape.check_handle(id).map_err(|error| session.distrust(error))?;
    let tape = &session.tape;
    let Some(handle) = tape.saved().get(id) else { return Ok(None) };
    let is_at_hand = handle.value.is_none_or(|id| {
        tape.graph()[id].residence() == Residence::Shared
            || tape.forms().approximation(id).is_some()
    });
    let saves = tape.saved().saves(handle.node).unwrap_or_default();
    match session.backward() {
        Some(backward) if is_at_hand && backward.node == Some(handle.node) => {
            session.tape.saved_mut().mark_unpacked(id);
        }
        // Autograd's thread numbers its nodes from 0, so the forecast would take them for others.
        Some(backward) if id >= backward.first_nested => {
            let segment = backward.forecast.at_unknown_node(saves);
            serve(session, id, Some(handle.node), segment)?;
        }
        Some(backward) => {
            let running = if backward.forecast.knows_nodes() { running()? } else { None };
            let segment = backward.forecast.at_unpack(running, handle.node, saves);
            serve(session, id, Some(handle.node), segment)?;
        }
        None if is_at_hand => {}
        None => serve(session, id, None, Segment::default())?,
    }
    let tape = &session.tape;
    let value = tape.saved().get(id).and_then(|handle| handle.value);
    Ok(value.and_then(|id| tape.forms().approximation(id).or(tape.store().buffer(id))))
}

/// Follows an [`unpack`], once the caller holds the storage. As under PyTorch's checkpoint, what a
/// region saved is then freed as its formula ends. Autograd goes on to sum and cast the results
/// before it lets go of the handle, which is often a region's peak.
///
/// `is_last_look` says whether the asker is this node's own formula, and is built in. Other code
/// could write to the tensor unseen, and expect to find that in a second unpack.
pub fn give_away<B: Backend>(
    session: &mut Session<B>,
    id: HandleId,
    is_last_look: impl FnOnce(u64) -> Result<bool, B::Error>,
) -> Done<(), B> {
    let is_last =
        session.backward().is_some_and(|it| !it.request.retains_graph && !it.request.creates_graph);
    let (store, saved) = (session.tape.store(), session.tape.saved());
    let Some(Handle { value: Some(value), node, .. }) = saved.get(id) else { return Ok(()) };
    let is_finished = session.regions.span_of(value).is_some()
        && store.graph()[value].residence() == Residence::Shared
        && store.is_replayed(value)
        && !(store.is_root(value) || store.is_read(value))
        && saved.count_on(value) == 1;
    if is_last && is_finished && is_last_look(node)? {
        session.tape.give_away(value);
    }
    Ok(())
}

/// Brings in all that `node` saved, and makes room for the nodes up to the next unpack.
fn serve<B: Backend>(
    session: &mut Session<B>,
    id: HandleId,
    node: Option<u64>,
    segment: Segment,
) -> Done<(), B> {
    session.end_event(false)?;
    session.makers().set_work(Work::Node(node));
    let saved = session.tape.saved();
    let mut ids = SmallVec::<[HandleId; 8]>::from_slice(&[id]);
    ids.extend(node.iter().flat_map(|&node| saved.of_node(node)).copied().filter(|&it| it != id));
    let handles: SmallVec<[Handle; 4]> = ids.iter().filter_map(|&id| saved.get(id)).collect();
    let size = node.and_then(|node| saved.saves(node)).map_or(Bytes::ZERO, |saves| saves.largest);
    let mut needs: ValueIds = handles.iter().filter_map(|handle| handle.value).collect();
    needs.sort_unstable();
    needs.dedup();
    let parts = session
        .tracer_mut()
        .into_iter()
        .flat_map(|it| needs.iter().map(|&id| it.structure_of(Some(id)).0));
    let structure = Digest(parts.fold(ids.len() as u64, u64::wrapping_add));
    let position = handles.iter().map(|handle| handle.position).max().unwrap_or_default();
    offloading::note_node(session, position);
    if let Some(backward) = session.backward() {
        (backward.node, backward.position, backward.handle) = (node, position, Some(id));
    }

    session.begin_event(Some(Signature { structure, size }), true)?;
    let mut early = session.policy().made_early();
    early.extend(rest_of_region(session, id, &needs)?);
    early.retain(|&value| session.units.may_replay(value, handles[0].unit));
    let approximated = bring_in(session, &needs, early)?;
    let may_follow = session.backward().is_none_or(|backward| backward.request.retains_graph);
    for &value in &needs {
        let checksums = session.checksum_cost(value);
        let is_root = !session.tape.graph()[value].is_plannable();
        if let Some(tracer) =
            session.tracer_mut().filter(|it| !is_root || it.has_planned_move(value))
        {
            tracer.note_need(value, checksums)
        }
        if !approximated.contains(&value) {
            session.tape.lend(value, may_follow);
        }
    }
    // Autograd does not hold them yet, so a poll after a refusal would take them for released.
    needs.iter().for_each(|&value| session.tape.locks().lock(value));
    let done = needs.iter().try_for_each(|&value| offloading::fetch_for_node(session, value));
    if session.in_backward() && done.is_ok() {
        ids.into_iter().for_each(|id| session.tape.saved_mut().mark_unpacked(id));
    }
    let done = done.and_then(|()| reserve(session, segment));
    for &value in &needs {
        session.tape.locks().unlock(value);
        if session.tape.graph()[value].residence() == Residence::Private {
            session.tape.lend(value, may_follow);
        }
    }
    done
}

/// Makes `needs` and `early` resident. Returns the needs that are served from lossy copies instead.
fn bring_in<B: Backend>(
    session: &mut Session<B>,
    needs: &[ValueId],
    early: Vec<ValueId>,
) -> Done<ValueIds, B> {
    let forms = session.tape.forms();
    let is_lossy =
        |&id: &ValueId| forms.lossy_copy_of(id).is_some() || forms.approximation(id).is_some();
    let (mut lossy, exact): (ValueIds, ValueIds) = needs.iter().copied().partition(is_lossy);
    // Making room to load a copy must not evict what has just been restored.
    let mut locked: ValueIds = lossy.iter().filter_map(|&id| forms.lossy_copy_of(id)).collect();
    if !lossy.is_empty() {
        locked.extend_from_slice(&exact);
    }
    locked.iter().for_each(|&id| session.tape.locks().lock(id));
    let mut done = session.restore_with(&exact, &early);
    for &id in &lossy {
        if session.tape.graph()[id].is_resident() {
            session.tape.locks().lock(id);
            locked.push(id);
        } else if session.tape.forms().approximation(id).is_none() {
            done = done.and_then(|()| {
                session.make_room(session.tape.graph()[id].bytes())?;
                session.tape.load_lossy(id)?;
                session.observe()
            });
        }
    }
    locked.into_iter().for_each(|id| session.tape.locks().unlock(id));
    lossy.retain(|id| session.tape.forms().approximation(*id).is_some());
    done.map(|()| lossy)
}

/// With room to spare, a checkpoint region is replayed in one go, so that no op runs twice.
fn rest_of_region<B: Backend>(
    session: &mut Session<B>,
    id: HandleId,
    needs: &[ValueId],
) -> Done<ValueIds, B> {
    let (tape, regions) = (&session.tape, &session.regions);
    let is_absent = |&id: &ValueId| !tape.graph()[id].is_resident();
    let span = needs.iter().copied().find(is_absent).and_then(|value| regions.span_of(value));
    let Some(span) = span.filter(|_| session.policy().replays_whole_regions()) else {
        return Ok(ValueIds::new());
    };
    let is_member =
        |&id: &ValueId| regions.span_of(id) == Some(span) && !tape.saved().waiting(id).is_empty();
    let saved = tape.saved().range(span.first.min(id)..=id).filter_map(|handle| handle.value);
    let rest: ValueIds = saved.filter(is_member).filter(is_absent).collect();
    let bytes: Bytes = rest.iter().map(|&id| tape.graph()[id].bytes()).sum();
    if session.excess(bytes * 2)? > Bytes::ZERO {
        return Ok(ValueIds::new());
    }
    session.backward().into_iter().for_each(|backward| backward.whole_from = Some(span.position));
    Ok(rest)
}

fn reserve<B: Backend>(session: &mut Session<B>, segment: Segment) -> Done<(), B> {
    let Some(step) = &mut session.step else { return session.make_room(segment.growth) };
    step.expect_gradients(segment.gradients);
    let growth = step.known_growth(session.tape.graph(), segment.work).unwrap_or(segment.growth);
    let is_trial = segment.may_autotune && step.learned().autotuning.forgives_backward();
    session.reserve(segment.work, growth, is_trial)
}

/// Ends the backward. If it `has_completed`, raises for a late checksum or a limit out of reach.
pub fn end<B: Backend>(session: &mut Session<B>, has_completed: bool) -> Done<(), B> {
    if let Some(step) = session.step.as_mut() {
        step.expect_gradients(Bytes::ZERO)
    }
    let mut done = session.end_event(false);
    if has_completed {
        done = done.and_then(|()| offloading::mend_overshoot(session));
    }
    let Some(backward) = session.set_backward(None) else { return done };
    let Request { retains_graph, creates_graph, .. } = backward.request;
    if let Some(step) = session.step.as_mut() {
        step.calls.note_backward(creates_graph)
    }
    session.tape.saved_mut().rewind();
    // Unused branches would otherwise hold what was replayed for them. A plan that expects another
    // backward through the same graph has its own use for that.
    if !(retains_graph && session.policy().is_planned()) {
        for id in backward.replayed {
            if done.is_ok()
                && session.tape.store().may_free(id)
                && session.tape.store().is_replayed(id)
            {
                done = refusals::free(session, id);
            }
        }
    }
    let settled = offloading::end_transfers(session, has_completed).and(session.settle_checksums());
    let stopped = if session.regions.depth() == 0 { session.stop_recording() } else { Ok(()) };
    let is_sound = has_completed && settled.is_ok();
    let judged =
        session.step.as_mut().map(|it| it.end_backward(&mut session.tape, is_sound, retains_graph));
    done.and(settled).and(stopped).and(judged.unwrap_or(Ok(())))
}
