//! Measures an iteration as a problem for the planner, and follows an earlier one's plan.
//!
//! Every forward op and every unpacking node is a *fixed* event. Two iterations whose fixed events
//! have the same structure make the same values in the same order, so a plan for one serves the other.

use std::sync::Arc;

use lowtide_offload::best_moves;
use lowtide_plan::{
    Event, Form, Graph, Input, NewOp, Plan, Problem, Residence, Solution, Storable, ValueId,
    ValueMap,
};
use lowtide_tape::{Change, Site};
use lowtide_units::{Bytes, Digest, Nanos};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::forecast::Request;

/// After so many ops with nothing saved, the rest of the run is neither recorded nor traced. An
/// unmarked step may stay open through a whole evaluation.
const LONGEST_RUN: u32 = 1 << 14;

/// What one event adds to a trace, roughly, with its op and its value.
const EVENT_BYTES: Bytes = Bytes(400);

/// What tells a fixed event from others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Signature {
    /// The work, leaving sizes out.
    pub structure: Digest,
    /// Something that grows with the sizes: the bytes of the tensors involved, weights aside.
    pub size: Bytes,
}

impl Signature {
    /// Whether it is the same work on tensors that are at least as large.
    pub(crate) fn covers(self, other: Signature) -> bool {
        self.structure == other.structure && self.size >= other.size
    }
}

/// An event that every run of the iteration has. Others depend on when tensors happen to be freed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FixedEvent {
    pub signature: Signature,
    pub event: usize,
    /// How far memory rose once the event's needs were resident.
    pub growth: Bytes,
    /// Where it was called, if it is an op.
    pub site: Site,
}

/// What was measured.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trace {
    pub problem: Problem,
    pub fixed: Vec<FixedEvent>,
    /// How many there were, even if the tracer has [given up](Tracer::give_up_if_large).
    pub fixed_count: u64,
    /// Of all the fixed events.
    pub digest: Digest,
    /// What its recorded ops took.
    pub forward_cost: Nanos,
    /// How many ops its forward had, recorded or not.
    pub forward_ops: u64,
    /// The bytes in use when it began.
    pub start: Bytes,
    /// The most that was in use.
    pub peak: Bytes,
    /// How far a plain step would have risen above that.
    pub plain_rise: Bytes,
    /// The same by the end of each autograd node's part of the forward, from its first op's on.
    pub rises: Vec<Bytes>,
    /// How each of its backwards was asked for, and how many nodes it had made since its first op.
    pub backwards: Vec<(Request, u64)>,
    /// What its plan has moved off the device.
    pub moved: Bytes,
    /// The events during which whole products were held, with what tiling those would save.
    pub inexact_savings: Vec<(usize, Bytes)>,
    pub traits: Traits,
}

impl Trace {
    /// Accumulated gradients change both the start and the timeline, so each has its own trace.
    pub fn starts_like(&self, start: Bytes) -> bool {
        self.start.abs_diff(start) <= self.problem.lower_bound().above(self.start) / 20
    }
}

/// What an iteration turned out to do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traits {
    /// Its first op, as the backend signed it.
    pub opening: Option<Signature>,
    /// It used values that it did not make, or saved some that it did not use.
    pub is_partial: bool,
    /// Forward read a gradient that backward adds to, so the leaves have to be looked at.
    pub reads_gradients: bool,
    /// Its backward saved tensors too, as a reentrant checkpoint does.
    pub saves_in_backward: bool,
    pub has_checkpoints: bool,
    /// Some of its ops may try out kernels when they meet a new shape.
    pub may_search: bool,
    /// The serial number of the session whose backend has numbered its sites.
    pub session: u64,
    /// Its ops were queued for an accelerator.
    pub is_queued: bool,
    /// It followed a plan, so its peak is not what it would have reached without one.
    pub was_planned: bool,
    /// It freed and tiled nothing, so its plain peak was measured and not worked out.
    pub was_plain: bool,
}

/// An earlier iteration that covers the present one, and its plan if the sizes are near enough.
#[derive(Clone)]
pub(crate) struct CachedPlan {
    pub trace: Arc<Trace>,
    pub solution: Option<Arc<Solution>>,
    /// See [`crate::lean::needless_records`]. Empty unless the iteration may be lean.
    pub needless_records: Arc<[bool]>,
}

