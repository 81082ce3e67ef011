//! Records a forward: [`PendingOp::begin`], the op itself, [`PendingOp::finish`], and what it saves.

use lowtide_ops::{TensorShape, Values};
use lowtide_plan::{Form, Input, NewOp, Residence, ValueId};
use lowtide_tape::{Backend, Handle, HandleId, Origin, Recipe, StorageKey};
use lowtide_units::{Bytes, Digest, Nanos};
use smallvec::SmallVec;

use crate::autotuning::Search;
use crate::custom;
use crate::device::DeviceTag;
use crate::error::Done;
use crate::host::HostWork;
use crate::intent::Intent;
use crate::offloading;
use crate::session::{Facts, Session};
use crate::trace::Signature;

/// Outside tensors up to this size are copied when read, so that later writes cannot matter.
const SMALL_ROOT: Bytes = Bytes(64 << 10);
/// A model has too many frozen weights to copy any but the smallest.
const SMALL_WEIGHT: Bytes = Bytes(16 << 10);
/// Below this size, storing a mask as bits costs more than it can save.
const SMALLEST_MASK: Bytes = Bytes(64 << 10);
/// What the record of one op takes, roughly.
const RECORD_BYTES: Bytes = Bytes(1 << 10);
/// A result that is small, or small beside its [trail](Facts::trail), is kept if that is longer.
const LONGEST_TRAIL: Bytes = Bytes(256 << 10);

/// What an op does to a storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Reads it.
    Read,
    /// May read and write it.
    Write,
    /// Sets every byte without reading any.
    Overwrite,
}

/// One distinct storage among an op's arguments.
pub struct Operand<B: Backend> {
    /// Which storage.
    pub key: StorageKey,
    /// Its size.
    pub bytes: Bytes,
    /// Where it is.
    pub device: DeviceTag,
    /// What the op does to it.
    pub access: Access,
    /// A tensor that refers to it.
    pub tensor: B::Tensor,
}

/// A storage that an op made.
pub struct Fresh<B: Backend> {
    /// The storage.
    pub buffer: B::Buffer,
    /// Its size.
    pub bytes: Bytes,
    /// Where it is.
    pub device: DeviceTag,
    /// Another run would give the same in every byte.
    pub repeatable: bool,
    /// Its type has only two values.
    pub is_boolean: bool,
    /// Only the op's derivative will read it.
    pub is_workspace: bool,
}

/// An op that has run.
pub struct Ran<B: Backend> {
    /// How to run it again, if that is possible.
    pub call: Option<B::Call>,
    /// What it made.
    pub fresh: SmallVec<[Fresh<B>; 2]>,
    /// What it took.
    pub cost: Nanos,
}

/// An op that has been made room for. Its inputs are locked.
#[must_use]
pub struct PendingOp {
    intent: Intent,
    /// One for each operand, if the op is to be recorded.
    inputs: Option<SmallVec<[Input; 3]>>,
    /// The values that the op overwrites and that could be made again.
    written: SmallVec<[ValueId; 1]>,
    /// Those of them that had never been written.
    blank: SmallVec<[ValueId; 1]>,
    growth: Bytes,
}

impl PendingOp {
    /// Makes room for an op and protects history from its writes. If its growth matters and has
    /// not been measured, `estimate` is asked, and is given the device's workspace for products.
    pub fn begin<B: Backend>(
        session: &mut Session<B>,
        intent: Intent,
        operands: &[Operand<B>],
        estimate: impl FnOnce(Bytes) -> Result<Bytes, B::Error>,
    ) -> Done<PendingOp, B> {
        session.end_event_before_op()?;
        for operand in operands {
            let writes = operand.access != Access::Read;
            let Some(id) = session.tape.touch(operand.key, writes, intent.is_watched)? else {
                continue;
            };
            if intent.is_compiled && !session.tape.store().is_root(id) {
                session.regions.add_input(id);
            }
            session.apply_barrier(id);
        }
        protect_from(session, operands, intent.custom.is_some())?;
        let tracer = session.step.as_ref().and_then(|step| step.tracer());
        let mut is_recorded = intent.is_replayable
            && session.depths.keep == 0
            && session.trusts(intent.site)
            && !tracer.is_some_and(|tracer| tracer.is_in_long_run());
        let mut written = SmallVec::<[ValueId; 1]>::new();
        for operand in operands.iter().filter(|operand| operand.access != Access::Read) {
            match session.tape.store().value_at(operand.key) {
                Some(id) if !session.tape.store().is_root(id) => written.push(id),
                // As batch norm does: the new results replay against a copy of the old contents.
                _ => is_recorded &= intent.returns_fresh && operand.bytes <= SMALL_ROOT,
            }
        }
        written.iter().for_each(|&id| session.tape.locks().lock(id));
        let inputs = is_recorded.then(SmallVec::new);
        let blank = written.iter().copied().filter(|&id| session.tape.store().is_uninitialized(id));
        let blank = blank.collect();
        let mut pending = PendingOp { intent, inputs, written, blank, growth: Bytes::ZERO };
        match pending.reserve(session, operands, estimate) {
            Ok(()) => Ok(pending),
            Err(error) => {
                pending.unlock(session);
                Err(error)
            }
        }
    }

