//! Custom ops and custom Functions, whose calls are replayed only once one like them has been proven.
//!
//! A proof runs the call a second time, at once, while its first results are still at hand. So a
//! call that does not repeat costs memory, and never the step.

use lowtide_plan::{Input, NewOp, Position, ValueId};
use lowtide_tape::{Backend, Rehearsal, StorageKey};
use lowtide_units::{Bytes, Digest};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::error::Done;
use crate::refusals;
use crate::session::Session;

/// Proofs are forgotten when there are this many.
const MOST_PROOFS: usize = 1 << 12;

/// What is known of the innermost custom Function whose forward is running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Function {
    /// Nothing, or there is none.
    #[default]
    Unknown,
    /// All that it does to tensors passes through the dispatcher.
    Transparent,
    /// It calls kernels of its own, which may write to any tensor that it has.
    Opaque,
}

/// A call that needs a proof.
#[derive(Clone, Copy, Debug, Default)]
pub struct CustomCall {
    /// Equal for calls that are taken to run the same kernels.
    pub key: Digest,
    /// It is the forward of a custom Function, which has just run op by op. So its results are on
    /// the tape already.
    pub is_function: bool,
    /// What that took, as a whole.
    pub growth: Bytes,
}

struct Proof {
    /// Which inputs the call found unwritten and overwrote, and how many outputs it had.
    circumstances: Digest,
    /// For each output, whether it came out the same.
    repeats: SmallVec<[bool; 8]>,
}

#[derive(Default)]
pub(crate) struct Customs {
    pub function: Function,
    proofs: FxHashMap<Digest, Proof>,
}

/// Calls with this key may now run other kernels than the one that was proven.
pub fn forget_proof<B: Backend>(session: &mut Session<B>, key: Digest) {
    session.customs.proofs.remove(&key);
}

/// Whether none of the outputs of such a call came out the same.
pub fn is_refuted<B: Backend>(session: &Session<B>, key: Digest) -> bool {
    session.customs.proofs.get(&key).is_some_and(|proof| !proof.repeats.contains(&true))
}

/// A custom Function's forward begins or ends. Returns what to give this when it ends.
pub fn set_function<B: Backend>(session: &mut Session<B>, function: Function) -> Function {
    std::mem::replace(&mut session.customs.function, function)
}

/// The moment at which a Function's forward began.
#[derive(Clone, Copy)]
pub struct Start {
    position: Position,
    lasting: Bytes,
    /// What a Function around this one had reached.
    busiest: Bytes,
}

/// A Function's forward is about to run op by op, and may turn out to be one op.
pub fn start<B: Backend>(session: &mut Session<B>) -> Done<Start, B> {
    session.end_event(false)?;
    session.resume()?;
    let graph = session.tape.graph();
    let step = session.step.as_mut().map(|it| (it.lasting(graph), it.replace_busiest(Bytes::ZERO)));
    let (lasting, busiest) = step.unwrap_or_default();
    Ok(Start { position: graph.next_position(), lasting, busiest })
}

/// That forward has ended. Returns how far memory rose during it.
pub fn growth_since<B: Backend>(session: &mut Session<B>, start: Start) -> Done<Bytes, B> {
    session.sample()?;
    let Some(step) = session.step.as_mut() else { return Ok(Bytes::ZERO) };
    let busiest = step.replace_busiest(Bytes::ZERO);
    step.replace_busiest(busiest.max(start.busiest));
    Ok(busiest.above(start.lasting))
}

/// Whether the storage holds a value that could be made again, were it overwritten.
pub fn may_overwrite<B: Backend>(session: &Session<B>, key: StorageKey) -> bool {
    session.tape.store().value_at(key).is_some_and(|id| !session.tape.store().is_root(id))
}

/// A Function that began at `start` has called a kernel, which may have written to all that it made.
pub fn disown_since<B: Backend>(session: &mut Session<B>, start: Start) {
    session.tape.invalidate_since(start.position);
}

/// Leaves in `op` only the outputs that are proven to repeat. `blank` are the inputs that it
/// found unwritten. Without room for a proof, none are left, and a later call tries again.
pub(crate) fn keep_unproven<B: Backend>(
    session: &mut Session<B>,
    (CustomCall { key, .. }, work): (CustomCall, Digest),
    (op, call): (&mut NewOp, &B::Call),
    blank: &[ValueId],
) -> Done<(), B> {
    let kind_of = |it: &Input| (blank.contains(&it.value), it.overwritten);
    let kinds: SmallVec<[_; 8]> = op.inputs.iter().map(kind_of).collect();
    let circumstances = Digest::of((&kinds, op.outputs.len()));
    let known = session.customs.proofs.get(&key).filter(|it| it.circumstances == circumstances);
    let repeats = match known {
        Some(proof) => proof.repeats.clone(),
        None => {
            let repeats = prove(session, work, op, call, blank)?;
            if session.customs.proofs.len() >= MOST_PROOFS {
                session.customs.proofs.clear();
            }
            let proof = |repeats| (key, Proof { circumstances, repeats });
            session.customs.proofs.extend(repeats.clone().map(proof));
            repeats.unwrap_or_default()
        }
    };
    for (index, output) in op.outputs.iter_mut().enumerate() {
        output.take_if(|_| repeats.get(index) != Some(&true));
    }
    Ok(())
}

/// For each output, whether a second run gives the same. `None` if there is no room for one.
fn prove<B: Backend>(
    session: &mut Session<B>,
    work: Digest,
    op: &NewOp,
    call: &B::Call,
    blank: &[ValueId],
) -> Done<Option<SmallVec<[bool; 8]>>, B> {
    let graph = session.tape.graph();
    let is_absent = |input: &&Input| !graph[input.value].is_resident();
    let earlier: SmallVec<[ValueId; 2]> =
        op.inputs.iter().filter(is_absent).map(|input| input.value).collect();
    let need = op.growth + earlier.iter().map(|&id| graph[id].bytes()).sum::<Bytes>();
    session.end_event(false)?;
    session.make_room(need)?;
    if session.step.as_ref().is_some_and(|it| it.judge().is_passed_by(it.meter().now() + need)) {
        return Ok(None);
    }
    let rehearsal = Rehearsal { call, inputs: &op.inputs, outputs: &op.outputs, blank };
    let rehearse = |session: &mut Session<B>| {
        session.restore(&earlier)?;
        let inputs = session.tape.prepare_rehearsal(&rehearsal)?;
        session.observe()?;
        session.reserve(work, op.growth, false)?;
        let results = session.tape.rehearse(&rehearsal, inputs)?;
        session.end_event(false)?;
        Ok(session.tape.compare(rehearsal.outputs, results)?)
    };
    match refusals::insist(session, need, rehearse, |_| true) {
        Err(error) if refusals::is_refused(session, &error) => Ok(None),
        repeats => repeats.map(Some),
    }
}