/// Builds a [`Trace`]. It speaks of the tape's values, and keeps the trace's ids to itself.
#[derive(Default)]
pub(crate) struct Tracer {
    trace: Trace,
    /// Given up at the first fixed event that differs.
    cached: Option<CachedPlan>,
    /// What the next event begins by letting go.
    next: Event,
    traced: FxHashMap<ValueId, ValueId>,
    live: ValueMap<ValueId>,
    has_checksum_cost: ValueMap<bool>,
    /// The values that could leave the device, and the time that each would save.
    moves: Vec<(Storable, Nanos)>,
    /// Those that have, as the plan said. They are roots on the tape, but not in the problem.
    moved: FxHashSet<ValueId>,
    /// The fixed events since a tensor was last saved or unpacked.
    run: u32,
    has_given_up: bool,
    /// The newest autograd node at the first op.
    first_node: Option<u64>,
    is_in_forward: bool,
}

impl Tracer {
    pub fn new(start: Bytes, smallest_freed: Bytes) -> Tracer {
        let mut tracer = Tracer::default();
        tracer.trace.start = start;
        tracer.trace.problem.graph.locks().set_smallest_candidate(smallest_freed);
        tracer
    }

    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    pub fn traits(&mut self) -> &mut Traits {
        &mut self.trace.traits
    }

    /// Stands for `id` in the structure of an event.
    pub fn structure_of(&self, id: Option<ValueId>) -> Digest {
        Digest::of(id.and_then(|id| self.traced.get(&id)))
    }

    /// Grows with the time at which `id` was made.
    pub fn order_of(&self, id: ValueId) -> Option<usize> {
        self.traced.get(&id).map(|traced| traced.index())
    }

    pub fn end_run(&mut self) {
        self.run = 0;
    }

    pub fn is_in_long_run(&self) -> bool {
        self.run >= LONGEST_RUN
    }

    pub fn has_releases(&self) -> bool {
        !self.next.released.is_empty()
    }

    /// A plan comes before the first fixed event.
    pub fn follow(&mut self, cached: Option<CachedPlan>) {
        self.cached = cached;
    }

    pub fn begin_event(&mut self, signature: Option<Signature>, may_replay: bool, idle: Bytes) {
        self.run = if may_replay { 0 } else { self.run.saturating_add(signature.is_some().into()) };
        if self.run > LONGEST_RUN {
            return;
        }
        let trace = &mut self.trace;
        trace.fixed_count += u64::from(signature.is_some());
        if self.has_given_up {
            return;
        }
        if let Some(signature) = signature {
            let (index, event) = (trace.fixed.len(), trace.problem.events.len());
            self.cached.take_if(|cached| {
                cached.trace.fixed.get(index).is_none_or(|it| !it.signature.covers(signature))
            });
            trace.digest = Digest::of((trace.digest, signature));
            trace.fixed.push(FixedEvent {
                signature,
                event,
                growth: Bytes::ZERO,
                site: Site::default(),
            });
        }
        let event = Event { may_replay, idle, busy: idle, ..std::mem::take(&mut self.next) };
        trace.problem.events.push(event);
    }

    /// Memory is short at `now` bytes, and the trace lives in that same memory. If it is very long
    /// and its tensors are tiny, it would take more than its plan could save. Then all of the
    /// iteration becomes one event, and is never planned.
    pub fn give_up_if_large(&mut self, now: Bytes) {
        let Trace { problem, fixed, traits, start, .. } = &mut self.trace;
        let bytes = EVENT_BYTES * problem.events.len() as u64;
        if !problem.is_too_long_to_search() || bytes < now.above(*start) / 4 {
            return;
        }
        let (idle, busy) = (problem.events[0].idle, problem.lower_bound());
        let events = vec![Event { idle, busy, ..Event::default() }];
        *problem = Problem { events, ..Problem::default() };
        *fixed = fixed.first().map(|&it| FixedEvent { event: 0, ..it }).into_iter().collect();
        traits.is_partial = true;
        (self.trace.inexact_savings, self.trace.rises) = Default::default();
        let trace = std::mem::take(&mut self.trace);
        *self = Tracer { trace, run: self.run, has_given_up: true, ..Tracer::default() };
    }

    /// The present event has had `busy` bytes in use. Its own work began at `base`, if it has any.
    pub fn note_usage(&mut self, busy: Bytes, base: Option<Bytes>) {
        let events = &mut self.trace.problem.events;
        if let (Some(fixed), Some(base)) = (self.trace.fixed.last_mut(), base)
            && fixed.event + 1 == events.len()
        {
            fixed.growth.raise_to(busy.above(base));
        }
        events.last_mut().into_iter().for_each(|event| event.busy.raise_to(busy));
    }

    pub fn note_peak(&mut self, bytes: Bytes) {
        self.trace.peak.raise_to(bytes);
    }

    /// A plain step would now have `bytes` in use.
    pub fn note_plain_usage(&mut self, bytes: Bytes) {
        let Trace { plain_rise, rises, start, .. } = &mut self.trace;
        plain_rise.raise_to(bytes.above(*start));
        if let Some(rise) = rises.last_mut().filter(|_| self.is_in_forward) {
            *rise = *plain_rise;
        }
    }