    /// Whether [`Ran::call`] is of any use.
    pub fn wants_call(&self) -> bool {
        self.inputs.is_some() && !self.intent.is_spared
    }

    /// Whether it writes to something that a replay of it may have to make again.
    pub fn writes_values(&self) -> bool {
        !self.written.is_empty()
    }

    /// Finds the values that the op reads, if it is traced. Returns the signature of its event.
    fn lock_inputs<B: Backend>(
        &mut self,
        session: &mut Session<B>,
        operands: &[Operand<B>],
    ) -> Done<Signature, B> {
        let (intent, mut values) = (self.intent, SmallVec::<[Option<ValueId>; 4]>::new());
        let Some(inputs) = &mut self.inputs else { return Ok(intent.event(session, None)) };
        for operand in operands.iter().filter(|_| !intent.is_uninitialized) {
            let found = match intent.is_spared {
                true => session.tape.store().value_at(operand.key),
                false => Some(admit(session, operand, session.tape.makers().current())?),
            };
            values.push(found);
            let Some(value) = found else { continue };
            session.tape.locks().lock(value);
            // A kernel may write to a statistic only now and then, so its replay gets a copy.
            let is_buffer = session.tape.store().origin(value) == Origin::Borrowed
                && session.facts(value).trail > Bytes::ZERO;
            let may_write = is_buffer && intent.custom.is_some_and(|it| it.is_function);
            inputs.push(Input { value, overwritten: operand.access != Access::Read || may_write });
            session.regions.claim(session.tape.graph(), value, true);
        }
        Ok(intent.event(session, Some(&values)))
    }

    fn reserve<B: Backend>(
        &mut self,
        session: &mut Session<B>,
        operands: &[Operand<B>],
        estimate: impl FnOnce(Bytes) -> Result<Bytes, B::Error>,
    ) -> Done<(), B> {
        let Intent { work, signature, search, .. } = self.intent;
        let event = self.lock_inputs(session, operands)?;
        let node = (session.is_recording() && !session.in_backward()).then_some(self.intent.node);
        if let Some(tracer) = session.tracer_mut() {
            tracer.traits().opening.get_or_insert(signature);
            tracer.traits().may_search |= search != Search::No;
            tracer.note_node(node);
        }
        session.begin_event(Some(event), false)?;
        session.tracer_mut().into_iter().for_each(|it| it.note_site(self.intent.site));
        let Some(step) = &mut session.step else { return session.make_room(Bytes::ZERO) };
        let graph = session.tape.graph();
        let known = step.known_growth(graph, work).filter(|_| !self.intent.is_data_dependent);
        if let Some(function) = self.intent.custom.filter(|it| it.is_function) {
            self.growth = function.growth;
            return Ok(());
        }
        let is_trial = step.learned_mut().autotuning.meets(work, search);
        // An estimate is of use if something could go, or no measurement will follow.
        let may_free = graph.evictable_bytes() + graph.unrecorded_bytes() > Bytes::ZERO
            || step.has_unrecorded_part();
        let is_useful = may_free || !step.device().counts_exactly();
        self.growth = match known {
            Some(growth) => growth,
            None if is_trial || is_useful => estimate(step.device().workspace)?,
            None => Bytes::ZERO,
        };
        session.reserve(work, self.growth, is_trial)
    }

