//! Opens and closes a budget's block, and decides whether it held, overshot or cannot hold.
//!
//! A limit that cannot be met raises at the end of backward: by then the floor has been measured,
//! and the optimizer has not run.

use std::sync::{Arc, OnceLock};

use lowtide_plan::{Effort, solve};
use lowtide_text::{
    BudgetFailure, Floor, Holder, HolderKind, Limit, LimitKind, Note, Rounded, Shortfall,
    StepSummary,
};

use crate::backend::{Backend, Done, Error};
use crate::block::Block;
use crate::budget::{Budget, DeviceProfile, FloorEvidence, Report};
use crate::episode::{TICK_NANOS, Trace};
use crate::plans::MOST_FORWARDS;
use crate::tape::Tape;

/// A report keeps this many episodes to work out its floor from.
const FLOOR_TRACES: usize = 3;

/// How a block ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// At its last line.
    Normal,
    /// With an exception.
    Raised,
    /// With the device's own out-of-memory error.
    DeviceRefused,
}

/// The work after a backward, which may change the weights and so must not be failed afterwards.
pub(crate) struct Update {
    /// The bytes in use when it began, and the optimizer state that it was to add.
    lasting: u64,
}

impl<B: Backend> Block<B> {
    fn offset(&self) -> u64 {
        if self.budget.kind == LimitKind::Extra { self.baseline } else { 0 }
    }

    /// Under `"auto"`, a step that the device could run is no failure.
    fn is_strict(&self) -> bool {
        self.budget.limit != Limit::Auto
    }

    /// The peak since the last verdict, if it passed the limit.
    fn take_overshoot(&mut self) -> Option<(u64, u64)> {
        let peak = std::mem::replace(&mut self.unjudged_peak, 0);
        self.ceiling.filter(|&ceiling| peak > ceiling).map(|ceiling| (peak, ceiling))
    }

    /// If the update overshot, the next backward checks that the next one will fit.
    pub(crate) fn end_update(&mut self) {
        if let Some(update) = self.update.take()
            && let Some((peak, _)) = self.take_overshoot()
        {
            self.budget.update_temporaries =
                Some(peak.saturating_sub(update.lasting.max(self.now)));
        }
    }

    /// `partial`: much of what the episode saved is still waiting for a backward.
    fn end_episode(&mut self, partial: bool) {
        if let Some(coast) = self.coast.take() {
            self.forward_cost += coast.trace.forward_cost;
            self.coasted = true;
            self.keep_as_evidence(coast.trace);
        }
        self.started_late = false;
        self.budget.tuning.set_trial(false);
        let Some(mut episode) = self.episode.take() else { return };
        let is_in_doubt = self.budget.tuning.end_episode();
        episode.trace.partial |= partial;
        let followed = episode.plan().is_some();
        self.planned = Some(followed && self.planned != Some(false));
        let ticks = if self.device.is_synchronous() { episode.trace.ticks.len() as u64 } else { 0 };
        self.recording_cost += ticks * TICK_NANOS;
        self.forward_cost += episode.trace.forward_cost;
        self.budget.was_pressed = episode.evictions > 0 || (followed && episode.replay_cost > 0);
        let trace = Arc::new(episode.trace);
        let went_to_plan = followed && episode.evictions == 0 && !self.overshot;
        let script = episode.script.filter(|_| went_to_plan);
        if !is_in_doubt {
            self.budget.plans.remember(trace.clone(), script.as_ref().map(|script| &*script.trace));
            self.budget.slack.note(&trace, self.ceiling);
        }
        self.keep_as_evidence(trace);
    }

    fn keep_as_evidence(&mut self, trace: Arc<Trace>) {
        let traces = &mut self.evidence.traces;
        traces.push(trace);
        traces.sort_by_cached_key(|trace| std::cmp::Reverse(trace.problem.lower_bound()));
        traces.truncate(FLOOR_TRACES);
    }
}

impl<B: Backend> Tape<B> {
    /// Whether a block is open.
    pub fn in_block(&self) -> bool {
        self.block.is_some()
    }

    /// The most bytes that the open block may have in use, if it has a limit.
    pub fn ceiling(&self) -> Option<u64> {
        self.block.as_ref()?.ceiling
    }

    /// See [`DeviceProfile::workspace`].
    pub fn workspace(&self) -> u64 {
        self.block.as_ref().map_or(0, |block| block.device.workspace)
    }