    /// A backward is about to run, with this newest autograd `node`.
    pub fn note_backward(&mut self, request: Request, node: u64) {
        let made = self.first_node.map(|first| node.saturating_sub(first));
        self.trace.backwards.extend(made.map(|made| (request, made)));
    }

    /// A forward op is about to run, with this newest autograd node. `None`: a backward is.
    pub fn note_node(&mut self, node: Option<u64>) {
        self.trace.forward_ops += u64::from(node.is_some());
        self.is_in_forward = node.is_some() && !self.is_in_long_run() && !self.has_given_up;
        if let Some(node) = node.filter(|_| self.is_in_forward) {
            let count = node.saturating_sub(*self.first_node.get_or_insert(node)) as usize + 1;
            let Trace { plain_rise, rises, .. } = &mut self.trace;
            rises.resize(count.max(rises.len()), *plain_rise);
        }
    }

    /// See [`Trace::inexact_savings`].
    pub fn note_inexact_saving(&mut self, bytes: Bytes) {
        let event = self.trace.problem.events.len().checked_sub(1);
        let Some(event) = event.filter(|_| bytes > Bytes::ZERO && !self.has_given_up) else {
            return;
        };
        match self.trace.inexact_savings.last_mut().filter(|it| it.0 == event) {
            Some((_, saving)) => saving.raise_to(bytes),
            None => self.trace.inexact_savings.push((event, bytes)),
        }
    }

    /// The fixed event that has just begun is an op.
    pub fn note_site(&mut self, site: Site) {
        let is_traced = self.run <= LONGEST_RUN && !self.has_given_up;
        if let Some(event) = self.trace.fixed.last_mut().filter(|_| is_traced) {
            event.site = site;
        }
    }

    /// The earlier iteration's twin of the next fixed event, if the plan does without its record.
    pub fn next_needless_record(&self) -> Option<&FixedEvent> {
        let is_needless = *self.cached()?.needless_records.get(self.trace.fixed.len())?;
        self.next_twin().filter(|_| is_needless)
    }

    fn next_twin(&self) -> Option<&FixedEvent> {
        self.cached()?.trace.fixed.get(self.trace.fixed.len())
    }

    /// `op` speaks of the values of `tape`. `overhead`: what a replay takes besides its own cost.
    pub fn add_op(&mut self, tape: &Graph, op: &NewOp, overhead: Nanos) {
        let graph = &mut self.trace.problem.graph;
        self.trace.forward_cost += op.cost;
        if self.has_given_up {
            return;
        }
        let mut new = NewOp { cost: op.cost + overhead, growth: op.growth, ..NewOp::default() };
        for input in &op.inputs {
            match self.traced.get(&input.value) {
                Some(&value) => new.inputs.push(Input { value, ..*input }),
                None if input.overwritten => new.growth += tape[input.value].bytes(),
                None => {}
            }
        }
        for &result in op.outputs.iter().flatten() {
            let traced = graph.add_value(tape[result].bytes(), Residence::Absent);
            self.traced.insert(result, traced);
            self.live[traced] = result;
            new.outputs.push(Some(traced));
        }
        if let Some(event) = self.trace.problem.events.last_mut() {
            event.makes.extend(new.outputs.iter().flatten());
            event.duration += op.cost;
        }
        graph.add_op(new);
    }

    /// `id` is about to become a root. The problem has not seen it released, and never will.
    pub fn hold(&mut self, id: ValueId) {
        self.traced.remove(&id);
    }

    /// So many bytes have come back to the device, and stay through the present event's replays.
    pub fn note_arrival(&mut self, bytes: Bytes) {
        if let Some(event) = self.trace.problem.events.last_mut() {
            event.idle += bytes;
            event.busy.raise_to(event.idle);
        }
    }

    /// The tape now knows the value `old` as `new`.
    pub fn rename(&mut self, old: ValueId, new: ValueId) {
        if let Some(traced) = self.traced.remove(&old) {
            self.traced.insert(new, traced);
            self.live[traced] = new;
        }
    }

    /// The value of `storable`, which has just been released, could be stored so. Its load costs
    /// take in those of checksums.
    pub fn offer(&mut self, storable: Storable) {
        if let Some(&value) = self.traced.get(&storable.value) {
            let event = self.trace.problem.events.len();
            self.trace.problem.storables.push(Storable { value, event, ..storable });
        }
    }