    /// Records what the op did; `None` if it raised, possibly after writing.
    pub fn finish<B: Backend>(self, session: &mut Session<B>, ran: Option<Ran<B>>) -> Done<(), B> {
        let (intent, measured) = (self.intent, session.sample());
        let ran = ran.unwrap_or(Ran { call: None, fresh: SmallVec::new(), cost: Nanos::ZERO });
        let fresh_bytes: Bytes =
            ran.fresh.iter().map(|it| charge(session, it.bytes, it.device)).sum();
        let growth =
            measured.as_ref().ok().copied().flatten().unwrap_or(self.growth).max(fresh_bytes);
        let mut op = NewOp { growth, cost: ran.cost, ..NewOp::default() };
        let is_recording = session.is_recording();
        if let Some(step) = &mut session.step {
            op.cost = step.learn_cost(intent.work, ran.cost);
            if is_recording {
                step.note_result(fresh_bytes, intent.is_compiled);
                step.learned_mut().is_thread_bound |=
                    intent.is_thread_bound && self.inputs.is_some();
                if let Some(it) = step.quantizer.as_mut() {
                    it.note_op(intent.node, intent.tolerates_quantizing)
                }
            }
            if intent.hints && intent.node > 0 {
                let repeated = if intent.is_hidden { growth } else { growth - fresh_bytes };
                session.tape.saved_mut().hint(intent.node, repeated, intent.is_hidden);
            }
        }

        offloading::note_work(session, op.cost);

        let mut versions = SmallVec::<[(ValueId, ValueId); 1]>::new();
        for &old in &self.written {
            let is_two_valued = match intent.values {
                Values::Mapped => session.facts(old).is_two_valued,
                values => values == Values::Two,
            };
            let new = session.tape.new_version(old);
            session.facts.insert(new, Facts { is_two_valued, ..Facts::default() });
            versions.push((old, new));
        }
        for input in self.inputs.iter().flatten().filter(|input| input.overwritten) {
            op.outputs.push(versions.iter().find(|pair| pair.0 == input.value).map(|pair| pair.1));
        }
        for fresh in ran.fresh.into_iter().take_while(|_| is_recording) {
            let bytes = charge(session, fresh.bytes, fresh.device);
            let maker = session.tape.makers().current();
            let id = match intent.custom.is_some_and(|it| it.is_function) {
                true => session.tape.adopt_result(fresh.buffer, bytes, maker),
                false => session.tape.add_result(fresh.buffer, bytes, maker),
            };
            let (is_two_valued, is_cast) = (fresh.is_boolean, intent.casts_weight);
            let is_workspace = fresh.is_workspace;
            let facts = Facts { is_two_valued, is_cast, is_workspace, ..Facts::default() };
            id.map(|id| session.facts.insert(id, facts));
            op.outputs.push(id.filter(|_| fresh.repeatable));
        }
        let recorded = match (ran.call, &self.inputs) {
            (_, Some(inputs)) if intent.is_spared => {
                leave_unrecorded(session, &NewOp { inputs: inputs.clone(), ..op });
                Ok(())
            }
            (Some(call), Some(inputs)) => {
                self.record(session, NewOp { inputs: inputs.clone(), ..op }, call)
            }
            _ => Ok(()),
        };
        self.unlock(session);
        measured.and(recorded)
    }

