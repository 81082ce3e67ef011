//! Offers the planner the other forms of a released value, and quantizes where that is chosen.

use lowtide_plan::{Form, Storable, ValueId};
use lowtide_tape::{Backend, Codec};
use lowtide_units::Nanos;

use crate::error::Done;
use crate::quantizer::{SMALLEST_QUANTIZED, recompute_cost};
use crate::session::Session;
use crate::step::Step;
use crate::trace::REPLAY_COST;

impl<B: Backend> Session<B> {
    /// `id` has been released. Tells the planner how it could be stored, and follows its plan.
    pub(crate) fn offer_forms(&mut self, id: ValueId) -> Done<(), B> {
        let (exact, checksums) = (self.tape.forms().exact_copy_of(id), self.checksum_cost(id));
        let graph = self.tape.graph();
        let offer = |form, bytes, store_cost, load_cost| Storable {
            value: id,
            form,
            event: 0,
            bytes,
            store_cost,
            load_cost,
        };
        if let Some((copy, form)) = exact.filter(|_| !self.in_backward()) {
            let cost =
                graph[copy].producer().map_or(Nanos::ZERO, |op| graph[op].cost) + REPLAY_COST;
            let storable = offer(form, graph[copy].bytes(), cost, cost + checksums);
            if let Some(tracer) = self.tracer_mut() {
                tracer.offer(storable)
            }
        } else if let Some(codec) = self.lossy_codec(id) {
            let cost = codec.cost + checksums / 4;
            if self.tape.graph()[id].bytes() >= SMALLEST_QUANTIZED
                && let Some(it) = self.tracer_mut()
            {
                it.offer(offer(Form::Fp8, codec.bytes, cost, cost))
            }
            if self.policy().plans_to_store(id, Form::Fp8) {
                self.quantize(id, codec)?;
            }
        }
        Ok(())
    }

    /// `id` is being evicted. With a limit and no plan, it is quantized if that looks the cheaper.
    pub(crate) fn quantize_if_cheaper(&mut self, id: ValueId) -> Done<(), B> {
        let is_online =
            |step: &Step<B>| step.judge().ceiling().is_some() && step.cursor().is_none();
        let is_eligible = self.step.as_deref().is_some_and(is_online)
            && self.tape.graph()[id].bytes() >= SMALLEST_QUANTIZED;
        match is_eligible.then(|| self.lossy_codec(id)).flatten() {
            Some(codec) if recompute_cost(self.tape.graph(), id) > codec.cost * 2 => {
                self.quantize(id, codec)
            }
            _ => Ok(()),
        }
    }

    /// How to quantize a private value, if that is allowed.
    fn lossy_codec(&mut self, id: ValueId) -> Option<Codec<B::Call>> {
        let step = self.step.as_ref().filter(|step| step.tracer().is_some())?;
        let is_allowed = step.quantizer.as_ref()?.allows(&self.tape, id)
            && !(self.in_backward() || self.preferences.forces_replay())
            && !(self.facts(id).is_cast || self.policy().must_free(id));
        is_allowed.then(|| self.tape.codec(id, Form::Fp8))?
    }

    fn quantize(&mut self, id: ValueId, codec: Codec<B::Call>) -> Done<(), B> {
        if self.tape.is_capturing(id)? {
            return Ok(());
        }
        self.observe()?;
        let (bytes, cost, is_planned) = (codec.bytes, codec.cost, self.policy().is_planned());
        let is_stored =
            self.if_room(bytes, |tape| tape.store_lossy(id, Form::Fp8, codec))? == Some(true);
        let Some(step) = &mut self.step else { return Ok(()) };
        match &mut step.quantizer {
            Some(quantizer) if is_stored => {
                quantizer.count(&self.tape, id, true);
                step.note_overhead(cost * 2);
            }
            Some(quantizer) if !is_planned => quantizer.lacked_room(bytes),
            _ => {}
        }
        self.observe()
    }
}
