//! Measures an *episode*, one forward and its backward, as a problem for the planner.
//!
//! Every forward op and every unpacking node is a *tick*. Two episodes whose ticks have the same
//! structure make the same values in the same order, so a plan for one serves the other.

use std::sync::Arc;

use lowtide_plan::{
    Input, NewOp, OpId, Plan, Problem, Residence, Roundable, Step, ValueId, ValueMap,
};
use rustc_hash::FxHashSet;

use crate::backend::Backend;
use crate::forecast::digest;
use crate::tape::Tape;
use crate::values::ValueRef;

/// What it spends to record an op, or to serve a node, when its caches are cold.
pub(crate) const TICK_NANOS: u64 = 50_000;
/// What the tape itself spends to run an op again.
pub(crate) const REPLAY_NANOS: u64 = 25_000;

/// After so many ops with nothing saved, the rest of the run is neither recorded nor traced. An
/// unmarked step may stay open through a whole evaluation.
const LONGEST_RUN: u32 = 1 << 14;

/// What tells a tick from others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mark {
    /// A digest of the work, leaving sizes out.
    pub structure: u64,
    /// Something that grows with the sizes: the bytes of the tensors involved, weights aside.
    pub size: u64,
}

impl Mark {
    /// Whether it is the same work on tensors that are at least as large.
    pub(crate) fn covers(self, other: Mark) -> bool {
        self.structure == other.structure && self.size >= other.size
    }
}

/// A step that every run of the episode has. Others depend on when tensors happen to be freed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tick {
    pub mark: Mark,
    pub step: usize,
    /// How far memory rose once the step's needs were resident.
    pub growth: u64,
}

/// What was measured.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trace {
    pub problem: Problem,
    pub ticks: Vec<Tick>,
    /// What a lossy budget may store as FP8.
    pub roundable: Vec<Roundable>,
    /// A digest of all ticks.
    pub signature: u64,
    /// What its recorded ops took.
    pub forward_cost: u64,
    /// Its first op, as the backend marked it.
    pub opening: Option<Mark>,
    /// How far a plain step would have risen above the start.
    pub plain_rise: u64,
    /// The bytes in use when it began.
    pub start: u64,
    /// It used values that it did not make, or saved some that it did not use.
    pub partial: bool,
    /// Forward read a gradient that backward adds to, so the leaves have to be looked at.
    pub reads_gradients: bool,
    /// Its backward saved tensors too, as a reentrant checkpoint does.
    pub saves_in_backward: bool,
    /// The user chose what to drop, with checkpoint regions or by forcing replay.
    pub dictated: bool,
}

/// An earlier episode that covers the present one, and its plan if the sizes are near enough.
#[derive(Clone)]
pub(crate) struct Script {
    pub trace: Arc<Trace>,
    pub plan: Option<Arc<Plan>>,
}

/// An episode in progress.
#[derive(Default)]
pub(crate) struct Episode {
    pub number: u64,
    pub trace: Trace,
    /// Given up at the first tick that differs.
    pub script: Option<Script>,
    /// The offers and losses for the next step.
    next: Step,
    /// The tape's value for each traced one.
    live: ValueMap<Option<ValueRef>>,
    is_needed: ValueMap<bool>,
    /// The autograd nodes that can do with rounded values, of those up to the newest.
    pub tolerant_nodes: FxHashSet<u64>,
    pub newest_node: Option<u64>,
    /// What the cautious policy leaves free in forward, once it has lacked the room to round.
    pub rounding_room: u64,
    pub evictions: u64,
    pub replay_cost: u64,
    pub most_saved: u64,
    /// The limit is out of reach, so the step goes on frugally to measure its floor.
    pub doomed: bool,
    /// The ticks since a tensor was last saved or unpacked.
    run: u32,
}

impl Episode {
    pub fn new(number: u64, start: u64, dictated: bool) -> Episode {
        let trace = Trace { start, dictated, ..Trace::default() };
        Episode { number, trace, ..Episode::default() }
    }

    /// A hold on a value that episode `number` traced has ended, with nothing to keep.
    pub fn lose(&mut self, number: u64, traced: ValueId) {
        self.next.losses.extend((number == self.number).then_some(traced));
    }