    /// Recording an op keeps its roots alive. For a large root that nothing else needs, or a long
    /// trail, keeping the op's small results is the better bargain.
    fn record<B: Backend>(
        &self,
        session: &mut Session<B>,
        mut op: NewOp,
        call: B::Call,
    ) -> Done<(), B> {
        if let Some(custom) = self.intent.custom.filter(|_| op.outputs.iter().any(Option::is_some))
        {
            custom::keep_unproven(
                session,
                (custom, self.intent.work),
                (&mut op, &call),
                &self.blank,
            )?;
        }
        let (intent, store) = (self.intent, session.tape.store());
        let inputs = || op.inputs.iter().map(|input| input.value);
        let results: SmallVec<[ValueId; 2]> = op.outputs.iter().flatten().copied().collect();
        let is_burden = |&id: &ValueId| {
            store.origin(id) == Origin::Made
                && !store.is_plannable(id)
                && !store.is_saved(id)
                && !store.is_read(id)
        };
        let burden: Bytes = inputs().filter(is_burden).map(|id| store.graph()[id].bytes()).sum();
        let bytes: Bytes = results.iter().map(|&id| store.graph()[id].bytes()).sum();
        let is_between_calls = !session.in_region()
            && session.step.as_ref().is_some_and(|it| it.calls.is_past_first());
        let trail = match intent.is_no_grad || (intent.is_constant && is_between_calls) {
            true => {
                inputs().map(|id| session.facts(id).trail).fold(RECORD_BYTES, Bytes::saturating_add)
            }
            false => Bytes::ZERO,
        };
        // Inside a module, a large constant is a frozen layer's or a mask, and no loop's total.
        let may_be_total = is_between_calls && (intent.is_no_grad || intent.site.module == 0);
        let ends_trail =
            trail > LONGEST_TRAIL && (bytes <= SMALL_ROOT || (may_be_total && trail / 8 > bytes));
        if results.is_empty() || burden > SMALL_ROOT.max(bytes * 2) || ends_trail {
            return Ok(());
        }
        let Intent { site, is_lookup, .. } = intent;
        let recipe = Recipe { call, site, is_lookup, is_autotuned: intent.search == Search::Yes };
        trace(session, &op);
        session.tape.add_op(op, recipe, intent.is_uninitialized);
        for &id in &results {
            session.facts[id].trail = trail;
            session.regions.add(id);
            session.units.add(id);
        }
        if intent.is_watched && !intent.is_uninitialized {
            results.into_iter().try_for_each(|id| session.tape.watch(id))?;
        }
        Ok(())
    }

    fn unlock<B: Backend>(&self, session: &mut Session<B>) {
        let locked =
            || self.inputs.iter().flatten().map(|it| it.value).chain(self.written.iter().copied());
        locked().for_each(|id| session.tape.locks().unlock(id));
        locked().for_each(|id| session.tape.reclaim(id));
    }
}

fn trace<B: Backend>(session: &mut Session<B>, op: &NewOp) {
    let overhead = session.host_cost(HostWork::REPLAY);
    if let Some(tracer) = session.step.as_mut().and_then(|step| step.tracer_mut()) {
        tracer.add_op(session.tape.graph(), op, overhead);
    }
}

/// Only the trace hears of an op that a lean iteration does not record.
fn leave_unrecorded<B: Backend>(session: &mut Session<B>, op: &NewOp) {
    if op.outputs.iter().any(Option::is_some) {
        trace(session, op);
        op.outputs.iter().flatten().for_each(|&id| session.tape.leave_unrecorded(id));
    }
}

/// Bytes on other devices than the budget's do not count.
fn charge<B: Backend>(session: &Session<B>, bytes: Bytes, device: DeviceTag) -> Bytes {
    let counts = session.step.as_ref().is_none_or(|step| step.device().tag == device);
    if counts { bytes } else { Bytes::ZERO }
}

/// A call that `needs_proof` may be given an unwritten buffer: the proof shows whether it fills it.
fn protect_from<B: Backend>(
    session: &mut Session<B>,
    operands: &[Operand<B>],
    needs_proof: bool,
) -> Done<(), B> {
    let mut has_new_roots = true;
    while std::mem::take(&mut has_new_roots) {
        for operand in operands.iter().filter(|operand| operand.access != Access::Read) {
            let Some(id) = session.tape.store().value_at(operand.key) else { continue };
            let may_fill = needs_proof || operand.access == Access::Overwrite;
            if session.tape.store().is_uninitialized(id) && !may_fill {
                session.tape.make_root(id);
            }
            if session.tape.store().is_root(id) {
                has_new_roots |= session.protect(id)?;
            }
        }
    }
    Ok(())
}