    /// Opens a block on a device that has `now` bytes in use and, for `"auto"`, `free` more.
    pub fn enter(
        &mut self,
        budget: Budget,
        device: DeviceProfile,
        meter: B::Meter,
        now: u64,
        free: u64,
    ) {
        self.graph.set_smallest_candidate(if self.force_replay { 1 } else { device.smallest_drop });
        self.holdings.mark_peak();
        let block = self.block.insert(Block::new(budget, device, meter, now, free));
        block.calls.start = Some(self.saved.next_id());
    }

    /// Closes the block without a verdict, to open it again on the device where the step runs.
    pub fn withdraw(&mut self) -> Option<Budget> {
        self.block.take().map(|block| block.budget)
    }

    /// Closes the block. The budget and the report come back whatever the verdict.
    pub fn exit(&mut self, ending: Ending) -> Option<(Budget, Report, Done<(), B>)> {
        let mut verdict = self.close_step();
        if self.regions.is_empty() {
            self.units.clear();
            verdict = verdict.and(self.stop_recording());
        }
        let block = self.block.as_mut()?;
        // In the update some weights may have changed, so the device's own error has to stand.
        let refused = ending == Ending::DeviceRefused && block.update.is_none();
        block.end_update();
        block.evidence.incomplete |= ending != Ending::Normal && block.episode.is_some();
        if refused {
            block.budget.auto_margin.iter_mut().for_each(|margin| *margin += (100 - *margin) / 5);
            block.evidence.incomplete = true;
            let floor = block.floor_evidence(None).floor();
            verdict = Err(self.failure(Shortfall::Device, floor));
        } else if ending == Ending::Normal && verdict.is_ok() {
            verdict = self.judge(self.plain_saved_bytes > 0);
        }

        let (holders, rounded) = (self.holders(), self.rounded_so_far());
        let mut block = self.block.take()?;
        let unfinished = block.episode.as_ref().is_some_and(|episode| {
            ending != Ending::Normal || self.plain_saved_bytes > episode.most_saved / 10
        });
        block.end_episode(unfinished);
        if !block.coasted || block.planned.is_some() {
            block.budget.holders = holders;
        }
        block.budget.overshot = block.overshot && verdict.is_ok() && ending == Ending::Normal;
        let private = self.graph.private_bytes();
        self.leftover_cap = (self.plain_saved_bytes > private)
            .then(|| private.max(self.saved.frugal_allowance(self.plain_saved_bytes)));
        let report = block.report(block.budget.holders.clone(), rounded);
        Some((block.budget, report, verdict))
    }

    /// An optimizer is about to allocate at least `bytes` of new state. Raises, before it touches
    /// anything, if that cannot fit.
    pub fn before_update(&mut self, bytes: u64) -> Done<(), B> {
        self.close_step()?;
        self.make_room(bytes)?;
        let Some(block) = self.block.as_mut().filter(|_| bytes > 0) else { return Ok(()) };
        block.update.iter_mut().for_each(|update| update.lasting += bytes);
        let need = block.now + bytes;
        self.refuse_update(need)
    }

