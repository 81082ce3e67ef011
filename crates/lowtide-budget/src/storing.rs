//! Offers the planner the other forms of a released value, and quantizes where that is chosen.

use lowtide_plan::{Form, Storable, ValueId};
use lowtide_tape::{Backend, Codec};
use lowtide_units::{Bytes, Nanos};

use crate::error::Done;
use crate::host::{HostWork, REPLAY_COST};
use crate::quantizer::{SMALLEST_QUANTIZED, recompute_cost};
use crate::session::Session;
use crate::step::Step;

/// `id` has been released. Tells the planner how it could be stored, and follows its plan.
pub(crate) fn offer_forms<B: Backend>(session: &mut Session<B>, id: ValueId) -> Done<(), B> {
    let exact = if session.in_backward() { None } else { exact_form(session, id) };
    let checksums = session.checksum_cost(id);
    let queuing = session.host_cost(HostWork::CONVERSION);
    let offer = |form, bytes, store_cost, load_cost| Storable {
        value: id,
        form,
        event: 0,
        bytes,
        store_cost,
        load_cost,
    };
    if let Some((form, bytes, cost)) = exact {
        let cost = cost + queuing.max(REPLAY_COST);
        let storable = offer(form, bytes, cost, cost + checksums);
        if let Some(tracer) = session.tracer_mut() {
            tracer.offer(storable)
        }
    } else if let Some(codec) = lossy_codec(session, id) {
        let cost = codec.cost + queuing + checksums / 4;
        if session.tape.graph()[id].bytes() >= SMALLEST_QUANTIZED
            && let Some(it) = session.tracer_mut()
        {
            it.offer(offer(Form::Fp8, codec.bytes, cost, cost))
        }
        if session.policy().plans_to_store(id, Form::Fp8) {
            quantize(session, id, codec)?;
        }
    }
    Ok(())
}

/// The exact form that `id` has or could have had, its size, and what converting it takes.
fn exact_form<B: Backend>(session: &mut Session<B>, id: ValueId) -> Option<(Form, Bytes, Nanos)> {
    if session.facts(id).forgoes_bits {
        return session.tape.codec(id, Form::Bits).map(|it| (Form::Bits, it.bytes, it.cost));
    }
    let (graph, (copy, form)) = (session.tape.graph(), session.tape.forms().exact_copy_of(id)?);
    Some((
        form,
        graph[copy].bytes(),
        graph[copy].producer().map_or(Nanos::ZERO, |op| graph[op].cost),
    ))
}

/// `id` is being evicted. With a limit and no plan, it is quantized if that looks the cheaper.
pub(crate) fn quantize_if_cheaper<B: Backend>(
    session: &mut Session<B>,
    id: ValueId,
) -> Done<(), B> {
    let is_online = |step: &Step<B>| step.judge().ceiling().is_some() && step.cursor().is_none();
    let is_eligible = session.step.as_deref().is_some_and(is_online)
        && session.tape.graph()[id].bytes() >= SMALLEST_QUANTIZED;
    let queuing = session.host_cost(HostWork::CONVERSION);
    match is_eligible.then(|| lossy_codec(session, id)).flatten() {
        Some(codec) if recompute_cost(session.tape.graph(), id) > (codec.cost + queuing) * 2 => {
            quantize(session, id, codec)
        }
        _ => Ok(()),
    }
}

/// How to quantize a private value, if that is allowed.
fn lossy_codec<B: Backend>(session: &mut Session<B>, id: ValueId) -> Option<Codec<B::Call>> {
    let step = session.step.as_ref().filter(|step| step.tracer().is_some())?;
    let is_allowed = step.quantizer.as_ref()?.allows(&session.tape, id)
        && !(session.in_backward() || session.preferences.forces_replay())
        && !(session.facts(id).is_cast || session.policy().must_free(id));
    is_allowed.then(|| session.tape.codec(id, Form::Fp8))?
}

fn quantize<B: Backend>(
    session: &mut Session<B>,
    id: ValueId,
    codec: Codec<B::Call>,
) -> Done<(), B> {
    if session.tape.is_capturing(id)? {
        return Ok(());
    }
    session.observe()?;
    let (bytes, cost, is_planned) = (codec.bytes, codec.cost, session.policy().is_planned());
    let is_stored =
        session.if_room(bytes, |tape| tape.store_lossy(id, Form::Fp8, codec))? == Some(true);
    let Some(step) = &mut session.step else { return Ok(()) };
    match &mut step.quantizer {
        Some(quantizer) if is_stored => {
            quantizer.count(&session.tape, id, true);
            step.note_overhead(cost * 2, HostWork { conversions: 2, ..HostWork::NONE });
        }
        Some(quantizer) if !is_planned => quantizer.lacked_room(bytes),
        _ => {}
    }
    session.observe()
}