    pub fn end_run(&mut self) {
        self.run = 0;
    }

    pub fn has_offers(&self) -> bool {
        !self.next.offers.is_empty()
    }

    pub fn open_step(&mut self, tick: Option<Mark>, may_replay: bool, idle: u64) {
        self.run = if may_replay { 0 } else { self.run.saturating_add(tick.is_some().into()) };
        if self.run > LONGEST_RUN {
            return;
        }
        let trace = &mut self.trace;
        if let Some(mark) = tick {
            let index = trace.ticks.len();
            self.script.take_if(|script| {
                script.trace.ticks.get(index).is_none_or(|tick| !tick.mark.covers(mark))
            });
            trace.signature = digest((trace.signature, mark));
            trace.ticks.push(Tick { mark, step: trace.problem.steps.len(), growth: 0 });
        }
        let step = Step { may_replay, idle, busy: idle, ..std::mem::take(&mut self.next) };
        trace.problem.steps.push(step);
    }

    /// Whether the script goes on with `mark`, from `base` bytes as it did when it was measured.
    pub fn expects(&self, mark: Mark, base: u64, jitter: u64) -> bool {
        let Some(Script { trace, .. }) =
            self.script.as_ref().filter(|it| !it.trace.reads_gradients)
        else {
            return false;
        };
        trace.ticks.get(self.trace.ticks.len()).is_some_and(|tick| {
            let then = trace.problem.steps[tick.step].idle;
            tick.mark == mark
                && base.abs_diff(then) <= jitter + then.saturating_sub(trace.start) / 100
        })
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.script.as_ref()?.plan.as_deref()
    }

    /// The script, and the tick of its trace that matches the present one.
    pub fn cue(&self) -> Option<(&Script, Tick)> {
        let script = self.script.as_ref()?;
        Some((script, *script.trace.ticks.get(self.trace.ticks.len().checked_sub(1)?)?))
    }
}

impl<B: Backend> Tape<B> {
    fn episode(&self) -> Option<&Episode> {
        self.block.as_ref()?.episode.as_ref()
    }

    pub(crate) fn episode_mut(&mut self) -> Option<&mut Episode> {
        self.block.as_mut()?.episode.as_mut()
    }

    /// The value's id in the trace, if this episode made it and can make it again.
    pub(crate) fn traced(&self, id: ValueId) -> Option<ValueId> {
        let (number, traced) = self.entries[id].traced?;
        (self.episode()?.number == number).then_some(traced)
    }

    /// What a saved value costs to digest twice: when it is dropped, and when it is replayed.
    pub(crate) fn checksum_cost(&self, id: ValueId) -> u64 {
        let (Some(block), false) = (&self.block, self.entries[id].is_checked_as_bits) else {
            return 0;
        };
        let bytes = 2 * self.graph[id].bytes();
        block.device.speeds.map_or(bytes / 12, |speeds| speeds.transfer_nanos(0, bytes))
    }

    /// Whether the step in progress has so far gone as a planned one did.
    pub fn follows_plan(&self) -> bool {
        self.episode().is_some_and(|episode| episode.plan().is_some())
    }

    /// False if the step is a known one whose backward saved nothing. Should it save after all, and
    /// the tape is not told, those tensors are simply kept.
    pub fn may_save_in_backward(&self) -> bool {
        let coasting = self.block.as_ref().and_then(|it| Some(&it.coast.as_ref()?.trace));
        let known = coasting.or_else(|| Some(&self.episode()?.script.as_ref()?.trace));
        known.is_none_or(|trace| trace.saves_in_backward)
    }

    /// See [`LONGEST_RUN`].
    pub(crate) fn is_in_long_run(&self) -> bool {
        self.episode().is_some_and(|episode| episode.run >= LONGEST_RUN)
    }

    pub(crate) fn trace_save(&mut self) {
        let is_in_backward = self.in_backward();
        if let Some(episode) = self.episode_mut() {
            episode.trace.saves_in_backward |= is_in_backward;
            episode.end_run();
        }
    }

    /// Whether the plan has a later use for this value; `None` if there is no plan to ask.
    pub(crate) fn plan_keeps(&self, id: ValueId) -> Option<bool> {
        let (script, tick) = self.episode()?.cue()?;
        Some(script.plan.as_ref()?.keeps(self.traced(id)?, tick.step))
    }