    fn refuse_update(&mut self, need: u64) -> Done<(), B> {
        match &mut self.block {
            Some(block)
                if block.is_strict() && block.ceiling.is_some_and(|ceiling| need > ceiling) =>
            {
                block.evidence.undroppable = block.evidence.undroppable.max(need);
                block.evidence.incomplete = true;
                let floor = block.floor_evidence(None).floor();
                Err(self.failure(Shortfall::Update, floor))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn judge_backward(&mut self, completed: bool, retains_graph: bool) -> Done<(), B> {
        self.observe()?;
        let verdict = if completed { self.judge(retains_graph) } else { Ok(()) };
        let Some(block) = &mut self.block else { return verdict };
        let most_saved = block.episode.as_ref().map_or(0, |episode| episode.most_saved);
        // A retained graph, or a GAN's other half, is differentiated later in the same episode.
        if !completed || !(retains_graph || self.plain_saved_bytes > most_saved / 10) {
            block.evidence.incomplete |= !completed;
            block.end_episode(!completed);
            block.unjudged_peak = 0;
            block.update = Some(Update { lasting: block.now });
        }
        verdict?;
        match block.budget.update_temporaries.take_if(|_| completed && !retains_graph) {
            Some(temporaries) => {
                let need = block.now.saturating_sub(self.graph.private_bytes()) + temporaries;
                self.refuse_update(need)
            }
            None => Ok(()),
        }
    }

    /// An overshoot is forgiven if a plan can avoid it next time, but not twice in a row.
    fn judge(&mut self, more_to_come: bool) -> Done<(), B> {
        let Some(block) = &mut self.block else { return Ok(()) };
        let Some((peak, ceiling)) = block.take_overshoot() else { return Ok(()) };
        let trace = block.episode.as_ref().map(|episode| &episode.trace);
        let can_hold = block.evidence.undroppable <= ceiling
            && trace.is_none_or(|trace| {
                trace.partial
                    || block.budget.tuning.is_in_doubt()
                    || solve(&trace.problem, ceiling, MOST_FORWARDS, Effort::Quick).is_some()
            });
        let repeated = std::mem::take(&mut block.budget.overshot);
        if can_hold && !repeated {
            block.overshot = true;
            return Ok(());
        }
        if !block.is_strict() {
            block.budget.auto_margin.iter_mut().for_each(|margin| *margin /= 2);
            return Ok(());
        }
        let mut evidence = block.floor_evidence(trace.cloned());
        evidence.incomplete |= more_to_come;
        let floor = evidence.floor();
        let least = if can_hold { peak } else { ceiling + 1 } - block.offset();
        let floor = Floor { bytes: floor.bytes.max(least), ..floor };
        Err(self.failure(Shortfall::Step, floor))
    }

    fn failure(&mut self, shortfall: Shortfall, floor: Floor) -> Error<B::Error> {
        let holders = self.holders();
        let block = self.block.as_mut().expect("only a block can fail its limit");
        block.floor = Some(floor);
        Error::Budget(Box::new(BudgetFailure {
            device: block.device.name.clone(),
            kind: block.budget.kind,
            limit: block.ceiling.map(|ceiling| ceiling - block.offset()),
            floor,
            shortfall,
            holders,
            notes: block.notes(),
        }))
    }

    fn holders(&self) -> Vec<Holder> {
        let Some(block) = &self.block else { return Vec::new() };
        let named = |(module, kind, bytes)| Holder {
            kind,
            module: self.backend.module_name(module),
            bytes,
        };
        let mut holders: Vec<_> = self.holdings.at_peak().map(named).collect();
        let others = block.peak.saturating_sub(holders.iter().map(|holder| holder.bytes).sum());
        let earlier = others.min(block.baseline);
        let unnamed = |kind, bytes| Holder { kind, module: None, bytes };
        holders.push(unnamed(HolderKind::Earlier, earlier.saturating_sub(block.offset())));
        holders.push(unnamed(HolderKind::Working, others - earlier));
        holders
    }
}

impl<B: Backend> Block<B> {
    fn floor_evidence(&self, unfinished: Option<Trace>) -> FloorEvidence {
        let mut evidence =
            FloorEvidence { offset: self.offset(), margin: self.margin(), ..self.evidence.clone() };
        evidence.traces.extend(unfinished.map(Arc::new));
        evidence
    }

    fn notes(&self) -> Vec<Note> {
        let is_whole = 2 * self.largest_compiled > self.plain_peak.saturating_sub(self.baseline);
        let whole = is_whole.then_some(Note::CompiledWhole(self.largest_compiled));
        self.notes.iter().cloned().chain(whole).collect()
    }

    fn report(&self, holders: Vec<Holder>, rounded: Option<Vec<Rounded>>) -> Report {
        // Where ops are not timed, a backward is taken to cost two forwards.
        let modelled = 3 * self.forward_cost;
        let elapsed = self.stopwatch.at_best_pace();
        let ours = self.replay_cost + self.recording_cost;
        let elapsed = elapsed.saturating_sub(ours).max(elapsed / 4).max(self.forward_cost);
        let plain_cost = if self.device.is_synchronous() { elapsed } else { modelled };
        let summary = StepSummary {
            device: self.device.name.clone(),
            kind: self.budget.kind,
            limit: self.ceiling.map(|ceiling| ceiling - self.offset()),
            peak: self.peak - self.offset(),
            plain_peak: self.plain_peak - self.offset(),
            recomputed_ops: self.recomputed_ops,
            slowdown: ours as f64 / plain_cost.max(1) as f64,
            planned: self.planned == Some(true),
            rounded,
            counting: self.device.counting,
            holders,
            notes: self.notes(),
        };
        let floor = self.floor.map_or_else(OnceLock::new, OnceLock::from);
        Report {
            summary,
            forward_cost: self.forward_cost,
            recording_cost: self.recording_cost,
            plain_cost,
            evidence: self.floor_evidence(None),
            floor,
        }
    }
}