/// The value that an op finds in `operand`.
fn admit<B: Backend>(
    session: &mut Session<B>,
    operand: &Operand<B>,
    maker: u32,
) -> Done<ValueId, B> {
    let is_written = operand.access != Access::Read;
    if let Some(id) = session.tape.store().value_at(operand.key) {
        if session.tape.store().is_uninitialized(id) && !is_written {
            // Whatever filled it went around the dispatcher.
            session.tape.make_root(id);
        }
        if !(is_written && session.tape.store().is_root(id)) && session.tape.is_current(id)? {
            return Ok(id);
        }
    }
    let outside = session.backend().borrow(&operand.tensor)?;
    let bytes = charge(session, operand.bytes, operand.device);
    let small = if outside.is_weight { SMALL_WEIGHT } else { SMALL_ROOT };
    let is_small = operand.bytes <= small && (!outside.needs_grad || operand.bytes == Bytes::ZERO);
    let id = if is_written || is_small {
        session.make_room(bytes)?;
        session.tape.add_copy(outside.buffer, bytes, maker, !is_written && !outside.volatile)?
    } else {
        session.tape.add_borrowed(outside.buffer, bytes, maker)
    };
    let trail = if outside.is_weight || outside.needs_grad { Bytes::ZERO } else { operand.bytes };
    session.facts.insert(id, Facts { trail, is_trained: outside.needs_grad, ..Facts::default() });
    Ok(id)
}

/// Somebody has taken a raw pointer to this storage and may write through it, so its present
/// contents can no longer be made again.
pub fn expose<B: Backend>(session: &mut Session<B>, key: StorageKey) {
    if let Some(id) = session.tape.store().value_at(key) {
        session.tape.invalidate(id);
    }
}

/// Notes that `node` saves a tensor. Unless the tape made its storage, the caller keeps the tensor,
/// and the handle only marks a moment at which room can be made. `None` if that is of no use.
pub fn pack<B: Backend>(
    session: &mut Session<B>,
    key: Option<StorageKey>,
    shape: &TensorShape,
    node: impl FnOnce() -> Result<u64, B::Error>,
) -> Done<Option<(HandleId, Option<ValueId>)>, B> {
    let store = session.tape.store();
    let mut value =
        key.and_then(|key| store.value_at(key)).filter(|&id| store.origin(id) == Origin::Made);
    if value.is_none() && !session.in_step() {
        return Ok(None);
    }
    let (node, in_backward) = (node()?, session.in_backward());
    if let Some(id) = &mut value {
        session.apply_barrier(*id);
        *id = offer_bits(session, *id);
        let store = session.tape.store();
        if !store.is_saved(*id) && store.is_plannable(*id) && !session.facts(*id).is_workspace {
            session.preferences.note_saved(store.graph()[*id].bytes());
        }
        session.regions.claim(store.graph(), *id, false);
    }
    if let Some(tracer) = session.step.as_mut().and_then(|step| step.tracer_mut()) {
        tracer.traits().saves_in_backward |= in_backward;
        tracer.end_run();
    }
    let (position, unit) = (session.tape.graph().next_position(), session.units.current());
    offloading::note_saving(session, position);
    let handle = Handle { value, key, node, position, unit };
    Ok(Some((session.tape.pack(handle, Bytes(shape.bytes()), Digest::of(shape)), value)))
}

/// Lets a mask that is being saved be stored as bits. Returns the value now in its place.
fn offer_bits<B: Backend>(session: &mut Session<B>, mask: ValueId) -> ValueId {
    let (store, value) = (session.tape.store(), &session.tape.graph()[mask]);
    let is_eligible = session.facts(mask).is_two_valued
        && value.bytes() >= SMALLEST_MASK
        && value.residence() == Residence::Shared
        && value.is_plannable()
        && !(store.is_saved(mask) || value.is_locked())
        && session.regions.depth() == 0
        && session.in_step()
        && !session.in_backward();
    let Some(codec) = is_eligible.then(|| session.tape.codec(mask, Form::Bits)).flatten() else {
        return mask;
    };
    // With that form, each replay of it would have to be packed and unpacked again.
    let cursor = session.step.as_ref().and_then(|step| step.cursor());
    let is_root = session.tape.store().is_root(mask);
    if is_root || cursor.is_some_and(|cursor| cursor.does_without(mask, Form::Bits)) {
        session.facts[mask].forgoes_bits = true;
        return mask;
    }
    let tensor = session.tape.add_exact_form(mask, Form::Bits, codec);
    if let Some(tracer) = session.tracer_mut() {
        tracer.rename(mask, tensor)
    }
    session.units.add(tensor);
    if let Some((bits, _)) = session.tape.forms().copy_of(tensor) {
        session.units.add(bits)
    }
    tensor
}