    /// What the plan makes at this step for the sake of later ones.
    pub(crate) fn planned_loads(&self) -> Vec<ValueId> {
        let Some(episode) = self.episode() else { return Vec::new() };
        let Some((Script { trace, plan: Some(plan) }, tick)) = episode.cue() else {
            return Vec::new();
        };
        let made = plan.replays(tick.step).iter().flat_map(|&op| trace.problem.graph[op].results());
        let kept = made.filter(|&traced| plan.keeps(traced, tick.step));
        kept.filter_map(|traced| self.resolve(episode.live[traced]?)).collect()
    }

    pub(crate) fn trace_op(&mut self, id: OpId) {
        let Some(number) = self.episode().map(|episode| episode.number) else { return };
        let op = self.graph[id].clone();
        let mut new = NewOp { cost: op.cost + REPLAY_NANOS, growth: op.growth, ..NewOp::default() };
        for input in &op.inputs {
            match self.traced(input.value) {
                Some(value) => new.inputs.push(Input { value, ..*input }),
                None if input.overwritten => new.growth += self.graph[input.value].bytes(),
                None => {}
            }
        }
        for result in op.results() {
            let (bytes, value) = (self.graph[result].bytes(), self.reference(result));
            let Some(episode) = self.episode_mut() else { return };
            let traced = episode.trace.problem.graph.add_value(bytes, Residence::Absent);
            episode.live[traced] = Some(value);
            new.outputs.push(Some(traced));
            self.entries[result].traced = Some((number, traced));
        }
        let Some(episode) = self.episode_mut() else { return };
        if let Some(step) = episode.trace.problem.steps.last_mut() {
            step.makes.extend(new.outputs.iter().flatten());
        }
        episode.trace.forward_cost += op.cost;
        episode.trace.problem.graph.add_op(new);
    }

    /// The user has let go of `id`.
    pub(crate) fn trace_offer(&mut self, id: ValueId) {
        // To the planner, a mask's bits are held for as long as the mask first is.
        let bits = self.bits_of(id).filter(|_| self.backward.is_none());
        let bits = bits.and_then(|bits| self.traced(bits));
        let (traced, value) = (self.traced(id), &self.graph[id]);
        let Some(block) = self.block.as_mut().filter(|_| value.producer().is_some()) else {
            return;
        };
        block.note_returned(value.bytes());
        block
            .episode
            .iter_mut()
            .for_each(|episode| episode.next.offers.extend(traced.into_iter().chain(bits)));
    }

    /// The buffer of `id` is no longer the tape's to keep.
    pub(crate) fn trace_loss(&mut self, id: ValueId) {
        let traced = self.traced(id);
        self.episode_mut().into_iter().for_each(|episode| episode.next.losses.extend(traced));
    }

    pub(crate) fn trace_need(&mut self, id: ValueId) {
        let (traced, is_root) = (self.traced(id), self.is_root(id));
        let checksums = self.checksum_cost(id);
        let Some(episode) = self.episode_mut().filter(|_| !is_root) else { return };
        episode.trace.partial |= traced.is_none();
        if let Some(step) = episode.trace.problem.steps.last_mut() {
            step.needs.extend(traced);
        }
        if let Some(traced) = traced
            && !std::mem::replace(&mut episode.is_needed[traced], true)
            && let Some(op) = episode.trace.problem.graph[traced].producer()
        {
            episode.trace.problem.graph.add_cost(op, checksums);
        }
    }

    /// `id` becomes a root. To the planner it stays held, which is true only if it is held now.
    pub(crate) fn trace_pin(&mut self, id: ValueId) {
        let is_held = self.graph[id].residence() == Residence::Shared;
        let was_traced = self.traced(id).is_some();
        self.entries[id].traced = None;
        if let Some(episode) = self.episode_mut() {
            episode.trace.partial |= was_traced && !is_held;
        }
    }

    pub(crate) fn trace_unplannable(&mut self) {
        if let Some(episode) = self.episode_mut() {
            episode.trace.dictated = true;
            episode.script = None;
        }
    }
}