    /// `id` has just been released. Moving it each way costs `cost`, and saves `saving` in all.
    pub fn offer_move(&mut self, id: ValueId, cost: Nanos, saving: Nanos) {
        let Some(&value) = self.traced.get(&id) else { return };
        let Problem { graph, events, .. } = &self.trace.problem;
        let (form, event, bytes) = (Form::Host, events.len(), graph[value].bytes());
        let storable = Storable { value, form, event, bytes, store_cost: cost, load_cost: cost };
        self.moves.push((storable, saving));
    }

    /// `id`, of so many `bytes`, is leaving the device as the plan says.
    pub fn note_planned_move(&mut self, id: ValueId, bytes: Bytes) {
        self.moved.insert(id);
        self.trace.moved += bytes;
    }

    pub fn withdraw_moves(&mut self) {
        self.moves.clear();
    }

    pub fn has_planned_move(&self, id: ValueId) -> bool {
        self.moved.contains(&id)
    }

    pub fn note_change(&mut self, change: Change) {
        match change {
            Change::Released(id) => self.next.released.extend(self.traced.get(&id)),
            Change::Lost(id) => self.next.lost.extend(self.traced.get(&id)),
            Change::Rooted(id, _) if self.moved.contains(&id) => {}
            // The problem goes on counting it as held, which is wrong if it had been released.
            Change::Rooted(id, residence) => {
                let was_traced = self.traced.remove(&id).is_some();
                self.trace.traits.is_partial |= was_traced && residence != Residence::Shared;
            }
        }
    }

    /// The present event needs `id`, which is no root of the problem.
    pub fn note_need(&mut self, id: ValueId, checksum_cost: Nanos) {
        let Problem { graph, events, .. } = &mut self.trace.problem;
        let Some(&traced) = self.traced.get(&id) else {
            self.trace.traits.is_partial = true;
            return;
        };
        events.last_mut().into_iter().for_each(|event| event.needs.push(traced));
        if !std::mem::replace(&mut self.has_checksum_cost[traced], true) {
            graph[traced].producer().into_iter().for_each(|op| graph.add_cost(op, checksum_cost));
        }
    }

    /// The earlier iteration that this one has matched so far.
    pub fn cached(&self) -> Option<&CachedPlan> {
        self.cached.as_ref()
    }

    /// That iteration's twin of the latest fixed event.
    pub fn matching_event(&self) -> Option<FixedEvent> {
        self.cached()?.trace.fixed.get(self.trace.fixed.len().checked_sub(1)?).copied()
    }

    /// Whether that iteration goes on with `signature`, from about `base` bytes.
    pub fn expects(&self, signature: Signature, base: Bytes, jitter: Bytes) -> bool {
        let earlier = self.cached().map(|it| &it.trace).filter(|it| !it.traits.reads_gradients);
        earlier.zip(self.next_twin()).is_some_and(|(trace, next)| {
            let then = trace.problem.events[next.event].idle;
            next.signature == signature
                && base.abs_diff(then) <= jitter + then.above(trace.start) / 100
        })
    }

    /// The place in the plan, if the iteration has so far gone as a planned one did.
    pub fn cursor(&self) -> Option<Cursor<'_>> {
        let CachedPlan { trace, solution, .. } = self.cached()?;
        let (plan, event) = (&solution.as_ref()?.plan, self.matching_event()?.event);
        Some(Cursor { tracer: self, problem: &trace.problem, plan, event })
    }

    /// Of the moves on offer, those that save the most are kept, up to so many `bytes`.
    pub fn finish(mut self, bytes: Bytes) -> (Trace, Option<CachedPlan>) {
        let moves = Vec::from_iter(self.moves.iter().map(|(it, saving)| (it.bytes, *saving)));
        let best = best_moves(&moves, bytes).into_iter().map(|index| self.moves[index].0);
        self.trace.problem.storables.extend(best);
        (self.trace, self.cached)
    }
}

/// A place in a plan.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    tracer: &'a Tracer,
    problem: &'a Problem,
    plan: &'a Plan,
    event: usize,
}

impl Cursor<'_> {
    /// Whether the plan has a later use for `id` in `form`; `None` if it knows nothing of `id`.
    pub fn keeps(&self, id: ValueId, form: Form) -> Option<bool> {
        Some(self.plan.keeps(*self.tracer.traced.get(&id)?, form, self.event))
    }

    /// Whether the plan knows `id`, and never holds it in `form`.
    pub fn does_without(&self, id: ValueId, form: Form) -> bool {
        self.tracer.traced.get(&id).is_some_and(|&value| !self.plan.has_copy(value, form))
    }

    /// What the plan makes here for the sake of later events.
    pub fn made_early(&self) -> impl Iterator<Item = (ValueId, Form)> {
        let made = self.plan.made_early(self.problem, self.event);
        made.into_iter().map(|(traced, form)| (self.tracer.live[traced], form))
    }
}
